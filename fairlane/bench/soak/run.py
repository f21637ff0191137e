"""One soak: three tenants' clients and batches, beside one flood after another, with kills in the first third."""

import asyncio
import itertools
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
import click

from fairlane.bench.floods.kinds import FLOODS
from fairlane.bench.floods.process import flooding
from fairlane.bench.soak import checks
from fairlane.bench.soak.clients import Observations, SoakClient
from fairlane.bench.targets import Target, call_admin, kill_and_restart, prepare, read_metric

_TENANTS = 3
_FLOOD_CYCLES = 6  # through every kind, so that each third of the run has the same floods
_MIN_FLOOD_S = 2
_DRAIN_S = 30


async def run_soak(target: Target, duration_s: float, clients: int, kills: int, seed: str) -> list[checks.Check]:
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_small_socket)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=16 << 10) as session:
        model = (await prepare(session, target, None, _TENANTS))["model"]
        run = _Soak(session, target, model, duration_s)
        earlier = await run.records("")
        await run.send(clients, kills, seed)
        return await run.check(await run.records(earlier[-1]["cursor"] if earlier else ""))


def _small_socket(address: Any) -> socket.socket:
    """With the usual buffer, the kernel would hide a slow reader from the server."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return made


class _Soak:
    def __init__(self, session: aiohttp.ClientSession, target: Target, model: str, duration_s: float) -> None:
        self._session = session
        self._target = target
        self._model = model
        self._duration_s = duration_s
        self._began_s = time.monotonic()
        self._get = partial(call_admin, session, target, "GET")
        self._observed = Observations()
        self._flood_tenants: list[str] = []
        self._resident_bytes: list[float] = []  # at the end of each flood
        self._generated_tokens = 0.0  # by the processes that were killed

    async def send(self, clients: int, kills: int, seed: str) -> None:
        self._observed.is_up.set()
        async with asyncio.TaskGroup() as tasks:
            for number in range(clients + _TENANTS):
                tenant = self._target.as_tenant(number)
                client = SoakClient(self._session, tenant, self._model, self._observed, f"{seed} {number}")
                send = client.send_one if number < clients else partial(client.attempt, client.batch)
                tasks.create_task(self._repeat(send))
            await self._flood_and_kill(kills, seed)
        drain_by_s = time.monotonic() + _DRAIN_S
        while time.monotonic() < drain_by_s:
            await asyncio.sleep(0.5)
            if not any(tenant["used"]["open"] for tenant in (await self._get("/admin/tenants?used=true"))["data"]):
                break

    async def records(self, after: str) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        while (page := await self._get(f"/admin/ledger?after={quote(after)}"))["data"]:
            found += page["data"]
            after = page["next"]
        return found

    async def check(self, records: list[dict[str, Any]]) -> list[checks.Check]:
        own = [record for record in records if record["tenant"] in self._target.tenant_ids]
        tenants = [*self._target.tenant_ids, *self._flood_tenants]
        reported = {tenant: await self._get(f"/admin/tenants/{tenant}/usage") for tenant in tenants}
        return [
            checks.clients(self._observed),
            checks.memory(self._resident_bytes),
            checks.pages(await self._get("/admin/pages")),
            *checks.ledger(self._observed, own, self._generated_tokens + await self._read_generated_tokens()),
            checks.totals(records, reported),
        ]

    @property
    def _progress(self) -> float:
        return (time.monotonic() - self._began_s) / self._duration_s

    async def _repeat(self, send: Callable[[], Awaitable[None]]) -> None:
        while self._progress < 1:
            await send()

    async def _flood_and_kill(self, kills: int, seed: str) -> None:
        flood_s = max(_MIN_FLOOD_S, self._duration_s / _FLOOD_CYCLES / len(FLOODS))
        for number, kind in enumerate(itertools.cycle(FLOODS)):
            if self._progress >= 1 and len(self._resident_bytes) >= 3:
                return
            async with flooding(
                self._session, self._target, self._model, kind, f"{seed} {number}", prepared=False
            ) as flood:
                self._flood_tenants.append(flood.tenant_id)
                await asyncio.sleep(flood_s)
                self._resident_bytes.append(
                    await read_metric(self._session, self._target, "process_resident_memory_bytes")
                )
                if self._observed.kills < kills and self._progress >= (self._observed.kills + 1) / (kills + 1) / 3:
                    await self._kill()
            figures = f"{self._observed.kinds.total()} requests, {self._resident_bytes[-1] / 2**20:.1f} MiB"
            click.echo(f"{self._progress:.0%}: {figures}; {kind} got {dict(flood.replies)}", err=True)

    async def _kill(self) -> None:
        observed = self._observed
        async with observed.creating_batch:
            self._generated_tokens += await self._read_generated_tokens()
            observed.kills += 1
            observed.is_up.clear()
            await kill_and_restart(self._session, self._target)
            observed.is_up.set()

    async def _read_generated_tokens(self) -> float:
        """For the soak's own tenants, whose ids differ only in their last part."""
        label = 'tenant="' + self._target.tenant_ids[0].rpartition("-")[0]
        return await read_metric(self._session, self._target, "fairlane:generation_tokens_total", label)
