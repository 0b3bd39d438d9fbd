"""Kills: what became of them, what people made of them, and what they saved."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar, get_args

from msgspec import Struct, msgpack

from spanwatch.common import clock
from spanwatch.control.kills import SIGNAL_SECONDS, Reason, Status, came_to_nothing, transition
from spanwatch.control.records import AnyRecord, Fate, FindingRecord, Receipt, Signal, Verdict
from spanwatch.detectors.run import Summary
from spanwatch.history.store import records
from spanwatch.history.store.database import Database, marks
from spanwatch.history.store.runs import decode_summary
from spanwatch.history.views.query import Page

R = TypeVar("R", bound=AnyRecord)

FINDINGS = ("finding", "withheld kill", "withheld steer", "fleet finding")
# A row of `records` has no verdict, by the same rule as `verdicts_among`.
_UNREVIEWED = f"""NOT EXISTS (
    SELECT 1 FROM records v WHERE v.id = records.id AND v.kind IN {records.VERDICTS} AND (
        records.kind != 'kill' OR v.time >= records.time
        OR NOT EXISTS (SELECT 1 FROM records w WHERE w.id = records.id AND w.kind = 'withheld kill')
    )
)"""
_KILLS = ("kill", "withheld kill")
_SIGNAL = "SELECT 1 FROM records WHERE id = receipt.id AND kind IN ('kill', 'refusal', 'steer')"


class KillLine(Struct):
    id: str  # of its signal, and of its finding
    time: float
    trace_id: str
    run_id: str
    agent: str
    detector: str
    author: str
    reason: str
    status: Status
    withheld: str = ""  # `why`, if it was withheld
    ignored_first: bool = False  # it stopped, but only after more calls
    seconds_to_stop: float | None = None
    right: bool | None = None  # a person's verdict
    why: Reason = ""  # it has that status


class KillPage(Struct):
    kills: list[KillLine]
    next: float | None


class Savings(Struct):
    usd: float
    runs: int
    assumed_calls: int


class VerdictLine(Struct):
    finding_id: str
    trace_id: str
    right: bool
    author: str
    time: float
    detector: str
    action: str
    agent: str


class Verdicts(Struct):
    verdicts: list[VerdictLine]


def of_type(kind: type[R], some: Iterable[AnyRecord]) -> list[R]:
    return [record for record in some if isinstance(record, kind)]


def with_ids(db: Database, ids: Sequence[str]) -> list[AnyRecord]:
    """Findings, their signals, receipts and verdicts all share an id. So does an acceptance, which is no verdict."""
    return records.load(db, "id IN (SELECT value FROM json_each(?)) AND +kind != 'acceptance'", (json.dumps(ids),))


def newest(
    db: Database, kinds: Sequence[str], page: Page, condition: str = "1"
) -> tuple[list[AnyRecord], float | None]:
    """A page of records, newest first, and where the next begins. Records of one instant share a page."""
    before = 1e18 if page.before is None else page.before
    chosen = f"kind = ? AND time < ? AND {condition}"
    query = (
        f"SELECT time FROM records INDEXED BY records_by_time WHERE {chosen} ORDER BY time DESC LIMIT {page.limit + 1}"
    )
    times = sorted((each for kind in kinds for (each,) in db.execute(query, (kind, before))), reverse=True)
    oldest = times[page.limit - 1] if len(times) > page.limit else None
    found = records.load(
        db,
        f"kind IN ({marks(kinds)}) AND time >= ? AND time < ? AND {condition} ORDER BY time DESC, seq DESC",
        [*kinds, -1e18 if oldest is None else oldest, before],
    )
    return found, oldest


def verdicts_among(related: Sequence[AnyRecord]) -> dict[str, bool]:
    """By finding. A kill that goes out after it was withheld keeps its id, but not the verdict given until then."""
    withheld = {found.id for found in of_type(FindingRecord, related) if found.withheld and found.action == "kill"}
    sent = {signal.id: signal.time for signal in of_type(Signal, related) if signal.id in withheld}
    return {
        verdict.finding_id: verdict.right
        for verdict in of_type(Verdict, related)
        if not verdict.withdrawn and verdict.time >= sent.get(verdict.finding_id, verdict.time)
    }


def describe(db: Database, some: Iterable[AnyRecord]) -> list[KillLine]:
    """The kills among these records, sent or withheld, each once."""
    ids = [
        record.id
        for record in some
        if isinstance(record, Signal | FindingRecord) and record.action == "kill" and getattr(record, "withheld", True)
    ]
    related = with_ids(db, ids)
    signals = {signal.id: signal for signal in of_type(Signal, related)}
    findings = {found.id: found for found in of_type(FindingRecord, related) if found.withheld}
    receipts: defaultdict[str, dict[Reason, float]] = defaultdict(dict)
    for receipt in of_type(Receipt, related):
        if receipt.status != "steered":
            receipts[receipt.signal_id][receipt.status] = receipt.time
    verdicts = verdicts_among(related)
    kills = [
        _sent(signals[id], receipts[id]) if id in signals else _withheld(findings[id]) for id in dict.fromkeys(ids)
    ]
    for kill in kills:
        kill.right = verdicts.get(kill.id)
    return kills


def _sent(signal: Signal, receipts: dict[Reason, float]) -> KillLine:
    status, why = transition("signalled" if signal.expires > clock.now() else "lapsed", *receipts)
    facts = (signal.trace_id, signal.run_id, signal.agent, signal.detector, signal.author, signal.reason)
    kill = KillLine(signal.id, signal.time, *facts, status, why=why)
    if status == "stopped":
        kill.ignored_first = "ignored" in receipts
        kill.seconds_to_stop = max(0.0, receipts["stopped"] - signal.time)
    return kill


def _withheld(found: FindingRecord) -> KillLine:
    status, why = transition(found.withheld)
    facts = (found.trace_id or "", found.run_id, found.agent, found.detector, "", found.summary)
    return KillLine(found.id, found.time, *facts, status, found.withheld, why=why)


def recent_kills(db: Database, page: Page, unreviewed: bool = False) -> KillPage:
    condition = "trace IS NOT NULL" + (f" AND {_UNREVIEWED}" if unreviewed else "")
    found, next = newest(db, _KILLS, page, condition)
    return KillPage(describe(db, found), next)


def count_unreviewed(db: Database, most: int = 1000) -> int:
    waiting = f"kind IN {_KILLS} AND trace IS NOT NULL AND {_UNREVIEWED}"
    query = f"SELECT DISTINCT id FROM records INDEXED BY records_by_time WHERE {waiting} LIMIT {most}"
    return int(db.execute(f"SELECT count(*) FROM ({query})").fetchone()[0])


def count_kills(db: Database, since: float) -> int:
    """Without those that came to nothing."""
    told = f"SELECT group_concat(kind) FROM records told WHERE id = records.id AND +kind IN {get_args(Fate)}"
    groups = db.execute(
        f"SELECT iif(time > ?, 'signalled', 'lapsed'), ifnull(({told}), ''), count(*) FROM records"
        " WHERE kind = 'kill' AND time >= ? GROUP BY 1, 2",
        (clock.now() - SIGNAL_SECONDS, since),
    )
    return sum(kills for age, news, kills in groups if not came_to_nothing(transition(age, *news.split(",")).reason))


def savings(db: Database, since: float, assumed_calls: int) -> Savings:
    """Each run that confirmed its stop is taken to have gone on to `assumed_calls` model calls, at its mean cost."""
    runs, usd = db.execute(
        f"""SELECT count(*), total(usd) FROM (
            SELECT max(cost / llm_calls * max(? - llm_calls, 0)) AS usd
            FROM {_confirmed(db, "stopped")} AND receipt.time >= ? AND llm_calls AND cost AND killed AND (
                NOT EXISTS (SELECT 1 FROM records v WHERE v.id = receipt.id AND v.kind = 'wrong')
                OR EXISTS ({_SIGNAL} AND {_UNREVIEWED})
            ) GROUP BY runs.id
        )""",
        (assumed_calls, since),
    ).fetchone()
    return Savings(usd, runs, assumed_calls)


def steered_runs(db: Database, start: float, end: float) -> Iterator[Summary]:
    """The closed runs that took a hint in this time."""
    ids = f"SELECT runs.id FROM {_confirmed(db, 'steered')} AND receipt.time >= ? AND receipt.time < ? AND NOT open"
    rows = db.execute(f"SELECT summary FROM runs WHERE id IN ({ids})", (start, end))
    return (decode_summary(summary) for (summary,) in rows)


def _confirmed(db: Database, kind: str) -> str:
    """What follows FROM, for receipts and their runs. Only a trace with several runs needs a look at the signal."""
    db.create_function("is_aimed_at", 2, _is_aimed_at, deterministic=True)
    return f"""records receipt CROSS JOIN runs USING (trace) WHERE receipt.kind = '{kind}' AND (
        NOT EXISTS (SELECT 1 FROM runs other WHERE other.trace = runs.trace AND other.id != runs.id)
        OR EXISTS ({_SIGNAL} AND is_aimed_at(record, summary))
    )"""


def _is_aimed_at(signal: bytes, summary: bytes) -> bool:
    return msgpack.decode(signal, type=Signal).run_id in ("", decode_summary(summary).run_id)


def verdicts(db: Database) -> Verdicts:
    given = of_type(Verdict, records.load(db, f"kind IN {records.VERDICTS} AND trace IS NOT NULL ORDER BY time"))
    # A verdict outlasts its finding, so it says itself what it was about. Where it does not, the finding must.
    unnamed = with_ids(db, [verdict.finding_id for verdict in given if not verdict.detector])
    judged = {each.id: each for each in unnamed if isinstance(each, FindingRecord | Signal)}
    lines = []
    for verdict in given:
        about = judged.get(verdict.finding_id, verdict)
        facts = (verdict.finding_id, verdict.trace_id, verdict.right, verdict.author, verdict.time)
        lines.append(VerdictLine(*facts, about.detector, about.action if about.detector else "", about.agent))
    return Verdicts(lines)
