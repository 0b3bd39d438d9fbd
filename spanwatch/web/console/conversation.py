"""Chooses what a page shows of a conversation, and renders it."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise, takewhile
from typing import Literal, NamedTuple

from markupsafe import Markup

from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import STRENGTH
from spanwatch.transcripts.citations import Citation
from spanwatch.transcripts.conversation import ConversationView
from spanwatch.transcripts.folding import ChangedText, Passage, Round
from spanwatch.web.console.marking import Mark, apart, marked
from spanwatch.web.console.rendering import templates

Extent = Literal["decisive", "abridged", "whole"]

FIRST_PASSAGES, LAST_PASSAGES = 20, 60
DECISIVE_PASSAGES = 3
OPEN_REPEATS, MOST_REPEATS = 3, 30

_SOURCES = {
    "result": "From the result of {tool}",
    "user": "From the user's message",
    "system": "From the agent's instructions",
    "model": "From an earlier answer",
    "call": "Only in the agent's own call of {tool}",
}
_CHANGED = Markup('<mark class="changed">'), Markup("</mark>")


class LaterRounds(NamedTuple):
    """Rounds in a row that all say the same."""

    first: int  # their numbers, from 1
    last: int
    round: Round


def render_conversation(
    view: ConversationView, findings: Sequence[FindingRecord], anchor: str, extent: Extent
) -> Markup:
    """`anchor` sets its ids apart from others on the page."""
    shown = ShownConversation(view, findings, anchor, extent)
    return Markup(templates.get_template("conversation.html").render(talk=shown, view=view))


class ShownConversation:
    """What the template asks of a conversation."""

    def __init__(self, view: ConversationView, findings: Sequence[FindingRecord], anchor: str, extent: Extent) -> None:
        self.view, self.anchor, self.extent = view, anchor, extent
        self.answers = set(view.answers)
        self.answered = {message.call for message in view.messages}
        self._passage_of = {place: at for at, passage in enumerate(view.passages) for place in passage.places()}
        self.run_starts = {self._passage_of.get(place): ids for place, *ids in view.runs}
        self._run_places = [range(*ends) for ends in pairwise([0, *view.run_ends])]
        self.several_agents = len({message.actor for message in view.messages if message.actor}) > 1
        self.findings = self._place(findings)
        self.citations: defaultdict[int, list[Citation]] = defaultdict(list)  # by answer
        self._cited: defaultdict[int | None, set[tuple[int, int] | None]] = defaultdict(set)  # by source
        for citation in view.citations:
            self.citations[citation.message].append(citation)
            self._cited[citation.source].add(citation.source_range)

    def _place(self, findings: Sequence[FindingRecord]) -> dict[int, dict[str, FindingRecord]]:
        """By passage, each detector's strongest finding. One from a span with no content stands at its run's end."""
        passages: dict[tuple[str | None, str, str | None], int] = {}  # by trace, run and span
        for (_, trace_id, run_id), places in zip(self.view.runs, self._run_places, strict=True):
            for place in places:
                message, number = self.view.messages[place], self._passage_of[place]
                for span_id in (None, message.span_id or None, message.asked_in or None):
                    passages[trace_id, run_id, span_id] = max(number, passages.get((trace_id, run_id, span_id), 0))
        placed: defaultdict[int, dict[str, FindingRecord]] = defaultdict(dict)
        for found in sorted(findings, key=lambda found: STRENGTH[found.action]):
            run = found.trace_id, found.run_id
            end = passages.get((*run, None))
            if found.scope == "run" and found.action != "record" and end is not None:
                placed[passages.get((*run, found.span_id), end)][found.detector] = found
        return dict(placed)

    def run_of(self, passage: Passage) -> list[str]:
        """The ids of the trace and the run that told of it."""
        return list(self.view.runs[bisect_right(self.view.run_ends, passage.rounds[0].messages[0])][1:])

    def passages(self) -> list[int]:
        """The numbers of those to show. Each run's request, and the sources of each answer shown, are among them."""
        every = range(len(self.view.passages))
        if self.extent == "whole":
            return list(every)
        if self.extent == "decisive":
            chosen = self._decisive()
        else:
            chosen = {*every[:FIRST_PASSAGES], *every[-LAST_PASSAGES:], *self.findings}
            chosen.update(self._passage_of[answer] for answer in self.citations)
            for (own, _, _), places in zip(self.view.runs, self._run_places, strict=True):
                if places:
                    chosen.update(self._passage_of[place] for place in (own, *self._request(places), places[-1]))
        cited = (one.source for one in self.view.citations if self._passage_of[one.message] in chosen)
        chosen |= {self._passage_of[source] for source in cited if source is not None}
        return sorted(chosen)

    def _request(self, places: range) -> list[int]:
        """The user's messages that open a run; or the latest in its history, if it was recorded from the middle."""
        asked = self._spoken("user", places)
        first = next((place for place in asked if not self.view.messages[place].earlier), None)
        if first is None:
            return asked[-1:]
        return list(takewhile(lambda place: self.view.messages[place].role == "user", range(first, places.stop)))

    def _spoken(self, role: str, places: range) -> list[int]:
        return [place for place in places if self.view.messages[place].role == role]

    def _decisive(self) -> set[int]:
        """The turns that led up to the finding, or else to the end, and what the user had asked for."""
        passages, messages = self.view.passages, self.view.messages
        last = max(self.findings, default=len(passages) - 1)
        chosen = set()
        for number in range(last, max(last - DECISIVE_PASSAGES, -1), -1):
            if messages[passages[number].places()[0]].role != "system":
                chosen.add(number)
            if len(passages[number].rounds) > 1:
                break
        # The latest request may be a mere "Yes", so the exchange before it is shown too.
        asked = self._spoken("user", range(passages[last].places()[0] + 1 if passages else 0))[-2:]
        reply = self._spoken("model", range(asked[-1] if asked else 0))[-1:]
        return chosen | {self._passage_of[place] for place in (*self._request(range(len(messages))), *asked, *reply)}

    def repeats(self, passage: Passage) -> tuple[list[LaterRounds], list[LaterRounds], int]:
        """The rounds after the first: those to show, those behind a click, and the number that are left out."""
        groups = []
        for _, alike in groupby(enumerate(passage.rounds[1:], 2), lambda numbered: self._says(numbered[1])):
            (first, each), *others = alike
            groups.append(LaterRounds(first, first + len(others), each))
        most = {"decisive": 1, "abridged": MOST_REPEATS, "whole": len(groups)}[self.extent]
        kept = [
            group
            for at, group in enumerate(groups)
            if at < most or group is groups[-1] or any(map(self._is_linked, group.round.messages))
        ]
        left_out = len(passage.rounds) - 1 - sum(group.last - group.first + 1 for group in kept)
        shown = len(kept) if len(kept) <= OPEN_REPEATS + 1 else OPEN_REPEATS
        return kept[:shown], kept[shown:], left_out

    def _says(self, each: Round) -> list[object]:
        """A round that a link leads to says something of its own."""
        return [place if place in self._cited else self.view.messages[place].text for place in each.messages]

    def _is_linked(self, place: int) -> bool:
        return place in self._cited or place in self.citations

    def news(self, each: Round) -> list[int]:
        """The messages of a later round that are worth showing."""
        changed = {difference.message for difference in each.differences}
        linked = self._cited.__contains__ if each.same else self._is_linked
        return [place for place in each.messages if place in changed or linked(place)]

    def unchanged(self, each: Round, first: Round) -> str:
        """What a later round has in common with the first, in words."""
        if each.same:
            return "exactly the same"
        parts = {"result": "the same result", "call": "the same arguments"}
        return next(
            (words for role, words in parts.items() if self._texts(each, role) == self._texts(first, role) != []), ""
        )

    def _texts(self, each: Round, role: str) -> list[str]:
        messages = (self.view.messages[place] for place in each.messages)
        return [message.text for message in messages if message.role == role and message.text is not None]

    def text(self, place: int, differences: Iterable[ChangedText], brief: bool) -> Markup:
        marks = [self._citation_mark(citation) for citation in self.citations.get(place, ())]
        for start, end in self._sources_in(place):
            opening = Markup('<mark class="source" id="{}-{}-{}">').format(self.anchor, place, start)
            marks.append(Mark(start, end, opening, Markup("</mark>")))
        marks += [Mark(one.start, one.end, *_CHANGED) for one in differences if one.message == place]
        return marked(self.view.messages[place].text or "", marks, brief)

    def _sources_in(self, place: int) -> list[tuple[int, int]]:
        """Those that get a mark. An answer may be a later one's source, and then its own citations have the room."""
        own = [(one.start, one.end) for one in self.citations.get(place, ())]
        wanted = sorted(filter(None, self._cited.get(place, ())))
        return [stretch for stretch in apart([*own, *wanted]) if stretch not in own]

    def _citation_mark(self, citation: Citation) -> Mark:
        if citation.source is not None:
            source = self.view.messages[citation.source]
            target = f"{self.anchor}-{citation.source}"
            if citation.source_range and citation.source_range in self._sources_in(citation.source):
                target += f"-{citation.source_range[0]}"
            title = _SOURCES[source.role].format(tool=source.tool or "a tool")
            opening = Markup('<a class="cited from-{}" href="#{}" title="{}">').format(source.role, target, title)
            return Mark(citation.start, citation.end, opening, Markup("</a>"))
        label = {
            "derived": f"worked out: {citation.working}",
            "unchecked": "not checked",
            "example": "example",
            "unsupported": "no recorded source" if citation.partial else "no source",
        }[citation.standing]
        opening = Markup('<mark class="{}">').format(citation.standing)
        return Mark(citation.start, citation.end, opening, Markup("&nbsp;<small>{}</small></mark>").format(label))
