"""The rule for when one call repeats another."""

from spanwatch.protocol.step import Content, Step


def same_call(one: Step, other: Step) -> bool:
    """Whether two steps ask the same tool for the same thing. Arguments that are absent or cut equal nothing."""
    given, again = one.arguments, other.arguments
    if one.name != other.name or given is None or again is None or given.cut or again.cut:
        return False
    return given.exact == again.exact or essence(given) == essence(again)


def call_fingerprint(arguments: Content | None, result: Content) -> int:
    """Equal when a tool gives the same result for the same arguments. 0 if that is unknown, or if it is polled."""
    if arguments is None or arguments.cut or arguments.pending or result.pending:
        return 0
    return (3 * essence(arguments) + result.exact) & 0xFFFF_FFFF


def essence(arguments: Content) -> int:
    """Equal for the same arguments, whatever their description or attempt counter says."""
    return arguments.gist or arguments.exact


def result_essence(result: Content) -> int:
    """Equal for results that differ only in what is ignored. A stored step may have no gist."""
    return result.gist or result.masked
