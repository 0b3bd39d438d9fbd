"""What the library tells the server always adds up to what it holds."""

import random
from collections import Counter

import pytest

from spanwatch.agent.transport import holdings
from spanwatch.agent.transport.holdings import Holdings


@pytest.mark.parametrize("seed", range(20))
def test_the_server_is_told_each_change_once(seed, monkeypatch):
    monkeypatch.setattr(holdings, "MOST_LINGERING", 5)
    chance, held, blocks, lingering, known = random.Random(seed), Holdings(), Counter(), [], set()
    for number in range(500):
        id = f"{chance.randrange(12):016x}"
        match chance.choice(["enter", "leave", "leave", "linger", "reconnect", "tell"]):
            case "enter":
                held.enter((id,))
                blocks[id] += 1
            case "leave" if blocks[id]:
                held.leave((id,))
                blocks[id] -= 1
            case "linger":
                lingering.append(f"{number:032x}")
                assert held.linger((lingering[-1],))
            case "reconnect":
                held.start_over()
                known = set()
            case "tell":
                message = held.changes()
                assert known.isdisjoint(message.hold) and known.issuperset(message.release)
                known = known.difference(message.release).union(message.hold)
                assert known == {*+blocks, *lingering[-5:]}
