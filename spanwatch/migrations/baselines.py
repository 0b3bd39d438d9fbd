"""Up to 0.2.0, four fleet detectors each kept what is usual in a form of their own."""

from collections.abc import Callable
from math import inf
from typing import Any

import msgspec
from msgspec import Raw

from spanwatch.detectors.base import DAY
from spanwatch.detectors.trends.monitor import Monitor
from spanwatch.detectors.trends.samples import Tally
from spanwatch.detectors.trends.trend import Trend, Wander
from spanwatch.engine.fleet import SavedInstance

Fields = dict[str, Any]

_decode = msgspec.msgpack.Decoder(SavedInstance).decode
_encode = msgspec.msgpack.Encoder().encode


def _monitor(sign: str, time: float, samples: float, mean: float, variance: float) -> Monitor:
    """An alarm that was firing is not carried over. If its trouble lasts, the next samples find it again."""
    total, squares = samples * mean, samples * (variance + mean**2)
    block = Tally(time - DAY, round(samples), total, samples, total, squares, samples * (time - DAY / 2))
    return Monitor(block.samples, {sign: Trend([block], Wander(0.0))})


def _rate(sign: str, old: Fields, time: float) -> Fields:
    _, samples, hits, repeats, _ = old["rate"]
    share = hits / samples if samples else 0.0
    monitor = _monitor(sign, time, samples, share, share * (1 - share))
    return {"monitor": monitor, "failures": round(hits), "repeats": round(repeats)}


def _failures(old: Fields, time: float) -> Fields:
    """The time that the upgrade takes forgives no failure."""
    return _rate("failures", old, time) | {"excess": old["excess"][0], "counted_at": inf}


def _scores(old: Fields, time: float) -> Fields:
    return {"monitor": _monitor("score", time, old.get("runs", 0), old.get("mean", 0.0), old.get("variance", 0.0))}


def _caching(old: Fields, time: float) -> Fields:
    runs, share, cold, *_ = old["fall"][1] if old.get("fall") else old["usual"]
    monitor = _monitor("cold", time, runs, cold, cold * (1 - cold))
    monitor.trends |= _monitor("cached", time, runs, share, 0.0).trends
    return {"monitor": monitor, "runs": runs, "share": share}


_UPGRADES: dict[str, Callable[[Fields, float], Fields]] = {
    "failure_rate": _failures,
    "empty_rate": lambda old, time: _rate("empty_results", old, time),
    "score_history": _scores,
    "cache_miss": _caching,
}
_ACCOUNTS = ("session_ledger", "period_ledger")  # 0.1.0 published usage only as it passed the warning and the limit


def with_monitor(detector: str, instance: bytes) -> bytes:
    """A saved fleet instance, with the state that its detector has now, and the value that it would publish now."""
    if detector not in (*_UPGRADES, *_ACCOUNTS, "loop_habits") or (saved := _decode(instance)).state[0] != 1:
        return instance
    state = msgspec.msgpack.decode(saved.state[1])
    if detector in _ACCOUNTS:
        saved.value = state.get("used")
    elif detector in _UPGRADES:
        saved.state = 2, Raw(_encode(_UPGRADES[detector](state, saved.last_heard) if state else {}))
    elif saved.value and "watched" not in state and "leeway" not in saved.value:
        # A kill that was marked wrong gave no leeway, and a habit was told before it was known.
        saved.value["leeway"] = 2 if state.get("wrong_kills") else 1
        saved.value["usual"] = saved.value.get("usual", 0) if saved.value.get("known") else 0
        saved.state = 1, Raw(_encode(state | {"announced": saved.value, "watched": 0}))
    return _encode(saved)
