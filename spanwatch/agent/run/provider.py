"""Joins the user's tracer provider, or makes one."""

import os
import threading
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

from spanwatch.agent.run.run import current_run, inherited
from spanwatch.agent.run.tracker import Tracker
from spanwatch.protocol.stamps import AGENT

_joining = threading.Lock()


def global_provider(service: str | None) -> trace.TracerProvider:
    """The global provider, which is made now if there is none."""
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        # Instrumentors that flatten a long history push a model call's usage out of the usual 128 attributes.
        limited = {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT"} & os.environ.keys()
        limits = SpanLimits(max_span_attributes=None if limited else 4096)
        resource = Resource.create({"service.name": service} if service else {})
        trace.set_tracer_provider(TracerProvider(resource=resource, span_limits=limits))
    return trace.get_tracer_provider()


def join(provider: Any) -> Tracker:
    """The provider's tracker, which is added to it the first time."""
    if not hasattr(provider, "add_span_processor"):
        raise ValueError(f"spanwatch needs the OpenTelemetry SDK's TracerProvider, not a {type(provider).__name__}")
    with _joining:
        tracker: Tracker | None = vars(provider).get("_spanwatch_tracker")  # not every provider is hashable
        if tracker is None:
            tracker = provider._spanwatch_tracker = Tracker()
            provider.add_span_processor(tracker)
            # Each tracer keeps the sampler that its provider had when the tracer was made.
            for holder in (provider, *getattr(provider, "_tracers", {}).values()):
                if isinstance(getattr(holder, "sampler", None), Sampler):
                    holder.sampler = RecordRuns(holder.sampler)
        return tracker


class RecordRuns(Sampler):
    """Records the spans of a run that the user's sampler drops. They stay unsampled, so other exporters skip them."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def should_sample(
        self,
        parent_context: Context | None,
        trace_id: int,
        name: str,
        kind: trace.SpanKind | None = None,
        attributes: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> SamplingResult:
        result = self._sampler.should_sample(parent_context, trace_id, name, kind, attributes, *args, **kwargs)
        if result.decision is Decision.DROP:
            parent = getattr(trace.get_current_span(parent_context), "attributes", None)
            if AGENT in (attributes or ()) or AGENT in (parent or ()) or current_run() or inherited(parent_context):
                return SamplingResult(Decision.RECORD_ONLY, attributes, result.trace_state)
        return result

    def get_description(self) -> str:
        return self._sampler.get_description()
