"""The soak test's client behaviours. Each records what it observed, for comparison with the ledger."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import jsonschema_rs

from fairlane.bench import documents
from fairlane.bench.targets import Target
from fairlane.bench.words import some_words

_MAX_TOKENS = 48
_BATCH_LINES = 12
_LONG_TOKENS = 200  # with logprobs, more than a connection's buffers hold


@dataclass
class Observations:
    completed: dict[str, tuple[int, int]] = field(default_factory=dict)  # by request id: prompt and completion tokens
    hung_up: dict[str, tuple[int, int]] = field(default_factory=dict)  # by request id: tokens received, and max_tokens
    unnamed_hang_ups: int = 0  # clients that left before they had a request id, or were cut off by a kill
    batch_lines: int = 0  # that were completed, and are in `completed` too
    kills: int = 0
    is_up: asyncio.Event = field(default_factory=asyncio.Event)  # the server is not being restarted
    creating_batch: asyncio.Lock = field(default_factory=asyncio.Lock)  # a kill waits, or the batch's id would be lost
    kinds: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)


class UnexpectedReply(Exception):
    """The server's reply was not what this kind of request should get."""


class SoakClient:
    def __init__(
        self, session: aiohttp.ClientSession, target: Target, model: str, observed: Observations, seed: str
    ) -> None:
        self._session = session
        self._target = target
        self._model = model
        self._observed = observed
        self._rng = random.Random(seed)

    async def send_one(self) -> None:
        weights = {
            self.whole: 3,
            self.stream: 3,
            self.schema: 3,
            self.bad: 3,
            self.hang_up: 2,
            self.leave_early: 2,
            self.slow: 0.5,
        }
        (kind,) = self._rng.choices(list(weights), list(weights.values()))
        await self.attempt(kind)

    async def attempt(self, kind: Callable[[], Awaitable[None]]) -> None:
        observed = self._observed
        await observed.is_up.wait()
        observed.kinds[kind.__name__] += 1
        kills = observed.kills
        try:
            await kind()
        except (UnexpectedReply, aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            if observed.kills > kills and not isinstance(error, UnexpectedReply):
                observed.unnamed_hang_ups += 1
            else:
                observed.faults[f"{kind.__name__}: {type(error).__name__}: {str(error)[:200]}"] += 1

    async def batch(self) -> None:
        """Runs a batch to its end, through any restarts. Each of its lines must then have one result."""
        bodies = [{"model": self._model} | self._text(max_tokens=8) for _ in range(self._rng.randint(1, _BATCH_LINES))]
        route = {"method": "POST", "url": "/v1/completions"}
        content = "\n".join(json.dumps({"custom_id": str(n), **route, "body": body}) for n, body in enumerate(bodies))
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", content, filename="in.jsonl")
        async with self._observed.creating_batch:
            file_id = json.loads(await self._call("POST", "/files", data=form))["id"]
            order = {"input_file_id": file_id, "endpoint": route["url"], "completion_window": "24h"}
            batch = json.loads(await self._call("POST", "/batches", json=order))
        while batch["status"] in ("validating", "in_progress", "finalizing"):
            await asyncio.sleep(0.5)
            batch = json.loads(await self._get_despite_kills(f"/batches/{batch['id']}"))
        if batch["status"] != "completed" or batch.get("error_file_id"):
            raise UnexpectedReply(f"a batch was {batch['status']}, with {batch['request_counts']}")
        output = await self._get_despite_kills(f"/files/{batch['output_file_id']}/content")
        results = [json.loads(line) for line in output.splitlines()]
        if sorted(int(result["custom_id"]) for result in results) != list(range(len(bodies))):
            raise UnexpectedReply("a batch's results differ from its lines")
        for response in (result["response"] for result in results):
            self._record_usage(response["request_id"], response["body"]["usage"])
        self._observed.batch_lines += len(results)

    async def whole(self) -> None:
        await self._complete("/completions", self._text(n=self._rng.randint(1, 2), stop=" the"))

    async def stream(self) -> None:
        await self._stream(self._text())

    async def slow(self) -> None:
        await self._stream(self._text(max_tokens=_LONG_TOKENS, logprobs=20), pause_s=self._rng.uniform(1, 20))

    async def hang_up(self) -> None:
        await self._stream(self._text(max_tokens=_LONG_TOKENS, logprobs=0), leave_after=self._rng.randint(1, 20))

    async def leave_early(self) -> None:
        """Disconnects while the request is queued, in prefill or decoding."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._rng.uniform(0, 0.6)):
                await self._complete("/completions", self._text())
                return
        self._observed.unnamed_hang_ups += 1

    async def schema(self) -> None:
        name = {"type": "string", "maxLength": self._rng.randint(1, 40)}
        schema = documents.SCHEMA | {"properties": documents.SCHEMA["properties"] | {"customer": name}}
        body = {
            "messages": [{"role": "user", "content": documents.order_note(self._rng)}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "order", "strict": True, "schema": schema},
            },
        }
        choice = (await self._complete("/chat/completions", body | {"max_tokens": 400}))["choices"][0]
        if not jsonschema_rs.is_valid(schema, json.loads(choice["message"]["content"])):
            raise UnexpectedReply("a document is not valid")

    async def bad(self) -> None:
        faults: list[dict[str, Any]] = [
            {"temperature": -1},
            {"max_tokens": 10**9},
            {"model": some_words(self._rng, 3)},
            {some_words(self._rng, 2): 1},
            {"prompt": [10**8]},
            {"structured_outputs": {"regex": "(["}, "ignore_eos": False},
        ]
        data = json.dumps({"model": self._model} | self._text(**self._rng.choice(faults)))
        data = data[: self._rng.choice([None, None, len(data) // 2])]
        async with self._session.post(
            f"{self._target.url}/completions", data=data, headers=self._target.headers
        ) as reply:
            if reply.status not in (400, 404) or not (await reply.json())["error"]["message"]:
                raise UnexpectedReply(f"a bad request got {reply.status}")

    def _text(self, **fields: Any) -> dict[str, Any]:
        rng = self._rng
        prompt = some_words(random.Random(rng.randrange(4)), 48) + some_words(rng, rng.randint(1, 64))
        return {"prompt": prompt, "max_tokens": rng.randint(1, _MAX_TOKENS), "ignore_eos": True} | fields

    async def _call(self, method: str, path: str, **body: Any) -> bytes:
        async with self._session.request(
            method, self._target.url + path, headers=self._target.headers, **body
        ) as reply:
            if not reply.ok:
                raise UnexpectedReply(f"HTTP {reply.status}: {await reply.text()}")
            return await reply.read()

    async def _get_despite_kills(self, path: str) -> bytes:
        while True:
            await self._observed.is_up.wait()
            kills = self._observed.kills
            try:
                return await self._call("GET", path)
            except aiohttp.ClientError:
                if self._observed.kills == kills:
                    raise

    async def _post(self, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        reply = await self._session.post(
            self._target.url + path, json={"model": self._model} | body, headers=self._target.headers
        )
        if reply.status != 200:
            raise UnexpectedReply(f"HTTP {reply.status}: {await reply.text()}")
        return reply

    async def _complete(self, path: str, body: dict[str, Any]) -> Any:
        async with await self._post(path, body) as reply:
            self._record_usage(reply.headers["x-request-id"], (document := await reply.json())["usage"])
        return document

    async def _stream(self, body: dict[str, Any], *, pause_s: float = 0, leave_after: int | None = None) -> None:
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        received = 0
        async with await self._post("/completions", body | streaming) as reply:
            await asyncio.sleep(pause_s)
            while line := await reply.content.readline(max_line_length=1 << 20):
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                if "error" in event:
                    raise UnexpectedReply(event["error"]["message"])
                if event.get("usage"):
                    return self._record_usage(reply.headers["x-request-id"], event["usage"])
                received += sum(
                    len((choice["logprobs"] or {}).get("tokens", ())) for choice in event.get("choices", ())
                )
                if leave_after and received >= leave_after:
                    self._observed.hung_up[reply.headers["x-request-id"]] = received, body["max_tokens"]
                    return reply.close()
        raise UnexpectedReply("a stream ended with no usage")

    def _record_usage(self, request_id: str, usage: dict[str, int]) -> None:
        self._observed.completed[request_id] = usage["prompt_tokens"], usage["completion_tokens"]
