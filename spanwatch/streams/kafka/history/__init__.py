"""History on Kafka: the control process publishes it to a compacted topic, and every worker keeps a copy."""
