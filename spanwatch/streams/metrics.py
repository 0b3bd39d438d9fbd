"""Prometheus metrics of intake and the engine. Labels are bounded, and never name a run or a user."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, Metric, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from spanwatch.control.records import FindingRecord, Signal
from spanwatch.detectors.plugin import faults
from spanwatch.detectors.run import Summary
from spanwatch.engine.context import Context
from spanwatch.engine.stage import Output

disable_created_metrics()  # type: ignore[no-untyped-call]

OTHER = "(other)"
LIMITS = (
    *("request_bytes", "pending_bytes", "pending_spans", "spans_per_run", "open_runs"),
    *("closed_spans", "names", "listeners", "subjects_per_run", "journal_bytes", "waiting_logs"),
)
SECONDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)
QUICK_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0)
DOLLARS = (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)

SPANS = Counter("spanwatch_spans", "Spans taken in.", ["source"])
LOG_RECORDS = Counter("spanwatch_log_records", "OTLP log records, by whether they were read or dropped.", ["outcome"])
DROPPED_METRICS = Counter("spanwatch_dropped_metric_requests", "OTLP requests with metrics, which are not read.")
DEAD_LETTERS = Counter("spanwatch_dead_letters", "Requests, records and spans that were set aside.", ["source"])
FINDINGS = Counter("spanwatch_findings", "Findings.", ["agent", "detector", "action"])
SIGNALS = Counter("spanwatch_signals", "Signals issued.", ["agent", "detector", "action"])
WITHHELD = Counter("spanwatch_signals_withheld", "Signals that did not go out.", ["agent", "reason"])
RELOADS = Counter("spanwatch_settings_reloads", "Changes of the settings file.", ["outcome"])
CHECKPOINTS = Histogram("spanwatch_checkpoint_seconds", "Time to make state durable.", buckets=QUICK_SECONDS)
LAG = Gauge("spanwatch_lag_records", "Kafka records or journal entries that this server has yet to process.", ["stage"])
LAG_SECONDS = Gauge("spanwatch_lag_seconds", "How far behind the input is being read.")


class Bounded(dict[str, str]):
    """The first names stand for themselves, and the rest share one label."""

    def __init__(self, most: int) -> None:
        self._most = most

    def __missing__(self, name: str) -> str:
        if len(self) >= self._most:
            return OTHER
        self[name] = name
        return name


_agents, _names = Bounded(100), Bounded(500)
Labels = tuple[str, ...]


class PlainCounter(defaultdict[Labels, float]):
    """A counter in a plain dict. The client's own take a lock and about 2 µs, too much for each call of each run."""

    def __init__(self, name: str, help: str, *labels: str) -> None:
        super().__init__(float)
        self.name, self.help, self.labels = name, help, labels

    def family(self) -> Metric:
        family = CounterMetricFamily(self.name, self.help, labels=self.labels)
        for labels, value in self.items():
            family.add_metric(labels, value)
        return family


class PlainHistogram:
    """A histogram of the same kind."""

    def __init__(self, name: str, help: str, bounds: tuple[float, ...], *labels: str) -> None:
        self.name, self.help, self.bounds, self.labels = name, help, bounds, labels
        self._rows: defaultdict[Labels, list[float]] = defaultdict(lambda: [0.0] * (len(bounds) + 2))

    def add(self, labels: Labels, value: float) -> None:
        row = self._rows[labels]
        row[bisect_left(self.bounds, value)] += 1
        row[-1] += value

    def family(self) -> Metric:
        family = HistogramMetricFamily(self.name, self.help, labels=self.labels)
        for labels, (*counts, total) in self._rows.items():
            family.add_metric(
                labels, list(zip([*map(str, self.bounds), "+Inf"], accumulate(counts), strict=True)), total
            )
        return family


REQUESTS = PlainCounter("spanwatch_requests", "OTLP requests, by how they ended.", "source", "outcome")
RUNS = PlainCounter("spanwatch_runs", "Runs that closed: finished, failed, killed or idle.", "agent", "outcome")
TOKENS = PlainCounter("spanwatch_tokens", "Tokens; input includes cached_input.", "agent", "model", "type")
COST = PlainCounter("spanwatch_cost_usd", "Spend, by model or paid tool.", "agent", "name")
UNPRICED = PlainCounter("spanwatch_unpriced_calls", "Calls to models that have no price.", "agent", "model")
MODEL_CALLS = PlainCounter(
    "spanwatch_model_calls", "Model calls: ok, failed or truncated.", "agent", "model", "outcome"
)
TOOL_CALLS = PlainCounter(
    "spanwatch_tool_calls", "Tool and retrieval calls: ok, failed or empty.", "agent", "tool", "outcome"
)
CALL_TIME = PlainHistogram("spanwatch_call_seconds", "Duration of calls.", SECONDS, "kind", "name")
FIRST_TOKEN = PlainHistogram("spanwatch_first_token_seconds", "Time to a model's first token.", SECONDS, "model")
RUN_TIME = PlainHistogram("spanwatch_run_seconds", "Duration of runs.", SECONDS, "agent")
RUN_COST = PlainHistogram("spanwatch_run_cost_usd", "Cost of runs.", DOLLARS, "agent")
_SERIES = 5000  # of agent and name together
_pairs: set[Labels] = set()


def count(output: Output) -> None:
    """A run is counted when it closes: only then can no total fall."""
    for run in output.closed:
        _count_run(*run)
    for record in output.records:
        if isinstance(record, FindingRecord) and not record.resolved:
            FINDINGS.labels(_agents[record.agent], record.detector, record.action).inc()
            if record.withheld:
                WITHHELD.labels(_agents[record.agent], record.withheld).inc()
        elif isinstance(record, Signal):
            SIGNALS.labels(_agents[record.agent], record.detector, record.action).inc()


def _count_run(run: Summary, after: float) -> None:
    agent = _agents[run.agent]
    if not after:
        RUNS[agent, "killed" if run.killed else "failed" if run.failed else run.status] += 1
        RUN_TIME.add((agent,), run.end - run.start)
        if run.totals.cost_usd is not None:
            RUN_COST.add((agent,), run.totals.cost_usd)
    for call in run.calls:
        if after and call.end <= after:
            continue
        name = _names[call.name]
        if (agent, name) not in _pairs:
            name = name if len(_pairs) < _SERIES else OTHER
            _pairs.add((agent, name))
        is_model = call.kind == "model" or call.kind == "embedding"
        calls, flawed, flaw = (
            (MODEL_CALLS, call.truncated, "truncated") if is_model else (TOOL_CALLS, call.empty, "empty")
        )
        calls[agent, name, "ok"] += max(0, call.count - call.failed - flawed)
        calls[agent, name, "failed"] += call.failed
        calls[agent, name, flaw] += flawed
        if call.count == 1:
            CALL_TIME.add((call.kind, name), call.end - call.start)
        if call.cost_usd is not None:
            COST[agent, name] += call.cost_usd
        if call.input_tokens or call.output_tokens:
            TOKENS[agent, name, "input"] += call.input_tokens
            TOKENS[agent, name, "cached_input"] += call.cached_input_tokens
            TOKENS[agent, name, "output"] += call.output_tokens
            UNPRICED[agent, name] += call.count * (call.cost_usd is None)
            if call.first_token_seconds is not None:
                FIRST_TOKEN.add((name,), call.first_token_seconds)


class _Engine(Collector):
    def __init__(self, context: Context, gauges: Callable[[], Iterable[tuple[str, str, float]]]) -> None:
        self._context, self._gauges = context, gauges

    def collect(self) -> Iterator[Metric]:
        context = self._context
        yield REQUESTS.family()
        for kept in (RUNS, TOKENS, COST, UNPRICED, MODEL_CALLS, TOOL_CALLS, CALL_TIME, FIRST_TOKEN, RUN_TIME, RUN_COST):
            yield kept.family()
        for name, help, value in self._gauges():
            yield GaugeMetricFamily(name, help, value)
        yield CounterMetricFamily("spanwatch_duplicate_spans", "Spans that came again.", context.duplicates)
        limits = PlainCounter("spanwatch_limit_hits", "Times that a limit was reached.", "limit")
        limits |= {(limit,): context.limits_hit[limit] for limit in LIMITS}
        yield limits.family()
        broken = PlainCounter(
            "spanwatch_detector_faults", "A detector raised (error) or lost state (state).", "detector", "kind"
        )
        broken |= {(p.name, kind): faults[p.name, kind] for p in context.plugins for kind in ("error", "state")}
        yield broken.family()
        off = GaugeMetricFamily("spanwatch_detector_switched_off", "1 if too slow, or hung.", labels=["detector"])
        for name in dict.fromkeys(plugin.name for plugin in context.plugins):
            off.add_metric([name], any(plugin.switched_off for plugin in context.plugins if plugin.name == name))
        yield off


def expose(context: Context, gauges: Callable[[], Iterable[tuple[str, str, float]]]) -> None:
    """`gauges` gives the name, help and value of each of the host's own."""
    REGISTRY.register(_Engine(context, gauges))
    for outcome in ("ok", "failed"):
        RELOADS.labels(outcome)
    for source in ("stream", "http", "grpc", "kafka"):
        SPANS.labels(source)
        DEAD_LETTERS.labels(source)
