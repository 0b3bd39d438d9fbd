"""Checks an answer against what the model was shown. Only flags and counts leave this package for a Step."""
