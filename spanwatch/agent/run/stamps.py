"""The attributes that tie a span to its run. The run's id and agent also travel in baggage."""

from opentelemetry import baggage, trace
from opentelemetry.context import Context

from spanwatch.protocol.stamps import AGENT, RUN_ID

KILL_REASON = "spanwatch.kill.reason"
REFUSED = "spanwatch.refused"  # on the span of a call that a kill kept from starting
SCOPE = "spanwatch.agent"  # the instrumentation scope of a block's own span

Stamps = dict[str, str | bool | int | float]


def inherited(context: Context | None = None) -> Stamps:
    """The stamps of a run that began in another process, if its baggage and its trace have both come along."""
    carried = baggage.get_all(context)
    run_id, agent = carried.get(RUN_ID), carried.get(AGENT)
    if run_id and agent and trace.get_current_span(context).get_span_context().is_valid:
        return {RUN_ID: str(run_id), AGENT: str(agent)}
    return {}
