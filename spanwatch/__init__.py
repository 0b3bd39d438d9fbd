"""Streaming anomaly detection, alerts and a kill switch for AI agents."""
