"""`spanwatch doctor`."""

from typing import TYPE_CHECKING

import typer

from spanwatch.cli.client import get
from spanwatch.cli.options import DEFAULT_SERVER, Config, Detectors, Files, Format, Server
from spanwatch.cli.output import print_json, warn
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.doctor import Diagnosis

app = typer.Typer()


@app.command()
def doctor(
    files: Files = None,
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
    format: Format = "text",
) -> None:
    """Say which detectors can see each agent, which cannot, what cures that, and what has been learned."""
    from spanwatch.doctor import Diagnosis, diagnose
    from spanwatch.settings import load_settings
    from spanwatch.streams.replay import Replay

    if files:
        host = Replay(load_settings(config, load=detector))
        steps = host.learn_from(host.read(files, warn, progress=True))
        agents = diagnose(steps, host.context.plugins, host.context.prices, host.context.published)
    else:
        agents = get(server, "/api/doctor", dict[str, list[Diagnosis]])["diagnoses"]
    if format == "json":
        print_json({"diagnoses": agents}, indent=False)
    elif agents:
        print("\n\n".join("\n".join(map(plain, _lines(agent))) for agent in agents))
        for settings in {problem.settings for agent in agents for problem in agent.problems} - {""}:
            print("", *map(plain, settings.split("\n")), sep="\n")
    else:
        print("These files hold no spans." if files else f"No spans have come yet. Send them to {server}/v1/traces.")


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
