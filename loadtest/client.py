"""Sends streamed requests, in a closed loop or at set times, and notes when each piece of text arrives."""

import asyncio
import random
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from loadtest.targets import Target
from loadtest.workloads import Workload


@dataclass
class Trace:
    """One request, in seconds of the monotonic clock."""

    sent_s: float
    ended_s: float = 0.0
    arrivals_s: list[float] = field(default_factory=list)
    prompt_tokens: int | None = None
    cached_tokens: int = 0
    output_tokens: int | None = None  # the server's own count, if it gave one
    text: str = ""  # kept only of documents and conversations
    error: str | None = None


class Client:
    def __init__(self, session: aiohttp.ClientSession, target: Target, model: str, *, chat: bool) -> None:
        self._session = session
        self._target = target
        self._model = model
        self._chat = chat

    async def run(self, workload: Workload, seed: str, ended: list[Trace] | None = None) -> list[Trace]:
        """One round. The same seed gives the same prompts and times. A closed loop adds to `ended` as it goes."""
        rng, traces = random.Random(seed), [] if ended is None else ended
        chat = self._chat or workload.notes
        bodies = [workload.body(self._model, text, n, chat=chat) for n, text in enumerate(workload.prompts(rng))]
        if workload.is_open_loop:
            arrivals, began = zip(bodies, workload.offsets_s(rng), strict=True), time.perf_counter()
            return await asyncio.gather(*(self._send(body, began + offset) for body, offset in arrivals))
        queue = iter(bodies)

        async def one_client() -> None:
            for body in queue:
                traces.append(await self._send(body, time.perf_counter()))

        await asyncio.gather(*(one_client() for _ in range(workload.clients)))
        return traces

    async def converse(self, workload: Workload, seed: str) -> list[Trace]:
        """One conversation of `requests` turns, each of which sends all that has been said so far."""
        traces, text = [], ""
        for number, words in enumerate(workload.prompts(random.Random(seed))):
            body = workload.body(self._model, text := text + words, number, chat=False)
            traces.append(trace := await self._send(body, time.perf_counter(), keep_text=True))
            text += trace.text
        return traces

    async def _send(self, body: dict[str, Any], due_s: float, *, keep_text: bool = False) -> Trace:
        # Timed from when it was due, so a generator that falls behind cannot hide a slow server.
        await asyncio.sleep(max(0.0, due_s - time.perf_counter()))
        trace = Trace(due_s)
        url = self._target.url + ("/chat/completions" if "messages" in body else "/completions")
        try:
            async with self._session.post(url, json=body, headers=self._target.headers) as response:
                if response.status == 200:
                    trace.error = await _read_stream(response, trace, keep_text=keep_text or "response_format" in body)
                else:
                    trace.error = f"HTTP {response.status}: {(await response.text(errors='replace'))[:200]}"
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            trace.error = f"{type(error).__name__}: {error}"
        trace.ended_s = time.perf_counter()
        return trace


async def _read_stream(response: aiohttp.ClientResponse, trace: Trace, *, keep_text: bool) -> str | None:
    """Fills in the trace, and returns what went wrong, if anything did."""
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
                trace.text += text * keep_text
                trace.arrivals_s.append(time.perf_counter())
        if usage := event.get("usage"):
            trace.prompt_tokens, trace.output_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
            trace.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return None if finished else "the stream ended with no finish_reason"
