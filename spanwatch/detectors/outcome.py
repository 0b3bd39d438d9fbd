"""Whether a run went well."""

from spanwatch.detectors.run import Run, Summary

_BAD_OUTCOMES = frozenset(
    {"fail", "failed", "failure", "error", "false", "0", "no", "bad", "wrong", "incorrect", "unresolved", "timeout"}
    | {"unsuccessful", "abandoned", "aborted", "killed", "失败", "失敗", "错误", "錯誤", "超时", "未解决", "未完成"}
)


def is_bad_outcome(outcome: str) -> bool:
    return outcome.lower() in _BAD_OUTCOMES


def failed(run: Run | Summary) -> bool:
    """Its root span failed, or its agent recorded a bad outcome."""
    return run.failed or is_bad_outcome(run.dimensions.get("outcome", ""))


def went_badly(run: Run | Summary) -> bool:
    """A closed run failed, or else it ended unfinished and its agent recorded no outcome to say otherwise."""
    return failed(run) or ("outcome" not in run.dimensions and "unfinished" in run.actions)


def succeeded(run: Summary) -> bool:
    return not (run.killed or went_badly(run))
