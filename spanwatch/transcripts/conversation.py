"""A recorded run, or all those of a session, as the console shows it and the API gives it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import structs

from spanwatch.spans.recording.masking import PLACEHOLDER
from spanwatch.spans.recording.transcript import RecordedMessage, Transcript
from spanwatch.transcripts.citations import Citation, answers_in, cite
from spanwatch.transcripts.folding import Passage, fold

Told = defaultdict[object, list[int]]  # the places of the messages that have each gist


class ConversationView(Transcript, kw_only=True):
    """Its ids are those of its last run."""

    passages: list[Passage]
    answers: list[int]  # places among the messages
    citations: list[Citation]
    runs: list[tuple[int, str, str]]  # the place of each run's first own message, and the ids of its trace and itself


def converse(transcripts: Sequence[Transcript]) -> ConversationView:
    """`transcripts` are in order, and there is at least one."""
    messages: list[RecordedMessage] = []
    citations: list[Citation] = []
    told: Told = defaultdict(list)
    runs = []
    for transcript in transcripts:
        start = len(messages)
        places = _append(messages, told, transcript.messages)
        own = next((place for place in range(start, len(messages)) if not messages[place].earlier), start)
        runs.append((own, transcript.trace_id, transcript.run_id))
        for citation in cite(transcript.messages):
            citation.message = places[citation.message]
            citation.source = None if citation.source is None else places[citation.source]
            citations.append(citation)
    return ConversationView(
        **structs.asdict(structs.replace(transcripts[-1], messages=messages)),
        passages=fold(messages),
        answers=answers_in(messages),
        citations=citations,
        runs=runs,
    )


def _append(messages: list[RecordedMessage], told: Told, more: Sequence[RecordedMessage]) -> list[int]:
    """Adds a run, less the instructions and the history that earlier runs have told. Returns each message's place."""
    start, places = len(messages), []
    seen: Counter[object] = Counter()
    for message in more:
        known = told[gist := _gist(message)]
        if (message.earlier or message.role == "system") and seen[gist] < len(known) and known[seen[gist]] < start:
            places.append(known[seen[gist]])
            seen[gist] += 1
        else:
            places.append(len(messages))
            known.append(len(messages))
            messages.append(message if message.call is None else structs.replace(message, call=places[message.call]))
    return places


def _gist(message: RecordedMessage) -> object:
    """Each run has placeholders of its own, and a prompt may space JSON otherwise than a tool's span does."""
    return message.role, PLACEHOLDER.sub("", message.text or "").replace(" ", "")
