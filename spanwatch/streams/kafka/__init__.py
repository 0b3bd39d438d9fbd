"""The host that shares its work, and keeps its state, on Kafka."""
