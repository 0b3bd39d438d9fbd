# ruff: noqa: RUF001 (full-width characters are meant)
import json

import pytest

from spanwatch.spans.content import reduce_result
from spanwatch.spans.own_phrases import as_phrases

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
