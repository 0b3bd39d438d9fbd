import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from spanwatch.control.erasures import digest_of
from spanwatch.detectors.run import Summary
from spanwatch.history import History, steps
from spanwatch.history.schema import key_of
from spanwatch.history.views import audit
from spanwatch.history.views.query import Page
from spanwatch.records import Command, Incident, Silence
from spanwatch.spans.step import Step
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
    assert table(history, "tenant") == {"acme": 0.25, "(none)": 0.75}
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


def test_erasing_a_tenant_reaches_totals_whose_runs_are_long_gone(new_history):
    history = new_history()
    write(history, [run(1, dimensions=HERS), run(3, dimensions={"user": "bob", "tenant": "other"})])
    history.prune(NOW + 40 * DAY)
    write(history, [erasure("tenant", "acme", NOW + 41 * DAY)])
    assert traces_in(history) == []
    assert table(history, "user") == {"bob": 0.25, "(none)": 0.25}
