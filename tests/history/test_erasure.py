import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from spanwatch.control.erasures import ERASED, digest_of, whose
from spanwatch.control.records import Command, Incident, Silence
from spanwatch.detectors.run import Summary
from spanwatch.history import History
from spanwatch.history.store import records, steps
from spanwatch.history.store.erasure import linked
from spanwatch.history.store.schema import key_of
from spanwatch.history.views import audit
from spanwatch.history.views.query import Page
from spanwatch.protocol.refusals import TRACE
from spanwatch.protocol.step import Step
from tests.history.making import DAY, NOW, detail, erasure, found, listed, run, signal, steps_of, table, trace

ALICE = "alice.o'neil@example.com"
HERS = {"user": ALICE, "session": "her-session", "tenant": "acme"}


def traces_in(history):
    """Which private things the files still hold, byte for byte or in compressed steps."""
    stored = b"".join(path.read_bytes() for path in history.path.parent.glob(f"{history.path.name}*"))
    with history.read() as db:
        stored += repr(steps.load(db, {key_of(trace(number)) for number in range(10)})).encode()
    return [word for word in ("alice", "her-session", trace(1), trace(2)) if word.encode() in stored]


def story():
    killed, bystander = run(1, killed=True, dimensions=HERS), run(3, dimensions={"user": "bob", "tenant": "acme"})
    unnamed_yet = run(2, status="open", calls=[])
    named = run(2, turns=2, dimensions=HERS)
    over = f"The user {ALICE} has used $9.00 of a budget of $10.00 for the day."
    about = {"agent": "shop", "detector": "budget", "subject": "daily user warning", "summary": over, "time": NOW}
    by_ann = {"author": "ann", "time": NOW, "until": NOW + 60}
    return [
        *(killed, *steps_of(killed), found(killed), signal(killed, reason=over)),
        *(unnamed_yet, *steps_of(run(2)), named, found(named, withheld="fuse")),
        *(bystander, *steps_of(bystander), found(bystander)),
        found(bystander, id="fleet", scope="fleet", trace_id=None, dimensions={}, **about),
        Incident(id="i", status="firing", action="notify", severity="info", count=1, opened=NOW, **about),
        Command(id="c1", verb="spare", reason=f"asked by {ALICE}.", session="her-session", **by_ann),
        Command(id="c2", verb="kill", reason="her run", trace_id=trace(1), **by_ann),
        Silence(id="s", reason="known", match={"dimension.user": ALICE}, **by_ann),
    ]


def write(history, items):
    kinds = [[item for item in items if isinstance(item, kind)] for kind in (Step, Summary)]
    history.write(*kinds, [item for item in items if not isinstance(item, Step | Summary)])


@pytest.mark.parametrize("seed", range(20))
def test_erasure_holds_in_any_order(new_history, seed):
    history, items = (
        new_history(),
        [*story(), replace(erasure("user", ALICE), linked=[digest_of("session", "her-session")])],
    )
    if seed:
        items *= 2
        random.Random(seed).shuffle(items)
    for item in items:
        write(history, [item])
    history.prune(NOW + 20)
    assert traces_in(history) == []
    assert listed(history) == [trace(3)]
    assert table(history, "user") == table(history, "user", agent="shop") == {"bob": 0.25, "(none)": 0.75}
    assert table(history, "tenant") == {"acme": 1.0}
    assert (detail(history, 1), detail(history, 3).steps_kept, len(detail(history, 3).findings)) == (None, True, 1)
    with history.read() as db:
        events = sorted(entry.event for entry in audit.audit(db, Page()).entries)
    assert events == ["erasure", "kill", "order to kill", "order to spare", "silence", "withheld kill"]


def test_the_search_for_leftovers_finds_them_before_erasure(new_history):
    history = new_history()
    write(history, story())
    assert len(traces_in(history)) == 4


def test_no_byte_is_left_in_a_busy_file(new_history):
    history, rng = new_history(), random.Random(1)
    for wave in range(10):
        users = [ALICE if rng.random() < 0.05 else f"al{rng.random()}" for _ in range(300)]
        write(
            history,
            [run(300 * wave + at, NOW - rng.randrange(DAY), dimensions={"user": u}) for at, u in enumerate(users)],
        )
    write(history, [erasure("user", ALICE)])
    assert "alice" not in traces_in(history)


def test_an_order_outlasts_a_restart_and_spares_later_runs(new_history):
    history = new_history()
    write(history, [run(5, NOW + 60, dimensions=HERS), erasure("user", ALICE)])
    history.close()
    with closing(History(history.path, history.settings)) as history:
        write(history, [run(1, dimensions=HERS), run(6, NOW + 90, dimensions=HERS)])
        assert listed(history) == [trace(5), trace(6)]
        assert table(history, "user") == {ALICE: 0.5, "(none)": 0.25}


@pytest.mark.parametrize("days", [0, 40], ids=["runs kept", "runs pruned"])
def test_a_tenants_bill_outlasts_its_users_erasure_but_not_its_own(new_history, days):
    history, later = new_history(), NOW + days * DAY + 60
    write(history, [run(1, dimensions=HERS), run(2, dimensions={"user": ALICE, "tenant": ALICE})])
    history.prune(later)
    write(history, [erasure("user", ALICE, later)])
    assert table(history, "tenant") == {"acme": 0.25, "(none)": 0.25}
    assert (traces_in(history), listed(history)) == ([], [])
    write(history, [erasure("tenant", "acme", later + 1)])
    assert table(history, "tenant") == {"(none)": 0.5}
    assert not any(b"acme" in path.read_bytes() for path in history.path.parent.glob(f"{history.path.name}*"))


def test_erasing_a_tenant_reaches_totals_whose_runs_are_long_gone(new_history):
    history = new_history()
    write(history, [run(1, dimensions=HERS), run(3, dimensions={"user": "bob", "tenant": "other"})])
    history.prune(NOW + 40 * DAY)
    write(history, [erasure("tenant", "acme", NOW + 41 * DAY)])
    assert traces_in(history) == []
    assert table(history, "user") == {"bob": 0.25, "(none)": 0.25}


def stored(history):
    with history.read() as db:
        return records.load(db, "kind != 'erasure' ORDER BY seq")


def incident(id, **fields):
    usual = {"agent": "shop", "detector": "loop", "subject": "search", "status": "firing", "action": "kill"}
    return Incident(id=id, severity="info", count=1, opened=NOW, time=NOW, **usual | fields)


@pytest.mark.parametrize("value", ["5", "the", "search", "shop", "张伟"])
@pytest.mark.parametrize("first", [True, False])
def test_a_value_that_is_also_a_word_is_erased_from_nothing_else(new_history, value, first):
    text = "5 of the agent's 6 turns called search in shop for 张伟."
    own, other = run(1, dimensions={"user": value}), run(2, dimensions={"user": "bob", "tenant": value})
    by_ann = {"author": "ann", "reason": text, "time": NOW, "until": NOW + 60}
    others = [
        found(other, summary=text, subject=value, evidence={"user": value}),
        signal(other, reason=text),
        found(other, id="fleet", scope="fleet", summary=text, subject=value, dimensions={}),
        incident("new", summary=text, whose=whose(other.dimensions, NOW), trace_ids=[other.trace_id]),
        incident("old", summary=text, trace_ids=[other.trace_id]),
        incident(
            "tenant", detector="budget", summary=f"The tenant {value} has used $9 of a budget of $10 for the day."
        ),
        Command(id="c1", verb="pause", agent=value, **by_ann),
        Command(id="c2", verb="spare", session=value, **by_ann),
        Silence(id="s", match={"subject": value, "dimension.tenant": [value], "dimension.user": "bob"}, **by_ann),
    ]
    history, batches = new_history(), [[own, other, *others], [erasure("user", value)]]
    for batch in reversed(batches) if first else batches:
        write(history, batch)
    assert listed(history) == [other.trace_id]
    assert sorted(map(repr, stored(history))) == sorted(map(repr, others))


@pytest.mark.parametrize("from_0_1_0", [True, False])
def test_an_incident_loses_the_words_of_an_erased_run_and_keeps_what_others_share(new_history, from_0_1_0):
    history, hers = new_history(), run(1, dimensions={"user": "search"})
    said = {"summary": "Her words.", "trace_ids": [trace(1), trace(3)]}
    shared, own = incident("shared", detector="slow_tool", **said), incident("own", detector="refunds", **said)
    if not from_0_1_0:
        owners = whose(hers.dimensions, NOW)
        shared, own = replace(shared, tool="search", whose=owners), replace(own, whose=owners)
    loop = incident("loop", whose=own.whose, **said)
    outage = found(hers, id="outage", scope="fleet", detector="tool_failure_rate", dimensions={})
    findings = [found(hers, detector="slow_tool", tool="search"), found(hers, id="r", detector="refunds"), outage]
    write(history, [hers, *findings, shared, own, loop, incident("outage", detector=outage.detector, **said)])
    write(history, [erasure("user", "search")])
    kept = stored(history)
    assert replace(outage, trace_id=None) in kept
    assert {each.id: (each.subject, each.summary, each.trace_ids) for each in kept if isinstance(each, Incident)} == {
        "shared": ("search", ERASED, [trace(3)]),
        "loop": ("search", "Her words.", [trace(3)]),
        "own": (ERASED, ERASED, [trace(3)]),
        "outage": ("search", "Her words.", [trace(3)]),
    }


def test_a_kill_and_its_verdict_are_erased_after_their_run_has_expired(new_history):
    history, hers = new_history(), run(1, killed=True, dimensions=HERS)
    finding = found(hers, evidence={"user": ALICE}, whose=whose(HERS, NOW))
    order = Command(id="c", verb="spare", author="ann", reason=ALICE, time=NOW, until=NOW, trace_id=trace(1))
    write(history, [hers, finding, signal(hers, reason=ALICE), finding.verdict(True, "ann", NOW), order])
    history.prune(NOW + 40 * DAY)
    assert listed(history) == [] and "alice" in repr(stored(history))
    write(history, [erasure("user", ALICE, NOW + 41 * DAY)])
    assert len(stored(history)) == 3 and traces_in(history) == []


@pytest.mark.parametrize("days", [0, 40])
def test_only_sessions_that_were_always_hers_go_with_a_user(new_history, days):
    history = new_history()
    sessions = [(ALICE, "hers"), (ALICE, "shared"), ("bob", "shared"), ("bob", "his"), (ALICE, "named nowhere")]
    write(history, [run(at, dimensions={"user": user, "session": name}) for at, (user, name) in enumerate(sessions)])
    history.prune(NOW + days * DAY)
    with history.read() as db:
        digests = linked(db, "user", ALICE, [trace(0), trace(3)], ["hers", "shared", "his", "unknown"])
    assert digests == [digest_of(TRACE, trace(0))] * (not days) + [digest_of("session", "hers")]


@pytest.mark.parametrize(
    ("dimension", "fields"),
    [
        ("user", {"detector": "purchases", "subject": ALICE}),
        ("task_type", {"detector": "cost_spike", "subject": f"warm-up {ALICE}"}),
    ],
)
def test_a_fleet_finding_that_names_no_owner_is_known_by_its_subject(new_history, dimension, fields):
    history, hers = new_history(), run(1, dimensions={dimension: ALICE})
    write(history, [hers, found(hers, scope="fleet", dimensions={}, summary=ALICE, **fields)])
    if dimension == "user":
        write(history, [incident("i", summary=ALICE, trace_ids=[trace(1)], **fields)])
    write(history, [erasure(dimension, ALICE)])
    assert traces_in(history) == []
