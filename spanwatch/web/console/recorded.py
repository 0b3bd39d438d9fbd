"""Puts recordings into the console's pages, for those who may read content.

A page reloads itself every few seconds. It says which panels it holds, and those are not read again: a panel's key
changes whenever its content would.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from aiohttp import web
from markupsafe import Markup
from xxhash import xxh3_64_hexdigest

from spanwatch.control.records import FindingRecord
from spanwatch.history.store import records
from spanwatch.history.store.database import Database, among
from spanwatch.history.store.recordings import listed
from spanwatch.history.store.schema import key_of
from spanwatch.history.views.kills import FINDINGS, KillLine, of_type
from spanwatch.recording.transcript import Transcript
from spanwatch.transcripts.conversation import converse
from spanwatch.web.access import may
from spanwatch.web.api.transcripts import read_transcripts
from spanwatch.web.console.conversation import Extent, render_conversation

HELD_HEADER = "Spanwatch-Panels-Held"
PAGE_BYTES = 8 * 2**20  # of recordings that one page reads
REVIEW_PANELS = 20

RunIds = tuple[str, str]


@dataclass
class Panel:
    """A place on a page for one conversation."""

    key: str
    runs: list[RunIds]
    size: int
    findings: list[FindingRecord]
    extent: Extent
    left_out: int  # earlier runs, for which the page has no room
    allowed: bool = False
    transcripts: list[Transcript] = field(default_factory=list)

    def html(self) -> Markup:
        if not self.transcripts:
            return Markup()
        return render_conversation(converse(self.transcripts), self.findings, f"m{self.key}", self.extent)


def panel_of(db: Database, runs: Sequence[RunIds], extent: Extent = "abridged", kill_id: str = "") -> Panel | None:
    """For those of these runs that have a recording, the latest if not all fit. With `kill_id`, about that kill."""
    recorded = {run: entry for run in runs if (entry := listed(db, *run))}
    shown: list[RunIds] = []
    size = 0
    for run, entry in reversed(recorded.items()):
        if size + entry.size > PAGE_BYTES:
            break
        shown.insert(0, run)
        size += entry.size
    if not shown:
        return None
    traces = among({key_of(trace_id) for trace_id, _ in shown})
    found = of_type(FindingRecord, records.load(db, f"trace IN {traces} AND +kind IN {FINDINGS}"))
    findings = [one for one in found if (one.trace_id, one.run_id) in shown and kill_id in ("", one.id)]
    version = [(run, recorded[run]) for run in shown], [one.id for one in findings], kill_id
    return Panel(xxh3_64_hexdigest(repr(version).encode()), shown, size, findings, extent, len(recorded) - len(shown))


def review_panels(db: Database, kills: Iterable[KillLine]) -> dict[str, Panel]:
    """By the id of the kill. Those further down get theirs as the first ones are reviewed."""
    panels: dict[str, Panel] = {}
    for kill in kills:
        if panel := panel_of(db, [(kill.trace_id, kill.run_id)], "decisive", kill.id):
            if len(panels) == REVIEW_PANELS or sum(each.size for each in (panel, *panels.values())) > PAGE_BYTES:
                break
            panels[kill.id] = panel
    return panels


async def fill(request: web.Request, panels: Iterable[Panel | None]) -> None:
    """Reads the content of each panel that the page does not hold yet, if the request may have it."""
    if not may(request, "content"):
        return
    held = request.headers.get(HELD_HEADER, "").split()
    wanted = []
    for panel in filter(None, panels):
        panel.allowed = True
        if panel.key not in held:
            wanted.append(panel)
    if runs := list(dict.fromkeys(run for panel in wanted for run in panel.runs)):
        transcripts = await read_transcripts(request, runs, watching=HELD_HEADER in request.headers)
        read = {(one.trace_id, one.run_id): one for one in transcripts}
        for panel in wanted:
            panel.transcripts = [read[run] for run in panel.runs if run in read]
