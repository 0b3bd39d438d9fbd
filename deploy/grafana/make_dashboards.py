"""Writes the Grafana dashboards in ./dashboards: python deploy/grafana/make_dashboards.py"""

import json
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
AGENT = 'agent=~"$agent"'
WORKER = 'job="spanwatch",instance=~"$instance"'
AT_CLOSE = "Counted when a run closes."


class Lines(NamedTuple):
    query: str
    legend: str = ""


class Panel(NamedTuple):
    title: str
    unit: str
    lines: Lines
    description: str = ""


def rate(metric: str, by: str = "", where: str = AGENT) -> str:
    return f"sum by ({by}) (rate(spanwatch_{metric}{{{where}}}[$__rate_interval]))"


def total(metric: str, where: str = AGENT) -> str:
    """Over the dashboard's time range."""
    return f"sum(increase(spanwatch_{metric}{{{where}}}[$__range]))"


def share(metric: str, part: str, by: str) -> str:
    """Zero, not a gap, for what has traffic and has never had the part."""
    whole = rate(metric, by)
    return f"({rate(metric, by, f'{AGENT},{part}')} or 0 * {whole}) / ({whole} > 0)"


def quantile(level: float, metric: str, by: str, where: str = AGENT) -> str:
    return f"histogram_quantile({level}, {rate(f'{metric}_bucket', f'le, {by}', where)})"


def each(label: str, query: str) -> Lines:
    """A line for each value of the label, or of each of several."""
    return Lines(query, " ".join("{{" + name + "}}" for name in label.split(", ")))


def rates(metric: str, by: str, where: str = AGENT, seconds: int = 1) -> Lines:
    return each(by, f"{seconds} * " * (seconds > 1) + rate(metric, by, where))


def shares(metric: str, part: str, by: str) -> Lines:
    return each(by, f"topk(10, {share(metric, part, by)})")


def p95(metric: str, by: str, where: str = AGENT) -> Lines:
    return each(by, f"topk(10, {quantile(0.95, metric, by, where)} >= 0)")


def gauges(metric: str, by: str = "instance") -> Lines:
    return each(by, f"max by ({by}) ({metric}{{{WORKER}}})")


def tile(title: str, unit: str, query: str, description: str = "") -> Panel:
    return Panel(title, unit, Lines(query), description)


def or_zero(query: str) -> str:
    """For a series that exists only once the thing has happened, or only on Kafka."""
    return f"{query} or vector(0)"


KILLS = f'{AGENT},action="kill"'
SPEND_AN_HOUR = f"3600 * {rate('cost_usd_total')}"
CACHED, INPUT = (f'{AGENT},type="{kind}"' for kind in ("cached_input", "input"))
FINISHED = f'{AGENT},outcome="finished"'

# Each dashboard: its title, its variable, its tiles and its graphs.
DASHBOARDS: dict[str, tuple[str, str, list[Panel], list[Panel]]] = {
    "live": (
        "Live",
        "agent",
        [
            tile("Open runs, all agents", "short", "sum(spanwatch_open_runs)"),
            tile("Open incidents, all agents", "short", "sum(spanwatch_incidents_open)"),
            tile("Runs stopped", "short", or_zero(total("runs_total", f'{AGENT},outcome="killed"'))),
            tile("Spend an hour", "currencyUSD", SPEND_AN_HOUR, AT_CLOSE),
        ],
        [
            Panel("Runs a minute, by agent", "short", rates("runs_total", "agent", seconds=60), AT_CLOSE),
            Panel("Runs a minute, by outcome", "short", rates("runs_total", "outcome", seconds=60), AT_CLOSE),
            Panel("Findings a minute", "short", rates("findings_total", "detector, action", seconds=60)),
            Panel("Kill signals a minute", "short", rates("signals_total", "agent, detector", KILLS, 60)),
            Panel(
                "Signals withheld a minute",
                "short",
                each("reason", or_zero(f"60 * {rate('signals_withheld_total', 'reason')}")),
                "By shadow mode, the fuse, a pause or a spare, or because the run was long over.",
            ),
            Panel("Run time, P95", "s", p95("run_seconds", "agent")),
        ],
    ),
    "quality": (
        "Quality",
        "agent",
        [
            tile("Runs that finished", "percentunit", share("runs_total", 'outcome="finished"', "")),
            tile("Tool calls that failed", "percentunit", share("tool_calls_total", 'outcome="failed"', "")),
            tile("Tool calls that were empty", "percentunit", share("tool_calls_total", 'outcome="empty"', "")),
            tile("Model calls cut off", "percentunit", share("model_calls_total", 'outcome="truncated"', "")),
        ],
        [
            Panel(
                "Runs that failed or were killed",
                "percentunit",
                shares("runs_total", 'outcome=~"failed|killed"', "agent"),
            ),
            Panel(
                "Loop findings a minute",
                "short",
                rates("findings_total", "agent, action", f'{AGENT},detector="loop"', 60),
            ),
            Panel("Tool failures", "percentunit", shares("tool_calls_total", 'outcome="failed"', "tool")),
            Panel("Empty results", "percentunit", shares("tool_calls_total", 'outcome="empty"', "tool")),
            Panel("Model failures", "percentunit", shares("model_calls_total", 'outcome="failed"', "model")),
            Panel("Truncated output", "percentunit", shares("model_calls_total", 'outcome="truncated"', "model")),
            Panel("Call time, P95, all agents", "s", p95("call_seconds", "kind, name", "")),
            Panel("Time to first token, P95, all agents", "s", p95("first_token_seconds", "model", "")),
        ],
    ),
    "cost": (
        "Cost",
        "agent",
        [
            tile("Spend", "currencyUSD", total("cost_usd_total"), "An estimate. `spanwatch report` has exact totals."),
            tile(
                "Spend for each finished run",
                "currencyUSD",
                f"{total('cost_usd_total')} / {total('runs_total', FINISHED)}",
            ),
            tile(
                "Input from the cache",
                "percentunit",
                f"{total('tokens_total', CACHED)} / {total('tokens_total', INPUT)}",
            ),
            tile("Calls with no price", "short", total("unpriced_calls_total"), "These are missing from the spend."),
        ],
        [
            Panel("Spend an hour, by agent", "currencyUSD", rates("cost_usd_total", "agent", seconds=3600), AT_CLOSE),
            Panel(
                "Spend an hour, by model or tool",
                "currencyUSD",
                rates("cost_usd_total", "name", seconds=3600),
                AT_CLOSE,
            ),
            Panel("Cost of a run, P95", "currencyUSD", p95("run_cost_usd", "agent")),
            Panel("Tokens a second", "short", rates("tokens_total", "type"), "Input includes cached input."),
            Panel(
                "Input from the cache, by model",
                "percentunit",
                each(
                    "model", f"{rate('tokens_total', 'model', CACHED)} / ({rate('tokens_total', 'model', INPUT)} > 0)"
                ),
            ),
            Panel(
                "Warm-up of cost baselines",
                "percentunit",
                each("agent, task_type", f"max by (agent, task_type) (spanwatch_cost_baseline_warmth{{{AGENT}}})"),
                "cost_spike judges runs from 100%.",
            ),
        ],
    ),
    "health": (
        "Service health",
        "instance",
        [
            tile("Workers ready", "short", f"sum(spanwatch_ready{{{WORKER}}})"),
            tile("Lag", "s", f"max(spanwatch_lag_seconds{{{WORKER}}})"),
            tile("Alerts that failed", "short", f"sum(spanwatch_outbox_failed{{{WORKER}}})"),
            tile("Detectors switched off", "short", "sum(max by (detector) (spanwatch_detector_switched_off))"),
        ],
        [
            Panel("Spans a second", "short", rates("spans_total", "source", WORKER)),
            Panel("Requests a second", "short", rates("requests_total", "source, outcome", WORKER)),
            Panel("Lag", "s", gauges("spanwatch_lag_seconds")),
            Panel(
                "Kafka records waiting",
                "short",
                each("stage", or_zero(f"sum by (stage) (spanwatch_lag_records{{{WORKER}}})")),
            ),
            Panel(
                "CPU",
                "percentunit",
                each("instance", f"rate(process_cpu_seconds_total{{{WORKER}}}[$__rate_interval])"),
                "A worker can use one core.",
            ),
            Panel("Memory", "bytes", gauges("process_resident_memory_bytes")),
            Panel("Open runs", "short", gauges("spanwatch_open_runs")),
            Panel("Checkpoint time, P95", "s", p95("checkpoint_seconds", "instance", WORKER)),
            Panel("Deliveries a minute", "short", rates("deliveries_total", "destination, outcome", WORKER, 60)),
            Panel("Oldest waiting alert", "s", gauges("spanwatch_outbox_oldest_seconds", "destination")),
            Panel("Limits reached a minute", "short", rates("limit_hits_total", "limit", WORKER, 60)),
            Panel("Dead letters a minute", "short", rates("dead_letters_total", "source", WORKER, 60)),
            Panel("Detector faults a minute", "short", rates("detector_faults_total", "detector", WORKER, 60)),
            Panel("History file", "bytes", gauges("spanwatch_history_bytes")),
        ],
    ),
}


def dashboard(name: str) -> dict[str, Any]:
    title, variable, tiles, graphs = DASHBOARDS[name]
    places = [("stat", {"x": 6 * n, "y": 0, "w": 6, "h": 4}) for n in range(len(tiles))]
    places += [("timeseries", {"x": 12 * (n % 2), "y": 4 + 8 * (n // 2), "w": 12, "h": 8}) for n in range(len(graphs))]
    values = {"agent": "spanwatch_runs_total", "instance": "spanwatch_ready"}[variable]
    choice = {"name": variable, "type": "query", "datasource": SOURCE, "query": f"label_values({values}, {variable})"}
    choice |= {"refresh": 2, "sort": 1, "multi": True, "includeAll": True, "allValue": ".*"}
    choice["current"] = {"text": "All", "value": "$__all"}
    return {
        "uid": f"spanwatch-{name}",
        "title": f"spanwatch: {title}",
        "tags": ["spanwatch"],
        "schemaVersion": 39,
        "time": {"from": "now-6h" if name == "cost" else "now-1h", "to": "now"},
        "refresh": "30s",
        "graphTooltip": 1,
        "links": [{"type": "dashboards", "tags": ["spanwatch"], "keepTime": True}],
        "templating": {"list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}, choice]},
        "panels": [
            _panel(number, panel, *place)
            for number, (panel, place) in enumerate(zip([*tiles, *graphs], places, strict=True), 1)
        ],
    }


def _panel(number: int, panel: Panel, kind: str, place: dict[str, int]) -> dict[str, Any]:
    is_tile, (query, legend) = kind == "stat", panel.lines
    style: dict[str, Any] = {"unit": panel.unit, "min": 0}
    if is_tile:
        # Without a fixed colour Grafana turns any figure above 80 red.
        style["color"] = {"mode": "fixed", "fixedColor": "text"}
        style |= {"decimals": 0} if panel.unit == "short" else {}
    return {
        "id": number,
        "type": kind,
        "title": panel.title,
        "description": panel.description,
        "datasource": SOURCE,
        "gridPos": place,
        "fieldConfig": {"defaults": style, "overrides": []},
        "targets": [{"refId": "A", "expr": query, "legendFormat": legend, "instant": is_tile, "range": not is_tile}],
    }


def text(name: str) -> str:
    return json.dumps(dashboard(name), indent=1) + "\n"


if __name__ == "__main__":
    for each_name in DASHBOARDS:
        (FOLDER / f"{each_name}.json").write_text(text(each_name))
