"""The API and the commands, against one server that has seen the frameworks' captures."""

import csv
import gzip
import io
import json
import re
import shlex
import shutil
import subprocess
import time

import jsonschema
import pytest

from spanwatch.recording.parts import encode_part
from spanwatch.testing import Trace
from spanwatch.web import app  # noqa: F401  (it declares the routes)
from spanwatch.web.routes import ROUTES
from tests.console.steps import output
from tests.docs import ROOT, blocks
from tests.recording.making import Chat, parts_of
from tests.support.server import SPANWATCH, Server
from tests.support.waiting import until

CAPTURES = sorted((ROOT / "tests/data/captures").glob("*.pb.gz"))
CONFIG = "[runs]\ngrace_seconds = 0.2\nidle_seconds = 1\n[prices.tools]\nsearch = 0.003\n"
FORMULA = "=HYPERLINK(1);@x\x1b[2J\x9b\r\n"
GROUPINGS = ["agent", "model", "tool", "cause", "step", "session", "user", "tenant", "prompt_version"]


def own_traces():
    def start(agent="shop", **dimensions):
        return Trace(agent, start=time.time() - 1000, dimensions=dimensions)

    looping, long = start(user="alice", tenant="acme"), start(user="bob", tenant="acme", prompt_version="v1")
    for _ in range(9):
        looping.turn("search", {"order": 7}, ["Order 17", "Order 70"])
    for number in range(130):
        long.turn("search", {"page": number}, f"page {number} " * 9).tool("fetch", {"page": number}, number)
    odd = start(FORMULA, user=FORMULA, model="+1").turn(FORMULA).model("unpriced-model")
    versions = [
        start(prompt_version=version).turn("search").answer(input_tokens=tokens + number)
        for version, tokens in (("v12", 1000), ("v13", 900), ("v14", 9000))
        for number in range(4)
    ]
    return [looping.end(attributes={"spanwatch.killed": True}), *(trace.end() for trace in (long, odd, *versions))]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    (folder / "spanwatch.toml").write_text(CONFIG)
    (folder / "own.jsonl").write_bytes(b"\n".join(trace.json() for trace in own_traces()))
    return ["--config", str(folder / "spanwatch.toml"), str(folder / "own.jsonl"), *map(str, CAPTURES)]


@pytest.fixture(scope="module")
def replayed(files):
    done = subprocess.run([*SPANWATCH, "replay", "--format", "jsonl", *files], capture_output=True, check=True)
    return [line for line in map(json.loads, done.stdout.splitlines()) if line["type"] == "run"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, files, replayed):
    server = Server(tmp_path_factory.mktemp("server"), config=CONFIG)
    try:
        server.start()
        for body in [*(gzip.decompress(path.read_bytes()) for path in CAPTURES), *open_lines(files[2])]:
            server.send(body)
        until(lambda: server.get("/api/costs").json()["total"]["runs"] == len(replayed))
        yield server
    finally:
        server.kill()


def open_lines(path):
    return (ROOT / path).read_bytes().splitlines()


@pytest.mark.parametrize("source", ["server", "files"])
@pytest.mark.parametrize("limit", ["2", "1000"])
def test_every_breakdown_adds_up_to_replays_total(server, files, replayed, source, limit):
    by = ",".join([*GROUPINGS, "dimension.model"])
    report = output(server, "report", "--format", "json", "--by", by, "--limit", limit, *files * (source == "files"))
    tables = json.loads(report)
    assert [table["by"] for table in tables] == by.split(",")
    for column in ("cost_usd", "input_tokens", "cached_input_tokens", "output_tokens"):
        expected = sum(run[column] or 0 for run in replayed)
        assert expected > 0
        for table in tables:
            added = sum(row[column] or 0 for row in table["rows"])
            assert (added, table["total"][column]) == pytest.approx((expected, expected), abs=1e-9), table["by"]


def test_a_tool_costs_its_price_and_the_tokens_that_its_results_add(server):
    rows = server.get("/api/costs?by=tool&agent=shop").json()["rows"]
    costs = {row["name"]: (row["calls"], row["cost_usd"]) for row in rows}
    assert costs["fetch"][0] == 130 and not costs["fetch"][1]  # the prompt never grew
    # Four runs' prompts grew by about 8,000 tokens after a search, and four more by 0 to 3.
    assert costs["search"] == (151, pytest.approx(151 * 0.003 + 4 * 7951.5 * 2.5e-6, rel=0.001))
    models = {row["name"]: row["cost_usd"] for row in server.get("/api/costs?by=model").json()["rows"]}
    assert models["unpriced-model"] is None
    assert models["(paid tools)"] == pytest.approx((9 + 130 + 12) * 0.003)


def test_each_runs_steps_add_up_to_its_cost(server):
    for run in server.get("/api/runs?limit=1000").json()["runs"]:
        steps = server.get(f"/api/runs/{run['trace_id']}?run={run['run_id']}&limit=1000").json()["steps"]
        assert sum(step["cost_usd"] or 0 for step in steps) == pytest.approx(run["cost_usd"] or 0), run
        assert server.get(f"/runs/{run['trace_id']}").status == 200


def test_span_text_stays_text_in_terminals_and_spreadsheets(server):
    for command in (["report", "--by", "agent,tool,user,dimension.model"], ["export"]):
        for format in ("csv", "text" if command[0] == "report" else "jsonl"):
            text = output(server, *command, "--format", format)
            assert "HYPERLINK" in text
            assert text.replace("\n", "").isprintable()
            if format == "csv":
                cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
                assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
                assert "'+1" in cells


def test_export_filters_alike_from_files_and_the_server(server, files):
    flagged = [
        [
            json.loads(line)
            for line in output(server, "export", "--finding", "loop", "--where", "tenant=acme", *more).splitlines()
        ]
        for more in ([], files)
    ]
    assert [[(run["dimensions"]["user"], run["findings"]["loop"]) for run in runs] for runs in flagged] == [
        [("alice", "kill")]
    ] * 2


def test_compare_exits_1_only_for_a_worse_candidate(server):
    assert output(server, "compare", "--by", "prompt_version", "v12", "v13")
    worse = server.cli("compare", "--by", "prompt_version", "v12", "v14")
    assert worse.returncode == 1
    assert re.search(r"cost a run .* worse", worse.stdout)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("report --by tennant", "did you mean 'tenant'"),
        ("report --since lately", "--since: give an age"),
        ("export --where acme", "tenant=acme"),
        ("compare --by prompt_version v12 v99", "candidate has 0"),
        ("erase alice", "DIMENSION=VALUE"),
        ("review --right nothing", "no finding has this id"),
    ],
)
def test_a_mistake_gets_one_line(server, args, cause):
    done = server.cli(*args.split())
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert cause in done.stderr


def test_replay_will_not_write_its_page_over_spans(server, files):
    before = open_lines(files[2])
    assert "not an HTML page" in server.cli("replay", "--html", *files[2:]).stderr
    assert open_lines(files[2]) == before


@pytest.mark.parametrize(
    "query",
    [
        "limit=0",
        "limit=1e99",
        "since=9999-12-31",
        "since=0001-01-01",
        "until=0001-01-01",
        "before=nan",
        "before=-1",
        "agent=%00%ff",
        "by=%00",
        "offset=99999999999999999999",
    ],
)
def test_odd_parameters_never_break_a_page_or_the_api(server, query):
    run = server.get("/api/runs?limit=1").json()["runs"][0]["trace_id"]
    for path in (
        "runs",
        f"runs/{run}",
        "runs/%27",
        "costs",
        "agents",
        "versions",
        "tools",
        "audit",
        "review",
        "incidents",
        "incidents/x",
    ):
        for prefix in ("/", "/api/"):
            assert server.get(f"{prefix}{path}?{query}").status in (200, 400, 404), prefix + path


def test_an_unknown_parameter_is_refused_only_where_it_could_be_a_misspelled_one(server):
    statuses = [server.get(f"/api/{path}?_=1").status for path in ("runs", "commands", "silences", "alerts/failed")]
    assert statuses == [400, 200, 200, 200]


def test_the_description_has_every_route_and_the_answers_fit_it(server):
    description = server.get("/api/openapi.json").json()
    described = {
        f"{method.upper()} {path}": each for path, both in description["paths"].items() for method, each in both.items()
    }
    assert described.keys() == {route.name for route in ROUTES if re.match("/(api/|v1/|metrics|[a-z]+z$)", route.path)}
    ids = {
        "trace_id": server.get("/api/runs?only=killed").json()["runs"][0]["trace_id"],
        "id": server.get("/api/incidents").json()["firing"][0]["id"],
    }
    [part] = parts_of(Chat("Where is my order?").turn("find", {}, "shipped").answer("On its way.").trace)
    part.trace_id = ids["trace_id"]
    assert server.request("POST", "/v1/recordings", encode_part(part)).status == 204
    for name, operation in described.items():
        assert operation["summary"], name
        assert ("requestBody" in operation) == name.startswith("POST"), name
        status, answer = next(iter(operation["responses"].items()))
        assert ("content" in answer) == (status not in ("101", "204")), name
        content = operation["responses"].get("200", {}).get("content", {})
        if name.startswith("GET") and (media := content.get("application/json")):
            answer = server.get(name[4:].format(**ids)).json()
            jsonschema.validate(answer, media["schema"] | {"components": description["components"]})


def test_the_manuals_examples_run(server, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("spans.jsonl", "main/a.jsonl", "branch/a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\n".join(open_lines(files[2])))
    lines = [
        line
        for section in ("cost", "comparing-versions", "exports", "the-api")
        for block in blocks(f"guides/reports.md#{section}", "sh")
        for line in block.splitlines()
    ]
    assert len(lines) > 8
    for line in lines:
        program, *args = shlex.split(line.partition(" > ")[0], comments=True)
        if program == "curl":
            assert server.get(args[-1].removeprefix("http://127.0.0.1:4318")).status == 200, line
        else:
            assert output(server, *args), line


def test_erase_as_the_manual_says_leaves_nothing_in_the_history(serve):
    [config], [command] = blocks("operate/data.md", "toml"), blocks("operate/data.md", "sh")
    server = serve(config=config + CONFIG)
    hers, his, *_ = own_traces()
    server.send(hers.protobuf() + his.protobuf())
    total = until(lambda: (total := server.get("/api/costs").json()["total"])["runs"] == 2 and total)
    assert "alice" in output(server, "export")
    assert hers.trace_id in output(server, "review")
    assert output(server, *shlex.split(command)[1:], "--yes") == "Erased 1 run.\n"
    server.kill()
    server.start()
    assert [json.loads(line)["trace_id"] for line in output(server, "export").splitlines()] == [his.trace_id]
    assert server.get("/api/costs").json()["total"] == pytest.approx(total)
    assert re.search(r"erasure .* one user", output(server, "audit"))
    assert [path.name for path in server.data_dir.glob("history.db*") if b"alice" in path.read_bytes()] == []


@pytest.mark.slow
def test_erasure_and_totals_hold_through_a_rebuild_from_kafka(serve, kafka):
    server = serve("--kafka", kafka, config=CONFIG)
    hers, his, *_ = own_traces()
    server.send(hers.protobuf() + his.protobuf())

    def users():
        answer = server.get("/api/costs?by=user")
        return {row["name"]: round(row["cost_usd"], 9) for row in answer.json()["rows"]} if answer.status == 200 else {}

    before = until(lambda: len(found := users()) == 2 and found)
    assert output(server, "erase", "user=alice", "--yes") == "Erased 1 run.\n"
    server.stop()
    shutil.rmtree(server.data_dir)
    server.start()
    until(lambda: users() == {"bob": before["bob"], "(none)": before["alice"]})
    assert [server.get(f"/api/runs/{trace.trace_id}").status for trace in (hers, his)] == [404, 200]
