"""What agents talk to: spans come in, and signals go out."""
