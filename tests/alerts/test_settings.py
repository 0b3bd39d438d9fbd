import tomllib

import pytest
from pydantic import ValidationError

from spanwatch.alerts.settings import AlertSettings
from spanwatch.common.errors import UserError
from spanwatch.common.problems import explain

HOOK = 'webhook = "http://hook.invalid"\n'


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("update_second = 1", "update_second: unknown key; did you mean 'update_seconds'?"),
        ('slack = "hooks.slack.com/hunter2"', "slack: must be an http:// or https:// URL"),
        ('slack = "http://host:hunter2"', "slack: must be an http:// or https:// URL"),
        ('slack = { env = "NOT_SET_HERE" }', "slack: the environment variable NOT_SET_HERE is not set"),
        ('slack = { env = "https://x/hunter2" }', "slack: the environment variable is not set"),
        ('slack = { file = "/no/such" }', "slack: cannot read its file: No such file"),
        ('slack = { vault = "x" }', "slack: must be text"),
        ('webhook_secret = "hunter2"', "webhook_secret: must be whsec_"),
        ('mask = ["("]', "mask[0]: Input should be a valid regular expression"),
        ('trace_url = "https://t.invalid/{traceid}"', "trace_url: may hold {trace_id}"),
        ('destinations.a = { type = "slak" }', "destinations.a: unknown type; did you mean 'slack'?"),
        ('destinations.a = { url = "hunter2" }', "destinations.a: must be a table with a type"),
        ('destinations.a = { type = "slack" }', "destinations.a.url: Field required"),
        ('destinations.a = { type = "slack", ulr = "hunter2" }', "unknown key 'ulr'; did you mean 'url'?"),
        ('destinations.a = { type = "apprise", url = "nope://hunter2" }', "destinations.a.url: must be one URL"),
        ('destinations.a = { type = "no_such:Thing" }', "cannot load no_such:Thing: ModuleNotFoundError"),
        ('destinations.a = { type = "json:JSONDecoder" }', "must extend spanwatch.alerts.destinations.Destination"),
        (HOOK + 'routes = [{ to = "webhok" }]', "route 1 names no destination: 'webhok'; did you mean 'webhook'?"),
        (HOOK + 'routes = [{ to = [], match.agnt = "a" }]', "routes[0].match: cannot match on 'agnt'; did you mean"),
        (HOOK + 'routes = [{ to = [], match.severity = "high" }]', "severity is one of info, warning, critical"),
        (HOOK + "routes = [{ to = [], continu = true }]", "did you mean 'continue'?"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_repeated(toml, words):
    with pytest.raises(ValidationError) as caught:
        AlertSettings.model_validate(tomllib.loads(toml))
    assert words in explain(caught.value, AlertSettings)
    assert "hunter2" not in str(caught.value)


def test_flags_add_to_the_settings_and_share_their_secret(monkeypatch):
    monkeypatch.setenv("HOOK", " http://a.invalid\n")
    settings = AlertSettings.model_validate({"webhook": {"env": "HOOK"}, "webhook_secret": "whsec_" + "QUJD" * 8})
    added = settings.with_urls(["http://a.invalid", "http://b.invalid"], ["http://c.invalid"]).destinations
    assert [(name, to.url.get_secret_value()) for name, to in added.items()] == [
        ("webhook", "http://a.invalid"),
        ("webhook-2", "http://b.invalid"),
        ("slack", "http://c.invalid"),
    ]
    assert added["webhook-2"].secret == settings.webhook_secret
    with pytest.raises(UserError, match=r"^--slack must be an http:// or https:// URL$"):
        settings.with_urls([], ["hunter2"])
