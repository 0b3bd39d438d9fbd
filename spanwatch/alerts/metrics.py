"""Metrics of incidents and their delivery. Destinations are named in the settings, so their label is bounded."""

from prometheus_client import Counter, Gauge, Histogram

DELIVERIES = Counter(
    "spanwatch_deliveries",
    "Tries to send a notification, by outcome: delivered, retried or failed.",
    ["destination", "outcome"],
)
DELIVERY_SECONDS = Histogram(
    "spanwatch_delivery_seconds",
    "Time from making a notification to its delivery.",
    ["destination"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 30, 300, 3600),
)
WAITING = Gauge("spanwatch_outbox_waiting", "Notifications that wait to be sent.", ["destination"])
OLDEST = Gauge("spanwatch_outbox_oldest_seconds", "Age of the oldest notification that waits.", ["destination"])
FAILED = Gauge("spanwatch_outbox_failed", "Notifications that failed for good and can be sent again.")
INCIDENTS = Gauge("spanwatch_incidents_open", "Incidents that are firing.")
SILENCES = Gauge("spanwatch_silences", "Silences in force.")
HEARTBEATS = Counter("spanwatch_heartbeats", "Heartbeats, by outcome: delivered, failed or skipped.", ["outcome"])
FINDING_SPANS = Counter("spanwatch_finding_spans", "Findings exported as spans: delivered or dropped.", ["outcome"])
LIMITS = Counter("spanwatch_alert_limits", "Times that a limit of the alerts stage was reached.", ["limit"])
