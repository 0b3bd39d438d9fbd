apiVersion: v2
name: spanwatch
description: Streaming anomaly detection, alerts and a kill switch for AI agents
type: application
version: 0.3.0
appVersion: "0.3.0"
