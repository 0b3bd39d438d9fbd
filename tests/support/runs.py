"""Reads runs back from a server."""

import json
from urllib.request import Request, urlopen

from tests.support.server import Server
from tests.support.waiting import until


def runs_where(server: Server, where: str, count: int = 1, **totals: int) -> list[dict]:
    """The runs with a dimension's value, oldest first, once there are so many and their totals add up to these."""
    seen: list[dict] = []

    def complete() -> bool:
        seen[:] = server.get(f"/api/runs?where={where}").json()["runs"]
        return len(seen) == count and all(sum(run[name] for run in seen) == totals[name] for name in totals)

    try:
        until(complete, 30)
    except AssertionError:
        raise AssertionError(f"wanted {count} runs with {totals}, and there are {seen}") from None
    return sorted(seen, key=lambda run: run["start"])


def details(server: Server, run: dict) -> dict:
    return server.get(f"/api/runs/{run['trace_id']}").json()


def stopped_kill(server: Server, run: dict) -> dict:
    """The run's kill, once its receipt says that it stopped."""
    return until(lambda: next((kill for kill in details(server, run)["kills"] if kill["status"] == "stopped"), None))


def hint_of(server: Server, run: dict) -> str:
    """The hint of the run's one steer."""
    headers = {"Authorization": f"Bearer {server.token}"} if server.token else {}
    with urlopen(Request(f"{server.url}/v1/signals?trace={run['trace_id']}", headers=headers), timeout=60) as stream:
        in_force = [json.loads(line[5:]) for line in iter(stream.readline, b": ready\n") if line.startswith(b"data:")]
    [hint] = [signal["hint"] for signal in in_force if signal["action"] == "steer"]
    assert hint
    return hint
