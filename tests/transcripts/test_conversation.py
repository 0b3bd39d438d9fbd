"""Folds, sources and sessions, and the HTML that is made of them."""

import html
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import Markup

from spanwatch.control.records import FindingRecord
from spanwatch.transcripts.conversation import ConversationView, converse
from spanwatch.transcripts.differences import ComparedText
from spanwatch.web.console.conversation import render_conversation
from spanwatch.web.console.marking import Mark, marked
from tests.recording.making import Chat, record
from tests.transcripts.making import invented, said

BOLD = Markup("<b>"), Markup("</b>")


def rounds(*messages: tuple) -> list[int]:
    return [len(passage.rounds) for passage in converse([said(*messages)]).passages]


def cited(view: ConversationView) -> dict[str, str]:
    """Each specific as it is written, with the tool or the role that it came from, or else its standing."""
    found = {}
    for one in view.citations:
        source = None if one.source is None else view.messages[one.source]
        found[view.messages[one.message].text[one.start : one.end]] = (
            source.tool or source.role if source else one.standing
        )
    return found


def page(view: ConversationView, extent: str = "abridged") -> str:
    return str(render_conversation(view, [], "m", extent))


def test_repeats_fold_with_what_differed() -> None:
    calls = [("search", f'{{"q": "kettle", "page": {number}}}', "none") for number in (1, 1, 2, 10)]
    view = converse([said(("user", "Hi"), *calls, ("model", "Sorry"))])
    _, folded, _ = view.passages
    assert [each.same for each in folded.rounds] == [False, True, False, False]
    changed = [[view.messages[one.message].text[one.start : one.end] for one in r.differences] for r in folded.rounds]
    assert changed == [["1"], [], ["2"], ["10"]]


def test_cycles_and_repeated_words_fold_and_ordinary_work_does_not() -> None:
    assert rounds(*[("read", "a.py", "x = 1"), ("test", "all", "1 failed")] * 4) == [4]
    assert rounds(*[("model", "I will click it."), ("user", "Nothing happened.")] * 3) == [3]
    assert rounds(*[("search", "kettle", "none")] * 2) == [1, 1]
    assert rounds(("get", "tea", "green leaves"), ("get", "cup", "white china"), ("get", "pot", "iron")) == [1, 1, 1]
    assert rounds(*[("search", None, None)] * 3) == [1, 1, 1]  # what is unknown is not equal


def test_a_success_is_not_folded_among_failures() -> None:
    transcript = said(*[("pay", "order 1", "timeout")] * 3, ("pay", "order 1", "paid"))
    for message in transcript.messages:
        message.failed = message.text == "timeout"
    assert [len(passage.rounds) for passage in converse([transcript]).passages] == [3, 1]


def test_parallel_calls_each_stand_with_their_result() -> None:
    transcript = said(("call", "a"), ("call", "b"), ("result", "B"), ("result", "A"))
    transcript.messages[2].call, transcript.messages[3].call = 1, 0
    assert [passage.places() for passage in converse([transcript]).passages] == [[0, 3], [1, 2]]


@pytest.mark.parametrize(
    ("text", "first", "changed"),
    [
        ("查询退货记录", "查询退款记录", ["货"]),
        ("найти синий чайник", "найти красный чайник", ["синий"]),
        ("a big blue kettle, today", "a blue kettle, now", ["big ", "today"]),
        ("blue kettle", "blue kettle please", [""]),
    ],
)
def test_differences_are_whole_words_or_chinese_characters(text: str, first: str, changed: list[str]) -> None:
    assert [text[start:end] for start, end in ComparedText(text).differences_from(ComparedText(first))] == changed


def test_each_specific_of_an_answer_has_its_source_or_has_none() -> None:
    view = converse([record(invented())])
    assert cited(view) == {
        "129.50": "get_order",
        "A-48213": "get_order",
        "14 March": "unsupported",
        "RF-20417": "unsupported",
    }
    assert [view.messages[one.source].text[slice(*one.source_range)] for one in view.citations[:2]] == [
        "129.5",
        "A-48213",
    ]


def test_what_the_model_said_or_learned_later_is_no_source() -> None:
    view = converse([said(("user", "Code?"), ("model", "It is 4471."), ("user", "Sure?"), ("model", "Yes, 4471."))])
    assert [one.standing for one in view.citations] == ["unsupported"] * 2
    assert cited(converse([said(("model", "It is 4471."), ("user", "Sure?"), ("get", "code", "4471"))])) == {
        "4471": "unsupported"
    }


def test_a_placeholder_is_one_detail_and_its_digits_are_no_figure() -> None:
    answer = "Wait 45 days, then call [phone 45ab12], [phone 482913] or [phone abcdef], e.g. [email 0a1b2c]."
    assert cited(converse([said(("user", "I am on [phone 45ab12]"), ("model", answer))])) == {
        "45": "unsupported",
        "[phone 45ab12]": "user",
        "[phone 482913]": "unsupported",
        "[phone abcdef]": "unsupported",
        "[email 0a1b2c]": "example",
    }


def test_a_missing_source_is_only_not_recorded_where_the_recording_has_holes() -> None:
    transcript = said(("user", "Total?"), ("get", "bill", "the start of it"), ("model", "It is 4471."))
    assert "<small>no source" in page(converse([transcript]))
    transcript.messages[2].cut = True
    assert "<small>no recorded source" in page(converse([transcript]))


def test_an_answer_may_be_a_call_of_the_final_tool() -> None:
    view = converse([said(("user", "Code?"), ("final_answer", '{"answer": "It is 4471."}', "It is 4471."))])
    assert cited(view) == {"4471": "unsupported"}
    assert page(view).count("4471") == 1


def test_a_session_has_each_turn_once_and_its_sources_across_runs() -> None:
    first = said(
        ("system", "Be brief."), ("user", "I am [email aaaaaa]"), ("get", '{"id": 7}', "4471"), ("model", "Hi")
    )
    history = [("user", "I am [email bbbbbb]"), ("get", '{"id":7}', "4471"), ("model", "Hi")]
    unrecorded = [("user", "Thanks"), ("model", "Hi")]
    second = said(("system", "Be brief."), *history, *unrecorded, ("user", "Code?"), ("model", "It is 4471."))
    for message in second.messages[1:-2]:
        message.earlier = True
    view = converse([first, second])
    later = ["Thanks", "Hi", "Code?", "It is 4471."]
    assert [message.text for message in view.messages] == [message.text for message in first.messages] + later
    assert [place for place, _, _ in view.runs] == [0, 7]
    assert [(one.message, one.source) for one in view.citations] == [(8, 3)]


def test_a_long_run_is_abridged_around_its_sources() -> None:
    calls = [(f"tool_{number}", "x", f"code {number + 5000}") for number in range(1000)]
    view = converse([said(("user", "Code?"), *calls, ("model", "It is 5500."))])
    abridged = page(view)
    assert [f"tool_{number}<" in abridged for number in (0, 499, 500, 999)] == [True, False, True, True]
    assert "tool_499<" in page(view, "whole")


def test_review_shows_the_request_and_the_turns_before_the_kill_even_if_the_run_went_on() -> None:
    chat = Chat("The request")
    for number in range(9):
        chat.turn(f"tool_{number}", {}, "done")
    asking = [span for span in chat.trace.spans if span.name.startswith("chat")][5]
    facts = {"id": "1", "detector": "budget", "agent": "a", "summary": "Over", "time": 0}
    kill = FindingRecord(**facts, scope="run", action="kill", trace_id=chat.trace.trace_id, span_id=asking.span_id)
    shown = render_conversation(converse([record(chat.trace)]), [kill], "m", "decisive")
    assert re.findall(r"The request|tool_\d|Be brief", shown) == ["The request", "tool_3", "tool_4", "tool_5"]


def test_json_is_laid_out_for_reading() -> None:
    text = json.dumps(
        {"note": 'a "b",\nc', "rows": [{"id": 1}, {"id": 2}], "empty": "", "名": None}, ensure_ascii=False
    )
    assert html.unescape(marked(text)) == 'note: a "b",\nc\nrows: [\n  {id: 1}, \n  {id: 2}]\nempty: ""\n名: null'
    assert marked('{"cut": "sho') == "{&#34;cut&#34;: &#34;sho"


def test_text_keeps_its_spaces_and_cannot_hide_or_reorder_itself() -> None:
    assert marked("你好\u3000\n\u202eabc\x02<i>") == "你好\u3000\n\\u202eabc\\x02&lt;i&gt;"
    brief = marked("a" * 500 + "X" + "b" * 500, [Mark(500, 501, *BOLD)], brief=True)
    assert brief == f"… {'a' * 60}<b>X</b>{'b' * 60} …"


TEXTS = st.one_of(
    st.none(),
    st.sampled_from(["4471", "code 4471 or 5582", '{"a": ["<i>4471", {"b": 5582}]}', '["\\\\n", "\\""]', "退款\x02"]),
    st.text(max_size=8),
)
ROLES = st.sampled_from(["system", "user", "model", "call", "result", "gap"])


@given(st.lists(st.tuples(ROLES, TEXTS), max_size=4), st.lists(TEXTS, min_size=1, max_size=8), TEXTS)
def test_any_messages_show_once_as_text_with_links_that_lead_somewhere(cycle, varying, answer) -> None:
    transcript = said(*(one for text in varying for one in (*cycle, ("<i>", "x", text))), ("model", answer))
    view = converse([transcript])
    assert sorted(place for passage in view.passages for place in passage.places()) == [*range(len(view.messages))]
    for extent in ("decisive", "abridged", "whole"):
        shown = page(view, extent)
        assert "<i>" not in shown
        assert shown.count("<mark") == shown.count("</mark>")
        assert set(re.findall(r'href="#(.*?)"', shown)) <= set(re.findall(r' id="(.*?)"', shown))


def test_a_recording_with_no_messages_is_an_empty_conversation() -> None:
    assert "speech" not in page(converse([said()]), "decisive")


def test_runs_that_are_alike_do_not_fold_into_one_another() -> None:
    view = converse([said(("user", "Go on"), ("model", "Done."))] * 4)
    assert [len(passage.rounds) for passage in view.passages] == [1] * 8


def test_a_run_that_was_masked_under_another_key_takes_over_the_placeholders_of_its_history() -> None:
    first = said(("user", "I am [email 111111]"), ("model", "Hello."))
    later = said(("user", "I am [email 222222]"), ("model", "Hello."), ("user", "Who?"), ("model", "[email 222222]"))
    later.messages[0].earlier = later.messages[1].earlier = True
    view = converse([first, later])
    assert [one.text for one in view.messages] == ["I am [email 111111]", "Hello.", "Who?", "[email 111111]"]
    assert [one.source for one in view.citations] == [0]
