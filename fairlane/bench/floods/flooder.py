"""A flooding tenant's HTTP client, which counts its replies by status."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

Body = dict[str, Any] | bytes

_RETRY_S = 0.1  # after a connection fails


class Flooder:
    def __init__(self, session: aiohttp.ClientSession, url: str, key: str, model: str, seed: str) -> None:
        self.session = session
        self.url = urlsplit(url)
        self.headers = {"authorization": f"Bearer {key}"}
        self.model = model
        self.rng = random.Random(seed)
        self.replies: Counter[str] = Counter()
        self.started = asyncio.Event()  # once it has prepared, and floods

    def encode(self, body: Body) -> bytes:
        return body if isinstance(body, bytes) else msgspec.json.encode({"model": self.model} | body)

    async def post(self, path: str, body: Body) -> bytes:
        return await self.call("POST", path, data=self.encode(body))

    async def call(self, method: str, path: str, **options: Any) -> bytes:
        options.setdefault("headers", self.headers)
        async with self.session.request(method, self.url.geturl() + path, **options) as reply:
            self.replies[str(reply.status)] += 1
            return await reply.read()

    async def send_raw(self, data: bytes, *, wait_s: float) -> None:
        """Opens a connection, writes, and closes it after the wait or the first reply."""
        is_tls = self.url.scheme == "https"
        port = self.url.port or (443 if is_tls else 80)
        reader, writer = await asyncio.open_connection(self.url.hostname, port, ssl=is_tls)
        try:
            self.replies["connections"] += 1
            writer.write(data)
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await reader.read(1)
        finally:
            writer.transport.abort()

    def raw_head(self, path: str, framing: str) -> bytes:
        lines = [
            f"POST {self.url.path}{path} HTTP/1.1",
            "host: flood",
            f"authorization: {self.headers['authorization']}",
        ]
        return "\r\n".join([*lines, framing, "", ""]).encode()

    async def repeat(self, clients: int, send: Callable[[int], Awaitable[object]]) -> None:
        """Runs a closed loop with no pause, until it is cancelled. `send` is given a number that is new each time."""
        numbers = itertools.count()

        async def one_client() -> None:
            for number in numbers:
                try:
                    await send(number)
                except (aiohttp.ClientError, OSError):
                    self.replies["dropped"] += 1
                    await asyncio.sleep(_RETRY_S)

        self.started.set()
        await asyncio.gather(*(one_client() for _ in range(clients)))

    async def repeat_post(self, clients: int, path: str, body: Body) -> None:
        data = self.encode(body)
        await self.repeat(clients, lambda _: self.post(path, data))
