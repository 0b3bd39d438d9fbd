"""A finding is compared only with the silences that may match it."""

import random

from spanwatch.alerts.incidents.silence_index import SilenceIndex
from spanwatch.alerts.incidents.silences import MOST_SILENCES, Silences
from spanwatch.control.erasures import stand_in
from spanwatch.control.records import Silence
from tests.alerts.bench import START, Bench, finding


def silence(number: int, match: dict) -> Silence:
    return Silence(id=f"s{number}", author="ann", reason="known", time=START, until=START + 3600, match=match)


def test_the_work_for_a_finding_does_not_grow_with_the_silences(monkeypatch):
    bench, compared, matches = Bench(), [], Silences.matches
    patterns = [f"agent-{number}-{'*' if number % 2 else 'eu'}" for number in range(MOST_SILENCES)]
    bench.alerts.apply([silence(at, {"detector": "loop", "agent": one}) for at, one in enumerate(patterns)], START)
    monkeypatch.setattr(Silences, "matches", lambda *args: compared.append(args) or matches(*args))

    agents = ["agent-700-eu", "agent-701-us", "agent-702-us"]
    bench.alerts.apply([finding(run, time=START, agent=agent) for run, agent in enumerate(agents)], START)
    bench.alerts.advance(START + 1)

    assert [bool(incident.muted) for incident in bench.alerts.drain()] == [True, True, False]
    assert len(compared) < 50


def test_the_index_leaves_out_no_silence_that_matches():
    chance, silences = random.Random(0), Bench().alerts.silences
    values = ["a", "ab", "abc", "b[1]", "店铺", "", "ann@example.com", "x" * 250, stand_in("user", "ab")]
    patterns = [*values, "*", "a*", "a?", "*b", "?b*", "店*", *map(Bench().alerts.clean, values)]
    names = ["agent", "tool", "dimension.user"]
    for _ in range(300):
        matches = [
            {name: chance.sample(patterns, chance.randint(1, 2)) for name in chance.sample(names, chance.randint(0, 2))}
            for _ in range(20)
        ]
        index = SilenceIndex([silence(number, match) for number, match in enumerate(matches)])
        labels = {name: chance.choice(values) for name in chance.sample(names, chance.randint(1, 3))}
        found = [each for each in index.candidates(labels) if silences.matches(each.match, labels)]
        assert found == [each for each in index.silences if silences.matches(each.match, labels)]
