# ruff: noqa: RUF001 (full-width characters are meant)
import json
from pathlib import Path

import pytest

from spanwatch.common.errors import UserError
from spanwatch.content.results.reduction import reduce_result
from spanwatch.intake.otlp import Intake
from spanwatch.settings import load_settings
from spanwatch.spans.own_phrases import as_phrases
from spanwatch.streams.replay import Replay
from spanwatch.testing import Trace
from tests.docs import blocks

PHRASES = {
    "empty": ["shelf is bare", "库里没货", '"rows": 0', "File not found"],
    "failed": ["kaput", "E-42 (a|b)"],
    "refused": "ask your manager",
    "temporary": ["warming the oven"],
    "waiting": ["in the oven", "could not collect yet"],
    "cut": ["<<<MORE>>>"],
}
PAGE = "The kettle holds two litres.\n" * 100


def label_of(value: object, failed: bool = False) -> str:
    result = reduce_result(value, failed, phrases=as_phrases(PHRASES))
    return " ".join(flag for flag in ("empty", "failed", "refused", "pending", "cut") if getattr(result, flag))


@pytest.mark.parametrize(
    ("value", "label"),
    [
        ("Sorry, the SHELF is\nbare.", "empty"),
        (json.dumps({"content": [{"text": json.dumps({"a": "今天库里没货了"})}]}), "empty"),
        ({"rows": 0}, "empty"),
        ("File not found", "empty"),
        ("Ｋａｐｕｔ", "failed"),
        ("kaput after a timeout", "failed pending"),
        ("got E-42 (a|b)", "failed"),
        ("kaput\n" + PAGE, "failed"),
        ("Please ask your manager", "failed refused"),
        ("Error: warming the oven", "failed pending"),
        ("Could not collect yet", "pending"),
        (PAGE + "Still in the oven", "pending"),
        (f"{PAGE}<<<MORE>>>{PAGE * 3}", "cut"),
        *((value, "") for value in ("kaputt", "unkaput", "E-42 a", "more", {"kaput": False}, f"{PAGE}kaput\n{PAGE}")),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_own_phrases(value: object, label: str) -> None:
    assert label_of(value) == label


def test_a_phrase_does_not_undo_a_failure_that_the_span_states() -> None:
    assert label_of("shelf is bare", failed=True) == ""
    assert label_of("in the oven", failed=True) == "pending"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"emtpy": ["a"]}, "'emtpy' is no kind of phrase"),
        ({"empty": [" "]}, "is blank"),
        ({"empty": [3]}, "must be a list of texts"),
        ({"empty": ["a" * 201]}, "longer than 200"),
        ({"empty": ["a"] * 501}, "500 is the most"),
        (["a"], "must be a dict"),
    ],
)
def test_bad_phrases_are_refused(given: dict[str, list[str]], cause: str) -> None:
    with pytest.raises(ValueError, match=cause):
        as_phrases(given)


def test_the_manual_s_settings_reach_the_engine(tmp_path: Path) -> None:
    (tmp_path / "settings.toml").write_text(
        blocks("guides/connect/otlp.md#failed-and-empty-results", "toml")[0], "utf-8"
    )
    intake = Replay(load_settings(tmp_path / "settings.toml")).intake
    trace = Trace().tool("stock", {}, "今天库里没货").tool("move", {}, "E-STOP pressed")
    for steps in (intake.protobuf(trace.protobuf(), None).steps, intake.json(trace.json(), None).steps):
        assert [(step.empty, step.failed) for step in steps] == [(True, False), (False, True)]


def test_phrases_from_a_variable(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SPANWATCH_PHRASES__FAILED", '["kaput", "E-STOP"]')
    assert load_settings().phrases == {"failed": ["kaput", "E-STOP"]}
    monkeypatch.setenv("SPANWATCH_PHRASES__FAILED", '[""]')
    with pytest.raises(UserError, match="is blank"):
        load_settings()


def test_phrases_apply_to_results_in_a_prompt() -> None:
    call = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Any tea?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "kaput"},
    ]
    trace = Trace().span("chat", {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(messages)})
    [step] = Intake(phrases=PHRASES).protobuf(trace.protobuf(), None).steps
    assert [exchange.failed for exchange in step.dialogue.exchanges] == [True]
