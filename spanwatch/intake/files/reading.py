"""Reads spans from the files that users have: folders, standard input, and every format of `formats`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from stat import S_ISDIR

from spanwatch.common.errors import UserError
from spanwatch.intake.files.formats import UnknownFormat, read_stream
from spanwatch.intake.otlp.decoding import Decoded, Intake

_SUFFIXES = {".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".bin", ".proto", ".protobuf", ".otlp", ".gz", ".zst"}
_LONG_INPUT = 20_000_000  # bytes, about a second's work


def read_files(paths: Iterable[Path | str], intake: Intake, progress: bool = False) -> Iterator[Decoded]:
    """Decodes the files in order, with "-" for standard input. Each `reason` names its file and line.

    A damaged part of a file is rejected, and the rest still counts. A named file with no spans in any
    format that we read raises UserError; in a folder it is only reported.
    """
    sources = [(file, file == path) for path in map(Path, paths) for file in _expand(path)]
    sizes = [file.stat().st_size if file.is_file() else 0 for file, _ in sources]
    with _progress_bar(sum(sizes) if progress else 0) as show:
        done = 0
        for (file, named), size in zip(sources, sizes, strict=True):
            name = "standard input" if str(file) == "-" else str(file)
            try:
                found = False
                with nullcontext(sys.stdin.buffer) if str(file) == "-" else file.open("rb") as stream:
                    for decoded in read_stream(stream, intake):
                        found = found or bool(decoded.steps or decoded.rejected)
                        if decoded.rejected:
                            decoded.reason = f"{name}{decoded.reason}"
                        yield decoded
                        if show and size:
                            show(done + stream.tell())
                if not found:
                    yield Decoded([], 0, f"{name} holds no spans")
            except (UnknownFormat, OSError) as error:
                problem = f"{name}: {getattr(error, 'strerror', None) or error}"
                if named:
                    raise UserError(problem) from None
                yield Decoded([], 1, problem)
            done += size


def _expand(path: Path) -> list[Path]:
    try:
        if str(path) == "-" or not S_ISDIR(path.stat().st_mode):
            return [path]
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    visible = (file for file in path.rglob("*") if not any(p.startswith(".") for p in file.relative_to(path).parts))
    files = sorted(file for file in visible if file.is_file() and _SUFFIXES & set(map(str.lower, file.suffixes)))
    if not files:
        raise UserError(f"{path}: this folder has no file ending in {', '.join(sorted(_SUFFIXES))}")
    return files


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None] | None]:
    if total < _LONG_INPUT or not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    # Findings that go to the same terminal are printed above the bar; those that go to a file are left alone.
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda position: bar.update(task, completed=position)
