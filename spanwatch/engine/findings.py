"""Takes a detector's finding through policy to a record and, for a live run, a signal."""

from xxhash import xxh3_128_hexdigest

from spanwatch.control.fuse import Fuse
from spanwatch.control.orders import SIGNAL_SECONDS
from spanwatch.control.policy import SEVERITY, decide
from spanwatch.detectors.finding import STRENGTH, Action, Finding
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine.context import Context
from spanwatch.engine.run import Kill, RunState
from spanwatch.engine.stage import Output
from spanwatch.records import Command, FindingRecord, Receipt, Signal
from spanwatch.spans.step import Step

SUBJECTS_A_RUN = 100
TEXT = 1000
REACTION_SECONDS = 1.0
IGNORED_AFTER_CALLS = 3


def finding_id(*parts: str) -> str:
    return xxh3_128_hexdigest("\0".join(parts).encode())


def found(
    id: str, plugin: Plugin, finding: Finding, action: Action, agent: str, time: float, run: RunState | None
) -> FindingRecord:
    record = FindingRecord(
        id=id,
        detector=plugin.name,
        scope="run" if run else "fleet",
        action=action,
        agent=agent,
        trace_id=None,
        span_id=None,
        summary=finding.summary[:TEXT],
        time=time,
        subject=finding.subject[:TEXT],
        severity=finding.severity or SEVERITY[action],
        advice=finding.advice[:TEXT],
        tool=finding.tool[:TEXT],
        evidence={
            key[:100]: value[:TEXT] if isinstance(value, str) else value
            for key, value in list(finding.evidence.items())[:32]
        },
        span_ids=[span_id[:16] for span_id in finding.span_ids[-32:]],
        resolved=finding.resolved and not run,
    )
    return _about(record, run) if run else record


def _about(record: FindingRecord, run: RunState) -> FindingRecord:
    record.trace_id, record.run_id, record.span_id = run.trace_id, run.run_id, run.span_id
    record.dimensions, record.cost_usd, record.tokens = run.dimensions, run.totals.cost_usd, run.totals.tokens
    return record


class RunFindings:
    def __init__(self, context: Context, output: Output) -> None:
        self._context = context
        self._output = output

    def report(self, run: RunState, plugin: Plugin, returned: object) -> None:
        finding = plugin.checked(returned)
        if finding is None:
            return
        action = decide(self._context.settings.policy, plugin, finding, run.agent, run.dimensions)
        key = f"{plugin.name}/{finding.subject[:TEXT]}"
        reported = run.reported = run.reported or {}
        before = reported.get(key)
        is_new = before is None or STRENGTH[action] > STRENGTH[before]
        if not is_new and not (action == before and run.withheld and key in run.withheld):
            return
        if before is None and sum(known.startswith(f"{plugin.name}/") for known in reported) >= SUBJECTS_A_RUN:
            self._context.limits_hit["subjects_per_run"] += 1
            return
        reported[key] = action
        if plugin.cls.escalates:
            for skipped in list(STRENGTH)[STRENGTH[before or "record"] + 1 : STRENGTH[action]]:
                identity = finding_id(run.key, key, skipped)
                self._output.records.append(found(identity, plugin, finding, skipped, run.agent, run.now, run))
        record = found(finding_id(run.key, key, action), plugin, finding, action, run.agent, run.now, run)
        orders = self._context.orders
        if orders is None or run.kill or (action != "steer" and action != "kill"):
            if is_new:
                self._output.records.append(record)
            return
        fused = action == "kill" and plugin.cls.fused and self._context.fused
        record.withheld = orders.withheld(run, fused and bool(run.published(Fuse)))
        # The detector says it again if the run stays stuck, and by then the signal may be free to go.
        run.withheld = [other for other in run.withheld or () if other != key] + [key] * bool(record.withheld)
        if is_new or not record.withheld:
            self._output.records.append(record)
        if not record.withheld:
            self._signal(record, run, hint=finding.hint[:TEXT])
        if fused:
            self.tell_fuse(run, killed=True)

    def tell_fuse(self, run: RunState, killed: bool) -> None:
        if not run.fuse_told:
            run.fuse_told = True
            run.report(Fuse, "", killed)

    def obey(self, order: Command, run: RunState | None) -> None:
        """Kill on an operator's order. A trace may be killed before any of its spans has come."""
        record = FindingRecord(
            id=finding_id(run.key if run and not order.trace_id else order.run_id, order.id),
            detector="operator",
            scope="run",
            action="kill",
            agent=run.agent if run else "",
            trace_id=order.trace_id,
            span_id=None,
            summary=order.reason,
            time=max(order.time, run.now) if run else order.time,
            run_id=order.run_id,
            severity="critical",
            evidence={"author": order.author},
        )
        if run:
            _about(record, run)
            run.reported = (run.reported or {}) | {"operator/": "kill"}
        self._output.records.append(record)
        self._signal(record, run, author=order.author, run_id=order.run_id if order.trace_id else None)

    def _signal(
        self, record: FindingRecord, run: RunState | None, hint: str = "", author: str = "", run_id: str | None = None
    ) -> None:
        assert self._context.orders
        now = self._context.orders.clock()
        self._output.records.append(
            Signal(
                id=record.id,
                action="kill" if record.action == "kill" else "steer",
                trace_id=record.trace_id or "",
                run_id=record.run_id if run_id is None else run_id,
                detector=record.detector,
                reason=record.summary,
                expires=now + SIGNAL_SECONDS,
                agent=record.agent,
                time=now,
                hint=hint,
                author=author,
            )
        )
        if run and record.action == "kill":
            run.kill = Kill(record.id, now, run.end)

    def call_after_kill(self, run: RunState, kill: Kill, step: Step) -> None:
        """Calls that began well after the signal, on both clocks, show that the agent ignores it."""
        if step.killed or step.arrival < kill.time + REACTION_SECONDS:
            kill.run_end = max(kill.run_end, step.end)
        elif step.start > kill.run_end:
            kill.later_calls += 1
            if kill.later_calls == IGNORED_AFTER_CALLS:
                receipt = Receipt(signal_id=kill.signal_id, trace_id=run.trace_id, status="ignored", time=step.arrival)
                self._output.records.append(receipt)
