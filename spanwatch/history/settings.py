"""The `[history]` table of the settings file."""

from pydantic import Field

from spanwatch.common.section import Section


class HistorySettings(Section):
    recent_minutes: float = Field(default=15, ge=0, description="How long every run's steps are kept, before sampling.")
    sample: float = Field(default=0.05, ge=0, le=1, description="The share of ordinary runs whose steps are kept.")
    slow_seconds: float | None = Field(
        default=None, gt=0, description="A longer run is slow. Default: the agent's P95."
    )
    costly_usd: float | None = Field(
        default=None, gt=0, description="A run that costs more is costly. Default: the agent's P95."
    )
    steps_days: float = Field(default=7, gt=0, description="How long kept steps last.")
    runs_days: float = Field(default=30, gt=0, description="How long summaries, findings and incidents last.")
    totals_days: float = Field(default=400, gt=0, description="How long cost totals and percentiles last.")
    audit_days: float = Field(default=400, gt=0, description="How long the audit log, receipts and verdicts last.")
    recordings_days: float = Field(default=7, gt=0, description="How long recordings last.")
    recordings_megabytes: float = Field(default=1024, ge=8, description="Past this size the oldest recordings go.")
    max_megabytes: float = Field(
        default=2048, ge=1, description="Past this size the oldest steps go, then the oldest runs."
    )
    assumed_calls: int = Field(
        default=50, ge=1, description="For money saved: the model calls that a killed run would reach."
    )
