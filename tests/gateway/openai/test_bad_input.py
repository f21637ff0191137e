import json
import random

import pytest

from tests.support.contract import error_of
from tests.support.live import CHAT, HELLO, TEXT, serving


@pytest.fixture(scope="module")
def live(tmp_path_factory, smollm_encoder):
    with serving(tmp_path_factory.mktemp("data"), smollm_encoder, max_body_size=1 << 20) as live:
        yield live
        assert live.engine.healthy


OUT_OF_RANGE = {
    "temperature": [-0.1, 2.1, "1", True],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 1.5, 2**31, 10**30],
    "min_p": [-1, 2],
    "repetition_penalty": [0, -1, 1e-300, 1e300],
    "frequency_penalty": [-3, 3],
    "presence_penalty": [-3, 3],
    "max_tokens": [-1, 2048, 2**63],
    "min_tokens": [-1, 2048],
    "n": [0, 129, 10**12],
    "seed": [2**63, 0.5],
    "logit_bias": [{"x": 1}, {"-1": 1}, {"²": 1}, {"49152": 1}, {"1": 101}, {"9" * 5000: 1}, [1]],
    "stop": ["x" * 257, ["x"] * 17, 5],
    "stop_token_ids": [[-1], [49152], [1] * 1025],
    "deadline_ms": [0, -1, 10**10, "soon"],
    "stream": ["yes"],
    "service_tier": ["gold"],
    "reasoning_effort": ["utmost"],
    "thinking_token_budget": [-1],
    "prompt_logprobs": [-2, 21],
    "verbosity": ["chatty"],
    "model": [None, 5],
}
NOT_HONOURED = {
    "functions": [{"name": "f"}],
    "tool_choice": "required",
    "modalities": ["audio"],
    "suffix": "end",
    "use_beam_search": True,
}


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("field", [*OUT_OF_RANGE, *NOT_HONOURED])
def test_a_value_that_is_out_of_range_or_cannot_be_honoured_is_a_400_naming_it(live, path, field):
    for value in OUT_OF_RANGE.get(field) or [NOT_HONOURED[field]]:
        error = error_of(live.post(path, **{"stream": True, field: value}), 400)
        assert error["param"] == field, value
        assert field in error["message"]
        assert len(error["message"]) < 300


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": HELLO * 4097}, "messages"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": ["hi"]}, "messages[0]"),
        (CHAT, {"messages": [*HELLO, {"role": "king", "content": ""}]}, "messages[1].role"),
        (CHAT, {"messages": [{"role": "function", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "user", "contents": "Hi"}]}, "messages[0].content"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].custom"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (CHAT, {"messages": [{"role": "user", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        (TEXT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
        (CHAT, {"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        (CHAT, {"max_tokens": 3, "min_tokens": 4}, "min_tokens"),
        (CHAT, {"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [[1], []]}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [1, 49152]}, "prompt"),
        (TEXT, {"prompt": [[-1]]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 129}, "prompt"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "n"),
        (TEXT, {"best_of": 2}, "best_of"),
    ],
)
def test_a_malformed_request_is_a_400_naming_the_place(live, path, fields, param):
    assert error_of(live.post(path, **fields), 400)["param"] == param


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 3}, "temperature must be a number from 0 to 2."),
        ({"stream": "yes"}, "stream must be true or false."),
        ({"deadline_ms": 0}, "deadline_ms must be a number above 0 and no more than 1,000,000,000."),
        ({"stop": 5}, "stop must be a string of 1 to 256 characters, or an array of at most 16 items."),
        ({"n": 0}, "n must be an integer of 1 or more."),
        ({"stop_token_ids": [1, "a"]}, "stop_token_ids[1] must be an integer."),
        (
            {"messages": [{"role": "king", "content": ""}]},
            'messages[0].role must be "assistant", "developer", "system", "tool" or "user".',
        ),
        (
            {"logit_bias": {"1": 101}},
            "logit_bias must be an object of at most 1,024 entries in which each key is a string "
            "and each value is a number from -100 to 100.",
        ),
        (
            {"tools": [{"type": "function", "function": {"name": "a b"}}]},
            "tools[0].function.name must be 1 to 128 characters, "
            "each a letter, digit, underscore, dot, colon or hyphen.",
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_value_is_told_the_valid_ones(live, fields, message):
    assert error_of(live.post(CHAT, **fields), 400)["message"] == message


def test_the_other_routes_input_is_told_where_it_goes(live):
    assert error_of(live.call("POST", CHAT, live.body(TEXT)), 400)["message"].endswith(f"Send it to {TEXT}.")
    assert error_of(live.call("POST", TEXT, live.body(CHAT)), 400)["message"].endswith(f"Send it to {CHAT}.")


def test_a_truncated_body_is_told_so(live):
    assert "ends before its last value" in error_of(live.call("POST", CHAT, '{"model": [1'), 400)["message"]


def test_a_misspelt_field_gets_a_suggestion(live):
    assert "Did you mean temperature?" in error_of(live.post(CHAT, temprature=1), 400)["message"]


@pytest.mark.parametrize("value", ["0", "soon", "nan", ""])
def test_a_bad_deadline_header_is_named(live, value):
    reply = live.call("POST", CHAT, live.body(CHAT), headers={"x-deadline-ms": value})
    assert error_of(reply, 400)["param"] == "X-Deadline-Ms"


def test_harmless_fields_and_nulls_pass(live):
    nulls = dict.fromkeys([*OUT_OF_RANGE.keys() - {"model"}, *NOT_HONOURED, "never_heard_of"])
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "tools": [], "response_format": {"type": "text"}}
    parts = [
        {
            "role": "developer",
            "name": "Zoë",
            "content": [{"type": "text", "text": "hi", "cache_control": None}],
            "tool_calls": None,
        }
    ]
    for fields in (nulls, harmless, {"messages": parts}, {"service_tier": "priority"}, {"stream_options": {"x": None}}):
        assert live.post(CHAT, **fields).json["service_tier"] == "default"


@pytest.mark.parametrize("words", [2048, 10_000, 200_000])
def test_an_over_long_prompt_is_a_400_before_any_event(live, words):
    text = " the" * words
    for path, fields in [(TEXT, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})]:
        error = error_of(live.post(path, stream=True, **fields), 400)
        assert (error["code"], error["param"]) == ("context_length_exceeded", *fields)
        assert "prompt is too long" in error["message"]  # by which LiteLLM and LangChain know it


def test_the_longest_prompt_and_reply_that_fit_are_served(live):
    assert live.post(TEXT, prompt=[5] * 2047, max_tokens=1).status == 200
    message = error_of(live.post(TEXT, prompt=[5] * 2047, max_tokens=2), 400)["message"]
    assert message == (
        "The prompt is too long for max_tokens of 2: its 2,047 tokens leave only 1 of the maximum context length of "
        "2,048. Lower max_tokens or shorten the prompt."
    )


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"{", "invalid_json"),
        (b"[]", "invalid_json"),
        (b'{"temperature": NaN}', "invalid_json"),
        (b'{"model": "test-model", "prompt": "a", "temperature": 1e999}', "invalid_value"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "invalid_value"),
        (b'{"prompt": "\xff"}', "invalid_json"),
        (b'{"prompt": "\\ud800"}', "invalid_json"),
        (b'{"prompt": "\xed\xa0\x80"}', "invalid_json"),
        ("{}".encode("utf-16"), "invalid_json"),
        (b"", "missing_required_parameter"),
        (b'{"metadata":' + b"[" * 64 + b"]" * 64 + b"}", "body_too_complex"),
        (b"[" * 500_000, "body_too_complex"),
        (b'{"metadata":[' + b"1," * 300_000 + b"1]}", "body_too_complex"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_body_that_is_not_a_bounded_json_object_is_a_400(live, body, code):
    assert error_of(live.call("POST", TEXT, body), 400)["code"] == code


def test_brackets_inside_strings_and_a_byte_order_mark_are_fine(live):
    body = json.dumps(live.body(TEXT, prompt='\\"[{' * 100 + "\\", user="[" * 100))
    assert live.call("POST", TEXT, body.encode("utf-8-sig")).status == 200


def test_a_body_over_the_limit_is_a_413_whether_or_not_its_length_is_declared(live):
    assert error_of(live.call("POST", TEXT, b" " * (1 << 21)), 413)["code"] == "body_too_large"
    assert error_of(live.call("POST", TEXT, iter([b" " * (1 << 16)] * 32)), 413)["code"] == "body_too_large"


def test_a_compressed_body_is_told_so(live):
    assert error_of(live.call("POST", TEXT, b"\x1f\x8b", headers={"content-encoding": "gzip"}), 415)


def test_wrong_routes_and_methods_get_errors_in_the_same_shape(live):
    assert "/v1/moderations" in error_of(live.call("POST", "/v1/moderations"), 404)["message"]
    assert error_of(live.call("GET", "/%00%ff%0d%0a"), 404)["code"] == "unknown_url"
    assert error_of(live.call("GET", CHAT), 405)["code"] == "method_not_allowed"


def test_no_mix_of_odd_values_is_a_server_error(live):
    rng = random.Random(0)
    names = [
        *OUT_OF_RANGE,
        *NOT_HONOURED,
        "messages",
        "prompt",
        "logprobs",
        "echo",
        "stream_options",
        "a` - at `$.b",
        "",
    ]
    atoms = [None, True, 0, 1, -1, 2**64, 0.5, 1e308, "", "user", "text", "\0", "🌊", "<|im_end|>"]

    def value(depth):
        kind = rng.randrange(4 if depth else 1)
        if kind == 2:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == 3:
            return {key: value(depth - 1) for key in rng.sample(["role", "content", "type", "text", "1"], 2)}
        return rng.choice(atoms)

    statuses = set()
    for _ in range(1000):
        path, fields = rng.choice([CHAT, TEXT]), {rng.choice(names): value(4) for _ in range(rng.randint(1, 2))}
        reply = live.call("POST", path, live.body(path, **fields))
        assert reply.status in (200, 400, 404) or "deadline_exceeded" in reply.text, fields
        statuses.add(reply.status)
    assert {200, 400} <= statuses
