from hypothesis import given
from hypothesis import strategies as st

from spanwatch.detectors.run import Call
from spanwatch.history.views.timeline import timeline
from spanwatch.protocol.step import Content, Step


def step(id, parent, kind, start, end, **fields):
    return Step("t", id, parent, "shop", kind, fields.pop("name", id), start, end, end, **fields)


def rows(steps, calls=None):
    return {row.span_id: row for row in timeline(steps, calls, lambda step: step.cost_usd, 0)}


def test_the_critical_path_takes_the_slowest_of_parallel_steps():
    shown = rows(
        [
            *(
                step("plan", "root", "model", 0, 1),
                step("quick", "http", "tool", 1, 2),
                step("inner", "slow", "model", 2, 4),
            ),
            *(step("http", "root", "other", 1, 2), step("slow", "root", "agent", 1, 5)),
            *(step("answer", "root", "model", 5, 6), step("root", "", "agent", 0, 6)),
        ]
    )
    assert [(id, row.depth, row.critical) for id, row in shown.items()] == [
        *(("root", 0, True), ("plan", 1, True), ("quick", 1, False)),
        *(("slow", 1, True), ("inner", 2, True), ("answer", 1, True)),
    ]


def test_repeats_are_marked_but_unknown_arguments_and_second_accounts_are_not():
    def call(id, start, arguments, result, parent=""):
        content = {"arguments": arguments and Content(5, arguments, arguments), "result": Content(5, result, result)}
        return step(id, parent, "tool", start, start + 1, name="search", **content)

    shown = rows(
        [
            *(call("a", 0, 1, 7), call("twin", 0, 1, 7, "a"), call("b", 1, 1, 8), call("c", 2, 1, 7)),
            *(call("d", 3, 2, 7), call("e", 4, None, 7), call("f", 5, None, 7)),
        ]
    )
    assert {id: (row.repeats, row.same_result) for id, row in shown.items() if row.repeats} == {
        "b": (1, False),
        "c": (2, True),
    }


def test_repeats_follow_the_rule_of_the_loop_detector():
    arguments = {
        "first": Content(5, 1, 1, gist=9),
        "relabelled": Content(5, 2, 2, gist=9),
        "with no gist": Content(5, 1, 1),
        "other": Content(5, 3, 3),
        "cut": Content(5, 4, 4, cut=True),
        "cut again": Content(5, 4, 4, cut=True),
    }
    steps = [
        step(id, "", "tool", at, at + 1, name="search", arguments=arguments[id]) for at, id in enumerate(arguments)
    ]
    assert {id: row.repeats for id, row in rows(steps).items() if row.repeats} == {"relabelled": 1, "with no gist": 2}


def test_a_call_that_two_spans_tell_of_costs_once_open_or_closed():
    steps = [step("outer", "", "model", 0, 2, cost_usd=1.0), step("inner", "outer", "model", 0.1, 1.9, cost_usd=1.0)]
    for calls in (None, [Call("model", "m", 0.1, 1.9, cost_usd=1.0)]):
        assert sum(row.cost_usd or 0 for row in rows(steps, calls).values()) == 1.0


def test_parallel_calls_each_get_their_own_cost():
    steps = [step(f"s{n}", "", "model", 0, 1 + n % 10) for n in range(30)]
    calls = [Call("model", f"s{n}", 0, 1 + n % 10, cost_usd=n + 1.0) for n in reversed(range(30))]
    assert {id: row.cost_usd for id, row in rows(steps, calls).items()} == {f"s{n}": n + 1.0 for n in range(30)}


@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from(["tool", "other"]), st.integers(0, 5)), max_size=12))
def test_every_call_shows_once_whatever_its_parents(spans):
    steps = [step(str(n), str(parent), kind, start, start + 1) for n, (parent, kind, start) in enumerate(spans)]
    shown = timeline(steps, None, lambda _: None, 0)
    assert sorted(row.span_id for row in shown) == sorted(each.span_id for each in steps if each.kind == "tool")


def test_a_very_deep_trace_is_no_trouble():
    assert len(rows([step(str(n), str(n + 1), "step", -n, n) for n in range(5000)])) == 5000


def test_a_killed_step_is_not_also_shown_as_paused():
    shown = rows([step("a", "", "tool", 0, 1, paused=True), step("b", "", "tool", 1, 2, paused=True, killed=True)])
    assert (shown["a"].flags, shown["b"].flags) == (["paused"], ["killed"])
