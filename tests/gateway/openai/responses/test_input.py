"""What a Responses request's input becomes for the model, and what is refused."""

import json

import pytest

from tests.support.contract import error_of
from tests.support.live import CHAT
from tests.support.responses_api import create, outline, post

CLOCK = {"type": "function", "name": "clock", "description": "Tells it", "parameters": {"type": "object"}}
CALL = {"type": "function_call", "call_id": "c1", "name": "clock", "arguments": '{"zone": "UTC"}'}


@pytest.fixture
def prompts(server, monkeypatch):
    """The text of each prompt that is admitted."""
    seen = []
    decode = server.model_files.encoder.vocabulary.decode
    recent = server.gateway.pipeline.recent_prompts
    monkeypatch.setattr(recent, "add", lambda tenant_id, tokens, salt: seen.append(decode(tokens)))
    return seen


def user(content):
    return {"role": "user", "content": content}


def test_items_make_the_prompt_that_the_same_chat_makes(server, prompts):
    items = [
        {"role": "developer", "content": "Use UTC."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": t} for t in ("What", "time?")]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "id": "msg_1", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        CALL | {"id": "fc_1", "status": "completed", "namespace": None},
        {"type": "custom_tool_call", "call_id": "c2", "name": "shell", "input": "date"},
        {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "Noon"}]},
        {"type": "custom_tool_call_output", "call_id": "c2", "output": "12:00"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "added_by_a_client": 1},
        {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
        user("Why?"),
    ]
    calls = [
        {"id": "c1", "type": "function", "function": {"name": "clock", "arguments": CALL["arguments"]}},
        {"id": "c2", "type": "custom", "custom": {"name": "shell", "input": "date"}},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Use UTC."},
        user("What\ntime?"),
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c1", "content": "Noon"},
        {"role": "tool", "tool_call_id": "c2", "content": "12:00"},
        {"role": "assistant", "content": "No."},
        user("Why?"),
    ]
    function = {name: value for name, value in CLOCK.items() if name != "type"}
    assert server.post(CHAT, messages=messages, tools=[{"type": "function", "function": function}]).status == 200
    first = create(server, instructions="Be brief.", input=items, tools=[CLOCK])
    create(server, instructions="Be brief.", input="More", tools=[CLOCK], previous_response_id=first["id"])
    in_chat, in_responses, continued = prompts
    assert in_responses == in_chat
    assert continued.startswith(in_chat + "Hello there, world!")


def test_instructions_are_not_inherited(server, prompts):
    first = create(server, instructions="Speak French.", input="First question")
    create(server, previous_response_id=first["id"])
    assert "First question" in prompts[1]
    assert "French" not in prompts[1]


def test_references_stand_for_their_items(server, prompts):
    server.say('Wait.\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>')
    message, call = create(server, tools=[CLOCK])["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Noon"}
    create(server, tools=[CLOCK], input=[user("Hello"), message, call, result])
    references = [{"type": "item_reference", "id": message["id"]}, {"id": call["id"]}]
    create(server, tools=[CLOCK], input=[user("Hello"), *references, result])
    assert prompts[2] == prompts[1]
    assert error_of(post(server, input=references * 2), 400)["param"] == "input[2].id"


def test_what_codex_sends_is_served_without_its_hosted_tools(server, prompts):
    hosted = [
        {"type": "web_search", "external_web_access": False},
        {"type": "image_generation", "output_format": "png"},
    ]
    namespace = {"type": "namespace", "name": "mcp__home", "description": "The house", "tools": [CLOCK]}
    fields = {
        "input": [user([{"type": "input_text", "text": "Hi"}]) | {"internal_chat_message_metadata_passthrough": {}}],
        "tools": [CLOCK | {"strict": False, "defer_loading": True}, namespace, *hosted],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto", "context": None},
        "store": False,
        "stream": True,
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "019d6c12",
        "text": {"verbosity": "low"},
        "client_metadata": {"x-codex-installation-id": "1"},
        "access_programs": {"cyber": "standard"},
    }
    response = create(server, **fields)
    assert outline(response) == [("message", "Hello there, world!")]
    assert [tool["name"] for tool in response["tools"]] == ["clock", "mcp__home"]
    assert "The house" in prompts[0]
    assert post(server, **fields).headers["x-fairlane-skipped-tools"] == "web_search, image_generation"


def test_truncation_drops_the_fewest_old_turns_and_keeps_system_messages(server, prompts):
    items = [{"role": "system", "content": "Be brief."}]
    for number in range(10):
        items += [user(f"Turn {number}: " + "word " * 300), CALL | {"call_id": f"c{number}"}]
        items += [{"type": "function_call_output", "call_id": f"c{number}", "output": "Noon"}]
    assert error_of(post(server, input=items), 400)["code"] == "context_length_exceeded"
    create(server, input=items, truncation="auto", max_output_tokens=100)
    kept = [number for number in range(10) if f"Turn {number}:" in prompts[0]]
    assert kept == [5, 6, 7, 8, 9]
    assert "Be brief." in prompts[0]
    assert error_of(post(server, input=[items[0], *items[13:]], max_output_tokens=100), 400)["code"] == (
        "context_length_exceeded"
    )
    assert error_of(post(server, input="word " * 3000, truncation="auto"), 400)["code"] == "context_length_exceeded"


def test_counted_tokens_are_the_billed_ones_and_counting_is_free(server):
    request = {"input": "More", "tools": [CLOCK], "previous_response_id": create(server)["id"]}
    billed = create(server, **request)["usage"]["input_tokens"]
    records = server.records()
    with server.sdk() as client:
        assert client.responses.input_tokens.count(**request).input_tokens == billed
    assert server.records() == records


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"max_tokens": 5}, "max_tokens", "not a known parameter"),
        ({"messages": []}, "messages", "Send them as input"),
        ({"input": None}, "input", "required"),
        ({"input": 5}, "input", "a string, or an array"),
        ({"input": [5]}, "input[0]", "an object"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role", '"assistant"'),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call'"),
        ({"input": [{"type": []}]}, "input[0].type", "not supported"),
        ({"input": [user([{"type": "input_image", "image_url": "x"}])]}, "input[0].content[0].type", "'input_image'"),
        ({"input": [user([{"type": "input_file", "file_id": "x"}])]}, "input[0].content[0].type", "'input_file'"),
        ({"input": [CALL | {"arguments": "[1"}]}, "input[0].arguments", "not valid JSON"),
        ({"input": [{"type": "function_call_output", "call_id": "x", "output": ""}]}, "input[0].call_id", "earlier"),
        ({"tools": [{"type": "file_search", "vector_store_ids": []}]}, "tools[0].type", "'file_search'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools[0].type", "'web_search'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type", "web_search"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1].name", "Two tools"),
        ({"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar"}}]}, "tools[0].format.syntax", "req"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": "gone"}}, "tool_choice", "gone"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function"}}, "tool_choice.name", "required"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema", "required"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", '"high"'),
        ({"max_output_tokens": 5000}, "max_output_tokens", "too long"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"previous_response_id": "../x"}, "previous_response_id", "no response"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_field_and_its_cause(server, fields, param, words):
    error = error_of(post(server, **fields), 400)
    assert error["param"] == param
    assert words in error["message"]


def test_no_value_in_any_place_is_a_server_error(server):
    custom = {"type": "custom", "name": "a", "format": {"type": "text"}}
    request = {
        "input": [user([{"type": "input_text", "text": "Hi"}]), {"type": "reasoning", "summary": []}, CALL],
        "tools": [{"type": "namespace", "name": "n", "tools": [custom]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"summary": "auto"},
    }
    for value in (None, [[]], {}, 1):
        for changed in _with_each_value_replaced(request, value):
            reply = post(server, **changed, max_output_tokens=1, store=False)
            assert reply.status in (200, 400), json.dumps(changed)


def _with_each_value_replaced(document, value):
    if isinstance(document, dict):
        for name, inner in document.items():
            yield from (document | {name: new} for new in (value, *_with_each_value_replaced(inner, value)))
    elif isinstance(document, list):
        for at, inner in enumerate(document):
            for new in (value, *_with_each_value_replaced(inner, value)):
                yield [*document[:at], new, *document[at + 1 :]]
