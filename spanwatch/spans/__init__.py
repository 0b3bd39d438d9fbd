"""What a span means: the Step type, dialects and content reduction."""
