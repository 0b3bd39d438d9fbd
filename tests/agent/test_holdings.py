"""What the library tells the server always adds up to what it holds."""

import random
from dataclasses import dataclass

import pytest

from spanwatch.agent.transport import holdings
from spanwatch.agent.transport.holdings import Holdings


@dataclass(eq=False)
class Run:
    trace_id: str
    run_id: str


@pytest.mark.parametrize("seed", range(20))
def test_the_server_is_told_each_change_once(seed, monkeypatch):
    monkeypatch.setattr(holdings, "MOST_LINGERING", 5)
    monkeypatch.setattr(holdings, "IDS_AT_ONCE", 3)
    chance, held, runs, lingering, known = random.Random(seed), Holdings(), [], [], set()
    for number in range(500):
        match chance.choice(["enter", "leave", "leave", "linger", "reconnect", "tell"]):
            case "enter":
                runs.append(Run(f"{chance.randrange(4):032x}", f"{chance.randrange(12):016x}"))
                held.enter(runs[-1])
            case "leave" if runs:
                held.leave(runs.pop(chance.randrange(len(runs))))
            case "linger":
                lingering.append(f"{number:032x}")
                assert held.linger(lingering[-1], "")
            case "reconnect":
                held.start_over()
                known = set()
            case "tell":
                for message in held.changes():
                    assert known.isdisjoint(message.hold) and known.issuperset(message.release)
                    assert len(message.hold + message.release) <= 3
                    known = known.difference(message.release).union(message.hold)
                assert known == {*(id for run in runs for id in (run.trace_id, run.run_id)), *lingering[-5:]}
