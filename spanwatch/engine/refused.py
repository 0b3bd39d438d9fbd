"""Records a run that its agent refused to start. That has happened already, so no policy or safeguard has a say."""

from spanwatch.control.records import FindingRecord
from spanwatch.engine.reports import about
from spanwatch.engine.run import RunState
from spanwatch.engine.signalling import Signalling
from spanwatch.engine.stage import Output
from spanwatch.protocol.refusals import BUDGET, OPERATOR, signal_id


def record_refusal(run: RunState, cause: str, reason: str, output: Output, signalling: Signalling | None) -> None:
    detector, _, source = cause.partition("/")  # the source is a budget's name or an order's id
    key = f"{detector}/refused"
    if detector not in (BUDGET, OPERATOR) or key in (run.reported or ()):
        return
    run.reported = (run.reported or {}) | {key: "kill"}
    # It shows as a run although it made no call, but tells baselines and the fuse nothing about its agent.
    run.real = run.learned = run.judged = True
    finding = FindingRecord(
        id=signal_id(run.trace_id, run.run_id),
        detector=detector,
        scope="run",
        action="kill",
        agent=run.agent,
        trace_id=None,
        span_id=None,
        summary=reason,
        time=run.now,
        subject=source if detector == BUDGET else "",  # so that it joins the incident of its budget
        severity="critical",
        evidence={"refused": True},
    )
    output.records.append(about(finding, run))
    if signalling:
        signalling.refused(finding, run, order_id=source)
