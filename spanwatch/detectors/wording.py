"""Numbers as findings write them."""

from spanwatch.common.figures import money


def amount(value: float, unit: str) -> str:
    """Such as "$1.20", "$0.0042" or "12,000 tokens"."""
    if unit == "usd":
        return money(value)
    if value == 1:
        return f"1 {unit.removesuffix('s')}"
    return f"{value:,.0f} {unit}" if value >= 100 or value == int(value) else f"{value:.1f} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
