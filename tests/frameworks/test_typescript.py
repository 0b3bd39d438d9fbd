"""packages/spanwatch-js: its own tests, and the packed package in a real Vercel AI SDK agent."""

import shutil
import subprocess

import pytest

from spanwatch.agent.transport.signals import STOPPED_MESSAGE
from spanwatch.testing import Trace
from tests.agent.conftest import certificate  # noqa: F401 (a fixture)
from tests.agent.test_streaming import documented_location, tinyproxy
from tests.docs import ROOT, blocks
from tests.frameworks.stopping import PATIENT, check_hints, model_environment, stored_run
from tests.support.model import ANSWER, LOOP_CALLS, SEARCHES, Model
from tests.support.programs import free_port, require
from tests.support.proxy import nginx
from tests.support.waiting import until

pytestmark = pytest.mark.slow

PACKAGE = ROOT / "packages" / "spanwatch-js"
WAYS = pytest.mark.parametrize("way", [[], ["--stream"]], ids=["generateText", "streamText"])
PAGES = {"readme": "packages/spanwatch-js/README.md", "manual": "guides/connect/typescript.md"}


def run(folder, program, *arguments):
    done = subprocess.run([require(program), *arguments], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spanwatch-js")
    shutil.copytree(PACKAGE, folder, ignore=shutil.ignore_patterns("node_modules", "dist", "build"), dirs_exist_ok=True)
    run(folder, "npm", "ci", "--no-audit", "--no-fund")
    return folder


@pytest.fixture(scope="module")
def project(package):
    """A user's project, which has the packed package, the example and the manual's code. It finds the SDK above it."""
    folder = package / "project"
    installed = folder / "node_modules" / "spanwatch-js"
    installed.mkdir(parents=True)
    run(package, "npm", "pack")
    run(installed, "tar", "--strip-components=1", "-xf", *package.glob("*.tgz"))
    (folder / "package.json").write_text('{"type": "module"}')
    shutil.copy(package / "example" / "agent.ts", folder)
    for name, page in PAGES.items():
        (folder / f"{name}.ts").write_text("\n".join(blocks(page, "ts")).replace("Where is my", f"TASK-plain-{name}"))
    (folder / "tsconfig.json").write_text(
        '{"extends": "../tsconfig.json", "compilerOptions": {"rootDir": ".", "outDir": "out"}, "include": ["*.ts"]}'
    )
    run(folder, "npx", "--no-install", "tsc")
    return folder


def start(project, model, url, *arguments, program="agent.js", **variables):
    environment = model_environment(model) | {"SPANWATCH_URL": url} | variables
    command = [require("node"), f"out/{program}", *arguments]
    return subprocess.Popen(command, cwd=project, env=environment, stdout=subprocess.PIPE, text=True)


def lines_of(agent):
    """What it printed. It must end by itself."""
    try:
        output = agent.communicate(timeout=120)[0]
    finally:
        agent.kill()
    assert agent.returncode == 0
    return output.splitlines()


def test_its_own_tests_pass(package):
    run(package, "npm", "test")


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (PACKAGE / "package-lock.json").read_text()


def test_a_server_that_records_plain_otlp_records_its_runs(project, serve):
    server = serve(config="[recording]\notlp = true")
    with Model() as model:
        lines_of(start(project, model, server.url, "TASK-loop-1"))
    assert server.metric("spanwatch_spans_total", source="stream") > 0
    [kill] = until(lambda: server.get("/api/review").json()["kills"])
    until(lambda: "TASK-loop-1" in server.get(f"/api/runs/{kill['trace_id']}/transcript").body.decode())


@WAYS
def test_a_looping_agent_is_stopped_beside_a_healthy_one(project, serve, way):
    server = serve(config=PATIENT + '\n[server.tokens]\nagent = "for-agents"\noperator = "for-people"')
    server.token = "for-people"
    with Model() as model:
        agent = start(project, model, server.url, *way, "TASK-loop-1", "TASK-healthy-1", SPANWATCH_TOKEN="for-agents")
        stopped, answer = lines_of(agent)
    assert stopped.startswith("Stopped by loop: ") and answer == ANSWER
    assert server.metric("spanwatch_spans_total", source="stream") > 0
    [kill] = until(lambda: server.get("/api/review").json()["kills"])
    run = stored_run(server, kill["trace_id"])  # once the receipt says "stopped"
    [drew] = [finding["span_id"] for finding in run["findings"] if finding["id"] == kill["id"]]
    [end] = [run["run"]["start"] + row["offset"] + row["seconds"] for row in run["steps"] if row["span_id"] == drew]
    assert sum(start > end for start in model.calls["TASK-loop-1"]) <= 1
    check_hints("agent", model, server, "loop-1", kill)


@WAYS
def test_it_reconnects_and_aborts_a_model_call_in_flight(project, serve, way):
    server = serve()
    with Model() as model:
        agent = start(project, model, server.url, *way, "TASK-stuck-1")
        try:
            [run] = until(lambda: server.get("/api/runs").json()["runs"])
            until(lambda: len(model.calls["TASK-stuck-1"]) == 2)
            server.kill()
            server.start()
            assert server.cli("kill", "--run", run["trace_id"], "--reason", "by hand").returncode == 0
            assert lines_of(agent) == ["Stopped by operator: by hand"]
        finally:
            agent.kill()


@WAYS
def test_a_new_process_makes_no_call_for_a_tenant_with_nothing_left(project, serve, way):
    tenant = " 租户\u3000甲 "  # the library and the server must tidy it alike
    server = serve(config='[[detectors.budget.periods]]\nperiod = "month"\nper = "tenant"\nsteps = 20')
    spender = Trace("shop-agent", dimensions={"tenant": tenant})
    for _ in range(20):
        spender.model()
    server.send(spender.protobuf())
    with Model() as model:
        tasks = [f"TASK-healthy-{number}" for number in range(10)]
        stops = lines_of(start(project, model, server.url, *way, *tasks, TENANT=tenant))
        assert stops == ["Stopped by budget: The run was refused: its monthly tenant budget is spent."] * 10
        assert not model.calls
        assert lines_of(start(project, model, server.url, *way, tasks[0], TENANT="globex")) == [ANSWER]

    def statuses() -> list[str]:
        refused = server.get("/api/runs?only=killed").json()["runs"]
        return [
            kill["status"] for run in refused for kill in server.get(f"/api/runs/{run['trace_id']}").json()["kills"]
        ]

    until(lambda: statuses() == ["stopped"] * 10)


def test_a_run_is_killed_by_its_own_budget_and_no_span_is_lost_to_broken_text(project, serve):
    (project / "out" / "limited.js").write_text("""
        import { trace } from "@opentelemetry/api";
        import { connect } from "spanwatch-js";
        const attributes = { "gen_ai.operation.name": "chat", "gen_ai.input.messages": "half an emoji: \\ud83d" };
        await connect({ service: "shop-agent" }).run("answer", { budget: { steps: 3 } }, async (run) => {
          while (!run.killed) {
            const call = trace.getTracer("shop").startSpan("chat", { attributes });
            await new Promise((resolve) => setTimeout(resolve, 20));
            call.end();
          }
        }).catch((killed) => console.log(killed.detector));
    """)
    server = serve()
    with Model() as model:
        assert lines_of(start(project, model, server.url, program="limited.js")) == ["budget"]
    assert server.get("/api/dead-letters").json() == []


def test_a_commonjs_project_on_opentelemetry_1_stops_an_agent_that_answers_a_browser(project, serve):
    (project / "handler.cts").write_text("""
        import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
        import { BasicTracerProvider } from "opentelemetry-sdk-1";
        import { connect, spanProcessor } from "spanwatch-js";
        import { guard, hints } from "spanwatch-js/ai";

        async function main() {
          const contextManager = new AsyncLocalStorageContextManager().enable();
          new BasicTracerProvider({ spanProcessors: [spanProcessor] }).register({ contextManager });
          const watch = connect({ service: "shop-agent" });
          const [ai, { openai }, { z }] = await Promise.all([import("ai"), import("@ai-sdk/openai"), import("zod")]);
          ai.registerTelemetry(new (await import("@ai-sdk/otel")).OpenTelemetry());
          const search_orders = ai.tool({ inputSchema: z.object({ query: z.string() }), execute: () => ["A-17"] });
          const model = ai.wrapLanguageModel({ model: openai.chat("gpt-4o-mini"), middleware: hints });
          const agent = new ai.ToolLoopAgent({ model, tools: { search_orders }, stopWhen: ai.stepCountIs(100) });
          const uiMessages = [{ id: "1", role: "user", parts: [{ type: "text", text: "TASK-loop-1" }] }];
          const response = await watch.run("chat", () => guard(ai.createAgentUIStreamResponse)({ agent, uiMessages }));
          console.log(await response.text());
        }
        void main();
    """)
    # Under node16, TypeScript refuses to require an ES module.
    options = ["--ignoreConfig", "--module", "node16", "--strict", "--skipLibCheck", "--types", "node"]
    run(project, "npx", "--no-install", "tsc", *options, "handler.cts")
    (project / "handler.cjs").rename(project / "out" / "handler.cjs")
    server = serve(config=PATIENT)
    with Model() as model:
        no_modules = {"NODE_OPTIONS": "--no-experimental-require-module"}
        events = lines_of(start(project, model, server.url, program="handler.cjs", **no_modules))
    assert f'data: {{"type":"error","errorText":"{STOPPED_MESSAGE}"}}' in events
    assert len(model.calls["TASK-loop-1"]) < LOOP_CALLS
    [kill] = until(lambda: server.get("/api/review").json()["kills"])
    stored_run(server, kill["trace_id"])
    check_hints("handler", model, server, "loop-1", kill)


def test_it_goes_through_https_proxy(project, serve, certificate, tmp_path):  # noqa: F811
    server, port = serve(config="[detectors.budget]\nrun.steps = 3"), free_port()
    tls = f"listen 127.0.0.1:{port} ssl; ssl_certificate {certificate.path}; ssl_certificate_key {certificate.key};"
    with nginx(tmp_path / "nginx", free_port(), tls + documented_location(server)), tinyproxy(tmp_path) as proxy:
        variables = {"https_proxy": proxy, "no_proxy": "", "NODE_EXTRA_CA_CERTS": str(certificate.path)}
        with Model() as model:
            [stopped] = lines_of(start(project, model, f"https://127.0.0.1:{port}", "TASK-budget-1", **variables))
    assert stopped.startswith("Stopped by budget") and server.metric("spanwatch_spans_total", source="stream") > 0
    assert f"CONNECT 127.0.0.1:{port}" in (tmp_path / "tinyproxy.log").read_text()


def test_it_answers_with_no_server(project):
    with Model() as model:
        assert lines_of(start(project, model, f"http://127.0.0.1:{free_port()}", "TASK-healthy-1")) == [ANSWER]


def test_the_examples_of_the_manual_run(project, serve, monkeypatch):
    monkeypatch.setitem(SEARCHES, "plain", [])
    server = serve()
    with Model() as model:
        for name in PAGES:
            assert lines_of(start(project, model, server.url, program=f"{name}.js")) == [ANSWER]
    until(lambda: [run["llm_calls"] for run in server.get("/api/runs").json()["runs"]] == [1, 1])
