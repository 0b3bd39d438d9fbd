"""Chooses what a page shows of a conversation, and renders it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from markupsafe import Markup

from spanwatch.detectors.finding import STRENGTH
from spanwatch.records import FindingRecord
from spanwatch.transcripts.citations import Citation
from spanwatch.transcripts.conversation import ConversationView
from spanwatch.transcripts.folding import ChangedText, Passage, Round
from spanwatch.web.console.marking import Mark, marked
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
    view: ConversationView, findings: Sequence[FindingRecord], anchor: str, extent: Extent, live: bool = True
) -> Markup:
    """`anchor` sets its ids apart from others on the page, and `live` is false where there is no server to link to."""
    shown = ShownConversation(view, findings, anchor, extent)
    return Markup(templates.get_template("conversation.html").render(talk=shown, view=view, live=live))


class ShownConversation:
    """What the template asks of a conversation."""

    def __init__(self, view: ConversationView, findings: Sequence[FindingRecord], anchor: str, extent: Extent) -> None:
        self.view, self.anchor, self.extent = view, anchor, extent
        self.answers = set(view.answers)
        self.answered = {message.call for message in view.messages}
        self._passage_of = {place: at for at, passage in enumerate(view.passages) for place in passage.places()}
        self.run_starts = {self._passage_of.get(place): (place, *ids) for place, *ids in reversed(view.runs)}
        self._by_span = {
            span_id: self._passage_of[place]
            for place, message in enumerate(view.messages)
            for span_id in filter(None, (message.span_id, message.asked_in))
        }
        self.several_agents = len({message.actor for message in view.messages if message.actor}) > 1
        self.findings = self._place(findings)
        self.citations: defaultdict[int, list[Citation]] = defaultdict(list)  # by answer
        self._cited: defaultdict[int | None, set[tuple[int, int] | None]] = defaultdict(set)  # by source
        for citation in view.citations:
            self.citations[citation.message].append(citation)
            self._cited[citation.source].add(citation.source_range)

    def _place(self, findings: Sequence[FindingRecord]) -> dict[int, dict[str, FindingRecord]]:
        """By passage, each detector's strongest finding. One from a span with no content stands at its run's end."""
        starts = [place for place, _, _ in self.view.runs[1:]] + [len(self.view.messages)]
        ends = {(trace, run): end - 1 for (_, trace, run), end in zip(self.view.runs, starts, strict=True)}
        placed: defaultdict[int, dict[str, FindingRecord]] = defaultdict(dict)
        for found in sorted(findings, key=lambda found: STRENGTH[found.action]):
            if found.scope == "run" and found.action != "record":
                end = self._passage_of.get(ends.get((found.trace_id or "", found.run_id), -1), -1)
                placed[self._by_span.get(found.span_id or "", end)][found.detector] = found
        return dict(placed)

    def passages(self) -> list[int]:
        """The numbers of those to show. The sources of an answer that is shown are always among them."""
        every = range(len(self.view.passages))
        if self.extent == "whole":
            return list(every)
        if self.extent == "decisive":
            chosen = self._decisive()
        else:
            chosen = {*every[:FIRST_PASSAGES], *every[-LAST_PASSAGES:], *self.findings}
            chosen.update(self._passage_of[answer] for answer in self.citations)
        cited = (one.source for one in self.view.citations if self._passage_of[one.message] in chosen)
        chosen |= {self._passage_of[source] for source in cited if source is not None}
        return [number for number in every if number in chosen]

    def _decisive(self) -> set[int]:
        """The request, and the turns that led up to the finding, or else to the end."""
        passages, messages = self.view.passages, self.view.messages
        last = max(self.findings, default=len(passages) - 1)
        chosen = set()
        for number in range(last, max(last - DECISIVE_PASSAGES, -1), -1):
            if messages[passages[number].places()[0]].role != "system":
                chosen.add(number)
            if len(passages[number].rounds) > 1:
                break
        asked = (place for place, message in enumerate(messages) if message.role == "user" and not message.earlier)
        return chosen | {self._passage_of.get(next(asked, -1), last)}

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
        return [self.view.messages[place].text for place in each.messages]

    def _is_linked(self, place: int) -> bool:
        return place in self._cited or place in self.citations

    def news(self, each: Round) -> list[int]:
        """The messages of a later round that are worth showing."""
        changed = {difference.message for difference in each.differences}
        return [place for place in each.messages if place in changed or (self._is_linked(place) and not each.same)]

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
        for start, end in sorted(filter(None, self._cited.get(place, ()))):
            opening = Markup('<mark class="source" id="{}-{}-{}">').format(self.anchor, place, start)
            marks.append(Mark(start, end, opening, Markup("</mark>")))
        marks += [Mark(one.start, one.end, *_CHANGED) for one in differences if one.message == place]
        return marked(self.view.messages[place].text or "", marks, brief)

    def _citation_mark(self, citation: Citation) -> Mark:
        if citation.source is not None:
            source = self.view.messages[citation.source]
            target = "-".join(map(str, [self.anchor, citation.source, *(citation.source_range or ())[:1]]))
            title = _SOURCES[source.role].format(tool=source.tool or "a tool")
            opening = Markup('<a class="cited from-{}" href="#{}" title="{}">').format(source.role, target, title)
            return Mark(citation.start, citation.end, opening, Markup("</a>"))
        label = {
            "derived": "worked out",
            "example": "example",
            "unsupported": "no recorded source" if citation.partial else "no source",
        }[citation.standing]
        opening = Markup('<mark class="{}">').format(citation.standing)
        return Mark(citation.start, citation.end, opening, Markup("&nbsp;<small>{}</small></mark>").format(label))
