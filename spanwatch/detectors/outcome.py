"""Whether a run went well."""

from spanwatch.detectors.run import Run, Summary

_BAD_OUTCOMES = frozenset(
    {"fail", "failed", "failure", "error", "false", "0", "no", "bad", "wrong", "incorrect", "unresolved", "timeout"}
    | {"unsuccessful", "abandoned", "aborted", "killed", "失败", "失敗", "错误", "錯誤", "超时", "未解决", "未完成"}
)


def failed(run: Run | Summary) -> bool:
    """Its root span failed, or its agent recorded a bad outcome."""
    return run.failed or run.dimensions.get("outcome", "").lower() in _BAD_OUTCOMES


def succeeded(run: Summary) -> bool:
    return not (run.killed or failed(run))
