"""The refusal list, from the real engine to the agent library's check, on a clock that the test moves."""

import asyncio
import json
import tomllib
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.agent.transport import refusals as agent_side
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.content.values import label
from spanwatch.control.records import Erasure, digest
from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.protocol import refusals as wire
from spanwatch.settings import Settings
from spanwatch.streams.refusals import Refusals
from spanwatch.testing import Simulation, Trace
from tests.docs import ROOT

VECTORS = json.loads((ROOT / "packages" / "spanwatch-js" / "test" / "refusals.json").read_text("utf-8"))
HOUR = 3600.0
DAILY = '[[detectors.budget.periods]]\nperiod = "day"\nper = "tenant"\nsteps = 2\n'
MONTHLY = DAILY.replace("day", "month")


class World:
    """A server, and the list of an agent that is connected to it. It is 08:00 UTC on 15 January."""

    def __init__(self, config: str) -> None:
        self.server = Simulation(Budget, config, live=True)
        context = self.server.engine.context
        self.refusals = Refusals(context, context.orders)
        self.agent = RefusalList()
        self.connected = True
        self._told: set[str] = set()

    def use(self, calls: int, agent: str = "shop", **dimensions: str) -> Trace:
        trace = Trace(agent, dimensions=dimensions)
        for _ in range(calls):
            trace.model()
        self.server.play(trace)
        return trace

    def configure(self, config: str) -> None:
        self.server.engine.configure(Settings.model_validate(tomllib.loads(config)))

    def refusal(self, agent: str = "shop", **dimensions: str) -> str | None:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(agent_side, "time", SimpleNamespace(time=lambda: self.server.now))
            if self.connected:
                asyncio.run(self.refusals.refresh())
                self._told |= self.refusals.entries.keys()
                self.agent.update(self.refusals.encode(self._told))
            refusal = self.agent.refusal(agent, dimensions)
        return refusal and refusal.cause


def test_digests_are_those_of_the_typescript_package():
    for each in VECTORS["digests"]:
        assert wire.digest(each["dimension"], label(each["value"])) == each["digest"]


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
@pytest.mark.parametrize("own_time", [1e9, 3e9])
def test_the_vectors_that_the_typescript_package_shares(case, own_time, monkeypatch):
    monkeypatch.setattr(agent_side, "time", SimpleNamespace(time=lambda: own_time))
    refusals = RefusalList()
    for change in (VECTORS["list"], *case["changes"]):
        refusals.update(json.dumps(change).encode())
    for run in case["runs"]:
        refusal = refusals.refusal(run["agent"], run["dimensions"], VECTORS["trace_id"])
        assert (refusal and refusal.cause) == run["cause"], run


def test_a_budget_refuses_once_nothing_is_left():
    world = World(DAILY)
    world.use(1, tenant="acme")
    assert world.refusal(tenant="acme") is None
    world.use(1, tenant="acme")
    assert (world.refusal(tenant="acme"), world.refusal(tenant="globex")) == ("budget/daily tenant", None)


def test_a_refusal_ends_at_midnight_where_the_budget_is():
    world = World('[detectors.budget]\ntimezone = "Asia/Shanghai"\n' + DAILY)
    world.use(3, tenant="acme")
    midnight = world.server.now // HOUR * HOUR + 8 * HOUR
    world.server.wait(midnight - 1 - world.server.now)
    assert world.refusal(tenant="acme")
    world.connected = False
    world.server.wait(1)
    assert world.refusal(tenant="acme") is None
    world.connected = True
    assert world.refusal(tenant="acme") is None
    assert world.refusals.entries.keys() == {"policy", "lease"}
    world.use(3, tenant="acme")
    assert world.refusal(tenant="acme")


def test_a_monthly_budget_outlasts_the_daily_one():
    world = World(DAILY + MONTHLY)
    world.use(3, tenant="acme")
    world.server.wait(16 * 24 * HOUR)
    assert world.refusal(tenant="acme") == "budget/monthly tenant"
    assert [subject for _, _, subject in world.server.engine.context.published] == ["2027-01 tenant acme"]
    world.server.wait(24 * HOUR)
    assert world.refusal(tenant="acme") is None


def test_a_server_that_is_gone_refuses_for_a_minute_at_most():
    world = World(MONTHLY)
    world.use(3, tenant="acme")
    assert world.refusal(tenant="acme")
    world.connected = False
    world.server.wait(45)
    assert world.refusal(tenant="acme")
    world.server.wait(15)
    assert world.refusal(tenant="acme") is None


@pytest.mark.parametrize(
    "change",
    [
        DAILY.replace("steps = 2", "steps = 4"),
        DAILY + 'only = ["globex"]',
        "",
        "shadow = true\n" + DAILY,
        "[detectors.budget]\nenabled = false\n" + DAILY,
        '[detectors.budget]\naction = "steer"\n' + DAILY,
        '[detectors.budget]\nmax_action = "notify"\n' + DAILY,
        DAILY + '[[policy]]\ndimensions = { tenant = "ac*" }\nmax_action = "notify"',
    ],
)
def test_a_change_of_settings_ends_a_refusal(change):
    world = World(DAILY)
    world.use(3, tenant="acme")
    assert world.refusal(tenant="acme")
    world.configure(change)
    assert world.refusal(tenant="acme") is None


@pytest.mark.parametrize(
    ("first_rule", "agent", "refused"),
    [
        ('agent = "s*p"', "shop", True),
        ('agent = "s*p"', "research", False),
        ('agent = "s*x*p"', "shop", False),  # its ends fit, and its middle does not
        ('tool = "search"', "shop", False),  # a budget's finding names no tool
    ],
)
def test_a_rule_that_kills_counts_only_where_it_surely_applies(first_rule, agent, refused):
    world = World(f'{DAILY}[[policy]]\n{first_rule}\nmax_action = "kill"\n[[policy]]\nmax_action = "notify"')
    world.use(3, tenant="acme")
    assert bool(world.refusal(agent, tenant="acme")) == refused


def test_a_lowered_limit_refuses_at_once():
    world = World(DAILY.replace("steps = 2", "steps = 100"))
    world.use(3, tenant="acme")
    assert world.refusal(tenant="acme") is None
    world.configure(DAILY)
    assert world.refusal(tenant="acme")


def test_orders_begin_and_end_refusals():
    world = World(DAILY)
    world.use(3, tenant="acme")
    world.server.order("pause", seconds=30)
    world.server.order("kill", agent="research", seconds=HOUR)
    assert world.refusal(tenant="acme") is None
    assert world.refusal("research").startswith("operator/")
    world.server.wait(30)
    world.server.order("resume", agent="research")
    assert (world.refusal(tenant="acme"), world.refusal("research")) == ("budget/daily tenant", None)
    world.server.order("kill", agent="research")  # for the runs that are going, and no later one
    assert world.refusal("research") is None


@pytest.mark.parametrize("per", ["tenant", "cost center", "session"])
def test_an_erasure_ends_a_refusal_and_leaves_no_name(per):
    world = World("[detectors.budget]\nsession = { steps = 2 }" if per == "session" else DAILY.replace("tenant", per))
    for name in ("acme inc", "globex"):
        world.use(3, **{per: name})
    erasure = Erasure(id="1", dimension=per, digest=digest(per, "acme inc"), author="ann", time=world.server.now)
    world.server.engine.hear(erasure)
    assert world.refusal(**{per: "acme inc"}) is None and world.refusal(**{per: "globex"})
    assert "acme" not in str([world.server.engine.fleets.keys(), world.server.engine.context.published])
    world.server.wait(1)
    world.use(3, **{per: "acme inc"})
    world.server.engine.hear(erasure)  # as after a replay
    assert world.refusal(**{per: "acme inc"})


def test_the_list_names_nobody():
    policy = '[[policy]]\ndimensions = { tenant = "initech*", user = "ann" }\nmax_action = "notify"'
    world = World("[detectors.budget]\nsession = { steps = 2 }\n" + DAILY + policy)
    world.use(3, tenant="acme", session="chat-81")
    world.server.order("spare", session="chat-82")
    world.server.order("kill", session="chat-83", seconds=HOUR)
    [kill] = world.server.engine.context.orders.kills.values()
    kill.reason = "会话chat-83被滥用"
    assert world.refusal(tenant="acme", user="bob", session="chat-84")
    sent = world.refusals.encode(world.refusals.entries).decode()
    assert len(world.refusals.entries) == 6 and "会话[session]被滥用" in sent
    assert [name for name in ("acme", "initech", "ann", "chat-8") if name in sent] == []


def test_a_flood_of_tenants_cannot_grow_the_list_past_its_accounts():
    world = World("[limits]\nnames = 10\n" + DAILY)
    for number in range(200):
        world.use(2, tenant=f"tenant-{number}")
    assert world.refusal(tenant="tenant-199") and world.refusal(tenant="tenant-140")
    assert len(world.refusals.entries) < 70


def test_a_refused_run_is_a_stopped_one_and_teaches_no_baseline():
    server = Simulation(config="shadow = true", live=True)
    stamps = agent_side.Refusal("budget/daily tenant", "It is spent.").stamps()
    trace = Trace("shop").end(attributes=stamps)
    [finding] = server.play(trace)
    assert (finding.detector, finding.subject, finding.summary) == ("budget", "daily tenant", "It is spent.")
    assert [kill.status for kill in server.kills(trace)] == ["stopped"]
    assert server.finish() == [] and server.engine.fleets.keys() == []
    assert server.play(Trace("shop").end(attributes=stamps | {"spanwatch.refusal.cause": "loop/made up"})) == []


NAMES = st.sampled_from(["a", "ab", "aba", "b[a]", "甲b"])
SIMPLE_PATTERNS = NAMES | st.sampled_from(["*", "a*", "*b", "a*a", "b[*"])
ANY_PATTERNS = SIMPLE_PATTERNS | st.sampled_from(["?", "a?", "*b*", "a*b*a", "?b"])
DIMENSIONS = ("tenant", "session", "plan")
ACTIONS = st.sampled_from(["notify", "kill"])


@st.composite
def settings_files(draw, patterns):
    per = draw(st.sampled_from(["tenant", "agent", ""]))
    lines = [f"shadow = {json.dumps(draw(st.integers(0, 9)) == 9)}", "[detectors.budget]"]
    lines += [
        f'{key} = "{draw(st.sampled_from(["kill", "kill", "kill", "notify"]))}"' for key in ("action", "max_action")
    ]
    lines += ["[[detectors.budget.periods]]", 'period = "day"', f'per = "{per}"', "steps = 100"]
    for _ in range(draw(st.integers(0, 3))):
        effect = draw(st.sampled_from(["max_action", "raise_to"]))
        detector = draw(st.sampled_from(["budget", "b*", "loop"] + ["*"] * (effect == "max_action")))
        wanted = draw(st.dictionaries(st.sampled_from(DIMENSIONS), patterns, max_size=2))
        lines += ["[[policy]]", f'{effect} = "{draw(ACTIONS)}"', f'detector = "{detector}"']
        lines += [
            f'agent = "{draw(st.just("*") | patterns)}"',
            f'tool = "{draw(st.sampled_from(["*", "*", "search"]))}"',
        ]
        lines += [f'dimensions.{name} = "{pattern}"' for name, pattern in wanted.items()]
    return "\n".join(lines)


ORDERS = st.lists(
    st.tuples(
        st.sampled_from(["kill", "spare", "pause", "resume"]),
        st.dictionaries(st.sampled_from(["agent", "session"]), NAMES, min_size=1),
    ),
    max_size=3,
)
RUNS = st.fixed_dictionaries(dict.fromkeys(("agent", *DIMENSIONS), NAMES))


def refused_and_killed(config, orders, spender, run, known):
    """Whether the agent would refuse the run, knowing only some of it, and whether the server kills it."""
    world = World(config)
    world.use(2, **spender)
    world.configure(config.replace("steps = 100", "steps = 1"))
    for verb, target in orders:
        world.server.order(verb, seconds=HOUR, **target)
    refusal = world.refusal(**{name: run[name] for name in known})
    return bool(refusal), any(kill.status == "sent" for kill in world.server.kills(world.use(1, **run)))


@settings(max_examples=100)
@given(settings_files(ANY_PATTERNS), ORDERS, RUNS, RUNS, st.sets(st.sampled_from(DIMENSIONS)), st.booleans())
def test_an_agent_never_refuses_a_run_that_the_server_would_let_live(config, orders, other, run, hidden, same):
    refused, killed = refused_and_killed(config, orders, run if same else other, run, run.keys() - hidden)
    assert killed or not refused


@settings(max_examples=100)
@given(settings_files(SIMPLE_PATTERNS), ORDERS, RUNS)
def test_it_refuses_exactly_what_the_server_kills_if_it_knows_the_run_and_the_patterns_are_simple(config, orders, run):
    refused, killed = refused_and_killed(config, orders, run, run, run.keys())
    assert refused == killed
