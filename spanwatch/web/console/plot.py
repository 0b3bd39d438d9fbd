"""Lays out a finding's chart. Places are shares of the plot, so that it fits any width and its text keeps its size."""

from math import ceil, floor, isfinite, log10
from typing import NamedTuple

from spanwatch.detectors.finding import Chart

_STEPS = 4  # of the vertical axis, at most
_MARGIN = 0.02  # of the width, so that the first and the last point are whole
_LARGEST = 1e30


class Dot(NamedTuple):
    x: float
    y: float  # from the top
    time: float
    value: float
    unusual: bool  # it lies outside the usual range, and after the change


class Plot(NamedTuple):
    ticks: list[float]  # evenly spaced, the highest first
    dots: list[Dot]
    usual_top: float
    usual_bottom: float
    change: float
    start: float
    end: float


def plot(chart: Chart) -> Plot | None:
    """None if it has nothing that can be drawn, as a custom detector's may."""
    points = sorted(point for point in chart.points if _are_drawable(*point))
    if not (points and _are_drawable(chart.low, chart.high, chart.changed_at)):
        return None
    values = [0.0, chart.low, chart.high, *(value for _, value in points)]
    ticks = _ticks(min(values), max(values))
    start, end = min(points[0][0], chart.changed_at), max(points[-1][0], chart.changed_at)

    def x(time: float) -> float:
        return _MARGIN + (1 - 2 * _MARGIN) * ((time - start) / (end - start) if end > start else 0.5)

    def y(value: float) -> float:
        return (ticks[0] - value) / (ticks[0] - ticks[-1])

    dots = [
        Dot(x(time), y(value), time, value, time >= chart.changed_at and not chart.low <= value <= chart.high)
        for time, value in points
    ]
    return Plot(ticks, dots, y(chart.high), y(chart.low), x(chart.changed_at), start, end)


def ceiling(value: float) -> float:
    """A round number for the top of a chart of columns."""
    return _ticks(0, value)[0]


def _are_drawable(*numbers: float) -> bool:
    return all(isfinite(number) and abs(number) < _LARGEST for number in numbers)


def _ticks(lowest: float, highest: float) -> list[float]:
    """Round numbers that span the two.

    >>> _ticks(0, 17), _ticks(-1, 2.5)
    ([20.0, 15.0, 10.0, 5.0, 0.0], [3.0, 2.0, 1.0, 0.0, -1.0])
    """
    if highest - lowest < 1 / _LARGEST:
        return [1.0, 0.0]
    least = (highest - lowest) / _STEPS
    step = next(step for factor in (1, 2, 2.5, 5, 10, 20) if (step := factor * 10.0 ** floor(log10(least))) >= least)
    return [step * number for number in range(ceil(highest / step), floor(lowest / step) - 1, -1)]
