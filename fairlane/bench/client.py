"""The HTTP client: sends streamed requests, in a closed or open loop, and times each chunk of text."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import click
import msgspec

from fairlane.bench.targets import Target
from fairlane.bench.workloads import Workload


@dataclass
class RequestResult:
    """The outcome of one request. Times are seconds on the monotonic clock."""

    sent_s: float
    ended_s: float = 0.0
    arrivals_s: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    output_tokens: int | None = None  # the server's own count, if it gave one
    text: str = ""  # kept only for documents and conversations
    schema: dict[str, Any] | None = None  # that the text must follow
    error: str | None = None


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, target: Target, model: str | Sequence[str], *, chat: bool
    ) -> None:
        """Several models are used in turn."""
        self._session = session
        self._target = target
        self._models = itertools.cycle([model] if isinstance(model, str) else model)
        self._chat = chat

    def _body(self, workload: Workload, prompt: str, number: int, *, chat: bool = False) -> dict[str, Any]:
        return workload.body(next(self._models), prompt, number, chat=chat)

    async def run(self, workload: Workload, seed: str, ended: list[RequestResult] | None = None) -> list[RequestResult]:
        """Runs one round.

        The same seed gives the same prompts and times. A closed loop appends to `ended` as it goes.
        """
        rng = random.Random(seed)
        results = [] if ended is None else ended
        chat = self._chat or workload.notes or workload.questions
        bodies = [self._body(workload, text, n, chat=chat) for n, text in enumerate(workload.prompts(rng))]
        if workload.is_open_loop:
            arrivals = zip(bodies, workload.offsets_s(rng), strict=True)
            began = time.perf_counter()
            return await asyncio.gather(*(self.send(body, began + offset) for body, offset in arrivals))
        queue = iter(bodies)

        async def one_client() -> None:
            for body in queue:
                results.append(await self.send(body, time.perf_counter()))

        await asyncio.gather(*(one_client() for _ in range(workload.clients)))
        return results

    async def converse(self, workload: Workload, seed: str) -> list[RequestResult]:
        """Runs one conversation of `requests` turns, each of which sends the whole history."""
        results = []
        text = ""
        for number, words in enumerate(workload.prompts(random.Random(seed))):
            body = self._body(workload, text := text + words, number)
            results.append(result := await self.send(body, time.perf_counter(), keep_text=True))
            text += result.text
        return results

    @asynccontextmanager
    async def batch(self, workload: Workload, seed: str) -> AsyncIterator[None]:
        """Keeps a Batch API job of the workload's requests in progress, and cancels it on exit."""
        route = {"method": "POST", "url": "/v1/completions"}
        form = aiohttp.FormData({"purpose": "batch"})
        lines = [
            {"custom_id": str(n), **route, "body": self._body(workload, text, n) | {"stream": False}}
            for n, text in enumerate(workload.prompts(random.Random(seed)))
        ]
        form.add_field("file", msgspec.json.Encoder().encode_lines(lines), filename="in.jsonl")
        file_id = (await self._call("POST", "/files", data=form))["id"]
        order = {"input_file_id": file_id, "endpoint": route["url"], "completion_window": "24h"}
        path = f"/batches/{(await self._call('POST', '/batches', json=order))['id']}"

        async def status_after(*passing: str) -> Any:
            while (status := (await self._call("GET", path))["status"]) in passing:
                await asyncio.sleep(0.1)
            return status

        try:
            await status_after("validating")
            yield
            if (status := await status_after()) != "in_progress":
                raise click.ClickException(f"{self._target.name}: the batch was {status} early; raise --requests")
        finally:
            with suppress(click.ClickException):  # the batch may have ended already
                await self._call("POST", f"{path}/cancel")
            await status_after("cancelling")
            await self._call("DELETE", f"/files/{file_id}")

    async def _call(self, method: str, path: str, **body: Any) -> Any:
        async with self._session.request(
            method, self._target.url + path, headers=self._target.headers, **body
        ) as reply:
            if not reply.ok:
                raise click.ClickException(f"{self._target.name}: {path} answered {reply.status}")
            return await reply.json()

    async def send(self, body: dict[str, Any], due_s: float, *, keep_text: bool = False) -> RequestResult:
        # Latency counts from the scheduled time, so a generator that falls behind cannot hide a slow server.
        await asyncio.sleep(max(0.0, due_s - time.perf_counter()))
        result = RequestResult(due_s, schema=body.get("response_format", {}).get("json_schema", {}).get("schema"))
        url = self._target.url + ("/chat/completions" if "messages" in body else "/completions")
        try:
            async with self._session.post(url, json=body, headers=self._target.headers) as response:
                if response.status == 200:
                    result.error = await _read_stream(
                        response, result, keep_text=keep_text or "response_format" in body
                    )
                else:
                    result.error = f"HTTP {response.status}: {(await response.text(errors='replace'))[:200]}"
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            result.error = f"{type(error).__name__}: {error}"
        result.ended_s = time.perf_counter()
        return result


async def _read_stream(response: aiohttp.ClientResponse, result: RequestResult, *, keep_text: bool) -> str | None:
    """Fills in `result`, and returns an error message if the stream failed."""
    finished = False
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        event = msgspec.json.decode(data, type=dict[str, Any])
        if event.get("error"):
            return f"error event: {str(event['error'])[:200]}"
        for choice in event.get("choices") or ():
            finished = finished or bool(choice.get("finish_reason"))
            if text := choice.get("text") or (choice.get("delta") or {}).get("content"):
                if keep_text:
                    result.text += text
                result.arrivals_s.append(time.perf_counter())
        if usage := event.get("usage"):
            result.prompt_tokens, result.output_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
            result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return None if finished else "the stream ended with no finish_reason"
