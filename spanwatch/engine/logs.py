"""Joins the steps that came as OTLP logs to the spans that they tell of, whichever comes first.

A log has no run id, and never makes a run. It waits for its span, and then enters that span's run as its child.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from spanwatch.common.maps import SavedMap
from spanwatch.control.erasures import Erasures
from spanwatch.engine.ledger.merge import Entry
from spanwatch.engine.run import RunState
from spanwatch.protocol.stamps import LOG_SOURCE
from spanwatch.protocol.step import Step

WAITING_BYTES = 32 * 2**20
_KEY_BYTES = 300  # besides its steps
_MOST_SCORES = 256  # that wait for one trace

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Step]).decode


class LogJoiner:
    def __init__(
        self,
        runs_of: Callable[[str], list[RunState]],
        on_messages: Callable[[RunState, Step], None],
        deadline: Callable[[float], float],
        limits_hit: Counter[str],
        share: float,
    ) -> None:
        """`runs_of` gives a trace's runs, unpacked. `on_messages` gets a model call again, now with its dialogue.

        `deadline` gives the time until which a log waits, from that of its arrival.
        """
        self._runs_of, self._on_messages, self._limits_hit = runs_of, on_messages, limits_hit
        self.waiting: SavedMap[str, bytes] = SavedMap(  # messages by trace and span, and scores by trace
            bytes,
            bytes,
            WAITING_BYTES * share,
            weigh=lambda encoded: _KEY_BYTES + len(encoded),
            expires=lambda encoded: deadline(_decode(encoded)[-1].arrival),
        )

    def join(self, batch: Iterable[Step]) -> Iterator[Step]:
        """The steps for the stage to take. It must have taken each before it asks for the next."""
        waiting = self.waiting
        for step in batch:
            if step.source == LOG_SOURCE:
                yield from self._place(step)
                continue
            yield step
            if waiting and step.kind != "other":
                for key in (step.trace_id + step.span_id, step.trace_id):
                    for log in _decode(waiting.take(key)) if key in waiting else ():
                        yield from self._place(replace(log, arrival=step.arrival))

    def _place(self, log: Step) -> Iterator[Step]:
        runs = [run for run in self._runs_of(log.trace_id) if run.detectors is not None]
        run = next((run for run in runs if log.parent_id in run.ledger.links), None)
        if run is None and log.scores and runs:  # the span may be a root that has yet to end, or none of the run's
            run = runs[-1]
        if run is None:
            self._wait(log)
            return
        call, known = run.ledger.links.get(log.parent_id), run.spans
        # An evaluation may come hours later, and must not make the run that long.
        yield replace(log, run_id=run.run_id, agent=run.agent, start=run.end, end=run.end, dialogue=None)
        if log.dialogue and isinstance(call, Entry) and call.kind == "model" and run.spans > known:
            self._on_messages(run, _with_messages(call, log, run))

    def _wait(self, log: Step) -> None:
        key = log.trace_id if log.scores else log.trace_id + log.parent_id
        earlier = _decode(self.waiting[key])[1 - _MOST_SCORES :] if log.scores and key in self.waiting else []
        if dropped := self.waiting.put(key, _encode([*earlier, log])):
            self._limits_hit["waiting_logs"] += dropped

    def erase(self, erasures: Erasures) -> None:
        for key, encoded in list(self.waiting.items()):
            if any(erasures.cover(log.dimensions, log.since) for log in _decode(encoded)):
                self.waiting.drop(key)


def _with_messages(call: Entry, log: Step, run: RunState) -> Step:
    """The model's span as the ledger remembers it, with the messages that it came without."""
    return Step(
        *(log.trace_id, call.span_id, call.parent_id, run.agent),
        kind="model",
        name=call.name,
        start=call.start,
        end=call.end,
        arrival=log.arrival,
        source=call.source,
        run_id=run.run_id,
        call_id=call.call_id,
        failed=call.failed,
        input_tokens=call.input_tokens or None,
        output_tokens=call.output_tokens or None,
        finish=log.finish,
        truncated=call.truncated,
        dialogue=log.dialogue,
    )
