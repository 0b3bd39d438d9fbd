"""What the text in the search box may stand for."""

import re
import unicodedata

from spanwatch.history import runs
from spanwatch.history.database import Database
from spanwatch.history.schema import label
from spanwatch.history.views.costs import dimensions
from spanwatch.spans import values

SHORTEST_PREFIX = 4  # of a trace id, when the text is also a dimension's value

_ID_LENGTH = 32
_OPEN_RUNS_READ = 200
_WRAPPING = " \"'`“”‘’「」『』<>()[],;.。…"  # noqa: RUF001
_WHOLE_ID = re.compile(rf"(?<![0-9a-f])[0-9a-f]{{{_ID_LENGTH}}}(?![0-9a-f])")
_ID_START = re.compile(r"(?:trace[ _-]?(?:id|parent)?\W+)?(?:0x|00-)?([0-9a-f][0-9a-f -]*)")


def is_blank(text: str | None) -> bool:
    return not values.label(text)


def labels_for(db: Database, text: str) -> list[int]:
    """The labels in use that the text may name: an agent, any dimension's value, or DIMENSION=VALUE."""
    names = {*_dimension_names(db), ":agent"}
    pairs = {(name, value) for name in names for value in _spellings(text)}
    if named := re.fullmatch(r"(.+?)[=:＝：](.+)", text.strip(), re.DOTALL):  # noqa: RUF001
        given = {name.removeprefix("dimension.") for name in _spellings(named[1])}
        # A span's attribute is called user.id, and a log's field user_id.
        given |= {re.sub(r"[._ ]?id$", "", name) for name in given}
        given |= {f":{name}" for name in given & {"agent"}}
        pairs |= {(name, value) for name in given for value in _spellings(named[2])}
    keys = {label(*pair) for pair in pairs}
    rows = db.execute(
        "SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM labels WHERE label = value)", (str(list(keys)),)
    )
    return [key for (key,) in rows]


def trace_prefixes(text: str) -> set[str]:
    """How the trace ids that the text may name begin. A whole id may stand in a link, a header or a line of a log."""
    text = _tidy(text).lower()
    if whole := _WHOLE_ID.search(text):
        return {whole[0]}
    if not (start := _ID_START.fullmatch(text)):
        return set()
    digits = re.sub("[ -]", "", start[1])
    # Jaeger and Zipkin leave out an id's leading zeros.
    return {digits, digits.zfill(_ID_LENGTH)} if len(digits) >= _ID_LENGTH // 2 else {digits}


def _tidy(text: str) -> str:
    """Without full-width letters, invisible characters, and the quotes or punctuation that came along in a paste."""
    folded = unicodedata.normalize("NFKC", text)
    return " ".join("".join(each if each.isprintable() else " " for each in folded).split()).strip(_WRAPPING)


def _spellings(text: str) -> set[str]:
    """Labels are digests, so each likely spelling has to be tried."""
    forms = {text.strip(), text.strip().strip(_WRAPPING), _tidy(text)}
    return {values.label(case(form)) for form in forms for case in (str, str.lower, str.upper, str.title)}


def _dimension_names(db: Database) -> set[str]:
    """The totals know only of closed runs."""
    latest = f"SELECT id FROM runs INDEXED BY open_runs WHERE open ORDER BY id DESC LIMIT {_OPEN_RUNS_READ}"
    still_open = (run.summary.dimensions for run in runs.load(db, f"id IN ({latest})"))
    return {"user", "tenant", "session", *dimensions(db)}.union(*still_open)
