"""Each figure is what a scripted agent really saves when it is run again with that change."""

import json
import random

import pytest
from typer.testing import CliRunner

from spanwatch.cli.report import app
from spanwatch.history.views.advice import advice
from spanwatch.history.views.query import Window
from spanwatch.testing import Trace
from tests.history.making import NOW, replayed
from tests.history.test_causes import CLAUDE, ask, reparent, start, text

PROMPT = 6000


def agent(seed: int, change: str = "", caches_all: bool = False, model: str = CLAUDE) -> Trace:
    """It fetches and searches, sometimes several at once, and sometimes what it has had before."""
    rng = random.Random(seed)
    sizes = {"fetch_page": [rng.randrange(500, 12_000) for _ in range(12)], "search": [rng.randrange(50, 900)] * 12}
    trace, sent, held, seen = start(seed=seed), PROMPT, 0, set()

    def call(received: int) -> None:
        nonlocal held
        cacheable = sent if caches_all else PROMPT * (change == "cache")
        ask(trace, sent, received, held, cacheable - held, model)
        held = cacheable

    for _ in range(rng.randint(5, 15)):
        received = rng.randrange(30, 400)
        wanted = sorted({(rng.choice(list(sizes)), rng.randrange(12)) for _ in range(rng.choice([1, 1, 3]))})
        if change == "repeats":
            wanted = [each for each in wanted if each not in seen]
        if wanted:
            call(received)
            sent += received
        for tool, page in wanted:
            size = min(sizes[tool][page], 2000) if change == "cap" else sizes[tool][page]
            trace.tool(tool, {"page": page}, text(size * 3 // 4))  # three characters a token
            sent += size
            seen.add((tool, page))
    if seed % 5:  # or it is cut off
        call(200)
    return trace.end(failed=seed % 5 == 0)


@pytest.fixture
def advised(new_history):
    def by_kind(*traces: Trace):
        history = new_history()
        history.write(summaries=replayed(*traces))
        with history.read() as db:
            return {each.kind: each for each in advice(db, Window(since="all")).advice}

    return by_kind


def cost(traces) -> float:
    return sum(run.totals.cost_usd for run in replayed(*traces))


@pytest.mark.parametrize("caches_all", [False, True])
def test_each_figure_is_what_the_change_saves(advised, caches_all):
    traces = [agent(seed, "", caches_all) for seed in range(20)]
    found = advised(*traces)
    assert found.keys() == {"cap", "repeats", "failures"} | (set() if caches_all else {"cache"})
    assert (found["cap"].tool, found["cap"].agent_cost_usd) == ("fetch_page", pytest.approx(cost(traces)))
    for kind, piece in found.items():
        changed = [agent(seed, kind, caches_all) for seed in range(20) if seed % 5 or kind != "failures"]
        assert piece.saved_usd == pytest.approx(cost(traces) - cost(changed), rel=0.03), kind


def test_an_agent_with_no_prices_is_advised_in_tokens(advised):
    found = advised(agent(1, model="in-house"))
    before, after = (replayed(agent(1, change, model="in-house"))[0].totals.tokens for change in ("", "cap"))
    assert (found["cap"].saved_usd, found["cap"].saved_tokens) == (None, pytest.approx(before - after, rel=0.02))
    assert "cache" not in found


def test_small_savings_are_left_out(advised):
    assert advised(ask(ask(start(), 900).tool("fetch", 1, text(2010)), 2910, 4000).end()) == {}


def test_a_cache_that_would_expire_between_calls_is_not_advised(advised):
    def calls_every(seconds):
        return advised(ask(ask(ask(start(), 9000).wait(seconds), 9000).wait(seconds), 9000).end())

    assert (list(calls_every(200)), list(calls_every(400))) == (["cache"], [])


def test_runs_of_one_call_share_a_cache_if_they_are_frequent_and_alike(advised):
    def runs(sizes):
        return [ask(Trace("shop", start=NOW - 1700 + 30 * at), size).end() for at, size in enumerate(sizes)]

    saved = advised(*runs(range(8000, 8100)))["cache"].saved_usd
    assert saved == pytest.approx(8000e-6 * (99 * 2.7 - 0.75), rel=0.03)
    assert advised(*runs([8000, 8001])) == advised(*runs(range(2000, 42_000, 400))) == {}


def test_two_agents_that_each_look_something_up_repeat_nothing(advised):
    trace = start()
    for number in range(2):
        reparent(ask(ask(trace, 900).tool("read", 1, text(1900)), 2800, 10), slice(-3, None), f"{number + 1:016x}")
    assert advised(trace.end()) == {}


@pytest.mark.parametrize("format", ["text", "csv", "json"])
def test_the_command_gives_the_figure_and_the_method(tmp_path, format):
    trace = ask(ask(ask(start(), 900).tool("抓取\x1b[2J", 1, text(12_000)), 12_900), 12_900).end()
    (tmp_path / "spans.jsonl").write_bytes(trace.json())
    result = CliRunner().invoke(app, ["--advice", "--format", format, str(tmp_path / "spans.jsonl")])
    assert result.exit_code == 0 and "\x1b" not in result.stdout
    shown = str(json.loads(result.stdout)) if format == "json" else result.stdout
    assert "Capping 抓取" in shown and "would have saved $0.06 of $0.0801" in shown and "growth of the next" in shown
