"""Numbers as findings, alerts, pages and reports write them. Unknown is always a dash."""

from datetime import UTC, datetime
from math import floor, log10

UNKNOWN = "\N{EN DASH}"


def money(usd: float | None) -> str:
    """Such as $1,204.50, $0.42 or $0.00425."""
    if usd is None:
        return UNKNOWN
    if usd >= 0.1 or usd < 1e-9:
        return f"${usd:,.2f}"
    # Small sums keep three digits that count.
    return f"${usd:.{2 - floor(log10(usd))}f}".rstrip("0").ljust(len("$0.00"), "0")


def cost(usd: float | None, left_out: int) -> str:
    """A sum that leaves out some calls is only a lower bound.

    >>> cost(1.5, 0), cost(1.5, 2)
    ('$1.50', '≥$1.50')
    """
    return f"≥{money(usd)}" if left_out and usd is not None else money(usd)


def money_change(usd: float) -> str:
    if not usd:
        return money(0)
    return ("+" if usd > 0 else "-") + money(abs(usd))


def number(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def short(value: float | None) -> str:
    """Such as 950, 12.4k or 3.1M."""
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if value and value >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return number(value)


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<0.1%" if 0 < share < 0.0005 else f"{100 * share:.1f}%".replace(".0%", "%")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    for unit, size, least in (("d", 86400, 2), ("h", 3600, 1.5), ("min", 60, 1.5), ("s", 1, 0.9995)):
        if seconds >= size * least:
            return f"{seconds / size:.{0 if seconds >= size * 9.95 else 1}f} {unit}"
    return f"{1000 * seconds:.{0 if seconds >= 0.001 else 1}f} ms"


def measure(value: float, unit: str) -> str:
    """A figure of a chart, or of the alert that goes with it.

    >>> measure(0.125, "share"), measure(4400, "count"), measure(6.25, "count"), measure(0.8, "score")
    ('12.5%', '4,400', '6.25', '0.8')
    """
    if write := {"share": percent, "usd": money, "seconds": duration}.get(unit):
        return write(value)
    return number(value) if abs(value) >= 100 else f"{value:.3g}"


def utc(time: float) -> str:
    return datetime.fromtimestamp(min(max(time, 0), 2.5e11), UTC).strftime("%Y-%m-%d %H:%M:%S")
