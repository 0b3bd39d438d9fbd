"""A recorded run, or all those of a session, as the console shows it and the API gives it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import structs

from spanwatch.recording.masking import PLACEHOLDER
from spanwatch.recording.transcript import RecordedMessage, Transcript
from spanwatch.transcripts.citations import Citation, answers_in, cite
from spanwatch.transcripts.folding import Passage, fold

Told = defaultdict[object, list[int]]  # the places of the messages that have each gist


class ConversationView(Transcript, kw_only=True):
    """Its ids are those of its last run."""

    passages: list[Passage] = []
    answers: list[int] = []  # places among the messages
    citations: list[Citation] = []
    runs: list[tuple[int, str, str]] = []  # the place of each run's first own message, its trace's id and its own
    run_ends: list[int] = []  # the place after each run's last message


def converse(transcripts: Sequence[Transcript]) -> ConversationView:
    """`transcripts` are in order, and there is at least one."""
    view = ConversationView(**structs.asdict(structs.replace(transcripts[-1], messages=[])))
    messages = view.messages
    told: Told = defaultdict(list)
    for transcript in transcripts:
        start = len(messages)
        places = _append(messages, told, transcript.messages)
        own = next((place for place in range(start, len(messages)) if not messages[place].earlier), start)
        view.runs.append((own, transcript.trace_id, transcript.run_id))
        view.run_ends.append(len(messages))
        # A citation counts characters, so it is traced in the texts that are shown.
        as_shown = zip(transcript.messages, places, strict=True)
        for citation in cite([structs.replace(one, text=messages[place].text) for one, place in as_shown]):
            citation.message = places[citation.message]
            citation.source = None if citation.source is None else places[citation.source]
            view.citations.append(citation)
    view.passages = fold(messages, [*view.run_ends, *(own for own, _, _ in view.runs)])
    view.answers = answers_in(messages)
    return view


def _append(messages: list[RecordedMessage], told: Told, more: Sequence[RecordedMessage]) -> list[int]:
    """Adds a run, less the instructions and the history that earlier runs have told. Returns each message's place."""
    start, places = len(messages), []
    seen: Counter[object] = Counter()
    names: dict[str, str] = {}
    for message in more:
        known = told[gist := _gist(message)]
        if (message.earlier or message.role == "system") and seen[gist] < len(known) and known[seen[gist]] < start:
            places.append(known[seen[gist]])
            seen[gist] += 1
            if message.role != "system":  # instructions may name someone else in each run
                names |= zip(_placeholders(message), _placeholders(messages[places[-1]]), strict=False)
        else:
            places.append(len(messages))
            known.append(len(messages))
            messages.append(structs.replace(message, call=None if message.call is None else places[message.call]))
    # A run that was masked under another key takes over the placeholders that its history is known to have had.
    if names.keys().isdisjoint(names.values()):
        for message in messages[start:] if names else ():
            message.text = message.text and PLACEHOLDER.sub(lambda own: names.get(own[0], own[0]), message.text)
    return places


def _placeholders(message: RecordedMessage) -> list[str]:
    return PLACEHOLDER.findall(message.text or "")


def _gist(message: RecordedMessage) -> object:
    """A run may have placeholders of its own, and a prompt may space JSON otherwise than a tool's span does."""
    return message.role, PLACEHOLDER.sub("", message.text or "").replace(" ", "")
