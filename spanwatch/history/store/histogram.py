"""Histograms that add and subtract exactly.

A histogram is one big integer with a 40-bit counter for each bucket, so merging two is `+`. Buckets are 8% wide,
which puts any percentile within 4% of the truth.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate

Histogram = int

GROWTH = 1.08
_BYTES = 5
_BOUNDS = [0.0] + [1e-6 * GROWTH**power for power in range(360)]  # up to a million


def of(values: Iterable[float]) -> Histogram:
    ordered = sorted(values)
    histogram = done = 0
    while done < len(ordered):  # by the bucket, not by the value
        bucket = bisect_left(_BOUNDS, ordered[done])
        upto = bisect_right(ordered, _BOUNDS[bucket], done + 1) if bucket < len(_BOUNDS) else len(ordered)
        histogram += upto - done << 8 * _BYTES * bucket
        done = upto
    return histogram


def pack(histogram: Histogram) -> bytes | None:
    """Two bytes count the empty bytes at the low end, which are most of it."""
    if not histogram:
        return None
    skipped = ((histogram & -histogram).bit_length() - 1) // 8
    rest = histogram >> 8 * skipped
    return skipped.to_bytes(2) + rest.to_bytes(rest.bit_length() // 8 + 1, signed=True)


def unpack(packed: bytes | None) -> Histogram:
    return int.from_bytes(packed[2:], signed=True) << 8 * int.from_bytes(packed[:2]) if packed else 0


def merge(first: bytes | None, second: bytes | None) -> bytes | None:
    return pack(unpack(first) + unpack(second))


def percentiles(histogram: Histogram, *shares: float) -> list[float] | None:
    """The value at each share, by nearest rank, or None if nothing was counted."""
    if histogram <= 0:
        return None
    raw = histogram.to_bytes(histogram.bit_length() // 8 + 1, "little")
    first = (len(raw) - len(raw.lstrip(b"\0"))) // _BYTES
    below = list(
        accumulate(int.from_bytes(raw[at : at + _BYTES], "little") for at in range(first * _BYTES, len(raw), _BYTES))
    )
    buckets = [first + bisect_left(below, share * below[-1] - 1e-9) for share in shares]
    return [_BOUNDS[min(bucket, len(_BOUNDS) - 1)] / GROWTH**0.5 for bucket in buckets]
