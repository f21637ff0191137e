"""The kinds of request that the soak's clients send in closed loops: every inference API, and misbehaviour."""

import asyncio
import json
import secrets
from contextlib import aclosing, suppress
from typing import Any

import aiohttp
import jsonschema_rs

from fairlane.bench import documents
from fairlane.bench.soak.caller import STREAMING, Caller, Kind, Models, OutOfMoney, UnexpectedReply, events, expect
from fairlane.bench.words import some_words

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"

_MAX_TOKENS = 48
_LONG_TOKENS = 200  # with logprobs, more than a connection's buffers hold


def body_for(caller: Caller, path: str, max_tokens: int = _MAX_TOKENS) -> dict[str, Any]:
    rng = caller.rng
    if path in (EMBEDDINGS, RERANK):
        texts = [some_words(rng, rng.randint(1, 40)) for _ in range(rng.randint(1, 4))]
        if path == EMBEDDINGS:
            return {"model": caller.models.embed, "input": texts, "encoding_format": rng.choice(["float", "base64"])}
        return {"model": caller.models.rerank, "query": some_words(rng, 5), "documents": texts}
    tokens = rng.randint(1, max_tokens)
    if path == TEXT:
        return caller.routing() | {"prompt": caller.words(), "max_tokens": tokens, "ignore_eos": True}
    if path == RESPONSES:
        return caller.routing() | {"input": caller.words(), "max_output_tokens": tokens, "store": False}
    return caller.routing() | {"messages": [{"role": "user", "content": caller.words()}], "max_tokens": tokens}


# Each API, used as it is meant to be.


async def whole(caller: Caller) -> None:
    await caller.complete(TEXT, body_for(caller, TEXT) | {"n": caller.rng.randint(1, 2), "stop": " the"})


async def stream(caller: Caller) -> None:
    await caller.stream(TEXT, body_for(caller, TEXT) | STREAMING)


async def chat(caller: Caller) -> None:
    body = body_for(caller, CHAT) | {"user": f"user-{caller.rng.randrange(20)}"}
    _, usage = await (caller.stream(CHAT, body | STREAMING) if _coin(caller) else caller.complete(CHAT, body))
    counted = await caller.call("POST", "/tokenize", {"model": caller.models.text, "messages": body["messages"]})
    expect(counted["count"] == usage.prompt_tokens, "/tokenize differs from the bill")


async def tokenize(caller: Caller) -> None:
    model = {"model": caller.models.text}
    text = caller.words()
    tokens = (await caller.call("POST", "/tokenize", model | {"prompt": text, "add_special_tokens": False}))["tokens"]
    spelled = (await caller.call("POST", "/detokenize", model | {"tokens": tokens}))["prompt"]
    expect(spelled.strip() == text.strip(), "/detokenize does not undo /tokenize")


async def responses(caller: Caller) -> None:
    """Stores a response, continues it in a stream, reads it back and erases it."""
    body = body_for(caller, RESPONSES) | {"store": True}
    first, _ = await caller.complete(RESPONSES, body)
    path = f"{RESPONSES}/{first['id']}"
    sequel = {"model": body["model"], "input": some_words(caller.rng, 8), "previous_response_id": first["id"]}
    _, usage = await caller.stream(RESPONSES, sequel | {"max_output_tokens": 16, "store": False, "stream": True})
    counted = await caller.call("POST", f"{RESPONSES}/input_tokens", sequel)
    expect(counted["input_tokens"] == usage.prompt_tokens, "input_tokens differs from the bill")
    expect((await caller.call("GET", path))["output"] == first["output"], "a stored response differs from the reply")
    expect((await caller.call("GET", f"{path}/input_items"))["data"], "a stored response has no input")
    await caller.call("DELETE", path)
    await caller.read("GET", path, statuses=[404])


async def messages(caller: Caller) -> None:
    body = body_for(caller, MESSAGES)
    streamed = body | {"stream": True}
    _, usage = await (caller.stream(MESSAGES, streamed) if _coin(caller) else caller.complete(MESSAGES, body))
    counted = await caller.call(
        "POST", f"{MESSAGES}/count_tokens", {name: body[name] for name in ("model", "messages")}
    )
    expect(counted["input_tokens"] == usage.prompt_tokens, "count_tokens differs from the bill")


async def embeddings(caller: Caller) -> None:
    document, _ = await caller.complete(EMBEDDINGS, body := body_for(caller, EMBEDDINGS))
    expect(len(document["data"]) == len(body["input"]), "an input has no embedding")


async def rerank(caller: Caller) -> None:
    document, _ = await caller.complete(RERANK, body := body_for(caller, RERANK))
    expect(len(document["results"]) == len(body["documents"]), "a document has no score")


async def schema(caller: Caller) -> None:
    wanted = _order_schema(caller)
    checked = await caller.call("POST", "/v1/schemas/check", {"schema": wanted, "instances": []})
    expect(checked["enforceable"], "the order's schema is not enforceable")
    if reply := await _order(caller, {"response_format": documents.response_format(wanted)}):
        expect(jsonschema_rs.is_valid(wanted, json.loads(reply["content"])), "a document is not valid")


async def tools(caller: Caller) -> None:
    function: dict[str, Any] = {"name": "order", "strict": True, "parameters": _order_schema(caller)}
    choice = {"type": "function", "function": {"name": "order"}}
    if reply := await _order(caller, {"tools": [{"type": "function", "function": function}], "tool_choice": choice}):
        arguments = json.loads(reply["tool_calls"][0]["function"]["arguments"])
        expect(jsonschema_rs.is_valid(function["parameters"], arguments), "a call's arguments are not valid")


async def idempotent(caller: Caller) -> None:
    """Gives up on a request, then retries it through any kills until it has a reply, and then once more."""
    path = caller.rng.choice([TEXT, CHAT, RESPONSES, MESSAGES])
    body = body_for(caller, path)
    key = secrets.token_hex(16)
    headers = {"idempotency-key": key, "x-client-request-id": key}

    async def send() -> tuple[str, bytes]:
        try:
            async with caller.open("POST", path, json=body, headers=headers) as reply:
                return reply.headers["x-request-id"], await reply.read()
        except aiohttp.ClientError:
            caller.observed.unnamed_hang_ups += 1
            raise

    kills = caller.observed.kills
    with suppress(TimeoutError, aiohttp.ClientError):
        await asyncio.wait_for(send(), caller.rng.uniform(0, 0.6))
    try:
        request_id, content = await caller.despite_kills(send)
    except OutOfMoney:
        caller.observed.unnamed_hang_ups += 1  # the try that was given up may yet be admitted
        raise
    if caller.observed.kills > kills:  # or it may have been cut off
        caller.observed.unnamed_hang_ups += 1
    caller.note(request_id, body, json.loads(content)["usage"])
    caller.observed.idempotency_keys.add(key)
    expect(await caller.despite_kills(send) == (request_id, content), "a replay differs from the reply")


def _coin(caller: Caller) -> bool:
    return caller.rng.random() < 0.5


def _order_schema(caller: Caller) -> dict[str, Any]:
    """There are few, or the grammar cache would fill for hours, like a leak. The `new-schemas` flood churns it."""
    name = {"type": "string", "maxLength": caller.rng.choice([5, 40])}
    return documents.SCHEMA | {"properties": documents.SCHEMA["properties"] | {"customer": name}}


async def _order(caller: Caller, constraint: dict[str, Any]) -> Any:
    """The reply's message, or None if the account's money ran out in the middle of it."""
    asked = {"messages": [{"role": "user", "content": documents.order_note(caller.rng)}], "max_tokens": 400}
    document, usage = await caller.complete(CHAT, caller.routing() | asked | constraint)
    (choice,) = document["choices"]
    is_cut = choice["finish_reason"] == "length" and usage.completion_tokens < 400 and caller.account.limit
    return None if is_cut else choice["message"]


# Misbehaviour.


async def slow(caller: Caller) -> None:
    await _read_badly(caller, logprobs=20, pause_s=caller.rng.uniform(1, 20))


async def hang_up(caller: Caller) -> None:
    await _read_badly(caller, logprobs=0, leave_after=caller.rng.randint(1, 20))


async def leave_early(caller: Caller) -> None:
    """Disconnects while the request is queued, in prefill or decoding."""
    try:
        await asyncio.wait_for(caller.complete(TEXT, body_for(caller, TEXT)), caller.rng.uniform(0, 0.6))
    except TimeoutError:
        caller.observed.unnamed_hang_ups += 1


async def bad(caller: Caller) -> None:
    rng = caller.rng
    faults: list[dict[str, Any]] = [
        {"temperature": -1},
        {"max_tokens": 10**9},
        {"model": some_words(rng, 3)},
        {some_words(rng, 2): 1},
        {"prompt": [10**8]},
        {"structured_outputs": {"regex": "(["}, "ignore_eos": False},
    ]
    data = json.dumps(body_for(caller, TEXT) | rng.choice(faults))
    reply = await caller.read("POST", TEXT, data=data[: rng.choice([None, None, len(data) // 2])], statuses=[400, 404])
    expect(json.loads(reply)["error"]["message"], "an error has no message")


async def _read_badly(caller: Caller, *, logprobs: int, pause_s: float = 0, leave_after: int | None = None) -> None:
    body = body_for(caller, TEXT) | STREAMING | {"max_tokens": _LONG_TOKENS, "logprobs": logprobs}
    received = 0
    async with caller.open("POST", TEXT, json=body) as reply, aclosing(events(reply)) as arriving:
        await asyncio.sleep(pause_s)
        async for event in arriving:
            if event.get("usage"):
                caller.note(reply.headers["x-request-id"], body, event["usage"])
                return
            received += sum(len((choice["logprobs"] or {}).get("tokens", ())) for choice in event["choices"])
            if leave_after and received >= leave_after:
                caller.observed.hung_up[reply.headers["x-request-id"]] = received, _LONG_TOKENS
                reply.close()
                return
    raise UnexpectedReply("a stream ended with no usage")


def deck(models: Models) -> list[Kind]:
    """Each kind that the server can answer, as often as it should come."""
    pooling = [kind for kind, model in ((embeddings, models.embed), (rerank, models.rerank)) if model]
    twice = [whole, stream, chat, responses, messages, schema, idempotent, hang_up, leave_early, bad, *pooling]
    return [*twice, *twice, stream, tools, tokenize, slow]
