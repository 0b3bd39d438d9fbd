"""Results, printed as Markdown a row at a time, since a row can take a minute."""


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n### {title}\n")
        self.row(*columns)
        print("|---" * len(columns) + "|")

    def row(self, *cells: str) -> None:
        print("| " + " | ".join(cells) + " |", flush=True)


def cost(seconds: float) -> tuple[str, str]:
    """The cells under COST, from the CPU seconds of one span."""
    return f"{seconds * 1e6:,.1f}", f"{1 / seconds:,.0f}"


COST = ("µs a span", "spans a CPU-second")


def at_most(value: float, limit: float, unit: str = "") -> str:
    return f"at most {limit:g}{unit}: {'met' if value <= limit else '**missed**'}"


def at_least(value: float, limit: float, unit: str = "") -> str:
    return f"at least {limit:g}{unit}: {'met' if value >= limit else '**missed**'}"
