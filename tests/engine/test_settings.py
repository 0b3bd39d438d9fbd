import subprocess

import pytest

from spanwatch.common.errors import UserError
from spanwatch.settings import load_settings
from tests.support.server import SPANWATCH


@pytest.fixture
def load(tmp_path):
    def load(content: str | bytes, **flags):
        (path := tmp_path / "spanwatch.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(path, **flags)

    return load


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("SPANWATCH_RUNS__IDLE_SECONDS", "2")
    monkeypatch.setenv("SPANWATCH_SERVER__HTTP", "127.0.0.1:2")
    monkeypatch.setenv("SPANWATCH_DETECTORS__LOOP__KILL_AT", "9")
    monkeypatch.setenv("SPANWATCH_KAFKA", "broker:9092")
    monkeypatch.setenv("SPANWATCH_KAFKA__PREFIX", "ours")
    monkeypatch.setenv("SPANWATCH_SERVER__TOKENS__AGENT", "12345")
    monkeypatch.setenv("SPANWATCH_PORT", "tcp://127.0.0.1:4318")  # Kubernetes sets this for a service of our name
    file = "load = 'a:A'\n[runs]\nidle_seconds = 1\ngrace_seconds = 1\n[server]\nhttp = '127.0.0.1:1'"
    settings = load(
        file, server={"http": "127.0.0.1:3", "grpc": None}, load=["b:B"], kafka={"bootstrap": "broker:9092"}
    )
    assert (settings.runs.grace_seconds, settings.runs.idle_seconds, settings.server.http) == (1, 2, "127.0.0.1:3")
    assert (settings.kafka.bootstrap, settings.kafka.prefix) == ("broker:9092", "ours")
    assert (settings.load, float(settings.detectors["loop"]["kill_at"])) == (["a:A", "b:B"], 9)
    assert settings.server.tokens.holder_of("12345").role == "agent"


def test_a_wrong_variable_is_named(load, monkeypatch, caplog):
    for name in ("RUNS_IDLE_SECONDS", "KAFKA_SERVICE_HOST", "SERVER_PORT_4318_TCP", "SERVER_TOKEN"):
        monkeypatch.setenv(f"SPANWATCH_{name}", "1")
    load("server.tokens.agent = { env = 'SPANWATCH_SERVER_TOKEN' }")
    assert [message.split()[0] for message in caplog.messages] == ["SPANWATCH_RUNS_IDLE_SECONDS"]
    monkeypatch.setenv("SPANWATCH_RUNS__IDLE_SECOND", "1")
    with pytest.raises(UserError, match=r"^SPANWATCH_RUNS__IDLE_SECOND: "):
        load("")


def test_a_tilde_is_the_home_folder(load, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = load("[server]\ndata_dir = '~/data'\ntls_ca = '~/spanwatch.toml'").server
    assert (settings.data_dir, settings.tls_ca) == (tmp_path / "data", tmp_path / "spanwatch.toml")


def test_a_file_saved_on_windows_is_the_same(load):
    assert load(b"\xef\xbb\xbf[runs]\r\n\r\nidle_seconds = 7\r\n").runs.idle_seconds == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[runs]\nidle_second = 1", "runs.idle_second: unknown key; did you mean 'idle_seconds'"),
        ("[limit]", "limit: unknown key; did you mean 'limits'"),
        ("[[policy]]\nagnt = 'a'\nmax_action = 'kill'", r"policy\[0\].agnt: unknown key; did you mean 'agent'"),
        ("[runs]\nshadow = true", "runs.shadow: unknown key; it belongs at the top of the file"),
        ("[server.tokens]\nadmin = 'hush'", "unknown key; the keys here are agent, reader, content, operator"),
        ("[policy]\nmax_action = 'notify'", r"policy: must be a list; .*\[\[double brackets"),
        ("[detectors]\nloop = false", "detectors.loop: must be a table"),
        ("[prices.models.gpt-4.1]\ninput = 1", "a name with a dot in it needs quotes"),
        ("[server.tokens]\nagent = '${hush}'", "server.tokens.agent: variables are not expanded"),
        ("[server.tokens]\nagent = '$AGENT_TOKEN'", "server.tokens.agent: variables are not expanded"),
        ("[runs]\nidle_seconds = nan", "runs.idle_seconds"),
        ("[runs\n", "not valid TOML: .*line 1"),
        ("shadow = true".encode("utf-16"), "save it as UTF-8"),
        ("[server]\nhttp = '0.0.0.0:4318'", "0.0.0.0:4318 needs tokens"),
        ("[server]\ngrpc = '4317'", "server.grpc: must be HOST:PORT"),
        ("[server.tokens]\nagent = 'hush'\nreader = 'hush'", "a token of its own"),
        ("[kafka]\nsasl = 'PLAIN'\npassword = 'hush'", "needs a username"),
    ],
)
def test_a_mistake_is_named_and_no_secret_with_it(load, content, message):
    with pytest.raises(UserError, match=message) as caught:
        load(content)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "missing.toml"], "cannot read missing.toml"),
        (["check", "typo.toml"], "policy[0].detector: none has that name; did you mean 'loop'"),
        (["replay", "missing.json"], "missing.json: No such file"),
        (["replay", "typo.toml"], "typo.toml"),
        (["replay", "-", "--detector", "broken:Thing"], "SyntaxError"),
        (["kill", "--agent", "a", "--reason", "r", "--server", "nonsense"], "http://"),
    ],
)
def test_a_command_says_what_is_wrong_in_one_line(tmp_path, arguments, message):
    (tmp_path / "typo.toml").write_text("[[policy]]\ndetector = 'lop'\nmax_action = 'notify'")
    (tmp_path / "broken.py").write_text("def (")
    done = subprocess.run([*SPANWATCH, *arguments], cwd=tmp_path, capture_output=True, text=True, input="")
    assert done.returncode == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
