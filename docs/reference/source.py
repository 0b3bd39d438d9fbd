"""Reads what the source says of its own classes and metrics: annotations, defaults and comments."""

import ast
import inspect
import io
import tokenize
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Field(NamedTuple):
    name: str
    annotation: str
    default: str
    comment: str


class Metric(NamedTuple):
    name: str
    kind: str
    labels: list[str]
    meaning: str


class Module:
    def __init__(self, path: Path) -> None:
        self.text = path.read_text("utf-8")
        self.tree = ast.parse(self.text)

    @cache  # noqa: B019 - modules are kept anyway
    def comments(self) -> dict[int, str]:
        """By line, without those that are meant for a linter."""
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        found = {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
        return {line: text.split("# noqa")[0].split("# type:")[0].strip("# ") for line, text in found.items()}

    def comment_on(self, node: ast.stmt) -> str:
        """The comment at the end of the statement, or else those just above it."""
        comments, lines = self.comments(), self.text.splitlines()
        if beside := comments.get(node.lineno) or comments.get(node.end_lineno or 0):
            return beside
        first = node.lineno
        while lines[first - 2].lstrip().startswith("#"):
            first -= 1
        return " ".join(comments[line] for line in range(first, node.lineno))

    def classes(self, name: str) -> list[ast.ClassDef]:
        return [node for node in self.tree.body if isinstance(node, ast.ClassDef) and node.name == name]

    def fields(self, cls: ast.ClassDef) -> Iterator[Field]:
        for node in cls.body:
            if isinstance(node, ast.AnnAssign) and not (name := ast.unparse(node.target)).startswith("_"):
                default = ast.unparse(node.value) if node.value else ""
                yield Field(name, ast.unparse(node.annotation), default, self.comment_on(node))


module = cache(Module)


def modules(containing: str) -> list[Module]:
    return [module(path) for path, text in _texts().items() if containing in text]


@cache
def _texts() -> dict[Path, str]:
    return {path: path.read_text("utf-8") for path in sorted((ROOT / "spanwatch").rglob("*.py"))}


def definitions(cls: type) -> Iterator[tuple[Module, ast.ClassDef]]:
    """Of the class and of our own classes that it extends, bases first."""
    for each in reversed(cls.__mro__):
        if each.__module__.startswith("spanwatch."):
            home = module(Path(inspect.getfile(each)))
            yield from ((home, node) for node in home.classes(each.__name__))


def fields_of(cls: type) -> dict[str, Field]:
    """A field that a subclass declares again keeps its base's comment, unless it has its own."""
    found: dict[str, Field] = {}
    for field in (field for home, node in definitions(cls) for field in home.fields(node)):
        found[field.name] = field._replace(comment=field.comment or found.get(field.name, field).comment)
    return found


def fields_named(name: str) -> list[dict[str, Field]]:
    """The fields of each class that has this name, wherever it is."""
    found = ((home, node) for home in modules(f"class {name}") for node in home.classes(name))
    return [{field.name: field for field in home.fields(node)} for home, node in found]


def metrics() -> list[Metric]:
    """A metric is a call, or for a gauge a tuple, that begins with its name and its help."""
    found = {}
    for node in (node for home in modules('"spanwatch_') for node in ast.walk(home.tree)):
        if isinstance(node, ast.Call):
            maker, parts = ast.unparse(node.func), [*node.args, *(keyword.value for keyword in node.keywords)]
        elif isinstance(node, ast.Tuple):
            maker, parts = "Gauge", node.elts
        else:
            continue
        name, meaning, *_ = [*(getattr(part, "value", None) for part in parts), None, None]
        if isinstance(name, str) and name.startswith("spanwatch_") and isinstance(meaning, str):
            kind = next((kind for kind in ("counter", "histogram") if kind in maker.lower()), "gauge")
            rest = [each for part in parts[2:] for each in getattr(part, "elts", [part])]
            labels = [each.value for each in rest if isinstance(each, ast.Constant) and isinstance(each.value, str)]
            name = name.removesuffix("_total") + "_total" if kind == "counter" else name
            found[name] = Metric(name, kind, labels, meaning)
    return sorted(found.values())
