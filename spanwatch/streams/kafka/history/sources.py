"""Turns the records of the topics that feed history into what it stores."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from spanwatch.common import clock
from spanwatch.control.records import AnyRecord
from spanwatch.detectors.run import Summary
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart, decode_part
from spanwatch.streams.host import Host
from spanwatch.streams.kafka.history.carrying import FILE_PIECE, FilePiece
from spanwatch.streams.kafka.topics import RECORDS, STEPS, SUMMARIES, Topics

TURN_SECONDS = 0.001  # of decoding, while a kill may be waiting


def source_topics(topics: Topics) -> tuple[str, ...]:
    return topics.steps, topics.summaries, topics.findings, topics.commands, topics.recordings, topics.carried


class HistoryInput:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.summaries: list[Summary] = []
        self.records: list[AnyRecord] = []
        self.parts: list[RecordingPart] = []
        self.pieces: list[FilePiece] = []

    async def read(self, records: Iterable[Any], topics: Topics, host: Host) -> None:
        turn_ends = time.monotonic() + TURN_SECONDS
        for record in records:
            if time.monotonic() > turn_ends:
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + TURN_SECONDS
            if record.value and record.topic == topics.recordings:
                self._add_part(record, host)
            elif record.value:
                with suppress(ValueError):  # its own stage has set it aside
                    self._add(record.topic, record.value, topics)

    def __bool__(self) -> bool:
        return bool(self.steps or self.summaries or self.records or self.parts or self.pieces)

    def _add(self, topic: str, value: bytes, topics: Topics) -> None:
        if topic == topics.steps:
            self.steps += STEPS.unpack(value).steps
        elif topic == topics.summaries:
            runs, incidents = SUMMARIES.unpack(value)
            self.summaries += runs
            self.records += incidents
        elif topic == topics.carried:
            self.pieces.append(FILE_PIECE.unpack(value))
        else:
            self.records += RECORDS.unpack(value)

    def _add_part(self, record: Any, host: Host) -> None:
        try:
            part = decode_part(record.value)
        except ValueError as error:
            host.set_aside("kafka", f"{record.topic}[{record.partition}]@{record.offset}", str(error))
        else:
            part.time = min(record.timestamp / 1000, clock.now())
            self.parts.append(part)
