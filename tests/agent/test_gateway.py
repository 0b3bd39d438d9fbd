"""The gateway's guard without a gateway. Two guards that take requests in turn stand for workers."""

import copy
import json
import time
import uuid
from contextlib import closing
from itertools import cycle, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from opentelemetry import propagate

from spanwatch.agent import RunKilled, connect
from spanwatch.agent.gateway import joining, marks
from spanwatch.agent.gateway.guard import AdmittedRequest, GatewayLink, Guard
from spanwatch.agent.gateway.request import Caller
from spanwatch.agent.route import plan_route
from spanwatch.agent.transport import signals
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.spans.privacy import Redactor
from tests.agent.test_stream import order
from tests.spans.test_answers import conversation
from tests.support import provider
from tests.support.runs import details, runs_where, stopped_kill
from tests.support.waiting import until

MARK = "Zm9vYmFy0"
TOOLS = [{"type": "function", "function": {"name": "search_orders"}}]
AN_HOUR_LEFT = {"time": 1000.0, "expires": 4600.0, "ttl": 3600.0}  # from a server whose clock is far behind
ORDERS = json.dumps([{"order": "A-17", "item": "CANARY"}])
SEARCH = [provider.Call("search_orders", {"query": "CANARY"}, "call_1")]
(chat, _), (responses, _), (messages, message_events) = provider.APIS.values()


class Gateway:
    def __init__(self, url: str, hints: bool = False) -> None:
        links = [GatewayLink(plan_route(url), Redactor(), "gateway") for _ in range(2)]
        self.workers = [Guard(link, hints, Phrases()) for link in links]
        self.next_worker = cycle(self.workers).__next__
        assert all(link.ready(30) for link in links)

    def call(self, caller: Caller, body: dict, response: dict) -> tuple[AdmittedRequest, dict]:
        """Returns the response as the client gets it."""
        worker, self.forwarded = self.next_worker(), copy.deepcopy(body)
        call = worker.admit(caller, self.forwarded)
        marks.remove(self.forwarded.get("messages") or self.forwarded.get("input"))
        step = call.step("model", "gpt-4o-mini")
        step.input_tokens, step.finish = 100, "tool_calls" if "search_orders" in json.dumps(response) else "stop"
        worker.report(call, step, response)
        assert worker.link.flush(30)
        return call, call.marked(response)

    def close(self) -> None:
        for worker in self.workers:
            worker.link.close()


class Person:
    """A client of chat completions."""

    def __init__(self, gateway: Gateway, key: str = "key", tools: bool = True, **dimensions: str) -> None:
        self.gateway, self.caller = gateway, Caller("shop-agent", dimensions, key, {})
        self.messages: list[dict] = [{"role": "user", "content": "Where is my CANARY?"}]
        self.tools = TOOLS if tools else []

    def turn(self, own_id: str = "") -> str:
        """Returns the request's trace id."""
        response = chat("gpt", "", SEARCH) if self.tools else chat("gpt", "Hello.", [])
        self.call, answer = self.gateway.call(self.caller, {"messages": self.messages, "tools": self.tools}, response)
        self.messages.append(reply := answer["choices"][0]["message"])
        for call in reply.get("tool_calls", ()):
            call["id"] = own_id or call["id"]
            self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": ORDERS})
        return self.call.place.run.trace_id

    def say(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})


@pytest.fixture
def gateway(stand_in):
    gateway = Gateway(stand_in.url, hints=True)
    yield gateway
    gateway.close()
    assert b"CANARY" not in b"".join(stand_in.bodies)


@pytest.fixture
def clock(monkeypatch):
    """The time by which sessions are cut, at the start of an hour."""
    clock = SimpleNamespace(now=time.time() // 3600 * 3600)
    monkeypatch.setattr(joining, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def signal(stand_in, gateway, clock):
    def send(trace_id: str, action: str = "kill", run_id: str = "", **fields: object) -> dict:
        run = SimpleNamespace(trace_id=trace_id, run_id=run_id)
        sent = stand_in.signal(run, action, **AN_HOUR_LEFT | fields)
        heard = [worker.link.kills if action == "kill" else worker.link.steers for worker in gateway.workers]
        until(lambda: all(recent.find(trace_id, run_id) for recent in heard))
        return sent

    return send


def is_refused(person: Person, **options: str) -> bool:
    try:
        person.turn(**options)
    except RunKilled:
        return True
    return False


def test_two_people_with_the_same_bytes_are_two_runs_and_a_kill_reaches_one(gateway, signal, stand_in):
    ana, bo = Person(gateway), Person(gateway)
    [(anas, bos)] = {(ana.turn(), bo.turn()) for _ in range(3)}
    assert anas != bos and "--" not in json.dumps(gateway.forwarded)
    kill = signal(anas)
    assert is_refused(ana) and is_refused(ana) and bo.turn() == bos
    assert until(lambda: stand_in.receipts)[0]["signal_id"] == kill["id"]

    ana.say("Try the other shop.")
    [next_run] = {ana.turn(), ana.turn()}
    assert next_run not in (anas, bos)


def test_a_trimmed_history_stays_in_its_run_and_no_two_turns_look_like_a_retry(gateway):
    ana, runs, ids = Person(gateway), set(), []
    for _ in range(70):
        runs.add(ana.turn())
        ana.messages = ana.messages[-2:]
        ids.append(ana.messages[-1]["tool_call_id"])
    assert len(runs) == 1 and len(set(ids[:62])) == len(set(ids[-62:])) == 62


def test_a_message_that_a_program_adds_to_every_result_begins_no_run(gateway, signal):
    ana, runs = Person(gateway), []
    for _ in range(4):
        runs.append(ana.turn())
        ana.say("Here is the screen now.")
    assert len(set(runs[1:])) == 1
    signal(runs[-1])
    assert is_refused(ana)
    ana.say("Stop clicking.")
    assert not is_refused(ana)


def test_a_copied_mark_does_not_join_another_keys_run(gateway):
    ana, bo = Person(gateway), Person(gateway, key="other")
    anas = ana.turn()
    bo.messages = list(ana.messages)
    assert bo.turn() != anas


@pytest.mark.parametrize("make_id", [lambda: f"call_{uuid.uuid4().hex}", lambda: str(uuid.uuid4())])
def test_a_client_that_makes_its_own_random_ids_is_joined_by_them(gateway, make_id):
    ana, bo = Person(gateway), Person(gateway)
    runs = [(ana.turn(make_id()), bo.turn(make_id())) for _ in range(4)]
    [(anas, bos)] = set(runs[1:])
    assert anas != bos


@pytest.mark.parametrize("own_id", ["call_0", "functions.search_orders_in_the_shop:0"])
def test_ids_that_anyone_might_have_join_nothing_and_the_history_is_sent(gateway, own_id):
    ana = Person(gateway)
    assert len({ana.turn(own_id) for _ in range(4)}) == 4
    assert [exchange.turns_ago for exchange in ana.call.prompt.exchanges] == [2, 1, 0]


def traced(person: Person, trace_id: str) -> Person:
    person.caller = person.caller._replace(headers={"traceparent": f"00-{trace_id}-{uuid.uuid4().hex[:16]}-01"})
    return person


def test_a_trace_is_one_run_whose_conversations_have_parents_of_their_own(gateway, signal):
    trace_id = uuid.uuid4().hex
    helpers = [Person(gateway, session="chat-1") for _ in range(2)]
    assert {traced(helper, trace_id).turn() for helper in helpers * 2} == {trace_id}
    assert helpers[0].call.place.span_id != helpers[1].call.place.span_id
    signal(trace_id)
    assert is_refused(helpers[0]) and is_refused(traced(Person(gateway), trace_id))


def test_a_new_traceparent_on_each_request_does_not_split_a_conversation(gateway):
    ana = Person(gateway)
    runs = [traced(ana, f"{n:032x}").turn() for n in range(1, 5)]
    assert len(set(runs[1:])) == 1


@pytest.mark.parametrize("header", ["nonsense", f"00-{'0' * 32}-{'1' * 16}-01"])
def test_a_bad_traceparent_is_passed_over(gateway, header):
    ana, bo = Person(gateway), Person(gateway)
    ana.caller = bo.caller = ana.caller._replace(headers={"traceparent": header})
    assert ana.turn() == ana.turn() != bo.turn()


def test_a_run_of_the_agent_library_is_joined_through_its_baggage(gateway, signal, stand_in, shop):
    ana = Person(gateway)
    with connect(stand_in.url, service="caller", provider=shop.provider) as watch, watch.run() as run:
        propagate.inject(ana.caller.headers)
    assert ana.turn() == run.trace_id and (ana.call.place.run.run_id, ana.call.agent) == (run.run_id, "caller")
    signal(run.trace_id, run_id=run.run_id)
    assert is_refused(ana)


def test_a_session_is_one_run_until_a_kill_and_its_user_goes_on_in_the_next(gateway, signal):
    first, second = Person(gateway, session="chat-1"), Person(gateway, session="chat-1")
    [killed] = {first.turn(), second.turn(), first.turn()}
    others = [Person(gateway, session="chat-2"), Person(gateway, key="other", session="chat-1")]
    signal(killed)
    assert is_refused(first) and is_refused(second) and not any(map(is_refused, others))

    first.say("Try the other shop.")
    [next_run] = {first.turn() for _ in range(3)}
    assert next_run != killed and is_refused(second)
    signal(next_run)
    assert is_refused(first) and not is_refused(Person(gateway, session="chat-1"))


def test_a_killed_session_without_tools_is_refused_for_a_minute(gateway, signal, clock):
    ana = Person(gateway, tools=False, session="chat-1")
    killed = ana.turn()
    ana.say("Observation: nothing.")
    assert ana.turn() == killed
    signal(killed)
    ana.say("Observation: nothing.")
    assert is_refused(ana) and is_refused(ana)
    clock.now += 61
    assert ana.turn() != killed


def test_a_conversation_keeps_its_run_when_its_sessions_hour_ends(gateway, clock):
    ana = Person(gateway, session="chat-1")
    began_in = ana.turn()
    clock.now += 3600
    assert ana.turn() == began_in != Person(gateway, session="chat-1").turn()


def test_each_worker_gives_a_hint_once_and_only_to_its_run(gateway, signal):
    ana, bo = Person(gateway), Person(gateway)
    signal(ana.turn(), "steer", hint="Try something else.")
    signal(bo.turn(), "steer", hint="Long ago.", ttl=3000)
    endings = []
    for person in (bo, bo, ana, ana, ana, ana):
        person.turn()
        endings.append(gateway.forwarded["messages"][-1]["content"])
    assert endings == [ORDERS, ORDERS, "Try something else.", "Try something else.", ORDERS, ORDERS]


def test_a_kill_lasts_for_its_time_to_live_however_many_come_after_it(gateway, signal, clock):
    ana = Person(gateway)
    signal(ana.turn(), ttl=100)
    for worker in gateway.workers:
        for number in range(30_000):
            worker.link.kills.add(signals.Signal(str(number), "kill", f"{number:032x}", **AN_HOUR_LEFT))
    clock.now += 99
    assert is_refused(ana)
    clock.now += 2
    assert not is_refused(ana)


@pytest.mark.parametrize("offset", [-7200, 7200])
def test_kills_and_orders_hold_while_the_servers_clock_is_hours_from_ours(plain_server, monkeypatch, offset):
    server, real = plain_server, time.time
    monkeypatch.setattr(time, "time", lambda: real() + offset)
    killed = uuid.uuid4().hex
    order(server, trace_id=killed)
    order(server, agent=f"bad{offset}", seconds=1800)
    with closing(Gateway(server.url)) as gateway:
        bad = Person(gateway)
        bad.caller = bad.caller._replace(agent=f"bad{offset}")
        assert is_refused(traced(Person(gateway), killed)) and is_refused(bad) and not is_refused(Person(gateway))


def test_a_run_ends_with_the_models_answer(gateway, stand_in):
    ana = Person(gateway)
    ana.turn()
    assert [span["spanwatch.kind"] for span in stand_in.spans()] == ["model"]
    ana.tools = []
    ana.turn()
    assert [span["spanwatch.kind"] for span in stand_in.spans()] == ["model", "model", "agent"]


JSON = st.recursive(
    st.none()
    | st.integers()
    | st.sampled_from(["tool", "assistant", "tool_use", "tool_result", f"a--{MARK}", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "type", "content", "tool_calls", "id", "call_id", "tool_call_id"]), inner
        )
    ),
    max_leaves=12,
)


def test_any_body_is_admitted(gateway):
    @given(st.dictionaries(st.sampled_from(["messages", "input", "tools", "previous_response_id"]), JSON))
    def check(body):
        gateway.workers[0].admit(Caller("shop-agent", {}, "key", {}), body)
        marks.remove(body.get("messages") or body.get("input"))

    check()


@given(st.text(min_size=1))
def test_a_mark_comes_off_as_it_went_on(call_id):
    calls = [provider.Call("search", {"id": "7", "call_id": "8"}, call_id)]
    for build, history in (
        (chat, lambda response: [response["choices"][0]["message"]]),
        (responses, lambda response: response["output"]),
        (messages, lambda response: [response]),
    ):
        original = build("model", "", calls)
        untouched = copy.deepcopy(original)
        marked = copy.deepcopy(marks.add(original, MARK))
        assert original == untouched and json.dumps(marked).count(MARK) == 1
        marks.remove(history(marked))
        assert marked == original


def test_a_pydantic_response_is_marked_in_a_copy_within_openais_limit():
    call_id = "call_" + "a" * 24
    response = ChatCompletion.model_validate(chat("gpt", "", [provider.Call("search", {}, call_id)]))
    [marked] = marks.add(response, MARK).choices[0].message.tool_calls
    assert (marked.id, len(marked.id)) == (f"{call_id}--{MARK}", 40)
    assert response.choices[0].message.tool_calls[0].id == call_id


@given(st.lists(st.integers(0, 1500)))
def test_an_event_stream_is_marked_wherever_it_is_cut(cuts):
    calls = [provider.Call("search", {"type": "tool_use", "id": "水壶"}, "toolu_1")]
    whole = "".join(message_events(messages("claude", "", calls))).encode() + b": no end"
    edges, stream = [0, *sorted(cuts), len(whole) + 1500], marks.EventStream(MARK)
    passed = b"".join(stream.feed(whole[start:end]) for start, end in pairwise(edges))
    assert passed + stream.rest() == whole.replace(b"toolu_1", f"toolu_1--{MARK}".encode())


def test_the_server_stops_a_loop_whose_history_the_provider_keeps(plain_server):
    server = plain_server
    gateway, caller = Gateway(server.url), Caller("shop-agent", {"key": "shop"}, "key", {})
    body, paid = {"input": "Where is my CANARY?", "tools": TOOLS}, 0
    try:
        with pytest.raises(RunKilled):
            for _ in range(20):
                call, response = gateway.call(caller, body, responses("gpt", "", SEARCH))
                paid += 1
                result = {"type": "function_call_output", "call_id": response["output"][0]["call_id"], "output": ORDERS}
                body = {"previous_response_id": response["id"], "input": [result], "tools": TOOLS}
                if server.signal(trace_id := call.place.run.trace_id, wait=0.1, action="kill"):
                    until(lambda: all(one.link.kills.find(trace_id, "") for one in gateway.workers))
    finally:
        gateway.close()
    [run] = runs_where(server, "key=shop", llm_calls=paid, tool_calls=paid - 1)
    assert paid <= 9 and stopped_kill(server, run)["detector"] == "loop"
    assert "search_orders" in details(server, run)["findings"][0]["summary"]


@pytest.mark.parametrize(("answer", "unsupported"), [("I found no order 48213.", 0), ("I found none. Pay $12.95.", 1)])
def test_an_answer_after_an_empty_result_is_checked_against_the_request(gateway, answer, unsupported):
    worker = gateway.workers[0]
    call = worker.admit(Caller("shop-agent", {}, "key", {}), {"messages": conversation("[]")})
    step = call.step("model", "gpt-4o-mini")
    worker.report(call, step, chat("gpt", answer, []))
    assert (step.dialogue.answer.admits, step.dialogue.answer.unsupported) == (True, unsupported)
    assert "order 48213" not in repr(call)


@pytest.mark.parametrize("reminder", ["Keep your list up to date.", "Still to do: task {turn}."])
def test_a_reminder_every_third_turn_neither_splits_a_run_nor_gets_past_its_kill(gateway, signal, clock, reminder):
    ana, runs = Person(gateway), []
    for turn in range(1, 19):
        runs.append(ana.turn())
        if turn % 3 == 0:
            ana.say(reminder.format(turn=turn))
    assert len(set(runs[6:])) == 1
    signal(runs[-1])
    assert is_refused(ana)
    ana.messages.pop()
    ana.say("Try the other shop.")
    if "{" in reminder:  # it may be another reminder
        assert is_refused(ana)
        clock.now += 61
    assert ana.turn() != runs[-1]


def test_a_steered_run_goes_to_the_fallback_model_unless_the_provider_has_its_history(gateway, signal, stand_in):
    worker = Guard(gateway.workers[0].link, False, Phrases(), fallback="stronger")
    ana, bo = Person(gateway), Person(gateway)
    bo.turn()
    signal(ana.turn(), "steer", hint="Try something else.")
    result = {"type": "function_call_output", "call_id": ana.messages[-1]["tool_call_id"], "output": ORDERS}
    chained = {"previous_response_id": "resp_1", "input": [result]}
    bodies = [{"model": "usual"} | body for body in [*({"messages": one.messages} for one in (ana, ana, bo)), chained]]
    for body in bodies:
        worker.admit(ana.caller, body)
    assert [body["model"] for body in bodies] == ["stronger", "stronger", "usual", "usual"]
    assert [receipt["status"] for receipt in until(lambda: stand_in.receipts)] == ["steered"]
