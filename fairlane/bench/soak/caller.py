"""One client's calls to the server. It notes each reply's usage, and tells a fault from a kill or a spent allowance."""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from fairlane.bench.soak.accounts import Account
from fairlane.bench.soak.observations import Latency, Observations, Usage
from fairlane.bench.targets import Target
from fairlane.bench.words import some_words

Kind = Callable[["Caller"], Awaitable[None]]
Result = TypeVar("Result")

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}

_ADAPTER_SHARE = 0.25
_ALIAS_SHARE = 0.15
_FLEX_SHARE = 0.1
_PAUSE_S = 0.5  # after a refusal or a fault
_MAX_LINE_BYTES = 1 << 20


class UnexpectedReply(Exception):
    """The server's reply was not what this kind of request should get."""


class OutOfMoney(Exception):
    """A 429 that the account's balance or spend limit explains."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise UnexpectedReply(fault)


@dataclass(frozen=True)
class Models:
    """The names that requests can use."""

    text: str
    alias: str  # of `text`
    embed: str | None
    rerank: str | None
    adapters: Sequence[str]  # that every account has
    upload_form: Callable[[str, int], aiohttp.FormData]  # of an adapter with this name, and weights from this number


@dataclass
class Caller:
    session: aiohttp.ClientSession
    target: Target
    account: Account
    models: Models
    observed: Observations
    rng: random.Random

    async def attempt(self, kind: Kind) -> bool:
        """False if it was refused for lack of money."""
        observed = self.observed
        await observed.is_up.wait()
        kills = observed.kills
        try:
            await kind(self)
            observed.kinds[kind.__name__] += 1
        except OutOfMoney:
            observed.quota_refusals += 1
            await asyncio.sleep(_PAUSE_S)
            return False
        except (UnexpectedReply, aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
            if observed.kills > kills and isinstance(error, aiohttp.ClientError | json.JSONDecodeError):
                observed.unnamed_hang_ups += 1
            else:
                observed.faults[f"{kind.__name__}: {type(error).__name__}: {str(error)[:200]}"] += 1
                await asyncio.sleep(_PAUSE_S)
        return True

    async def despite_kills(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """For a call that is safe to repeat."""
        while True:
            await self.observed.is_up.wait()
            kills = self.observed.kills
            try:
                return await call()
            except aiohttp.ClientError:
                if self.observed.kills == kills:
                    raise

    def words(self) -> str:
        """A prompt that begins in one of four ways, so that part of it is often cached."""
        return some_words(random.Random(self.rng.randrange(4)), 48) + some_words(self.rng, self.rng.randint(1, 64))

    def routing(self) -> dict[str, Any]:
        """A model that generates, and a tier."""
        draw = self.rng.random()
        if draw < _ALIAS_SHARE:
            model = self.models.alias
        elif draw < _ALIAS_SHARE + _ADAPTER_SHARE and self.models.adapters:
            model = self.rng.choice(self.models.adapters)
        else:
            model = self.models.text
        return {"model": model} | ({"service_tier": "flex"} if self.rng.random() < _FLEX_SHARE else {})

    @asynccontextmanager
    async def open(
        self, method: str, path: str, *, statuses: Sequence[int] = (200, 201), **options: Any
    ) -> AsyncGenerator[aiohttp.ClientResponse]:
        """An admin route gets the admin's key, and any other the account's."""
        own = self.target.admin_headers if path.startswith("/admin") else self.account.headers
        options["headers"] = own | options.get("headers", {})
        top_ups = len(self.account.top_ups)
        async with self.session.request(method, self.target.root + path, **options) as reply:
            if reply.status not in statuses:
                text = await reply.text()
                # Anthropic's errors have no code.
                is_quota = reply.status == 429 and ("insufficient_quota" in text or path.startswith("/v1/messages"))
                expect(is_quota and self.account.limit, f"HTTP {reply.status}: {text}")
                if len(self.account.top_ups) == top_ups:
                    self.account.note_refusal(is_final=reply.headers.get("x-should-retry") == "false")
                raise OutOfMoney
            yield reply

    async def read(self, method: str, path: str, **options: Any) -> bytes:
        async with self.open(method, path, **options) as reply:
            return await reply.read()

    async def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """For a route that is not billed."""
        return json.loads(await self.read(method, path, json=body, **options))

    async def complete(self, path: str, body: dict[str, Any]) -> tuple[Any, Usage]:
        async with self.open("POST", path, json=body) as reply:
            document = await reply.json()
            return document, self.note(reply.headers["x-request-id"], body, document["usage"])

    async def stream(self, path: str, body: dict[str, Any], source: str = "clients") -> tuple[list[Any], Usage]:
        """Reads any API's stream as fast as it comes, and notes its latency."""
        sent_s = time.monotonic()
        found = []
        arrivals_s = []
        usage: dict[str, Any] = {}
        async with self.open("POST", path, json=body) as reply:
            async for event in events(reply):
                found.append(event)
                usage |= (event.get("message") or event.get("response") or event).get("usage") or {}
                if _has_text(event):
                    arrivals_s.append(time.monotonic())
            expect(usage, "a stream ended with no usage")
            billed = self.note(reply.headers["x-request-id"], body, usage)
        if arrivals_s:
            gaps = billed.completion_tokens - 1
            tpot_ms = 1000 * (arrivals_s[-1] - arrivals_s[0]) / gaps if gaps > 0 else None
            ttft_ms = 1000 * (arrivals_s[0] - sent_s)
            self.observed.latencies.append(Latency(source, sent_s - self.observed.began_s, ttft_ms, tpot_ms))
        return found, billed

    def note(self, request_id: str, body: dict[str, Any], usage: dict[str, Any]) -> Usage:
        models = self.models
        self.account.note_reply()
        is_adapter = body["model"] not in (models.text, models.alias, models.embed, models.rerank)
        self.observed.completed[request_id] = Usage.of(usage, body["model"] if is_adapter else None)
        return self.observed.completed[request_id]


async def events(reply: aiohttp.ClientResponse) -> AsyncGenerator[dict[str, Any]]:
    while line := await reply.content.readline(max_line_length=_MAX_LINE_BYTES):
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            expect(not event.get("error") and event.get("type") != "error", f"an error event: {str(event)[:200]}")
            yield event


def _has_text(event: dict[str, Any]) -> bool:
    if event.get("type") in ("content_block_delta", "response.output_text.delta"):
        return True
    return any(choice.get("text") or choice.get("delta", {}).get("content") for choice in event.get("choices", ()))
