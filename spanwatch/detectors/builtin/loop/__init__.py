"""Finds runs that repeat themselves. It hints early and kills late.

`turns` groups spans into turns, `rows` gives each its row, and `table` counts the turns and decides.
"""
