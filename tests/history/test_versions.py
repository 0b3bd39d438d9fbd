import random
import sqlite3
from contextlib import closing
from statistics import fmean, variance

import pytest
from msgspec.structs import replace

from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store.rollups import VERSION_SUMS
from spanwatch.history.views.comparison import Sample, compare_samples
from spanwatch.history.views.query import VersionQuery
from spanwatch.history.views.versions import Lineage, Version, versions
from tests.history.making import DAY, NOW, erasure, run


def lineages(history: History, **query) -> list[Lineage]:
    with history.read() as db:
        return versions(db, VersionQuery(**query)).lineages


def figures(version: Version) -> dict[str, tuple]:
    return {each.measure: (each.before, each.after, each.verdict) for each in version.differences}


def release(name: str, first: int, runs: int, at: float, **options):
    dimensions = {"prompt_version": name} | options.pop("dimensions", {})
    return [run(first + number, at + number, dimensions=dimensions, **options) for number in range(runs)]


def test_each_version_stands_beside_the_one_that_appeared_before_it(new_history):
    history = new_history()
    good, bad = {"outcome": "success"}, {"outcome": "失败"}
    runs = release("p9", 0, 40, NOW - 900, dimensions=good)
    runs += release("p10", 100, 20, NOW - 500, turns=2, dimensions=good)
    runs += release("p10", 200, 10, NOW - 400, turns=2, dimensions=bad)
    runs += release("p10", 300, 10, NOW - 300, turns=2, failed=True, dimensions=bad)
    runs += release("p9", 400, 1, NOW - 10)  # the old one is still in use
    random.Random(1).shuffle(runs)
    for each in runs + runs[:9]:
        history.write([], [each])
    [line] = lineages(history)
    new, old = line.versions
    assert (line.agent, line.dimension, line.count) == ("shop", "prompt_version", 2)
    assert (new.name, new.appeared, new.runs, new.previous) == ("p10", NOW - 500, 40, "p9")
    assert (old.name, old.appeared, old.runs, old.previous) == ("p9", NOW - 900, 41, None)
    assert figures(new) == {
        "cost_usd": (0.25, 0.5, "worse"),
        "tokens": (108, 216, "worse"),
        "steps": (2, 4, "worse"),
        "crashes": (0, 0.25, "worse"),
        "failed_outcomes": (0, pytest.approx(1 / 3), "worse"),
    }
    assert figures(old)["cost_usd"] == (None, 0.25, "unknown")


def test_the_sums_give_the_interval_that_the_runs_would(new_history):
    history, chance = new_history(), random.Random(2)
    costs = {name: [chance.lognormvariate(0, 1) for _ in range(25)] for name in "ab"}
    for day, (name, amounts) in enumerate(costs.items()):
        start = NOW - (5 - day) * DAY
        runs = [
            run(100 * day + n, start + 900 * n, usd, dimensions={"agent_version": name})
            for n, usd in enumerate(amounts)
        ]
        history.write([], [replace(each, failed=True, revision=1) for each in runs])
        history.write([], runs)  # a late span changes each
    before = lineages(history)
    history.prune(NOW)  # hours become days
    pair = [Sample(fmean(amounts), 25, variance(amounts)) for amounts in costs.values()]
    wanted = compare_samples(dict.fromkeys("12345", pair), ())[0]
    for [line] in (before, lineages(history)):
        cost = line.versions[0].differences[0]
        assert (cost.low, cost.high, cost.verdict) == (
            *map(pytest.approx, (wanted.low, wanted.high)),
            "no clear change",
        )
        assert line.versions[0].appeared == NOW - 4 * DAY
        assert figures(line.versions[0])["crashes"][:2] == (0, 0)
        assert figures(line.versions[0])["failed_outcomes"] == (None, None, "unknown")


def test_agents_and_kinds_of_version_are_apart_and_the_last_row_still_has_its_predecessor(new_history):
    history = new_history()
    for number in range(30):
        dimensions = {"prompt_version": f"p{number}", "agent_version": f"a{number // 10}"}
        history.write([], [run(number, NOW + number, agent=f"agent-{number % 2}", dimensions=dimensions)])
    assert [(line.count, [each.name for each in line.versions]) for line in lineages(history, limit=1)] == [
        (3, ["a2"]),
        (15, ["p28"]),
        (3, ["a2"]),
        (15, ["p29"]),
    ]
    _, prompts = lineages(history, agent="agent-1", limit=2)
    assert [(each.name, each.previous) for each in prompts.versions] == [("p29", "p27"), ("p27", "p25")]


def test_an_erased_version_is_not_listed(new_history):
    history = new_history()
    history.write([], release("ann's", 0, 3, NOW - 99, dimensions={"user": "ann"}) + release("p1", 9, 3, NOW - 50))
    history.write(records=[erasure("user", "ann")])
    assert [(each.name, each.previous) for each in lineages(history)[0].versions] == [("p1", None)]


def test_what_0_2_0_did_not_count_is_unknown_and_not_zero(tmp_path):
    path = tmp_path / "history.db"
    with closing(History(path, HistorySettings())) as history:
        history.write([], release("old", 0, 9, NOW - 7200, failed=True))
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 4")
        for column in ("appeared", *VERSION_SUMS):
            db.execute(f"ALTER TABLE shares DROP {column}")
    with closing(History(path, HistorySettings())) as history:
        history.write([], release("new", 100, 9, NOW, cost=0.5))
        new, old = lineages(history)[0].versions
        assert (old.appeared, old.runs) == (NOW - 9000, 9)
        assert (figures(new)["cost_usd"], figures(new)["crashes"]) == ((0.25, 0.5, "unknown"), (None, 0, "unknown"))
        history.write([], release("old", 200, 2, NOW, failed=True))
        new, old = lineages(history)[0].versions
        assert (figures(new)["cost_usd"][2], figures(new)["crashes"][:2]) == ("unknown", (1, 0))
