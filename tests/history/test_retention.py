import secrets

from spanwatch.history.store import steps
from spanwatch.history.store.schema import key_of
from spanwatch.history.views import audit, health
from spanwatch.history.views.query import Page
from tests.history.making import DAY, NOW, detail, found, listed, run, signal, steps_of, table, trace

LATER = NOW + 1000


def store(history, summaries, records=()):
    history.write([step for summary in summaries for step in steps_of(summary)], summaries, records)


def with_steps(history, numbers):
    with history.read() as db:
        stored = {step.trace_id for step in steps.load(db, {key_of(trace(number)) for number in numbers})}
    return {number for number in numbers if trace(number) in stored}


def test_steps_stay_for_remarkable_runs_and_a_sample(new_history):
    history = new_history(sample=0.1)
    remarkable = [
        *(run(0, actions={"loop": "record"}), run(1, failed=True), run(2, killed=True), run(3, seconds=60)),
        *(run(4, cost=5), run(5, status="open"), run(6, dimensions={"outcome": "Failure"})),
    ]
    store(history, [*remarkable, *map(run, range(7, 1017))])
    totals = table(history, "model")
    history.prune(NOW + 60)
    assert len(with_steps(history, range(1017))) == 1017
    history.prune(LATER)
    kept = with_steps(history, range(1017))
    assert kept >= {*range(7), *range(1007, 1017)}  # the latest are for `doctor`
    assert 70 <= len(kept) - 17 <= 130
    assert table(history, "model") == totals
    sampled_out = detail(history, min(set(range(1017)) - kept))
    assert (sampled_out.steps_kept, [row.cost_usd for row in sampled_out.steps]) == (False, [0.25, None])


def test_each_tier_has_its_own_retention(new_history):
    history, killed = new_history(), run(1, killed=True, dimensions={"user": "ann"})
    store(history, [killed], [found(killed), signal(killed)])

    def left(days):
        history.prune(NOW + days * DAY)
        with history.read() as db:
            log = audit.audit(db, Page()).entries
        return [bool(each) for each in (with_steps(history, [1]), listed(history), table(history, "user"), log)]

    assert left(6) == [True, True, True, True]
    assert left(8) == [False, True, True, True]
    assert left(31) == [False, False, True, True]
    store(history, [killed])  # a repeat of a pruned run
    assert table(history, "user") == {"ann": 0.25}
    assert left(402) == [False, False, False, False]


def test_steps_wait_an_hour_for_their_run(new_history):
    history = new_history(sample=0)
    history.write([step for number in range(30) for step in steps_of(run(number))])
    history.prune(LATER)
    history.write([], [run(0, failed=True)])
    history.prune(NOW + 3700)
    assert with_steps(history, range(30)) == {0, *range(20, 30)}
    with history.read() as db:
        assert len(health.latest_steps(db, "shop")) == 20
    history.prune(NOW + 8 * DAY)
    assert with_steps(history, range(30)) == set()


def test_the_cap_takes_steps_then_runs_and_never_totals_or_the_audit_log(new_history):
    history, first = new_history(max_megabytes=1), run(0, NOW - 5000, killed=True)
    store(history, [first], [signal(first)])
    for wave in range(6):
        numbers = range(1000 * wave + 1, 1000 * wave + 1001)
        store(history, [run(n, NOW - 4000 + n / 2, name=secrets.token_hex(50), failed=n % 2 == 0) for n in numbers])
        history.prune(NOW)
        assert history.path.stat().st_size <= 2**20
    remaining = listed(history)
    assert trace(6000) in remaining
    assert trace(1) not in remaining
    assert table(history, "agent") == {"shop": 6001 * 0.25}
    with history.read() as db:
        assert len(audit.audit(db, Page()).entries) == 1


def test_totals_by_session_cannot_crowd_out_the_runs(new_history):
    history = new_history(max_megabytes=1)
    for day in range(12):
        numbers = range(1000 * day, 1000 * day + 1000)
        history.write([], [run(n, NOW + (day - 12) * DAY, dimensions={"session": f"{n:036}"}) for n in numbers])
        history.prune(NOW)
    history.write([], [run(99_999, NOW - 20 * DAY)])  # from a backlog
    assert len(listed(history)) > 200
    assert sum(table(history, "session", limit=20_000).values()) == 12_001 * 0.25
