"""The ways to the server: spans and receipts out, signals in."""
