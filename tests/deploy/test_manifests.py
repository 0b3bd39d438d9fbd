"""The Dockerfile, the Compose stack and the Helm chart, as far as they can be checked with no container engine."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from spanwatch.common.errors import UserError
from spanwatch.settings import load_settings
from spanwatch.streams.kafka.commits import UNCOMMITTED_RECORDS
from spanwatch.streams.kafka.topics import Topics
from tests.docs import ROOT, blocks
from tests.support.programs import require

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "spanwatch"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"(SPANWATCH_\w+)=(\S+)", DOCKERFILE))
REQUIRED = {"image": {"repository": "example.com/spanwatch"}, "tokensSecret": "tokens"}


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.fixture
def settings_in_container(monkeypatch, tmp_path):
    def load(variables, config=""):
        for name, value in (IMAGE_VARIABLES | variables).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "spanwatch.toml").write_text(config)
        return load_settings(tmp_path / "spanwatch.toml")

    return load


def test_shellcheck_passes_the_scripts():
    done = run(require("shellcheck"), "kafka/broker", "collector/build", "compose/make-secrets", cwd=DEPLOY)
    assert done.returncode == 0, done.stdout


def test_the_image_is_not_root_and_needs_tokens(settings_in_container):
    assert re.findall(r"^USER (\d+)", DOCKERFILE, re.MULTILINE) == ["10001"]
    with pytest.raises(UserError, match="needs tokens"):
        settings_in_container({})
    assert settings_in_container({"SPANWATCH_SERVER__TOKENS__AGENT": "a"}).server.http == "0.0.0.0:4318"


def test_the_health_check_follows_the_server(serve):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK.*\n *CMD (.*)", DOCKERFILE)[1])
    server = serve(env={"SPANWATCH_SERVER__TOKENS__AGENT": "a"})
    check = [sys.executable, *(argument.replace("127.0.0.1:4318", server.http) for argument in arguments)]
    assert run(*check).returncode == 0
    server.kill()
    assert run(*check).returncode == 1


def test_compose_needs_secrets_and_publishes_on_loopback_only(tmp_path, settings_in_container):
    shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))
    folder = tmp_path / "deploy" / "compose"
    command = require("docker-compose"), "config", "--format", "json"
    assert "run ./make-secrets first" in run(*command, cwd=folder).stderr

    secrets = folder / ".env"
    secrets.write_text("SLACK_URL=http://127.0.0.1:1/slack")  # saved with no final newline
    run(folder / "make-secrets", check=True)
    first = secrets.read_text()
    run(folder / "make-secrets", check=True)
    assert secrets.read_text() == first
    assert secrets.stat().st_mode & 0o077 == 0

    services = json.loads(run(*command, cwd=folder, check=True).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    mounts = [volume for service in services.values() for volume in service["volumes"] if volume["type"] == "bind"]
    assert mounts and all(Path(mount["source"]).exists() for mount in mounts)
    settings = settings_in_container(services["spanwatch"]["environment"])
    assert {holder.role for holder in settings.server.tokens.holders} == {"agent", "reader", "operator"}
    assert len(settings.alerts.destinations) == 1


def helm(verb, values, *flags):
    return run(require("helm"), verb, *flags, CHART, "--values", "-", input=yaml.safe_dump(values))


def rendered(values):
    """The objects by kind, and the container's variables as Kubernetes would resolve them."""
    lint = helm("lint", values, "--strict")
    assert lint.returncode == 0, lint.stdout
    objects = {each["kind"]: each for each in yaml.safe_load_all(helm("template", values, "spanwatch").stdout)}
    [container] = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    variables = {each["name"]: each.get("value", f"value-of-{each['name']}") for each in container["env"]}
    return objects, {name: value.replace("$(POD_NAME)", "spanwatch-0") for name, value in variables.items()}


def test_the_chart_runs_one_embedded_server_by_default(settings_in_container):
    objects, variables = rendered(REQUIRED)
    assert objects["StatefulSet"]["spec"]["replicas"] == 1
    assert "ScaledObject" not in objects
    assert settings_in_container(variables).kafka.bootstrap is None


def test_pods_can_log_in_to_msk_with_iam():
    assert "msk" in re.search(r'pip install .*"\.\[(.*)\]"', DOCKERFILE)[1].split(",")
    role = {"eks.amazonaws.com/role-arn": "arn:aws:iam::123456789012:role/spanwatch"}
    objects, _ = rendered(REQUIRED | {"serviceAccount": {"annotations": role}})
    account = objects["ServiceAccount"]["metadata"]
    assert (account["name"], account["annotations"]) == ("spanwatch", role)
    assert objects["StatefulSet"]["spec"]["template"]["spec"]["serviceAccountName"] == "spanwatch"

    objects, _ = rendered(REQUIRED | {"serviceAccount": {"create": False, "name": "ours"}})
    assert "ServiceAccount" not in objects
    assert objects["StatefulSet"]["spec"]["template"]["spec"]["serviceAccountName"] == "ours"


def test_the_manuals_values_scale_on_the_lag_of_our_real_groups(settings_in_container):
    [example] = blocks("operate/kafka.md", "yaml")
    objects, variables = rendered(yaml.safe_load(example))
    settings = settings_in_container(variables, objects["ConfigMap"]["data"]["spanwatch.toml"])
    assert settings.kafka.sasl == "SCRAM-SHA-512"
    assert settings.server.advertise == "http://spanwatch-0.spanwatch-peers.default.svc:4318"
    assert "replicas" not in objects["StatefulSet"]["spec"]
    topics, triggers = Topics(settings.kafka), objects["ScaledObject"]["spec"]["triggers"]
    watched = {(each["metadata"]["consumerGroup"], each["metadata"]["topic"]) for each in triggers}
    assert watched == {(topics.intake_group, topics.input), (topics.stages_group, topics.steps)}


def test_keda_gets_names_that_resolve_from_its_own_namespace_and_a_threshold_above_what_is_uncommitted():
    bootstrap = "kafka:9093, kafka-1,kafka.queues:9092,b.example.com:9092,10.0.0.1:9092,[::1]:9092"
    objects, _ = rendered(REQUIRED | {"kafka": {"bootstrap": bootstrap}, "autoscaling": {"enabled": True}})
    triggers = [each["metadata"] for each in objects["ScaledObject"]["spec"]["triggers"]]
    assert {each["bootstrapServers"] for each in triggers} == {
        "kafka.default.svc:9093,kafka-1.default.svc,kafka.queues:9092,b.example.com:9092,10.0.0.1:9092,[::1]:9092"
    }
    assert min(int(each["lagThreshold"]) for each in triggers) >= 2 * UNCOMMITTED_RECORDS


def test_there_are_never_more_workers_than_partitions():
    objects, _ = rendered(
        REQUIRED | {"kafka": {"bootstrap": "k:9092", "partitions": 3}, "autoscaling": {"enabled": True}}
    )
    assert objects["ScaledObject"]["spec"]["maxReplicaCount"] == 3


def test_with_tls_the_probes_peers_and_scrapes_use_it():
    values = {"tlsSecret": "tls", "kafka": {"bootstrap": "k:9092"}, "serviceMonitor": {"enabled": True}}
    objects, variables = rendered(REQUIRED | values)
    [container] = objects["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    assert {container[f"{kind}Probe"]["httpGet"]["scheme"] for kind in ("startup", "liveness", "readiness")} == {
        "HTTPS"
    }
    assert variables["SPANWATCH_SERVER__ADVERTISE"].startswith("https://")
    assert objects["ServiceMonitor"]["spec"]["endpoints"][0]["scheme"] == "https"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (REQUIRED | {"tokensSecret": ""}, "set tokensSecret"),
        ({"tokensSecret": "tokens"}, "set image.repository"),
        (REQUIRED | {"replicas": 2}, "needs kafka.bootstrap"),
        (REQUIRED | {"autoscaling": {"enabled": True}}, "needs kafka.bootstrap"),
    ],
)
def test_the_chart_refuses_what_could_not_work(values, message):
    assert message in helm("template", values).stderr
