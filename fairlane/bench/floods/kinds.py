"""The kinds of flood. Each aims at another of the server's resources, and runs until it is cancelled."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import msgspec

from fairlane.bench import documents
from fairlane.bench.floods.flooder import Flooder
from fairlane.bench.words import some_words

CHAT = "/chat/completions"
TEXT = "/completions"
RESPONSES = "/responses"
LONG_TOKENS = 8000
USAGE_RECORDS = 5000

_ENDLESS = {"ignore_eos": True, "stream": True}


async def none(flooder: Flooder) -> None:
    """The control, which shows the machine's own noise."""
    await flooder.repeat(1, lambda _: asyncio.sleep(60))


# The engine's time.


async def prompts(flooder: Flooder) -> None:
    body = {"max_tokens": 64, **_ENDLESS}
    await flooder.repeat(48, lambda _: flooder.post(TEXT, body | {"prompt": some_words(flooder.rng, 384)}))


async def long_prompts(flooder: Flooder) -> None:
    """Each is the last 1,000 tokens of a long prompt, whose start is computed beforehand."""
    start = some_words(flooder.rng, LONG_TOKENS - 1000)
    await flooder.post(TEXT, {"prompt": start, "max_tokens": 1})
    await flooder.repeat(
        1, lambda _: flooder.post(TEXT, {"prompt": start + some_words(flooder.rng, 1000), "max_tokens": 1})
    )


async def long_contexts(flooder: Flooder) -> None:
    body = {"prompt": some_words(flooder.rng, LONG_TOKENS // 2), "max_tokens": 1}
    await flooder.post(TEXT, body)
    await flooder.repeat_post(2, TEXT, body | {"n": 16, "max_tokens": 1000, **_ENDLESS})


async def logprobs(flooder: Flooder) -> None:
    sampling = {"logprobs": 20, "top_p": 0.99, "frequency_penalty": 0.1, "logit_bias": dict.fromkeys(range(300), 1)}
    await flooder.repeat_post(4, TEXT, {"prompt": "A", "n": 16, "max_tokens": 200, **sampling, **_ENDLESS})


async def prompt_logprobs(flooder: Flooder) -> None:
    """Long prompts load the LM head, and many choices of a short one load the event loop."""

    def body(number: int) -> dict[str, Any]:
        tokens, n = (LONG_TOKENS, 1) if number % 2 else (256, 16)
        prompt = some_words(flooder.rng, tokens)
        return {"prompt": prompt, "n": n, "max_tokens": 0, "echo": True, "logprobs": 20, "prompt_logprobs": 20}

    await flooder.repeat(4, lambda number: flooder.post(TEXT, body(number)))


async def tiny_requests(flooder: Flooder) -> None:
    await flooder.repeat_post(200, TEXT, {"prompt": "A", "max_tokens": 1})


# Grammars.


async def regexes(flooder: Flooder) -> None:
    def body(number: int) -> dict[str, Any]:
        regex = f"[a-z ]*[a-m][a-z ]{{{40 + number % 50}}}"
        return {"prompt": "A", "n": 2, "max_tokens": 40, "structured_outputs": {"regex": regex}}

    await flooder.repeat(8, lambda number: flooder.post(TEXT, body(number)))


async def ambiguous_grammar(flooder: Flooder) -> None:
    """Its ambiguity is indirect, so that it is not refused when it is compiled."""
    grammar = "start: e\ne: f f | f f f | /[a-zA-Z ]/\nf: e"
    body = {"prompt": "A", "n": 16, "max_tokens": 200, "structured_outputs": {"grammar": grammar}, "stream": True}
    await flooder.repeat_post(2, TEXT, body)


async def new_schemas(flooder: Flooder) -> None:
    def body(number: int) -> dict[str, Any]:
        properties = {f"f{number}_{n}": {"type": "string", "pattern": f"^[a-z]{{1,{n + 1}}}$"} for n in range(200)}
        schema = {"type": "object", "properties": properties}
        return {"prompt": "A", "max_tokens": 4, "structured_outputs": {"json": schema}}

    await flooder.repeat(16, lambda number: flooder.post(TEXT, body(number)))


async def slow_validation(flooder: Flooder) -> None:
    definitions: dict[str, Any] = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(34)}
    schema = documents.SCHEMA | {
        "properties": documents.SCHEMA["properties"] | {"customer": {"$ref": "#/$defs/d0"}},
        "$defs": definitions | {"d34": {"type": "string", "maxLength": 8}},
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": schema}}
    messages = [{"role": "user", "content": documents.order_note(flooder.rng)}]
    body = {"messages": messages, "response_format": response_format, "schema_in_prompt": False, "stream": True}
    await flooder.repeat_post(8, CHAT, body | {"max_tokens": 200})


# The event loop and the thread pools.


def _calls(count: int) -> dict[str, Any]:
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call] * count}


async def tool_results(flooder: Flooder) -> None:
    result = {"role": "tool", "tool_call_id": "c", "content": "a" * 950 + "\N{GRINNING FACE}"}
    await flooder.repeat_post(16, CHAT, {"messages": [_calls(1), *[result] * 4095], "max_tokens": 1})


async def past_calls(flooder: Flooder) -> None:
    await flooder.repeat_post(16, CHAT, {"messages": [_calls(56_000)], "max_tokens": 1})


async def stop_strings(flooder: Flooder) -> None:
    stops = [("a" * 255)[: 255 - n] + "b" for n in range(16)]
    body = {"prompt": "a" * 64, "n": 16, "max_tokens": 200, "temperature": 0, "stop": stops, **_ENDLESS}
    await flooder.repeat_post(2, TEXT, body)


async def deadlines(flooder: Flooder) -> None:
    prompt = [flooder.rng.randrange(100, 200) for _ in range(LONG_TOKENS)]
    await flooder.repeat_post(48, TEXT, {"prompt": prompt, "n": 16, "max_tokens": 1, "deadline_ms": 1})


async def over_limit(flooder: Flooder) -> None:
    await flooder.repeat_post(16, TEXT, {"prompt": [[1000] * 5600] * 16, "max_tokens": 1})


async def over_token_limit(flooder: Flooder) -> None:
    """Only the tokenizer can tell that these are too large."""
    await flooder.repeat_post(16, TEXT, {"prompt": [some_words(flooder.rng, 5000)] * 4, "max_tokens": 1})


async def hang_ups(flooder: Flooder) -> None:
    data = flooder.encode({"prompt": some_words(flooder.rng, 6000), "n": 16, "max_tokens": 1})
    request = flooder.raw_head(TEXT, f"content-length: {len(data)}") + data
    await flooder.repeat(32, lambda _: flooder.send_raw(request, wait_s=flooder.rng.uniform(0.02, 0.5)))


async def tiny_chunks(flooder: Flooder) -> None:
    request = flooder.raw_head(TEXT, "transfer-encoding: chunked") + b"1\r\n \r\n" * 200_000 + b"0\r\n\r\n"
    await flooder.repeat(8, lambda _: flooder.send_raw(request, wait_s=60))


# Connections, the store and the disk.


async def idle_connections(flooder: Flooder) -> None:
    await flooder.repeat(1100, lambda _: flooder.send_raw(b"", wait_s=60))


async def wrong_keys(flooder: Flooder) -> None:
    await flooder.repeat(200, lambda n: flooder.call("GET", "/models", headers={"authorization": f"Bearer {n}"}))


async def usage_reports(flooder: Flooder) -> None:
    """A range that ends inside an hour is summed from single records."""

    async def make_records() -> None:
        for _ in range(USAGE_RECORDS // 50):
            await flooder.post(TEXT, {"prompt": "A", "max_tokens": 1})

    began_at = int(time.time())
    await asyncio.gather(*(make_records() for _ in range(50)))
    query = {"from": began_at - 1, "to": int(time.time()) + 1}
    await flooder.repeat(200, lambda _: flooder.call("GET", "/usage", params=query))


async def _upload(flooder: Flooder, content: bytes) -> str | None:
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", content, filename="in.jsonl")
    file_id: str | None = msgspec.json.decode(await flooder.call("POST", "/files", data=form)).get("id")
    return file_id


async def files(flooder: Flooder) -> None:
    content = b"{}\n" * 300_000

    async def send(number: int) -> None:
        if file_id := await _upload(flooder, content):
            await flooder.call("GET", f"/files/{file_id}/content")
            await flooder.call("DELETE", f"/files/{file_id}")

    await flooder.repeat(8, send)


async def stored_replies(flooder: Flooder) -> None:
    """Each writes two files, a response and a reply for retries. A large response is read back in between."""
    body = {"input": "A", "max_output_tokens": 1}
    unseen_tool = {"type": "function", "name": "f", "description": some_words(flooder.rng, 100_000)}
    large = await flooder.post(RESPONSES, body | {"tools": [unseen_tool], "tool_choice": "none"})
    large_id = msgspec.json.decode(large).get("id")

    async def send(number: int) -> None:
        headers = flooder.headers | {"idempotency-key": flooder.rng.randbytes(16).hex()}
        await flooder.call("POST", RESPONSES, data=flooder.encode(body), headers=headers)
        await flooder.call("GET", f"{RESPONSES}/{large_id}")

    await flooder.repeat(50, send)


async def batches(flooder: Flooder) -> None:
    """Of 50,000 lines, nearly all of which are refused at once."""
    body = {"model": flooder.model, "prompt": some_words(flooder.rng, 20), "echo": True, "n": 16}
    lines = (
        {
            "custom_id": str(n),
            "method": "POST",
            "url": "/v1" + TEXT,
            "body": body | {"max_tokens": -1 if n % 500 else 8},
        }
        for n in range(50_000)
    )
    file_id = await _upload(flooder, msgspec.json.Encoder().encode_lines(lines))

    async def send(number: int) -> None:
        order = {"input_file_id": file_id, "endpoint": "/v1" + TEXT, "completion_window": "24h"}
        await flooder.call("POST", "/batches", json=order)
        await asyncio.sleep(5)

    await flooder.repeat(4, send)


FLOODS: dict[str, Callable[[Flooder], Awaitable[None]]] = {
    flood.__name__.replace("_", "-"): flood
    for flood in (
        *(none, prompts, long_prompts, long_contexts, logprobs, prompt_logprobs, tiny_requests),
        *(regexes, ambiguous_grammar, new_schemas, slow_validation),
        *(tool_results, past_calls, stop_strings, deadlines, over_limit, over_token_limit, hang_ups, tiny_chunks),
        *(idle_connections, wrong_keys, usage_reports, files, stored_replies, batches),
    )
}
# Of the flooding tenant. The others have none.
LIMITS = {
    "deadlines": {"requests_per_minute": 60},
    "over-limit": {"tokens_per_day": 0},
    "over-token-limit": {"tokens_per_minute": 1000},
}
