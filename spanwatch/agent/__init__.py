"""What runs inside an agent: span export and the kill switch."""
