"""Whether a run went well."""

from spanwatch.detectors.run import Summary

_BAD_OUTCOMES = frozenset(
    {"fail", "failed", "failure", "error", "false", "0", "no", "bad", "wrong", "incorrect", "unresolved", "timeout"}
    | {"unsuccessful", "abandoned", "aborted", "killed"}
)


def failed(run: Summary) -> bool:
    """Its root span failed, or its agent recorded a bad outcome."""
    return run.failed or run.dimensions.get("outcome", "").lower() in _BAD_OUTCOMES


def succeeded(run: Summary) -> bool:
    return not (run.killed or failed(run))
