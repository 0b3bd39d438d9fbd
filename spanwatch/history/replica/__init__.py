"""Keeps history files equal through a compacted log of their rows. `streams/kafka/history/` moves the bytes."""
