"""What the text in the search box may stand for."""

import re
import unicodedata
from typing import NamedTuple

from spanwatch.content import values
from spanwatch.history.store import records, runs
from spanwatch.history.store.catalog import has
from spanwatch.history.store.database import Database, marks
from spanwatch.history.store.schema import label
from spanwatch.history.views.costs import dimensions

SHORTEST_PREFIX = 4  # of a trace id, when the text is also a dimension's value

_ID_LENGTH = 32
_OPEN_RUNS_READ = 200
_WRAPPING = " \"'`“”‘’「」『』<>()[],;.。…"  # noqa: RUF001
_WHOLE_ID = re.compile(rf"(?<![0-9a-f])[0-9a-f]{{{_ID_LENGTH}}}(?![0-9a-f])")
_RUN_ID = re.compile("[0-9a-f]{16}").fullmatch
_ID_START = re.compile(r"(?:trace[ _-]?(?:id|parent)?\W+)?(?:0x|00-)?([0-9a-f][0-9a-f -]*)")
_NAMED = re.compile(r"(.+?)[=:＝：](.+)", re.DOTALL).fullmatch  # noqa: RUF001
# Where one term ends and the next begins: before a NAME= or at a comma, and failing that at any space.
_SEPARATORS = (re.compile(r"\s+(?=[\w.]+[=:＝：])|[,;，；、]"), re.compile(r"\s+"))  # noqa: RUF001
_MOST_TERMS = 6


class Term(NamedTuple):
    """The runs that have one of some labels, or whose row of the catalog meets a condition."""

    labels: list[int]
    condition: str


_NOTHING = Term([], "false")


def terms(db: Database, text: str, separators: tuple[re.Pattern[str], ...] = _SEPARATORS) -> list[Term]:
    """A run must fit all of them. A name may have spaces, so the text is split only if it finds nothing whole."""
    if not values.label(text):
        return []
    if term := _term(db, text):
        return [term]
    for tried, separator in enumerate(separators, 1):
        if 1 < len(pieces := separator.split(text.strip())) <= _MOST_TERMS:
            found: list[Term] = []
            for piece in pieces:
                found += terms(db, piece, separators[tried:])
                if _NOTHING in found:
                    break
            return found or [_NOTHING]
    return [_NOTHING]


def _term(db: Database, text: str) -> Term | None:
    labels = labels_for(db, text)
    prefixes = [each for each in trace_prefixes(text) if len(each) >= SHORTEST_PREFIX or not labels]
    conditions = [f"trace_id BETWEEN '{prefix}' AND '{prefix}g'" for prefix in prefixes]
    if labels:  # other ways would need a pass over the catalog
        return Term(labels, " OR ".join(conditions))
    wanted = {_tidy(text), values.label(text)}
    if (named := _NAMED(_tidy(text))) and re.search(r"(?:name|id|run|signal)\W*$", named[1], re.IGNORECASE):
        wanted.add(_tidy(named[2]))
    ids = sorted({each.lower() for each in wanted})
    for record in records.load(db, f"id IN ({marks(ids)}) AND trace IS NOT NULL", ids):
        run_id = getattr(record, "run_id", "")
        conditions.append(f"(trace_id = '{_hex(records.trace_of(record))}' AND {has('run', run_id) if run_id else 1})")
    if _WHOLE_ID.search(text.lower()):
        return Term([], " OR ".join(dict.fromkeys(conditions)) or "false")
    conditions += [has("run" if _RUN_ID(each) else "name", each) for each in ids]
    condition = " OR ".join(dict.fromkeys(conditions))
    return Term([], condition) if db.execute(f"SELECT 1 FROM catalog WHERE {condition} LIMIT 1").fetchone() else None


def _hex(text: str) -> str:
    return re.sub("[^0-9a-f]", "", text)


def labels_for(db: Database, text: str) -> list[int]:
    """The labels in use that the text may name: an agent, any dimension's value, or DIMENSION=VALUE."""
    names = {*_dimension_names(db), ":agent"}
    pairs = {(name, value) for name in names for value in _spellings(text)}
    if named := _NAMED(text.strip()):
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
