"""Numbers as findings write them."""

from math import floor, log10


def amount(value: float, unit: str) -> str:
    """Such as "$1.20", "$0.0042" or "12,000 tokens"."""
    if unit == "usd":
        return f"${value:,.2f}" if value >= 0.1 or not value else f"${value:.{2 - floor(log10(value))}f}".rstrip("0")
    return f"{value:,.0f} {unit}" if value >= 100 or value == int(value) else f"{value:.1f} {unit}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
