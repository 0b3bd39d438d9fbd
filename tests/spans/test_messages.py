"""What is kept of a model call's messages, in every format."""

import json
import random

import pytest

from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.intake.otlp import Intake
from spanwatch.protocol.step import Dialogue, Exchange
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.messages.dialogue import HISTORY, MAX_CALLS, read_dialogue, request_fingerprint
from spanwatch.spans.privacy import Redactor
from tests.spans.otlp import CHAT, EXPECTED, capture, reduced, request, span, step_of

IN_RUN = {"parent_span_id": b"p" * 8}
SYSTEM, TASK, ARGUMENTS, RESULT = "Be brief.", "Where is my kettle?", {"q": "kettle"}, "It has shipped."
ARGUMENTS_TEXT = json.dumps(ARGUMENTS)


def user(content):
    return {"role": "user", "content": content}


def says(content):
    return {"role": "assistant", "content": content}


def calls(call_id="c1", arguments=ARGUMENTS_TEXT, name="search"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def returns(call_id="c1", content=RESULT):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def turns(count):
    return [message for n in range(count) for message in (calls(f"c{n}", json.dumps({"n": n})), returns(f"c{n}"))]


def langchain(kind, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain"], "kwargs": {"type": kind, "id": "lc_1", **fields}}


OPENAI = [{"role": "system", "content": SYSTEM}, user(TASK), calls(), returns()]
GEN_AI_CALL = {
    "role": "assistant",
    "parts": [{"type": "tool_call", "id": "c1", "name": "search", "arguments": ARGUMENTS}],
}
RESPONSES_CALL = {"type": "function_call", "id": "fc_9", "call_id": "c1", "name": "search", "arguments": ARGUMENTS_TEXT}
ANTHROPIC_CALL = says(
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
        {"type": "tool_use", "id": "c1", "name": "search", "input": ARGUMENTS},
    ]
)
BEDROCK_CALL = says([{"toolUse": {"toolUseId": "c1", "name": "search", "input": ARGUMENTS}}])
GEMINI_CALL = {
    "role": "model",
    "parts": [
        {"text": "Hm.", "thought": True},
        {"thoughtSignature": "abc", "functionCall": {"id": "c1", "name": "search", "args": ARGUMENTS}},
    ],
}
VERCEL_CALL = says([{"type": "tool-call", "toolCallId": "c1", "toolName": "search", "input": ARGUMENTS}])
LANGCHAIN_CALL = langchain("ai", content="", tool_calls=[{"name": "search", "args": ARGUMENTS, "id": "c1"}])

# One conversation as a request and a response: a task, a call, its result, and the same call again.
BODIES = {
    "openai": ({"messages": OPENAI}, {"choices": [{"index": 0, "message": calls("c2")}]}),
    "gen_ai": (
        [
            {"role": "system", "parts": [{"type": "text", "content": SYSTEM}]},
            {"role": "user", "parts": [{"type": "text", "content": TASK}]},
            GEN_AI_CALL,
            {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": RESULT}]},
        ],
        [GEN_AI_CALL],
    ),
    "litellm": (
        [*OPENAI[:3], {"role": "tool", "parts": [{"type": "text", "content": RESULT}], "tool_call_id": "c1"}],
        calls(),
    ),
    "responses": (
        {
            "instructions": SYSTEM,
            "input": [
                {"type": "message", "role": "user", "content": [{"type": "input_text", "text": TASK}]},
                {"type": "reasoning", "id": "rs_1", "summary": []},
                RESPONSES_CALL,
                {"type": "function_call_output", "call_id": "c1", "output": RESULT},
            ],
        },
        {"id": "resp_1", "text": {}, "output": [{"type": "reasoning", "encrypted_content": "abc"}, RESPONSES_CALL]},
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
            "messages": [
                user(TASK),
                ANTHROPIC_CALL,
                user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": RESULT}]}]),
            ],
        },
        {"id": "msg_1", "type": "message", **ANTHROPIC_CALL},
    ),
    "bedrock": (
        {
            "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
            "messages": [
                user([{"text": TASK}]),
                BEDROCK_CALL,
                user([{"toolResult": {"toolUseId": "c1", "content": [{"text": RESULT}]}}]),
            ],
        },
        {"output": {"message": BEDROCK_CALL}, "stopReason": "tool_use"},
    ),
    "gemini": (
        {
            "systemInstruction": {"parts": [{"text": SYSTEM}]},
            "contents": [
                {"role": "user", "parts": [{"text": TASK}]},
                GEMINI_CALL,
                {"role": "user", "parts": [{"functionResponse": {"name": "search", "response": {"result": RESULT}}}]},
            ],
        },
        {"candidates": [{"content": GEMINI_CALL}]},
    ),
    "vercel": (
        [
            *OPENAI[:2],
            VERCEL_CALL,
            {
                "role": "tool",
                "content": [{"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": RESULT}}],
            },
        ],
        VERCEL_CALL,
    ),
    "langchain": (
        {
            "messages": [
                [
                    langchain("system", content=SYSTEM),
                    langchain("human", content=TASK),
                    LANGCHAIN_CALL,
                    langchain("tool", content=RESULT, tool_call_id="c1", status="success"),
                ]
            ]
        },
        {"generations": [[{"text": "", "type": "ChatGeneration", "message": LANGCHAIN_CALL}]]},
    ),
}


def openinference(side, *messages):
    return {
        f"llm.{side}_messages.{n}.message.{key}": value for n, one in enumerate(messages) for key, value in one.items()
    }


def openllmetry(side, *messages):
    return {f"gen_ai.{side}.{n}.{key}": value for n, one in enumerate(messages) for key, value in one.items()}


def flat_call(prefix, function=""):
    names = {"id": "c1", f"{function}name": "search", f"{function}arguments": ARGUMENTS_TEXT}
    return {"role": "assistant"} | {prefix + key: value for key, value in names.items()}


OPENINFERENCE_CALL, OPENLLMETRY_CALL = flat_call("tool_calls.0.tool_call.", "function."), flat_call("tool_calls.0.")
OPENINFERENCE = openinference("input", *OPENAI[:2], OPENINFERENCE_CALL, returns())
# The same conversation as a span's attributes and events.
SPANS = {
    **{
        name: ({"gen_ai.input.messages": json.dumps(sent), "gen_ai.output.messages": json.dumps(received)}, [])
        for name, (sent, received) in BODIES.items()
    },
    "openinference": (OPENINFERENCE | openinference("output", OPENINFERENCE_CALL), []),
    "openllmetry": (
        openllmetry("prompt", *OPENAI[:2], OPENLLMETRY_CALL, returns()) | openllmetry("completion", OPENLLMETRY_CALL),
        [],
    ),
    "litellm's completion": (
        {"gen_ai.input.messages": json.dumps(OPENAI), "gen_ai.output.messages": '[{"role": "assistant", "parts": []}]'}
        | openllmetry("completion", {"function_call.name": "search", "function_call.arguments": ARGUMENTS_TEXT}),
        [],
    ),
    "langfuse": (
        {"langfuse.observation.input": json.dumps(OPENAI), "langfuse.observation.output": json.dumps(calls())},
        [],
    ),
    "events": (
        {},
        [
            ("gen_ai.system.message", {"content": SYSTEM}),
            ("gen_ai.user.message", {"content": TASK}),
            ("gen_ai.assistant.message", {"tool_calls": json.dumps(calls()["tool_calls"])}),
            ("gen_ai.tool.message", {"id": "c1", "content": RESULT}),
            ("gen_ai.choice", {"message": json.dumps(calls())}),
        ],
    ),
    "events with bodies": (
        {},
        [(f"gen_ai.{one['role']}.message", {"gen_ai.event.content": json.dumps(one)}) for one in OPENAI]
        + [("gen_ai.choice", {"gen_ai.event.content": json.dumps({"index": 0, "message": calls()})})],
    ),
}


def dialogue_of(messages, output=None, attributes=None, **more) -> Dialogue | None:
    content = {"gen_ai.input.messages": messages, "gen_ai.output.messages": output}
    texts = {key: value if type(value) is str else json.dumps(value) for key, value in content.items() if value}
    return step_of(CHAT | texts | (attributes or {}), **more).dialogue


def observed(*messages) -> int | None:
    return dialogue_of(messages).observation


def assert_is_the_conversation(dialogue: Dialogue) -> None:
    arguments, reference = reduce_arguments(ARGUMENTS), read_dialogue(*BODIES["openai"])
    assert dialogue.exchanges == (Exchange("search", "c1", arguments, reduce_result(RESULT)),)
    assert dialogue.requests == (request_fingerprint("search", arguments),)
    assert (dialogue.reply, dialogue.observation, dialogue.after_user) == (
        reference.reply,
        reference.observation,
        False,
    )
    assert None not in (dialogue.reply, dialogue.observation)


@pytest.mark.parametrize("name", SPANS)
def test_every_format_on_a_span_gives_the_same_dialogue(name):
    attributes, events = SPANS[name]
    assert_is_the_conversation(step_of(CHAT | attributes, events=events).dialogue)


@pytest.mark.parametrize("name", [name for name in BODIES if name != "langchain"])
def test_parsed_bodies_give_the_same_dialogue_and_are_left_as_they_were(name):
    before = json.dumps(BODIES[name])
    assert_is_the_conversation(read_dialogue(*BODIES[name]))
    assert json.dumps(BODIES[name]) == before


@pytest.mark.parametrize(
    "stack", ["google_adk__content", "google_adk__legacy", "pydantic_ai", "strands", "strands__latest"]
)
def test_a_real_call_has_the_same_fingerprints_in_a_prompt_as_on_its_span(stack):
    steps = Intake().protobuf(capture(stack).SerializeToString(), None).steps
    spans = {step.call_id: step for step in steps if step.kind == "tool"}
    exchanges = [one for step in steps if step.dialogue for one in step.dialogue.exchanges]
    assert len(exchanges) > 30
    for one in exchanges:
        own = spans[one.call_id]
        assert (one.tool, one.arguments) == (own.name, own.arguments)
        assert own.failed or one.result == own.result


@pytest.mark.parametrize(
    "stack", [name for name in EXPECTED if "loop_nocontent" in EXPECTED[name] and "double" not in name]
)
def test_real_content_that_is_off_is_unknown(stack):
    steps = Intake().protobuf(capture(stack).SerializeToString(), None).steps
    for step in steps:
        if step.dialogue and step.trace_id in EXPECTED[stack]["loop_nocontent"]["traces"]:
            assert (step.dialogue.reply, step.dialogue.observation, step.dialogue.requests) == (None, None, ())
            assert all(one.arguments is one.result is None for one in step.dialogue.exchanges)


def ages(dialogue: Dialogue) -> list[int]:
    return [one.turns_ago for one in dialogue.exchanges]


def test_a_run_reads_the_newest_turn_and_a_request_alone_reads_twelve():
    messages = [user(TASK), *turns(20)]
    assert [one.call_id for one in dialogue_of(messages, **IN_RUN).exchanges] == ["c19"]
    assert ages(dialogue_of(messages)) == list(range(HISTORY))[::-1]
    assert ages(dialogue_of(messages, scope="litellm", **IN_RUN)) == list(range(HISTORY))[::-1]
    assert ages(dialogue_of([*messages, says("Done."), user("Again."), *turns(2)])) == [1, 0]


def test_under_a_parent_that_may_be_a_mere_request_the_history_is_read_once_the_model_repeats_itself():
    messages = [user(TASK), *turns(3)]
    assert ages(dialogue_of(messages, calls(arguments='{"n": 2}'), **IN_RUN)) == [2, 1, 0]
    assert ages(dialogue_of(messages, calls(arguments='{"n": 3}'), **IN_RUN)) == [2, 1, 0]  # its results are equal
    with_news = [*messages[:-1], returns("c2", "Something new.")]
    assert ages(dialogue_of(with_news, calls(arguments='{"n": 3}'), **IN_RUN)) == [0]
    assert ages(dialogue_of(messages, calls(arguments='{"n": 2}'), {"spanwatch.run.id": "ab" * 8}, **IN_RUN)) == [0]


def test_calls_are_old_once_the_model_has_spoken_again():
    dialogue = dialogue_of([user(TASK), *turns(1), says("It has shipped."), user("Thanks.")])
    assert (dialogue.exchanges, dialogue.after_user) == ((), True)


def test_text_beside_tool_results_is_shown_but_is_not_the_user():
    def with_note(note):
        result = {"type": "tool_result", "tool_use_id": "c1", "content": "No.", "is_error": True}
        return dialogue_of([user(TASK), *[ANTHROPIC_CALL, user([result, {"type": "text", "text": note}])] * 2])

    dialogue = with_note("Keep going.")
    assert (ages(dialogue), dialogue.after_user, dialogue.exchanges[0].failed) == ([1, 0], False, True)
    assert dialogue.observation != with_note("The file has changed.").observation


@pytest.mark.parametrize("result_ids", [("b", "a"), ("", ""), ("other_1", "other_2")])
def test_parallel_calls_in_messages_of_their_own_find_their_results(result_ids):
    values = ["B", "A"] if result_ids[0] == "b" else ["A", "B"]
    messages = [user(TASK), calls("a", name="first"), calls("b", name="second"), *map(returns, result_ids, values)]
    found = {one.tool: one.result for one in dialogue_of(messages, **IN_RUN).exchanges}
    assert found == {"first": reduce_result("A"), "second": reduce_result("B")}


@pytest.mark.parametrize("history", [[user(TASK), calls("a"), calls("b")], []], ids=["whole", "kept by the provider"])
def test_a_result_that_is_told_twice_is_one_call(history):
    again = user([{"toolResult": {"toolUseId": call_id, "content": [{"text": RESULT}]}} for call_id in "ab"])
    dialogue = dialogue_of([*history, returns("a"), returns("b"), again], **IN_RUN)
    assert [one.call_id for one in dialogue.exchanges] == ["a", "b"]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Step 5 of 100. The page is blank.", "Step 60 of 100. The page is blank."),
        ("STEP 9/20\nNothing yet", "STEP 10/20\nNothing yet"),
        ("Invalid JSON (attempt 2)", "Invalid JSON (attempt 3)"),
        ('{"current_step": 4, "page": "home"}', '{"current_step": 5, "page": "home"}'),
        ("You have 7 steps left.", "You have 6 steps left."),
        ("[2026-03-01T10:00:01.123Z] waiting", "[2026-03-02T11:20:31.9Z] waiting"),
        ("Current date and time: 2026-03-01 10:00", "Current date and time: 2026-03-01 10:01"),
        ("第5步 页面为空", "第16步 页面为空"),
        ("当前时间 2026年3月1日 10:00", "当前时间 2026年3月1日 10:07"),
        ("x" * 5000 + " step 9 of 100", "x" * 5000 + " step 10 of 100"),
    ],
)
def test_a_clock_or_a_counter_is_nothing_new(one, other):
    assert observed(user(one)) == observed(user(other)) is not None


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Refund order 1001", "Refund order 1002"),
        ("Check 3f2b8c1e-9d4a-4c6b-8e7f-0a1b2c3d4e5f", "Check 3f2b8c1e-9d4a-4c6b-8e7f-0a1b2c3d4e60"),
        ("request_id: 17", "request_id: 18"),
        ("Page 5 of 100", "Page 6 of 100"),
        ("Is 10:30 free?", "Is 11:30 free?"),
        ("Report for 2026-03-01", "Report for 2026-03-02"),
        ("Now turn 90 degrees", "Now turn 45 degrees"),
        ("return 1/2", "return 1/3"),
        ("翻译第5章", "翻译第6章"),
        ([{"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}], [{"type": "blob", "content": "AAAB"}]),
        ([{"image": {"source": {"bytes": "AAAA"}}}], [{"image": {"source": {"bytes": "AAAB"}}}]),
    ],
)
def test_other_numbers_ids_and_pictures_are_new_wherever_they_stand(one, other):
    for before, after in [([], []), ([user(TASK), says("Go on.")], []), ([], [says("{")]), ([], turns(2))]:
        assert observed(*before, user(one), *after) != observed(*before, user(other), *after)


def test_history_and_tool_results_are_no_observation_but_instructions_are():
    assert observed(user(TASK)) == observed(user(TASK), *turns(1)) == observed(user(TASK), *turns(5))
    assert observed(user(TASK), *[says("No."), user("Try again.")] * 2) == observed(
        user(TASK), says("?"), user("Try again.")
    )
    one, other = (dialogue_of([user(TASK)], attributes={"gen_ai.system_instructions": text}) for text in "AB")
    assert one.observation != other.observation


@pytest.mark.parametrize(
    "content",
    [
        "__REDACTED__",
        None,
        [{"type": "text"}],
        [{"type": "text", "text": "The page:"}, {"type": "image_url", "image_url": {"url": "__REDACTED__"}}],
        [{"type": "text", "text": "The page:"}, {"type": "blob", "modality": "image", "mime_type": "image/png"}],
    ],
)
def test_what_is_left_out_makes_the_observation_unknown(content):
    assert observed(user(TASK), says("Go on."), user(content)) is None


def test_what_is_cut_off_is_unknown():
    whole = json.dumps([user(TASK), *turns(9)])
    assert dialogue_of(whole[:700], json.dumps([says("x" * 800)])[:700]) is None
    flattened = openinference("input", user(TASK), OPENINFERENCE_CALL, returns(content="x" * 700))
    assert dialogue_of(whole[:700], attributes=flattened).exchanges[0].result is None
    assert dialogue_of(None, attributes=openllmetry("prompt", user("x" * 4096))).observation is None


def test_numbered_messages_are_not_read_once_attributes_were_dropped():
    assert dialogue_of(None, attributes=OPENINFERENCE, dropped_attributes_count=3) is None
    assert ages(dialogue_of(OPENAI, attributes=OPENINFERENCE, dropped_attributes_count=3)) == [0]


def test_a_reply_is_its_words_and_calls():
    def reply(message, **attributes):
        return dialogue_of([user(TASK)], [message], attributes).reply

    assert reply(says("Yes.")) == reply(says("<think>Hm.</think>\nYes.")) != reply(says("No."))
    assert reply(calls("a")) == reply(calls("b")) != reply(calls("a", '{"q": "mug"}'))
    assert reply(calls("a") | {"content": '{"id": "a", "type": "tool_use"}'}) == reply(calls("b"))
    assert reply(says(" ")) is reply(says("[REDACTED]")) is reply(calls(arguments=None)) is None
    assert reply(says("Let me see."), **{"gen_ai.response.finish_reason": "tool_calls"}) is None


def test_data_that_only_looks_like_messages_is_never_equal_to_other_data():
    assert dialogue_of({"prompt": "Classify {item}", "item": 1}) is None
    assert dialogue_of([{"type": "refund", "id": 1, "currency": "EUR"}]) is None
    one, other = (dialogue_of(None, {"type": "click", "id": n, "button": "left"}).reply for n in (1, 2))
    assert one != other
    one, other = (dialogue_of({"model": "m", "input": "Go", "prompt": {"variables": {"n": n}}}) for n in (1, 2))
    assert one.observation != other.observation


def test_your_own_attributes_can_hold_the_messages():
    mapping = Mapping(prompt="acme.sent", response="acme.received")
    attributes = {"acme.sent": json.dumps(OPENAI), "acme.received": json.dumps(calls())}
    assert_is_the_conversation(step_of(CHAT | attributes, mapping=mapping).dialogue)


def test_the_agent_library_sends_no_content_even_where_a_model_wrote_it_into_a_tools_name():
    messages = [user("secret"), calls(name='search(q="secret")', arguments='"secret"'), returns(content="secret")]
    message = request(span("chat", CHAT | {"gen_ai.input.messages": json.dumps(messages)}))
    sent = reduced(message, Redactor()).SerializeToString()
    assert b"spanwatch.dialogue" in sent
    assert b"secret" not in sent


@pytest.mark.parametrize(
    "stamp",
    [
        "[",
        "[-1]",
        f"[{2**64}]",
        json.dumps([1, [1] * (MAX_CALLS + 1)]),
        json.dumps([1, [], 1, [["x" * 300, "", None, None]]]),
        json.dumps([1, [], 1, [["a\nb", "", None, None]]]),
        json.dumps([1, [], 1, [["search", "", None, None, False, -1]]]),
        json.dumps([1, [], 1, [["search", "", [1, -1, 1], None]]]),
    ],
)
def test_a_bad_stamp_is_unknown_and_the_span_still_counts(stamp):
    one = span("chat", CHAT | {"spanwatch.version": 1, "spanwatch.dialogue": stamp})
    (step,) = Intake().protobuf(request(one).SerializeToString(), None).steps
    assert (step.kind, step.dialogue) == ("model", None)


def test_a_huge_turn_and_deep_nesting_are_bounded():
    many = [*(calls(f"c{n}") for n in range(3000)), *(returns(f"c{n}") for n in range(3000))]
    assert len(dialogue_of([user(TASK), *many]).exchanges) == MAX_CALLS
    assert dialogue_of("[" * 100_000 + "]" * 100_000) is None


def damaged(value, rng: random.Random):
    """The value, with some of its parts replaced by others of any type."""
    if rng.random() < 0.06:
        return rng.choice([None, 0, 1.5, True, "", "text", "tool", [], [[]], [1], {}, {"type": []}, {"type": "x"}])
    if type(value) is dict:
        return {key: damaged(item, rng) for key, item in value.items() if rng.random() > 0.03}
    return [damaged(item, rng) for item in value] if type(value) is list else value


@pytest.mark.parametrize("name", BODIES)
def test_messages_of_any_shape_raise_nothing_and_lose_no_span(name):
    rng, intake = random.Random(name), Intake()
    for _ in range(300):
        sent, received = (damaged(body, rng) for body in BODIES[name])
        read_dialogue(sent, received)
        one = span("chat", CHAT | {"input.value": json.dumps(sent), "output.value": json.dumps(received)})
        assert len(intake.protobuf(request(one).SerializeToString(), None).steps) == 1


def test_a_hint_of_ours_changes_nothing_that_is_read_of_a_prompt():
    call = {"id": "1", "function": {"name": "search", "arguments": "{}"}}
    prompt = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "[]"}]
    hint, user = ({"role": "user", "content": text} for text in ("[spanwatch] Try another way.", "Try another way."))
    assert read_dialogue([*prompt, hint]) == read_dialogue(prompt) != read_dialogue([*prompt, user])
