"""`spanwatch doctor`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli._options import DEFAULT_SERVER, Config, Detectors, Server
from spanwatch.cli._past import OutputFormat
from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.doctor import Diagnosis

app = typer.Typer()


@app.command()
def doctor(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help="Files or folders of spans. Default: the server.")
    ] = None,
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
    format: OutputFormat = OutputFormat.TEXT,
) -> None:
    """Say which detectors can see each agent, which cannot, what cures that, and what has been learned."""
    import msgspec

    agents = _of_files(files, config, detector) if files else _of_server(server)
    if format is OutputFormat.JSON:
        print(msgspec.json.encode({"diagnoses": agents}).decode())
    elif agents:
        print("\n\n".join("\n".join(map(plain, _lines(agent))) for agent in agents))
        for settings in {problem.settings for agent in agents for problem in agent.problems} - {""}:
            print("", *map(plain, settings.split("\n")), sep="\n")
    else:
        print("These files hold no spans." if files else f"No spans have come yet. Send them to {server}/v1/traces.")


def _of_files(files: list[Path], config: Path | None, detectors: list[str] | None) -> "list[Diagnosis]":
    from spanwatch.cli._printing import warn
    from spanwatch.doctor import diagnose
    from spanwatch.settings import load_settings
    from spanwatch.streams.replay import Replay

    host = Replay(load_settings(config, load=detectors))
    steps = host.learn_from(host.read(files, warn, progress=sys.stderr.isatty()))
    return diagnose(steps, host.context.plugins, host.context.prices, host.context.published)


def _of_server(server: str) -> "list[Diagnosis]":
    import msgspec

    from spanwatch.cli._client import call
    from spanwatch.doctor import Diagnosis

    try:
        return msgspec.convert(call(server, "GET", "/api/doctor")["diagnoses"], list[Diagnosis])
    except (msgspec.ValidationError, KeyError, TypeError):
        raise UserError(f"{server} did not answer as this version of spanwatch does") from None


def _lines(agent: "Diagnosis") -> list[str]:
    lines = [
        agent.agent,
        f"  dialect  {', '.join(agent.dialects) or 'none'}",
        f"  spans    {', '.join(f'{count:,} {kind}' for kind, count in agent.spans.items())}",
    ]
    if working := [sight.detector for sight in agent.detectors if sight.state == "works"]:
        lines.append(f"  works    {', '.join(working)}")
    impaired: dict[tuple[str, str], list[str]] = {}
    for sight in agent.detectors:
        if sight.state != "works":
            impaired.setdefault((sight.state, sight.reason), []).append(sight.detector)
    lines += [f"  {state:8} {', '.join(names)}: {reason}" for (state, reason), names in sorted(impaired.items())]
    lines += [f"  learned  {lesson.detector}: {lesson.text}" for lesson in agent.learned]
    for problem in agent.problems:
        lines += ["", f"  problem  {problem.summary}", f"  cure     {problem.cure}"]
    return lines
