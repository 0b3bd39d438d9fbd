"""What runs inside an agent: it sends content-free spans to spanwatch, and stops a run when told to."""

from spanwatch.agent.budget import Budget
from spanwatch.agent.kafka import KafkaSpanExporter
from spanwatch.agent.run import Run, current_run
from spanwatch.agent.signals import RunKilled
from spanwatch.agent.watch import Watch, connect

__all__ = ["Budget", "KafkaSpanExporter", "Run", "RunKilled", "Watch", "connect", "current_run"]
