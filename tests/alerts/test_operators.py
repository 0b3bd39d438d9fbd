"""Silencing, lifting and resending through a server: each does what was meant, once, under its author's name."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.alerts.test_server import looping
from tests.support.waiting import until

BY_ANN = {"author": "ann", "reason": "Rolling back", "seconds": 600}


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def server(request, serve, sink):
    """On Kafka it is one of two workers."""
    flags = ["--webhook", f"{sink.url}/hook"]
    if request.param == "kafka":
        flags += ["--kafka", request.getfixturevalue("kafka")]
        serve(*flags)
    server = serve(*flags)
    until(lambda: server.get("/api/silences").status == 200)
    return server


def twice_at_once(server, path, body):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda _: server.post(path, body), range(2)))


def logged(server, event):
    def entries():
        return [entry for entry in server.get("/api/audit").json()["entries"] if entry["event"] == event]

    return [(entry["by"], entry["target"], entry["reason"]) for entry in until(entries)]


def test_a_silence_says_what_it_matches_and_its_end_is_logged_once_as_its_enders(server):
    for agent in ("shop", "mail", "crm"):
        server.send(looping(agent).protobuf())
    until(lambda: len(server.get("/api/incidents").json()["firing"]) == 3)
    match = ["agent=shop", "agent=mail", "agent=crn", "detector=loop"]
    preview = server.cli("silence", "add", *match, "--reason", "x", "--dry-run").stdout
    assert preview.startswith("It matches 2 firing incidents: loop in ")
    assert ("in shop" in preview, "in mail" in preview) == (True, True)
    assert "No agent named 'crn' has sent spans lately; did you mean 'crm'?" in preview

    for path, body in (("/api/silences", BY_ANN), ("/api/silences/preview", {})):
        answer = server.post(path, body | {"match": {"detector": ["loop", "looop"]}})
        assert (answer.status, answer.body) == (400, b"no detector is named 'looop'; did you mean 'loop'?")
    repeated = server.request("POST", "/api/silences/preview", b'{"match": {"agent": "a", "agent": "b"}}')
    assert (repeated.status, b"given twice" in repeated.body) == (400, True)
    assert server.get("/api/silences").json() == []

    anns = server.post("/api/silences", BY_ANN | {"match": {"agent": ["shop", "mail"]}}).json()
    other = server.post("/api/silences", BY_ANN | {"match": {"agent": ["crm"]}}).json()
    assert other["match"] == {"agent": "crm"}
    answers = twice_at_once(server, f"/api/silences/{anns['id']}/end", {"author": "bob", "reason": "Done"})
    answers.append(server.post(f"/api/silences/{anns['id']}/end", {"author": "cy"}))
    assert [(answer.status, answer.json()["ended_by"]) for answer in answers] == [(200, "bob")] * 3
    server.post(f"/api/silences/{other['id']}/end", {})
    assert logged(server, "end of silence") == [
        ("someone who gave no name", "agent=crm", ""),
        ("bob", "agent=shop, agent=mail", "Done"),
    ]


def test_lifting_one_order_leaves_the_others_with_its_target(server):
    first, *others = (
        server.post("/api/commands", BY_ANN | {"verb": verb, "agent": "shop"}).json()["id"]
        for verb in ("pause", "pause", "spare")
    )
    lift = {"verb": "resume", "order_id": first, "author": "bob"}
    assert {answer.status for answer in twice_at_once(server, "/api/commands", lift)} <= {201, 204}
    assert server.post("/api/commands", lift).status == 204
    assert [order["id"] for order in server.get("/api/commands").json()] == others
    assert logged(server, "order to resume") == [("bob", "agent shop", "Lifted the pause that ann gave.")]

    assert server.cli("resume", "--id", others[0]).stdout == "Lifted one order about the runs of agent shop.\n"
    assert [order["verb"] for order in server.get("/api/commands").json()] == ["spare"]


def test_a_dismissed_notification_is_never_sent_and_that_is_logged_once(server, sink):
    sink.script["/hook"] += [400]
    server.send(looping().protobuf())
    (item,) = until(lambda: server.get("/api/alerts/failed").json())
    assert server.cli("alerts", "dismiss", "--all", "--author", "bob").stdout == "Dismissed: 1.\n"
    until(lambda: not server.get("/api/alerts/failed").json() and logged(server, "dismissal"))
    assert server.post("/api/alerts/dismiss", {"ids": [item["id"]], "author": "cy"}).json() == {"ids": []}
    assert logged(server, "dismissal") == [("bob", f"{item['id']} to webhook", "")]
    assert b"Alerts are not reaching" not in server.get("/").body


def test_a_resend_that_fails_says_so_and_each_is_logged_once(server, sink):
    sink.script["/hook"] += [400]
    sink.standing["/hook"] = 404
    server.send(looping().protobuf())
    (item,) = until(lambda: server.get("/api/alerts/failed").json())
    assert (item["status"], item["error"]) == ("given up", "HTTP 400")

    result = server.cli("alerts", "resend", item["id"], "--author", "bob")
    assert (result.returncode, result.stderr.startswith(f"Not delivered: {item['id']}")) == (1, True)
    (item,) = server.get("/api/alerts/failed").json()
    assert (item["status"], item["error"]) == ("retrying", "HTTP 404")

    again = {"ids": [item["id"]], "author": "cy"}
    assert server.post("/api/alerts/resend", again).json()["ids"] == []
    sink.standing.clear()
    until(lambda: not server.get("/api/alerts/failed").json())
    assert server.post("/api/alerts/resend", again).json() == {"ids": [], "undelivered": []}
    assert logged(server, "resend") == [("bob", f"{item['id']} to webhook", "")]
    assert [post.json["id"] for post in sink.at("/hook", 200)].count(item["id"]) == 1
