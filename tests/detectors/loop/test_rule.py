"""The kill rule, sentence by sentence."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import doctest
import tomllib
from itertools import cycle, islice

import pytest

from spanwatch.common.errors import UserError
from spanwatch.detectors import purposes
from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.detectors.builtin.loop.table import TABLE, LoopSettings
from spanwatch.testing import Simulation, Trace, detect
from tests.detectors.loop.making import (
    MOVE,
    PAGE,
    READING,
    SEARCH,
    UUIDS,
    WORDS,
    Turn,
    actions,
    asks,
    each,
    killed_at,
    messages,
    run,
    says,
)
from tests.docs import ROOT, blocks

NO_TARGET = "the field target is missing"
REREAD: Turn = ("get_weather", {"city": "Porto"}, "19 degrees")
POLL: Turn = ("job", {"id": 1}, {"status": "running"})
SMALL = {"patience": 60}  # so that the tests are quick

STUCK: dict[str, Turn] = {
    "a failure": ("send", {"id": 1}, NO_TARGET, True),
    "a failure in Chinese": ("下单", {"商品": 1}, "错误：地址无效"),
    "a failure of a tool that makes polls": ("create_poll", {}, NO_TARGET, True),
    "256 bytes": ("move", {}, "x" * 256),
    "a status that says success": ("job", {}, {"status": "success", "log": PAGE}),
    "a search that finds nothing": ("search", {"q": "x"}, []),
    **{tool: (tool, {"q": "x"}, "hit") for tool in ("webSearch", "retrieve", "find_user", "Grep", "lookup", "检索")},
}
PROBABLY_STUCK: dict[str, Turn] = {
    "a temporary failure": ("send", {"id": 1}, "503 Service Unavailable", True),
    "a temporary failure in Chinese": ("下单", {"商品": 1}, "错误：系统繁忙，请稍后再试"),
    "a long result with a status": ("record", {"id": 1}, {"status": "Active", "notes": PAGE}),
    "a search with a status": ("search", {"q": "x"}, [{"status": "shipped"}]),
    "255 bytes": ("get", {}, "x" * 255),
    **{tool: (tool, {}, "one") for tool in ("list_orders", "readFile", "query", "查询订单", "订单查询", "get_run")},
}
ANY_REPEAT: dict[str, list[Turn]] = {
    "a robot": [MOVE],
    "255 bytes": [("move", {}, "x" * 255)],
    "a fresh id": [("search", {}, {"id": id, "notes": PAGE}) for id in UUIDS],
    "a failure with a fresh id": [("work", {}, f"Error: job {id} is corrupt") for id in UUIDS],
    "a time": [("read", {}, f"{PAGE} at 2026-09-21T10:{n // 60:02}:{n % 60:02}Z") for n in range(99)],
    "a duration": [("get", {}, f"took {n} ms") for n in range(99)],
    "a query that writes": [("mysql_query", {"sql": "DELETE FROM logs LIMIT 5000"}, {"affectedRows": 5000})],
    "a counter": [("get", {}, f"Nothing to do (attempt {n})") for n in range(99)],
    **{tool: [(tool, {}, "10000 rows")] for tool in ("execute_query", "find_and_replace", "查找并删除", "research")},
}


@pytest.mark.parametrize("name", STUCK)
def test_stuck_is_killed_at_15_repeats(name: str) -> None:
    assert killed_at(run(*[STUCK[name]] * 20)) == 1 + 15


@pytest.mark.parametrize("name", PROBABLY_STUCK)
def test_probably_stuck_is_killed_at_45(name: str) -> None:
    assert killed_at(run(*[PROBABLY_STUCK[name]] * 50)) == 1 + 45


@pytest.mark.parametrize("name", ANY_REPEAT)
def test_any_repeat_is_killed_at_patience(name: str) -> None:
    assert killed_at(run(*islice(cycle(ANY_REPEAT[name]), 70)), **SMALL) == 1 + 60


def test_patience_is_500() -> None:
    assert killed_at(run(*[MOVE] * 510)) == 1 + 500


def test_a_milder_row_counts_the_worse_ones_and_does_not_reset_them() -> None:
    # Of two calls that take turns, the first one's first repeat is not counted.
    assert killed_at(run(*[REREAD, SEARCH] * 30)) == 2 + 2 * 15
    assert killed_at(run(*[SEARCH, *[REREAD] * 4] * 12)) == 3 + 45
    assert killed_at(run(*[SEARCH, REREAD, *[MOVE] * 8] * 8), **SMALL) == 5 + 60


def test_a_long_cycle_is_remembered() -> None:
    files = [("read", {"path": n}, f"{PAGE}{n}") for n in range(200)]
    assert killed_at(run(*files * 3)) == 200 + 199 + 15


def dear(turns: list[Turn], tokens: int = 200_000, model: str = "gpt-4o") -> Trace:
    """A turn costs $0.50."""
    trace = Trace()
    for name, arguments, result, *_ in turns:
        trace.model(model, input_tokens=tokens, output_tokens=0).tool(name, arguments, result)
    return trace


def test_repeats_are_killed_once_they_have_cost_ten_dollars() -> None:
    assert killed_at(dear([MOVE] * 30)) == 1 + 20
    assert killed_at(dear([MOVE] * 50), max_waste_usd=20) == 1 + 40
    assert "Its 20 repeats have cost $10.00 of $10.50" in detect(Loop, dear([MOVE] * 30))[-1].summary


def test_and_half_of_the_run() -> None:
    assert killed_at(dear([*[("read", n, f"page {n}") for n in range(29)], *[MOVE] * 40])) == 30 + 30


def test_and_are_at_least_kill_at() -> None:
    assert killed_at(dear([MOVE] * 30, tokens=1_000_000)) == 1 + 15


def test_old_repeats_count_towards_the_cost() -> None:
    assert killed_at(dear([turn for n in range(9) for turn in [("move", n, "ok")] * 6])) == 4 * 6


def test_with_no_price_four_million_tokens_stand_for_ten_dollars() -> None:
    assert killed_at(dear([MOVE] * 50, tokens=100_000, model="our-own-model")) == 1 + 40


def polling(seconds: float, turns: list[Turn]) -> Trace:
    trace = Trace()
    for turn in turns:
        run(turn, trace=trace).wait(seconds)
    return trace


def test_a_wait_is_killed_after_120_checks_and_half_an_hour() -> None:
    assert killed_at(polling(20, [POLL] * 125)) == 1 + 120
    assert killed_at(polling(8.5, [POLL] * 190)) == 1 + 181
    assert actions(polling(1, [POLL] * 125)) == ["notify", "steer"]
    assert actions(polling(20, [POLL] * 125), polls=200) == []
    changing = [("job", {}, {"status": "running", "took": n}) for n in range(125)]
    assert killed_at(polling(20, changing)) is None


@pytest.mark.parametrize(
    ("seconds", "turns"),
    [(0, [POLL]), (60, [SEARCH]), (0, [("bash", "sleep 5", ""), SEARCH, SEARCH]), (0, [("等待", {}, PAGE)])],
    ids=["status", "pause", "sleep", "name"],
)
def test_waiting_is_in_no_other_count(seconds: float, turns: list[Turn]) -> None:
    assert killed_at(polling(seconds, (turns * 100)[:100]), patience=20, max_waste_usd=0.01) is None


@pytest.mark.parametrize(
    "command",
    [
        *("sleep $DELAY; tail log", "Start-Sleep -Seconds 9", "time.sleep(delay)", "timeout /t 9 && type log"),
        *("sleep .5m; tail log", "timeout 30 tail -n 20 -f log", "timeout 9s docker logs --follow web"),
        *("kubectl wait --for=condition=ready pod/web", "aws ecs wait services-stable", "gh run watch 12"),
        *("ping -n 30 127.0.0.1 && type log", "ping -c 10 localhost; tail log", "read -t 20; tail log"),
        *("helm status web --wait", {"id": 1, "wait_seconds": 10}, {"id": 1, "wait": True}, {"delayMs": 500}),
    ],
)
def test_a_call_that_sleeps_or_blocks_is_waiting(command: object) -> None:
    assert actions(run(*[("shell", command, PAGE)] * 20)) == []


@pytest.mark.parametrize(
    "command",
    ["timeout 60 make -f Makefile", "docker logs wait-for-db", {"wait": False}, {"wait_seconds": 0}, {"timeout": 30}],
)
def test_a_time_limit_or_a_mention_of_waiting_is_no_wait(command: object) -> None:
    assert killed_at(run(*[("shell", command, PAGE)] * 20)) == 1 + 15


@pytest.mark.parametrize("tool", ["snooze", "take_nap", "idle"])
def test_a_tool_that_is_named_for_a_pause_is_waiting(tool: str) -> None:
    assert actions(run(*[(tool, {}, "ok"), ("tail", "build.log", PAGE)] * 15)) == []


def test_a_slow_call_gives_no_discount() -> None:
    trace = Trace()
    for _ in range(20):
        trace.turn("fetch", {"id": 1}, NO_TARGET, seconds=30, failed=True)
    assert killed_at(trace) == 1 + 15


def test_a_wait_resets_nothing() -> None:
    trace = run(*[SEARCH] * 10).wait(90)
    assert killed_at(run(*[SEARCH] * 10, trace=trace)) == 1 + 15 + 1


@pytest.mark.parametrize(
    "news",
    [
        ("read", "a", "A page."),
        ("move", "left", "ok"),
        ("send", 1, NO_TARGET, True),
        ("search", {"q": "kettle"}, ["order 2"]),
    ],
)
def test_a_call_that_is_no_repeat_resets_the_counts(news: Turn) -> None:
    assert killed_at(run(MOVE, *[SEARCH] * 15, news, *[SEARCH] * 20)) == 17 + 1 + 15


@pytest.mark.parametrize(
    "unknown",
    [
        ("fetch", None, PAGE),
        ("fetch", {"id": 1}, None),
        ("fetch", None, None, True),
        ("fetch", {"id": 1}, "__REDACTED__"),
        ("write", '{"text": "cut by the SDK', PAGE),
        ("fetch", {"id": 1}, '{"rows": [{"id": 1}, {"i'),
    ],
)
def test_so_does_a_call_whose_content_is_missing_or_cut_however_often_it_comes(unknown: Turn) -> None:
    assert killed_at(run(*[*[SEARCH] * 10, unknown] * 5)) is None
    assert killed_at(run(*[unknown] * 70), **SMALL) is None


def test_so_does_a_call_that_a_model_asked_for_and_that_has_no_span() -> None:
    trace = Trace()
    for _ in range(30):
        run(SEARCH, trace=trace).model().wait(1)
    assert actions(trace) == []


def prompted(prompts: list[str]) -> Trace:
    trace = Trace()
    for prompt in prompts:
        trace.model(prompt=prompt).tool(*SEARCH)
    return trace


def test_so_does_a_prompt_that_shows_something_new_but_not_a_repeated_reminder() -> None:
    assert killed_at(prompted([word for word in WORDS for _ in range(10)])) is None
    assert killed_at(prompted(["Do it.", "Do it. Keep going."] * 20)) == 2 + 15


def test_a_new_reply_resets_nothing() -> None:
    trace = Trace()
    for number in range(20):
        trace.answer(attributes=messages(reply=says("assistant", f"Thought {number}"))).turn(*SEARCH)
    assert killed_at(trace) == 1 + 15


def test_the_first_repeat_after_something_else_that_was_new_is_not_counted() -> None:
    files = [("read", {"path": n}, f"{PAGE}{n}") for n in range(20)]
    assert actions(run(*files, READING[0], *files)) == []
    worker = each(lambda id: [("pop", {}, {"id": id}), ("resize", id, "ok")], UUIDS[:40])
    assert actions(dear(worker, tokens=1_000_000)) == []


def test_a_turn_is_as_good_as_its_best_call() -> None:
    def beside(others: list[Turn]) -> Trace:
        trace = Trace()
        for name, arguments, result, *_ in others:
            trace.turn(*SEARCH).tool(name, arguments, result)
        return trace

    assert actions(beside([("read", n, f"page {n}") for n in range(40)])) == []
    assert killed_at(beside([REREAD] * 50)) == 2 * (1 + 45)
    assert killed_at(beside([*[SEARCH] * 15, READING[0]])) is None


def test_a_kill_waits_for_each_call_that_the_model_asked_for() -> None:
    both = asks("search", {"q": "kettle"}) | {"parts": asks("search", {})["parts"] + asks("read", {})["parts"]}
    trace = run(*[SEARCH] * 15).model(attributes=messages(reply=both)).tool(*SEARCH).tool(*READING[0])
    assert killed_at(trace) is None


@pytest.mark.parametrize("error", ["Permission denied", "No such customer.", "Error: no column {n}"])
def test_a_run_that_keeps_making_new_calls_is_hinted_and_never_killed(error: str) -> None:
    turns = [("get", {"id": n}, error.format(n=WORDS[n % 12] * n), True) for n in range(70)]
    assert actions(run(*turns), max_waste_usd=0.01, **SMALL) == ["notify", "steer"]


@pytest.mark.parametrize(("models", "gap"), [(0, 0), (1, 0.3), (1, 20), (2, 0), (2, 0.3), (3, 5)])
def test_timing_gives_no_discount(models: int, gap: float) -> None:
    trace = Trace()
    for turn in range(20):
        for _ in range(models):
            trace.model()
        trace.tool(*SEARCH).wait(gap * (turn % 3))
    assert killed_at(trace) == 1 + 15


def test_good_work_before_a_loop_gives_no_discount() -> None:
    assert killed_at(run(*READING, *[SEARCH] * 20)) == len(READING) + 1 + 15


def test_a_tool_that_is_set_to_proof_is_killed_at_its_fourth_equal_call() -> None:
    payments = each(lambda word: [("pay_out", {"to": "a", "sum": 5}, f"Receipt {word}"), ("read", word, word)])
    assert actions(run(*payments)) == []
    findings = detect(Loop, run(*payments[:7]), tools={"pay_*": "proof"})
    assert [(found.action, found.urgent) for found in findings] == [("notify", True), ("steer", True), ("kill", True)]
    assert actions(run(*payments[:3]), tools={"pay_*": "proof"}) == ["notify"]
    assert actions(run(*payments[:5]), tools={"pay_*": "proof"}) == ["notify", "steer"]
    assert actions(run(*each(lambda word: [("pay_out", {"to": word}, "ok")])), tools={"pay_*": "proof"}) == []


@pytest.mark.parametrize("tool", ["read", 'say "hi"', "查询[订单]", "a.b"])
def test_the_setting_that_a_finding_names_exempts_its_tool(tool: str) -> None:
    line = detect(Loop, run(*[(tool, {}, PAGE)] * 20))[-1].advice.partition(" set ")[2].partition(" under ")[0]
    assert actions(run(*[(tool, {}, PAGE)] * 20), config=f"[detectors.loop.tools]\n{line}") == []


def test_kill_at_moves_both_of_its_limits() -> None:
    assert killed_at(run(*[SEARCH] * 20), kill_at=5) == 1 + 5
    assert killed_at(run(*[REREAD] * 20), kill_at=5) == 1 + 15


def test_no_kill_comes_without_a_hint_in_an_earlier_turn() -> None:
    assert actions(run(*[SEARCH] * 2), kill_at=1) == ["notify", "steer"]
    assert killed_at(run(*[SEARCH] * 9), kill_at=1) == 3
    assert killed_at(run(SEARCH).turn(*SEARCH).tool(*SEARCH).tool(*SEARCH), kill_at=1) is None


def test_a_late_span_that_completes_a_loop_brings_the_hint_alone() -> None:
    simulation = Simulation(Loop, live=True, kill_at=4, notify_at=4)
    steps = simulation.steps(run(*[SEARCH] * 5))
    simulation.send(*steps[:5], *steps[6:], steps[5])
    assert [signal.action for signal in simulation.signals] == ["steer"]


def test_late_alerts_do_not_delay_the_kill() -> None:
    assert killed_at(run(*[SEARCH] * 20), notify_at=99, steer_at=99) == 1 + 15


def test_the_settings_of_the_last_release_still_load() -> None:
    old = "[detectors.loop]\nnotify_at = 3\nsteer_at = 4.5\nkill_at = 5.5\npatience = 150\nhabit_runs = 50\npolls = 30"
    assert killed_at(run(*[SEARCH] * 20), config=f"{old}\nwait_seconds = 1800") == 1 + 6


def test_bad_settings_are_named() -> None:
    with pytest.raises(UserError, match="in that order"):
        Simulation(Loop, steer_at=2)
    with pytest.raises(UserError, match="kill_at"):
        Simulation(Loop, kill_at=0)
    with pytest.raises(UserError, match=r"tools.*'proof' or 'never'"):
        Simulation(Loop, tools={"pay": "always"})


def test_the_examples_of_names() -> None:
    assert doctest.testmod(purposes) == (0, 2)


def manual_table() -> str:
    lines = ["| Row | Repeated turns since anything new | Killed at |", "|---|---|---|"]
    for limit in TABLE:
        setting = f"`{limit.setting}`" if limit.times == 1 else f"{limit.times} × `{limit.setting}`"
        parts = [f"{limit.under(Loop()):g}" + f" ({setting})" * bool(limit.setting)]
        parts += [f"with {' and '.join(row.label for row in limit.also)} turns"] * bool(limit.also)
        lines.append(f"| **{limit.row.label.capitalize()}** | {limit.turns} | {', '.join(parts)} |")
    return "\n".join(lines)


def test_the_manual_has_the_table_that_the_code_makes() -> None:
    assert manual_table() in (ROOT / "docs/guides/loops.md").read_text("utf-8"), f"Put this in it:\n{manual_table()}"


def test_the_manual_gives_the_defaults() -> None:
    documented = tomllib.loads(blocks("guides/loops.md", "toml")[-1])["detectors"]["loop"]
    assert documented == {name: getattr(Loop, name) for name in LoopSettings.__annotations__ if name != "tools"}
    for config in blocks("guides/loops.md", "toml"):
        Simulation(None, config)
