"""A client of the Messages API, which checks all that it receives against the `anthropic` SDK's types."""

import json
import re

import anthropic
import pydantic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.support.live import HELLO

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"

_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*message_delta message_stop"
)


class MessagesClient:
    def __init__(self, live, key=None):
        self.live = live
        self.key = key or live.key

    def body(self, **fields):
        return {"model": self.live.model, "max_tokens": 200, "messages": HELLO} | fields

    def call(self, method, path, body=None):
        headers = {"x-api-key": self.key, "anthropic-version": "2023-06-01"}
        return self.live.call(method, path, body, key="", headers=headers)

    def post(self, path=MESSAGES, **fields):
        return self.call("POST", path, self.body(**fields))

    def create(self, **fields):
        reply = self.post(**fields)
        assert reply.status == 200, reply.text
        return valid(Message, reply)

    def prompt(self, **fields):
        """The text that the model is given."""
        self.create(**fields)
        return self.live.model_files.encoder.tokenizer.decode(self.live.runner.last_prompt, skip_special_tokens=False)

    def stream(self, **fields):
        """A stream's events, without pings."""
        reply = self.post(stream=True, **fields)
        assert reply.status == 200, reply.text
        events = [event for event in events_of(reply.text) if event["type"] != "ping"]
        assert _ORDER.fullmatch(" ".join(event["type"] for event in events))
        return events

    def sdk(self):
        url = f"http://127.0.0.1:{self.live.port}"
        return anthropic.Anthropic(base_url=url, api_key=self.key, max_retries=0, timeout=60)

    def accumulate(self, **fields):
        """The message that the SDK makes of a stream."""
        with self.sdk() as sdk, sdk.messages.stream(**self.body(**fields)) as stream:
            return stream.get_final_message().to_dict(exclude_none=True)


def valid(shape, reply):
    shape.model_validate_json(reply.text, strict=True, extra="forbid")
    assert reply.headers["request-id"] == reply.headers["x-request-id"]
    return reply.json


def events_of(text):
    events = []
    for name, data in re.findall(r"^event: (.*)\ndata: (.*)\n\n", text, re.MULTILINE):
        events.append(json.loads(data))
        assert events[-1]["type"] == name
        if name == "error":
            ErrorResponse.model_validate_json(data, strict=True, extra="forbid")
        elif name != "ping":
            _EVENT.validate_json(data, strict=True, extra="forbid")
    return events


def error_of(reply, status):
    assert reply.status == status, reply.text
    assert valid(ErrorResponse, reply)["request_id"] == reply.headers["request-id"]
    return reply.json["error"]
