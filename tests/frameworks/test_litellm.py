"""The real LiteLLM proxy, set up as the manual says, between real clients and a scripted provider."""

import json
import re
import secrets
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import pytest

from spanwatch.agent.transport.signals import LIMIT_MESSAGE, STOPPED_MESSAGE
from tests.docs import blocks
from tests.frameworks.litellm_proxy import Proxy, Relay
from tests.frameworks.test_frameworks import environment
from tests.support.provider import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, Call, Provider, Reply, Request
from tests.support.runs import details, hint_of, runs_where, stopped_kill
from tests.support.server import Server
from tests.support.waiting import until

pytestmark = pytest.mark.slow

AGENTS = Path(__file__).parent / "agents" / "through_a_gateway.py"
ANSWER = "Your CANARY kettle ships on Tuesday."
MOST_PAID = 9
CONFIG = """
[server.tokens]
agent = "for-agents"
operator = "for-people"

[[detectors.budget.periods]]
period = "day"
per = "tenant"
tokens = 30_000
"""


def script(request: Request) -> Reply:
    """It follows a search's pages, and else searches again. Every call has the same id, as some providers give."""
    last = json.dumps((next(filter(None, map(request.body.get, ("messages", "input", "contents", "prompt")))))[-1])
    if "LAST" in last or "Never mind" in last:
        return ANSWER
    page = re.search(r"PAGE-\d+", last)
    tool = "shop-search_orders" if "shop-search_orders" in request.text else "search_orders"
    return [Call(tool, {"query": page[0] if page else "CANARY kettle"}, "call_1")]


class Site(NamedTuple):
    python: Path
    server: Server
    relay: Relay
    provider: Provider
    proxy: Proxy  # as the manual has it, with two workers
    twin: Proxy  # the same with one worker, which gunicorn forks, and with an MCP server
    other: Proxy  # with hints, a fallback model, a cache, and LiteLLM's own logging of messages off

    def run(self, *agents: dict, **shared: object) -> list[dict]:
        options = json.dumps([{"urls": [self.proxy.url]} | shared | agent for agent in agents])
        done = subprocess.run([self.python, AGENTS], input=options, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    python, folder = environment("litellm_proxy"), tmp_path_factory.mktemp
    with ExitStack() as stack:
        server = Server(folder("server"), config=CONFIG)
        server.token = "for-people"
        stack.callback(server.kill)
        relay = stack.enter_context(closing(Relay(server.start().http)))
        provider = stack.enter_context(Provider(script))

        def start(*args: str, env: dict, settings: dict) -> Proxy:
            env |= {"SPANWATCH_URL": relay.url, "SPANWATCH_TOKEN": "for-agents"}
            proxy = Proxy(python, folder("proxy"), provider.url, *args, env=env, settings=settings)
            return stack.enter_context(closing(proxy))

        # On a busy machine, a worker takes longer to start than uvicorn waits by default.
        proxy = start("--num_workers", "2", "--timeout_worker_healthcheck", "300", env={}, settings={})
        proxy.wait_ready(workers=2)
        twin = start("--run_gunicorn", env={"LITELLM_ENABLE_MCP_STDIO": "true"}, settings={})
        twin.wait_ready(workers=1)
        settings = {
            "turn_off_message_logging": True,
            "cache": True,
            "cache_params": {"type": "local", "mode": "default_off"},
        }
        other = start(env={"SPANWATCH_HINTS": "true", "SPANWATCH_FALLBACK_MODEL": "stronger"}, settings=settings)
        other.wait_ready(workers=1)
        yield Site(python, server, relay, provider, proxy, twin, other)


@pytest.fixture
def alias(site):
    """A key of this test's own. Whatever the test does, no content and no key may reach spanwatch."""
    site.provider.requests.clear()
    alias = f"app{secrets.token_hex(3)}"
    yield alias
    assert site.relay.sent and b"CANARY" not in site.relay.sent and b"kettle" not in site.relay.sent
    assert not any("cannot follow" in proxy.log.read_text() for proxy in (site.proxy, site.twin, site.other))
    assert not site.provider.asked("call_1--")


def key(alias: str, team: str = "") -> str:
    return f"sk-CANARY-{alias}-{team}"


def check_refusal(outcome: dict, api: str = "chat", message: str = STOPPED_MESSAGE) -> None:
    refusal = outcome["refusal"]
    assert (refusal["status"], refusal["tries"]) == (400, 1)
    error = refusal["body"]["error"]
    assert (error["type"], error["message"]) == ("invalid_request_error", message)
    if (api, message) == ("chat", STOPPED_MESSAGE):
        assert refusal["body"] == json.loads(blocks("guides/connect/litellm.md", "json")[0])
    assert refusal["body"].get("type") == ("error" if api == "messages" else None)
    assert re.fullmatch("[0-9a-f]{32}", outcome["trace_id"])


def check_stopped(site: Site, loop: dict, api: str = "chat") -> None:
    check_refusal(loop, api)
    assert len(loop["calls"]) <= MOST_PAID
    assert stopped_kill(site.server, loop)["detector"] == "loop"
    print(f"the loop paid for {len(loop['calls'])} calls")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api, model", [("chat", "gpt"), ("responses", "gpt"), ("messages", "claude")])
def test_a_loop_is_stopped_beside_a_busy_client_that_asked_the_same(site, alias, api, model, stream):
    people = {"follow_up": True}, {"pages": 19, "same_turns": 2}
    loop, busy = site.run(*people, key=key(alias), api=api, model=model, stream=stream)
    check_stopped(site, loop, api)
    assert (len(busy["calls"]), busy["answer"], loop["follow_up"]["answer"]) == (20, ANSWER, ANSWER)
    paid = len(loop["calls"]) + 21
    assert len(site.provider.requests) == paid and not site.provider.asked(hint_of(site.server, loop)[:30])

    runs = runs_where(site.server, f"key={alias}", 3, llm_calls=paid, input_tokens=paid * INPUT_TOKENS)
    [run] = [run for run in runs if run["llm_calls"] == 20]
    assert (run["agent"], run["cached_input_tokens"], run["output_tokens"]) == (
        alias,
        20 * CACHED_TOKENS,
        20 * OUTPUT_TOKENS,
    )
    assert run["cost_usd"] == pytest.approx(20 * {"gpt": 0.000132, "claude": 0.00222}[model])


@pytest.mark.parametrize("api, model", [("chat", "claude"), ("responses", "claude"), ("messages", "gpt")])
def test_it_holds_where_the_proxy_translates_between_apis(site, alias, api, model):
    people = {"stream": False}, {"stream": True}, {"stream": True, "pages": 9}
    *loops, busy = site.run(*people, key=key(alias), api=api, model=model)
    for loop in loops:
        check_stopped(site, loop, api)
    assert busy["answer"] == ANSWER


@pytest.mark.parametrize("way", [{"keep_turns": 1}, {"api": "responses", "chained": True}], ids=["trimmed", "chained"])
def test_it_needs_neither_the_history_nor_the_same_worker(site, alias, way):
    loop, busy = site.run({}, {"pages": 11}, key=key(alias), urls=[site.proxy.url, site.twin.url], **way)
    check_stopped(site, loop)
    assert busy["answer"] == ANSWER
    runs_where(site.server, f"key={alias}", 2, llm_calls=len(loop["calls"]) + 12)


@pytest.mark.parametrize(
    "way",
    [
        {"api": "gemini", "model": "gemini"},
        {"api": "gemini", "model": "gemini", "stream": True},
        {"api": "gemini"},
        {"api": "gemini", "stream": True},
        {"api": "responses", "referring": True},
        {"api": "responses", "body": {"background": True}},
        {"api": "responses", "body": {"background": True}, "chained": True},
    ],
    ids=["gemini", "gemini streamed", "translated", "translated streamed", "referring", "background", "both"],
)
def test_other_ways_in_are_stopped_and_priced(site, alias, way):
    loop, busy = site.run({}, {"pages": 7}, key=key(alias), urls=[site.proxy.url, site.twin.url], **way)
    check_stopped(site, loop, way["api"])
    assert busy["answer"] == ANSWER and "--" not in site.provider.requests[-1].text.partition('"spanwatch"')[0]
    paid = len(loop["calls"]) + 8
    runs = runs_where(site.server, f"key={alias}", 2, llm_calls=paid, input_tokens=paid * INPUT_TOKENS)
    assert all(run["cost_usd"] and run["tool_calls"] == run["llm_calls"] - 1 for run in runs)


def test_a_loop_with_a_reminder_every_third_turn_is_stopped(site, alias):
    [loop] = site.run({"reminds": 3, "follow_up": True}, key=key(alias))
    check_refusal(loop)
    assert len(loop["calls"]) <= MOST_PAID + 3 and loop["follow_up"]["answer"] == ANSWER


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", ["/v1/responses", "/v1/chat/completions"])
def test_the_calls_that_litellm_makes_around_its_own_mcp_tools_count(site, alias, path, stream):
    tools = [{"type": "mcp", "server_label": "litellm", "server_url": "litellm_proxy", "require_approval": "never"}]
    prompt = {"input" if "responses" in path else "messages": [{"role": "user", "content": "Where is my CANARY?"}]}
    body = {"model": "gpt", "tools": tools, "stream": stream} | prompt
    if stream and "chat" in path:
        body["stream_options"] = {"include_usage": True}
    [outcome] = site.run({"api": "once", "path": path, "body": body}, key=key(alias), urls=[site.twin.url])
    assert ANSWER in outcome["answer"] and len(site.provider.requests) == 2
    [run] = runs_where(site.server, f"key={alias}", llm_calls=2, tool_calls=1, input_tokens=2 * INPUT_TOKENS)
    assert run["cost_usd"] == pytest.approx(2 * 0.000132)


def test_calls_that_are_no_conversation_are_counted_and_refused(site, alias):
    message = {"model": "claude-sonnet-4-5", "max_tokens": 9, "messages": [{"role": "user", "content": "CANARY"}]}
    bodies = {
        "/v1/completions": {"model": "instruct", "prompt": "CANARY"},
        "/v1/responses/compact": {"model": "gpt", "input": "CANARY"},
        "/anthropic/v1/messages": message,
    }
    agents = [{"api": "once", "path": path, "body": body} for path, body in bodies.items()]
    assert all("answer" in outcome for outcome in site.run(*agents, key=key(alias)))
    runs_where(site.server, f"key={alias}", 3, llm_calls=3, input_tokens=3 * INPUT_TOKENS)

    assert site.server.cli("kill", "--agent", alias, "--for", "5m", "--reason", "by hand").returncode == 0
    agents.append({"api": "once", "path": "/v1/embeddings", "body": {"model": "gpt", "input": "CANARY"}})
    agents.append({"api": "gemini", "model": "gemini"})
    site.provider.requests.clear()
    for outcome in site.run(*agents, key=key(alias)):
        assert outcome["refusal"]["status"] == 400 and STOPPED_MESSAGE in str(outcome["refusal"]["body"])
    assert not site.provider.requests


def test_a_chained_loop_is_stopped_where_litellm_logs_no_messages(site, alias):
    for loop in site.run({}, {"stream": True}, key=key(alias), urls=[site.other.url], api="responses", chained=True):
        check_stopped(site, loop)


def test_two_people_who_get_one_cached_response_are_two_runs(site, alias):
    options = {"key": key(alias), "urls": [site.other.url], "pages": 1, "body": {"cache": {"use-cache": True}}}
    [first], [second] = site.run(options), site.run(options)
    assert len(site.provider.requests) == 2 and first["ids"] != second["ids"]
    runs = runs_where(site.server, f"key={alias}", 2, llm_calls=4)
    assert [run["input_tokens"] for run in runs] == [2 * INPUT_TOKENS, 0] and not runs[1]["cost_usd"]


def test_a_traceparent_names_the_run(site, alias):
    trace_id = secrets.token_hex(16)
    [loop] = site.run({"headers": {"traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-01"}}, key=key(alias))
    check_stopped(site, loop)
    assert loop["trace_id"] == trace_id


@pytest.mark.parametrize("where", ["header", "body", "metadata"])
def test_a_session_goes_on_after_a_kill_with_its_users_next_message(site, alias, where):
    session = {
        "header": {"headers": {"x-litellm-session-id": alias}},
        "body": {"body": {"litellm_session_id": alias}},
        "metadata": {"body": {"metadata": {"session_id": alias}}},
    }[where]
    [first] = site.run({"pages": 1}, key=key(alias), **session)
    [loop] = site.run({"follow_up": True}, key=key(alias), **session)
    check_stopped(site, loop)
    assert first["answer"] == loop["follow_up"]["answer"] == ANSWER
    runs_where(site.server, f"session={alias}", llm_calls=len(loop["calls"]) + 3, count=2)


def test_key_team_and_user_are_dimensions(site, alias):
    site.run({"key": key(alias, "search")}, {"key": key("")}, pages=1, body={"user": alias})
    named, nameless = sorted(runs_where(site.server, f"user={alias}", 2, llm_calls=4), key=lambda run: run["agent"])
    assert named["dimensions"] == {"key": alias, "team": "search", "tenant": "search", "user": alias}
    assert nameless["agent"] == "litellm" and re.fullmatch("[0-9a-f]{12}", nameless["dimensions"]["key"])
    until(lambda: details(site.server, named)["run"]["status"] == "finished")


def test_a_hint_reaches_the_model_by_choice(site, alias):
    apis = [
        {"api": "chat"},
        {"api": "responses"},
        {"api": "messages", "model": "claude"},
        {"api": "gemini", "model": "gemini"},
    ]
    for options in apis:
        site.provider.requests.clear()
        [loop] = site.run(options, key=key(alias), urls=[site.other.url])
        check_stopped(site, loop, options["api"])
        [hinted] = site.provider.asked(json.dumps(hint_of(site.server, loop))[1:-1])
        for request in site.provider.requests:
            assert (request.body.get("model") == "gpt-4o") == (request.time >= hinted.time)


def test_a_tenant_with_nothing_left_is_refused_before_its_first_call(site, alias):
    [spender] = site.run({"pages": 29}, {"pages": 9}, key=key(alias, alias))[:1]
    check_refusal(spender, message=LIMIT_MESSAGE)
    site.provider.requests.clear()
    apis = ["chat", "responses", "messages"] * 4
    refused = site.run(*({"api": api, "stream": n % 2 == 0} for n, api in enumerate(apis)), key=key(alias, alias))
    for api, outcome in zip(apis, refused, strict=True):
        check_refusal(outcome, api, LIMIT_MESSAGE)
    assert not site.provider.requests
    assert stopped_kill(site.server, refused[0])["detector"] == "budget"
    assert site.run({"pages": 1}, key=key(alias, "another"))[0]["answer"] == ANSWER


def test_a_failed_call_is_reported_and_reaches_the_client_as_it_is(site, alias):
    [outcome] = site.run({"model": "broken"}, key=key(alias))
    assert (outcome["refusal"]["status"], outcome["trace_id"]) == (404, None)
    [run] = runs_where(site.server, f"key={alias}", llm_calls=1)
    assert [(step["error_type"], step["flags"]) for step in details(site.server, run)["steps"]] == [
        ("NotFoundError", ["failed"])
    ]


def test_every_request_passes_while_the_server_hangs_or_is_down(site, alias):
    agents = [{"api": "chat"}, {"api": "responses", "stream": True}, {"api": "messages", "model": "claude"}]
    site.server.process.send_signal(signal.SIGSTOP)
    try:
        hanging = site.run(*agents, key=key(alias), pages=11, same_turns=10)
        site.server.kill()
        down = site.run(*agents, key=key(alias), pages=11, same_turns=10)
    finally:
        site.server.kill()
        site.server.start()
    assert [(len(outcome["calls"]), outcome["answer"]) for outcome in hanging + down] == [(12, ANSWER)] * 6
    runs_where(site.server, f"key={alias}", 6, llm_calls=72)
    assert len(site.proxy.workers()) == 2
