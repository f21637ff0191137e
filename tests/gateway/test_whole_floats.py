"""pandas and spreadsheets write 1.0 for an integer."""

import copy
import json
from typing import Any, Literal

import pytest

from fairlane.gateway import validation
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.openai.protocol import parse_request
from fairlane.gateway.validation import Strict, convert
from tests.support.batches import ended, read, submit
from tests.support.live import CHAT, HELLO, TEXT


class Counted(Strict, tag="counted"):
    value: int | None = None


class Free(Strict, tag="free"):
    value: Any = None


class Body(Strict):
    parts: list[Counted | Free] = []  # noqa: RUF012
    by_name: dict[str, list[int]] | None = None
    version: Literal[1, 2] = 1
    extra: dict[str, Any] | None = None


def test_only_a_declared_integer_is_changed_at_any_depth():
    parts = [{"type": "free", "value": 1.0}, {"type": "counted", "value": 1.0}]
    fields = {"parts": parts, "by_name": {"a": [2.0, 3]}, "version": 2.0, "extra": {"n": [1.0]}}
    given = copy.deepcopy(fields)
    expected = Body(parts=[Free(value=1.0), Counted(value=1)], by_name={"a": [2, 3]}, version=2, extra={"n": [1.0]})
    assert repr(convert(fields, Body)) == repr(expected)
    assert repr(fields) == repr(given)


def test_a_valid_body_is_not_walked(monkeypatch):
    monkeypatch.setattr(validation, "_with_integers", None)
    assert convert({"version": 2}, Body).version == 2


def test_a_schema_keeps_its_floats():
    schema = {"type": "object", "properties": {"n": {"const": 1.0, "maximum": 2.0}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    fields = {"model": "m", "messages": HELLO, "tools": tools, "max_tokens": 1.0}
    body = parse_request(CHAT, json.dumps(fields).encode())
    assert repr(body.tools[0].function.parameters) == repr(schema)
    assert repr(body.raw_tools) == repr(tools)


@pytest.mark.parametrize(
    ("name", "value"), [("n", 1.5), ("n", 0.0), ("n", "1"), ("seed", 2.0**53), ("echo", 1.0), ("top_p", 7)]
)
def test_what_is_not_a_whole_float_in_range_is_still_refused(name, value):
    with pytest.raises(GatewayError) as refusal:
        parse_request(TEXT, json.dumps({"model": "m", "prompt": "a", "max_tokens": 1.0, name: value}).encode())
    assert refusal.value.param == name


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO, "max_tokens": 2.0, "n": 1.0, "seed": 7.0, "stop_token_ids": [9.0]}),
        (TEXT, {"prompt": [[5.0, 6.0]], "max_tokens": 2.0, "logprobs": 1.0}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 2.0}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2.0, "top_k": 5.0}),
    ],
)
def test_each_api_takes_whole_floats(live, path, fields):
    usage = live.call("POST", path, {"model": live.model, **fields}).json["usage"]
    assert usage.get("completion_tokens", usage.get("output_tokens")) == 2


def test_a_batch_written_by_pandas_is_served(live):
    body = {"model": live.model, "prompt": "Hello", "max_tokens": 1.0, "seed": None}
    lines = [json.dumps({"custom_id": each, "method": "post", "url": TEXT, "body": body}) for each in (0, 1.0, "2")]
    with live.sdk() as sdk:
        answers = read(sdk, ended(sdk, submit(sdk, lines)).output_file_id)
    assert repr([answer["custom_id"] for answer in answers]) == "[0, 1.0, '2']"
    assert {answer["response"]["body"]["usage"]["completion_tokens"] for answer in answers} == {1}
