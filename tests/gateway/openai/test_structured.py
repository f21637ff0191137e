"""Structured output over a socket, from a scripted model that takes no notice of the schema."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from fairlane.bench.documents import SCHEMA, is_valid, response_format
from fairlane.grammar import matcher, service
from tests.support.contract import error_of
from tests.support.grammars import doubling_schema
from tests.support.live import CHAT, HELLO, TEXT

RESPONSE_FORMAT = response_format(SCHEMA)
# Deep enough to overflow the engine's stack.
CHAIN = 'start: r0\nr30000: "b"\n' + "\n".join(f'r{n}: "a" r{n + 1}' for n in range(30_000))
UNIQUE = {"type": "array", "items": {"type": "string", "maxLength": 2}, "maxItems": 2, "uniqueItems": True}
UNIQUE |= {"minItems": 2}  # which a set that has lost its repeats may not meet


def formatted(schema, strict=True):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": strict}}
    }


def content(reply):
    assert reply.status == 200, reply.text
    (choice,) = reply.json["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"]


def test_every_choice_is_valid_streamed_or_not_and_billed_as_reported(live):
    whole = live.post(CHAT, n=3, seed=1, response_format=RESPONSE_FORMAT).json
    texts, streamed = [choice["message"]["content"] for choice in whole["choices"]], ["", "", ""]
    for event in live.post(CHAT, n=3, seed=1, response_format=RESPONSE_FORMAT, stream=True).events[:-1]:
        streamed[event["choices"][0]["index"]] += event["choices"][0]["delta"].get("content", "")
    assert (streamed, list(map(partial(is_valid, SCHEMA), texts))) == (texts, [True] * 3)
    assert live.ledger() == [("completed", whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"])] * 2
    assert 0.2 < live.admin("GET", "/status").json["grammar"]["forced_share"] < 1


def test_a_model_that_wants_blanks_still_ends_its_document(live):
    live.say("\n \n \t")
    assert is_valid(SCHEMA, content(live.post(CHAT, response_format=RESPONSE_FORMAT)))


def test_a_sets_repeats_are_dropped_streamed_or_not(live):
    live.say('["red", "blue", "red"]')
    asked = formatted({"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    events = live.post(CHAT, stream=True, **asked).events[:-1]
    assert content(live.post(CHAT, **asked)) == '["red", "blue"]'
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == '["red", "blue"]'


def test_a_format_with_a_name_and_no_schema_is_any_object(live):
    live.say('{"a": 1}')
    reply = live.post(CHAT, response_format={"type": "json_schema", "json_schema": {"name": "s"}})
    assert content(reply) == '{"a": 1}'
    assert reply.json["usage"]["prompt_tokens"] == live.post(CHAT).json["usage"]["prompt_tokens"]


@pytest.mark.parametrize("first", [[], [{"role": "system", "content": "Be brief."}]], ids=["alone", "system"])
def test_the_schema_is_shown_billed_and_cached(live, first):
    asked = formatted({"type": "boolean", "description": "Say whether the name is in capitals. " * 9})

    def usage(question, **fields):
        return live.post(CHAT, messages=[*first, {"role": "user", "content": question}], **asked, **fields).json[
            "usage"
        ]

    hidden, shown = usage("Ada?", schema_in_prompt=False), usage("Ada?")
    assert shown["prompt_tokens"] == len(live.runner.last_prompt)
    assert "in capitals" in live.model_files.encoder.vocabulary.decode(live.runner.last_prompt)
    assert (
        hidden["prompt_tokens"]
        == live.post(CHAT, messages=[*first, {"role": "user", "content": "Ada?"}]).json["usage"]["prompt_tokens"]
    )
    assert (
        usage("And BRUNO?")["prompt_tokens_details"]["cached_tokens"] > shown["prompt_tokens"] - hidden["prompt_tokens"]
    )


@pytest.mark.parametrize("default", [True, False])
def test_a_request_overrides_the_servers_default_for_showing_the_schema(start, default):
    live, schema = start(schema_in_prompt=default), {"type": "boolean"}
    plain = live.post(CHAT).json["usage"]["prompt_tokens"]

    def is_shown(**fields):
        return live.post(CHAT, **fields).json["usage"]["prompt_tokens"] > plain

    assert is_shown(**formatted(schema)) == default
    assert is_shown(**formatted(schema), schema_in_prompt=not default) != default
    assert not is_shown(structured_outputs={"json": schema})
    assert is_shown(structured_outputs={"json": schema}, schema_in_prompt=True)


def test_a_schema_too_long_to_show_is_named_as_the_cause(live):
    asked = formatted({"type": "boolean", "description": "word " * 3000})
    assert "schema_in_prompt" in error_of(live.post(CHAT, **asked), 400)["message"]
    assert live.post(CHAT, **asked, schema_in_prompt=False).status == 200


def test_json_object_is_an_object(live):
    live.say('{"a":[1,{"b":null}]}')
    assert content(live.post(CHAT, response_format={"type": "json_object"})) == '{"a":[1,{"b":null}]}'


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"choice": ["ja", " nein", "a|b"]}, r"ja| nein|a\|b"),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [0-9] | "é"'}, r"\([0-9é]\)"),
        ({"grammar": 'start: "(" ITEM ")"\nITEM: /[0-9]/'}, r"\([0-9]\)"),
        ({"json": '{"enum": [1, "a"]}'}, '1|"a"'),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
    ids=str,
)
def test_structured_outputs_hold_on_both_routes(live, asked, pattern):
    assert re.fullmatch(pattern, content(live.post(CHAT, structured_outputs=asked)))
    assert re.fullmatch(pattern, live.post(TEXT, structured_outputs=asked).json["choices"][0]["text"])


def _doubling(levels):
    halves = {
        f"n{n}": {"type": "array", "items": {"$ref": f"#/$defs/n{n + 1}"}, "minItems": 2, "maxItems": 2}
        for n in range(levels)
    }
    return {"$ref": "#/$defs/n0", "$defs": halves | {f"n{levels}": {"const": 1}}}


@pytest.mark.parametrize(
    "asked",
    [
        {"grammar": 'start: A "a"\nA: /a+/'},
        {"grammar": 'start: "a" start'},
        {"grammar": 'root ::= w tail\nw ::= "a"+\ntail ::= "a" root?'},
        {"regex": "((a{1000}){1000}){1000}"},
        {"json": _doubling(40)},
    ],
    ids=lambda asked: str(asked)[:40],
)
def test_text_that_is_forced_without_end_is_cut_and_stalls_nothing(live, asked):
    live.say("aaaa")
    reply = live.post(CHAT, max_tokens=16, structured_outputs=asked)
    assert (reply.json["choices"][0]["finish_reason"], reply.json["usage"]["completion_tokens"]) == ("length", 16)


def test_max_tokens_and_a_quota_cut_forced_text_exactly(live):
    long = formatted({"const": "word " * 60})
    cut = live.post(CHAT, max_tokens=7, **long).json
    assert (cut["choices"][0]["finish_reason"], cut["usage"]["completion_tokens"]) == ("length", 7)
    key = live.new_tenant("acme", limits={"tokens_per_day": cut["usage"]["prompt_tokens"] + 21})
    cut = live.post(CHAT, key=key, **long).json
    assert (cut["choices"][0]["finish_reason"], cut["usage"]["completion_tokens"]) == ("length", 21)


def test_bad_schemas_get_400_and_harm_nothing_after_them(live):
    schemas = [SCHEMA, {"pattern": "(["}, {"$ref": "#/$defs/gone"}]
    assert [*(live.post(CHAT, stream=True, **formatted(s)).status for s in schemas), live.post(CHAT).status] == [
        200,
        400,
        400,
        200,
    ]
    assert len(live.ledger()) == 2


def test_a_skipped_keyword_is_refused_if_strict_and_named_in_a_header_if_not(live):
    schema = {"type": "object", "properties": {"a\r\né": UNIQUE}, "required": ["a\r\né"], "additionalProperties": False}
    error = error_of(live.post(CHAT, **formatted(schema)), 400)
    assert (error["param"], error["code"]) == ("response_format.json_schema.schema", "invalid_schema")
    assert "uniqueItems at #/properties/a%0D%0A%C3%A9/uniqueItems" in error["message"]
    lax = live.post(CHAT, **formatted(schema, strict=False))
    assert lax.headers["x-fairlane-unenforced"] == "#/properties/a%0D%0A%C3%A9/uniqueItems"
    assert list(json.loads(content(lax))) == ["a\r\né"]
    assert "x-fairlane-unenforced" not in live.post(CHAT, **formatted(SCHEMA, strict=False)).headers


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "structured_outputs"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"regex": "(" * 5000}}, "structured_outputs.regex"),
        ({"structured_outputs": {"grammar": CHAIN}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"grammar": 'start: "a"\n%llguidance {}'}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"choice": ["a" * (1 << 20)]}}, "structured_outputs.choice"),
        ({"response_format": RESPONSE_FORMAT, "stop": "}"}, "stop"),
        ({"response_format": RESPONSE_FORMAT, "stop_token_ids": [5]}, "stop_token_ids"),
        ({"response_format": RESPONSE_FORMAT, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": RESPONSE_FORMAT, "min_tokens": 5}, "min_tokens"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_bad_input_names_its_field(live, fields, param):
    assert error_of(live.post(CHAT, stream=True, **fields), 400)["param"] == param


def test_one_of_nested_25_deep_is_answered_while_another_tenant_streams(live):
    schema = {"const": 0}
    for level in range(1, 26):
        schema = {"oneOf": [schema, {"const": level}]}
    with ThreadPoolExecutor() as pool:
        other = pool.submit(live.post, CHAT, key=live.new_tenant("other"), stream=True, ignore_eos=True, max_tokens=500)
        assert json.loads(content(live.post(CHAT, **formatted(schema)))) in range(26)
        assert other.result().events[-1] == "[DONE]"


@pytest.mark.parametrize("stream", [False, True])
def test_a_document_that_gets_past_the_grammar_is_an_unbilled_error_and_never_a_stop(live, monkeypatch, stream):
    monkeypatch.setattr(matcher.JumpForwardMatcher, "mask", lambda self: b"\xff" * 6144)
    monkeypatch.setattr(matcher.JumpForwardMatcher, "advance", lambda self, token: True)
    monkeypatch.setattr(matcher.JumpForwardMatcher, "jump_token", None)
    live.say('{"customer":1}')
    finishes = []
    with live.sdk() as client, pytest.raises(openai.APIError, match="failed validation"):  # noqa: PT012
        reply = client.chat.completions.create(
            model=live.model, messages=HELLO, response_format=RESPONSE_FORMAT, stream=stream
        )
        finishes += (chunk.choices[0].finish_reason for chunk in reply)
    assert not any(finishes)
    assert live.ledger() == [("failed", 0, 0)]
    assert live.admin("GET", "/status").json["grammar"]["invalid_documents"] == 1


def test_the_check_route_gives_the_grammars_verdicts(live):
    def check(schema, *instances, **given):
        return live.call("POST", "/v1/schemas/check", {"schema": schema, "instances": instances}, **given)

    order = {"paid": True, "quantity": 5.0, "shipping": "pickup", "product": "laptop", "customer": "<|im_end|>é"}
    assert check(SCHEMA, order, order | {"quantity": 100}, None).json == {
        "enforceable": True,
        "problems": [],
        "accepted": [True, False, False],
    }
    refused = check({"items": UNIQUE}, []).json
    assert (refused["enforceable"], refused["accepted"]) == (False, [False])
    assert [(p["pointer"], p["keyword"]) for p in refused["problems"]] == [("/items", "uniqueItems")]
    assert check(True, None, key="wrong").status == 401
    assert error_of(check("text"), 400)["param"] == "schema"


def test_a_schema_too_costly_to_validate_against_is_the_callers_error(live, monkeypatch):
    monkeypatch.setattr(service, "VALIDATION_S", 0.1)
    live.say('{"last": 1}')
    assert content(live.post(CHAT, **formatted(doubling_schema()))) == '{"last": 1}'
    reply = live.post(CHAT, **formatted(doubling_schema() | {"unevaluatedProperties": False}))
    assert (reply.status, reply.json["error"]["code"]) == (400, "grammar_too_complex")
    assert live.admin("GET", "/status").json["grammar"]["invalid_documents"] == 0
    assert [(outcome, tokens > 0) for outcome, _, tokens in sorted(live.ledger())] == [
        ("cancelled", True),
        ("completed", True),
    ]
