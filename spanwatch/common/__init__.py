"""Small helpers that several parts of the server use."""
