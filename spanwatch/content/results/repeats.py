"""The rule for when one call repeats another."""

from spanwatch.protocol.step import Content, Step


def same_call(one: Step, other: Step) -> bool:
    """Whether two steps ask the same tool for the same thing."""
    return one.name == other.name and same_arguments(one.arguments, other.arguments)


def same_arguments(one: Content | None, other: Content | None) -> bool:
    """Arguments that are absent or cut are unknown, so they equal nothing."""
    if one is None or other is None or one.cut or other.cut:
        return False
    return one.exact == other.exact or essence(one) == essence(other)


def call_fingerprint(arguments: Content | None, result: Content) -> int:
    """Equal when a tool gives the same result for the same arguments. 0 if that is unknown, or if it is polled."""
    if arguments is None or arguments.cut or arguments.pending or result.pending:
        return 0
    return (3 * essence(arguments) + result.exact) & 0xFFFF_FFFF


def essence(arguments: Content) -> int:
    """Equal for the same arguments, whatever their description or attempt counter says."""
    return arguments.gist or arguments.exact


def result_essence(result: Content) -> int:
    """Equal for results that differ only in what is ignored. An agent library that sends no gist ignores less."""
    return result.gist or result.masked
