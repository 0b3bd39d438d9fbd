"""Takes recorded runs to the judge, one at a time, within the day's budget.

All that it knows is in history, so it goes on after a restart, or on another worker, where it left off. A request is
booked at the most that it could cost before it is made, and put right afterwards.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace
from prometheus_client import Counter, Gauge

from spanwatch.common import clock
from spanwatch.control.policy import decide
from spanwatch.control.records import ContentRead, FindingRecord, Judgement
from spanwatch.detectors.builtin.quality import Quality
from spanwatch.detectors.finding import Action
from spanwatch.detectors.run import Summary
from spanwatch.engine.context import Context
from spanwatch.engine.reports import finding_id, record_of
from spanwatch.history.store import judgements, recordings, runs
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY
from spanwatch.judge.model import Assessment, JudgeUsage, NoAssessment, ask
from spanwatch.judge.prompt import prompt_for
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart
from spanwatch.settings.judge import JudgeSettings
from spanwatch.spans.servers import server_of
from spanwatch.streams.archive import Unreadable
from spanwatch.streams.host import Host, Unavailable
from spanwatch.streams.reading import read_history

log = logging.getLogger(__name__)

Messages = list[dict[str, str]]

POLL_SECONDS = 1.0
QUIET_SECONDS = 2.0  # since a recording's latest part, before it is taken to be whole
LONGEST_PAUSE = 600.0
MOST_ATTEMPTS = 3
STORE_SECONDS = 600.0  # a new control process may have days of history to read

REQUESTS = Counter("spanwatch_judge_requests", "Requests to the judge, by how they ended.", ["outcome"])
OUT_OF_BUDGET = Gauge("spanwatch_judge_out_of_budget", "1 while a run waits because the judge's budget is used up.")


class Judge:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._done: set[tuple[str, str]] = set()  # runs that need no more looking up, on these terms
        self._failures = 0  # in a row
        self._terms: tuple[float, JudgeSettings] | None = None  # the day and the settings
        self._out_of_budget = False

    async def run(self) -> None:
        while True:
            worked = False
            try:
                with suppress(Unavailable, Unreadable):
                    worked = await self._judge_next(self._host.settings.judge)
            except Exception as error:  # only its type, since its message could hold content
                log.error("a fault in spanwatch itself: the judge met %s", type(error).__name__)
                self._failures += 1
            await self._pause(worked)

    async def _pause(self, worked: bool) -> None:
        """Longer after each failure, unless the settings change."""
        settings = self._host.settings.judge
        seconds = min(2.0 ** min(self._failures, 10), LONGEST_PAUSE) if self._failures else 0.0
        for _ in range(round(seconds / POLL_SECONDS) or int(not worked)):
            await asyncio.sleep(POLL_SECONDS)
            if self._host.settings.judge != settings:
                self._failures = 0
                return

    async def _judge_next(self, settings: JudgeSettings) -> bool:
        """Whether there was a run to take."""
        if self._terms != (terms := (clock.now() // DAY, settings)):
            self._terms, self._done, self._out_of_budget = terms, set(), False
        OUT_OF_BUDGET.set(self._out_of_budget)
        if not settings.url or self._host.control_url():
            return False
        task = await read_history(self._host, lambda db: self._next_task(db, settings))
        if task is None:
            return False
        run, prompt = task
        booking = Judgement(
            id=secrets.token_hex(8),
            trace_id=run.trace_id,
            run_id=run.run_id,
            agent=run.agent,
            model=settings.model,
            status="asked",
            time=clock.now(),
        )
        # No tokenizer makes more than one token of a byte.
        most = JudgeUsage(sum(len(message["content"].encode()) for message in prompt), settings.reply_tokens)
        booking = self._charged(booking, most)
        if not await read_history(self._host, lambda db: _is_within(db, settings, booking)):
            if not self._out_of_budget:
                log.warning("the judge's budget for today is used up, so runs wait until midnight, UTC")
            self._out_of_budget = True
            self._done.add((booking.trace_id, booking.run_id))  # a shorter run may still fit
        elif await self._book(booking, settings):
            await self._judge(run, prompt, booking, settings)
        return True

    def _next_task(self, db: Database, settings: JudgeSettings) -> tuple[Summary, Messages] | None:
        """The latest run of the past day that has ended and has no scores. One that has failed waits for the others."""
        now = clock.now()
        grown = recordings.recorded_since(db, now - DAY)
        recent = [(one.trace_id, one.run_id) for one in grown if one.time < now - QUIET_SECONDS]
        self._done.intersection_update(recent)
        waiting: list[tuple[int, Summary]] = []
        for ids in (ids for ids in reversed(recent) if ids not in self._done):
            attempts = judgements.of_run(db, *ids)
            if len(attempts) >= MOST_ATTEMPTS or any(one.scores for one in attempts):
                self._done.add(ids)
            elif ended := [run for run in runs.of_traces(db, ids[0]) if run.run_id == ids[1] and run.status != "open"]:
                waiting.append((len(attempts), ended[0]))
                if not attempts:
                    break
        if not waiting:
            return None
        _, run = min(waiting, key=lambda pair: pair[0])
        self._done.add(ids := (run.trace_id, run.run_id))  # so that a recording which cannot be read holds up no other
        transcript = recordings.transcript_of(db, *ids)
        if not (transcript and any(message.text for message in transcript.messages)):
            return None
        prompt = prompt_for(transcript, settings.prompt_characters)
        self._done.remove(ids)
        return run, prompt

    def _charged(self, attempt: Judgement, usage: JudgeUsage) -> Judgement:
        call = Step("", "", "", "", "model", attempt.model, attempt.time, attempt.time, attempt.time)
        call.input_tokens, call.output_tokens = usage.prompt_tokens, usage.output_tokens
        if url := self._host.settings.judge.url:
            call.server = server_of(url.get_secret_value(), "", attempt.model)
        tokens = usage.prompt_tokens + usage.output_tokens
        return replace(attempt, tokens=tokens, cost_usd=self._host.context.prices.cost(call) or 0.0)

    async def _book(self, booking: Judgement, settings: JudgeSettings) -> bool:
        """Whether the request may go. Once history has this booking it has all earlier ones, and can be believed."""
        await self._store(booking)

        def is_due(db: Database) -> bool:
            attempts = judgements.of_run(db, booking.trace_id, booking.run_id)  # none, if it has just been erased
            return booking in attempts and not any(one.scores for one in attempts) and _is_within(db, settings)

        if await read_history(self._host, is_due):
            return True
        await self._store(replace(booking, status="failed", tokens=0, cost_usd=0.0))
        return False

    async def _judge(self, run: Summary, prompt: Messages, attempt: Judgement, settings: JudgeSettings) -> None:
        ids = {"trace_id": attempt.trace_id, "run_id": attempt.run_id}
        await self._host.send(
            ContentRead(id=secrets.token_hex(8), author=f"the judge, {settings.model}", time=clock.now(), **ids)
        )
        try:
            reply = await ask(settings, prompt)
            if reply.usage and reply.usage.prompt_tokens:
                attempt = self._charged(attempt, reply.usage)
            assessment = reply.assessment()
        except NoAssessment as failure:
            log.warning("the judge did not score run %s: %s", attempt.trace_id, failure)
            REQUESTS.labels("failed").inc()
            self._failures += 1
            await self._store(
                replace(self._charged(attempt, JudgeUsage()) if failure.free else attempt, status="failed")
            )
        else:
            REQUESTS.labels("scored").inc()
            self._failures = 0
            await self._report(run, replace(attempt, status="scored", scores=assessment.scores()), assessment)

    async def _report(self, run: Summary, judgement: Judgement, assessment: Assessment) -> None:
        if not await read_history(self._host, lambda db: recordings.listed(db, run.trace_id, run.run_id)):
            await self._store(replace(judgement, status="failed", scores={}))  # it was erased while the model thought
            return
        # The reason may quote the run, so it goes where the run's content goes, and nowhere else.
        part = RecordingPart(run.trace_id, run.run_id, run.agent, [], time=clock.now(), judge_reason=assessment.reason)
        await self._host.record(part)
        for finding in _breaches(self._host.context, judgement, run.dimensions):
            await self._host.send(finding)
        await self._store(judgement)

    async def _store(self, attempt: Judgement) -> None:
        """Returns once history has it. Raises Unavailable."""
        await self._host.send(attempt)
        deadline = time.monotonic() + STORE_SECONDS
        while not await read_history(self._host, lambda db: judgements.is_stored(db, attempt)):
            if time.monotonic() > deadline or self._host.control_url():
                raise Unavailable("history is behind")
            await asyncio.sleep(0.1)


def _is_within(db: Database, settings: JudgeSettings, more: Judgement | None = None) -> bool:
    tokens, usd = judgements.spent_on_day(db, clock.now())
    if more:
        tokens, usd = tokens + more.tokens, usd + more.cost_usd
    return tokens <= settings.daily_tokens and usd <= settings.daily_usd


def _breaches(context: Context, judgement: Judgement, dimensions: dict[str, str]) -> Iterator[FindingRecord]:
    """Of `quality`'s floors and ceilings. A score sent as a step would open the run again, to detectors that kill."""
    for plugin in context.run_plugins:
        if issubclass(plugin.cls, Quality) and (finding := plugin.new().check_bounds(judgement.scores, [])):
            finding.advice = "Read the conversation and the judge's reason on the run's page. The judge may be wrong."
            decided = decide(context.settings.policy, plugin, finding, judgement.agent, dimensions)
            action: Action = "record" if decided == "record" else "notify"
            identity = finding_id(judgement.trace_id, judgement.run_id, plugin.name, finding.subject)
            record = record_of(identity, plugin, finding, action, judgement.agent, judgement.time, None)
            record.scope, record.dimensions = "run", dimensions
            record.trace_id, record.run_id = judgement.trace_id, judgement.run_id
            yield record
