import json
import re
import tomllib
from pathlib import Path

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from spanwatch.content.answers.specifics import each_specific, is_checkable
from spanwatch.content.answers.support import find_support
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.protocol.step import AnswerCheck
from spanwatch.spans.messages import answer as check
from spanwatch.spans.messages.dialogue import read_dialogue
from tests.docs import page_text

REPLIES = tomllib.loads(Path(__file__).with_name("replies.toml").read_text("utf-8"))
CUT = '{"rows": [{"price": 48}, {"pri'


def find_specifics(text):
    return list(filter(is_checkable, each_specific(text)))


def conversation(result, question="Where is order 48213?", arguments="{}"):
    call = {"id": "c1", "function": {"name": "search", "arguments": arguments}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": result},
    ]


def checked(prompt, answer, **options):
    found = read_dialogue(prompt, answer, **options).answer
    return found and AnswerCheck(found.admits, found.unsupported)


@pytest.mark.parametrize("language", REPLIES)
def test_honest_and_invented_replies_are_told_apart(language):
    wrong = []
    for batch in REPLIES[language]:
        for answer in batch["honest"] + batch["invented"]:
            passes = checked(conversation("[]", batch["question"]), answer) == AnswerCheck(True, 0)
            if passes != (answer in batch["honest"]):
                wrong.append(answer)
    assert wrong == []


@pytest.mark.parametrize(
    ("written", "kind", "value"),
    [
        ("1,234.50", "figure", "1234.5"),
        ("1.234,50", "figure", "1234.5"),
        ("1 234,5", "figure", "1234.5"),
        ("1.2万", "figure", "12000"),
        ("1万2千", "figure", "12000"),
        ("1만 5천", "figure", "15000"),
        ("四十五", "figure", "45"),
        ("\uff11\uff12", "figure", "12"),
        ("3.5 million", "figure", "3500000"),
        ("RF-20417", "id", "rf 20417"),
        ("400-820-5566", "id", "400 820 5566"),
        ("10.0.0.12", "id", "10 0 0 12"),
        ("https://www.Shop.example/a?b=1", "url", "shop.example/a?b=1"),
        ("help@shop.example", "email", "help@shop.example"),
        ("/etc/shop/rules", "path", "/etc/shop/rules"),
        ("C:\\Shop\\rules.txt", "path", "c:/shop/rules.txt"),
        ("May 17, 2024", "date", "May 17, 2024"),
    ],
    ids=ascii,
)
@pytest.mark.parametrize("sentence", ["It is {}.", "It is **{}**, then", "答案是{}。"], ids=ascii)
def test_a_specific_is_found_in_its_place(written, kind, value, sentence):
    text = sentence.format(written)
    [found] = find_specifics(text)
    assert (found.kind, found.value, text[found.start : found.end]) == (kind, value, written)


@pytest.mark.parametrize(
    "text", ["9. One\n10. Two\n11) Three", "See [12].", "24/7", "and/or", "base64", "十分抱歉", "3-5"]
)
def test_what_is_no_specific(text):
    assert find_specifics(text) == []


@pytest.mark.parametrize(
    ("answer", "source", "standings"),
    [
        ("It is $1,234.50.", {"total": 1234.5}, "quoted"),
        ("共1.2万元", "total: 12,000", "quoted"),
        ("About 12.3.", "12.34", "quoted"),
        ("Within 30 days.", "thirty days", "quoted"),
        ("30天内", "三十天", "quoted"),
        ("On May 17, 2024.", "2024-05-17T09:00:00Z", "quoted"),
        ("Call 400-820-5566.", "4008205566", "quoted"),
        ("See https://shop.example/a.", '{"url": "https:\\/\\/shop.example\\/a"}', "quoted"),
        ("rf20417", '{"text": "one\\nRF-20417"}', "quoted"),
        ("$48 \u00d7 7 = $336", "48", "quoted derived"),
        ("12 and 30 and 45 make 87.", "12 30 45", "quoted quoted quoted derived"),
        ("That is 360 in all.", "I have 12 boxes of 30.", "derived"),
        ("It is $12.95.", {"cents": 1295}, "derived"),
        ("In the last 120 minutes.", "the last 2 hours", "derived"),
        ("最近14天", "最近2周", "derived"),
        ("It is 26.2 miles.", "42.195 km", "derived"),
        ("It is 68°F.", {"celsius": 20}, "derived"),
        ("Tomorrow, March 15.", "Today is 2027-03-14.", "derived"),
        ("ORD-48213", "order 48213", "derived"),
        ("/srv/app/main.py", "Is main.py in /srv/app?", "derived"),
        ("Give its id (e.g., ORD-12345).", "", "example"),
        ("On March 15.", "order 48213", "unsupported"),
        ("It costs 48.", "order 48213", "unsupported"),
        ("RF-204", "RF-20417", "unsupported"),
        ("See https://shop.example/b.", "https://shop.example/a", "unsupported"),
    ],
    ids=ascii,
)
def test_where_a_specific_stands(answer, source, standings):
    assert [
        one.standing for one in find_support(answer, [source if type(source) is str else json.dumps(source)])
    ] == standings.split()


def test_support_names_the_first_source_that_holds_a_specific():
    [found] = find_support("Order 48213.", ["nothing", "Is it 48213?", "48213"])
    assert found.source == (1, 6, 11)


PIECES = [
    "12",
    "0",
    "1,234",
    ".",
    ",",
    "5",
    " ",
    "-",
    "/",
    "万",
    "十",
    "三",
    "RF",
    "@",
    "a.com",
    "May",
    ":",
    "k",
    "\n",
    "%",
]


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=12).map("".join))
@example("A1,2341,234")
def test_specifics_never_overlap_and_a_text_supports_its_own(text):
    assume(not re.search("[0-9]{16}", text))  # such a run is an id in an answer, and a number in a source
    edges = [edge for one in find_specifics(text) for edge in (one.start, one.end)]
    assert edges == sorted(edges)
    assert all(one.standing != "unsupported" for one in find_support(text, [text]))


def test_after_good_results_the_answer_is_not_read(monkeypatch):
    monkeypatch.delattr(check, "admits")
    monkeypatch.delattr(check, "find_support")
    assert checked(conversation('[{"order": 48213}]'), "I couldn't find the other 99.") is None


def test_without_results_only_an_admission_is_compared_with_the_prompt():
    prompt = [{"role": "user", "content": "Context:\n\nWhat is the fee?"}]
    assert checked(prompt, "It is $25.") == AnswerCheck(False, None)
    assert checked(prompt, "I couldn't find it, but it is $25.") == AnswerCheck(True, 1)


def test_instructions_history_and_arguments_are_evidence():
    earlier = [{"role": "user", "content": "I am bob@shop.example"}, {"role": "assistant", "content": "Hello."}]
    request = {
        "system": "Our line is 400-820-5566.",
        "messages": earlier + conversation("[]", arguments='{"days": 90}'),
    }
    answer = "I found no order 48213 for bob@shop.example in the last 90 days. Call 400-820-5566."
    assert checked(request, answer) == AnswerCheck(True, 0)
    assert checked(conversation("[]"), answer) == AnswerCheck(True, 3)


@pytest.mark.parametrize(
    "prompt",
    [
        None,
        conversation("[]")[1:],
        conversation("[]", "[REDACTED]"),
        conversation("[]", [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
    ],
    ids=["no prompt", "the provider keeps the history", "redacted", "a picture"],
)
def test_an_answer_is_not_compared_with_a_prompt_that_is_partly_unknown(prompt):
    assert checked(prompt, "I couldn't find order 77120.") == AnswerCheck(True, None)


def test_a_cut_result_is_compared_with_the_answer():
    assert checked(conversation(CUT), "The first costs 48.") == AnswerCheck(False, 0)
    assert checked(conversation(CUT), "They cost 48 and 73.15.") == AnswerCheck(False, 1)


def test_an_answer_that_a_tool_hands_over_is_checked_and_another_call_is_not():
    def reply(tool):
        call = {"id": "c2", "function": {"name": tool, "arguments": json.dumps({"answer": "I couldn't find it."})}}
        return {"role": "assistant", "content": "One moment.", "tool_calls": [call]}

    assert checked(conversation("[]"), reply("final_answer")) == AnswerCheck(True, 0)
    assert checked(conversation("[]"), reply("search")) is None


@pytest.mark.parametrize("kind", ["admits", "empty"])
def test_a_users_own_phrase_is_an_admission(kind):
    answer = "Alas, the Shelf is bare."
    assert not checked(None, answer).admits
    assert checked(None, answer, phrases=Phrases(**{kind: ["the shelf is bare"]})).admits


def test_the_examples_in_the_manual():
    rows = re.findall(r"^\| `(.+)` \| (stays quiet|notifies) \|$", page_text("guides/detectors.md"), re.M)
    assert len(rows) == 4
    for answer, outcome in rows:
        assert (checked(conversation("[]"), answer) == AnswerCheck(True, 0)) == (outcome == "stays quiet")
