"""The `[history]` table of the settings file."""

from pydantic import Field

from spanwatch.section import Section


class HistorySettings(Section):
    recent_minutes: float = Field(15, ge=0, description="How long every run's steps are kept, before sampling.")
    sample: float = Field(0.05, ge=0, le=1, description="The share of ordinary runs whose steps are kept.")
    slow_seconds: float | None = Field(None, gt=0, description="A longer run is slow. Default: the agent's P95.")
    costly_usd: float | None = Field(None, gt=0, description="A dearer run is costly. Default: the agent's P95.")
    steps_days: float = Field(7, gt=0, description="How long kept steps last.")
    runs_days: float = Field(30, gt=0, description="How long summaries, findings and incidents last.")
    totals_days: float = Field(400, gt=0, description="How long cost totals and percentiles last.")
    audit_days: float = Field(400, gt=0, description="How long the audit log, receipts and verdicts last.")
    max_megabytes: float = Field(2048, ge=1, description="Past this size the oldest steps go, then the oldest runs.")
    assumed_calls: int = Field(50, ge=1, description="For money saved: the model calls that a killed run would reach.")
    trace_url: str = Field(
        "", pattern=r"^(https?://.*\{trace_id\}.*)?$", description="A link to your trace store, with {trace_id} in it."
    )
