"""Runs a flood as a new tenant, in a process of its own, so that it cannot delay the client that is being timed."""

import asyncio
import os
import resource
import sys
import traceback
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
import click
import msgspec
import uvloop

from fairlane.bench.floods.flooder import Flooder
from fairlane.bench.floods.kinds import FLOODS, LIMITS
from fairlane.bench.targets import Target, call_admin

_NICENESS = 10  # real clients are on other machines, and take none of the server's cores


@dataclass
class Flood:
    tenant_id: str
    replies: Counter[str] = field(default_factory=Counter)  # by status, once it has ended


@asynccontextmanager
async def flooding(
    session: aiohttp.ClientSession, target: Target, model: str, kind: str, seed: str, *, prepared: bool = True
) -> AsyncIterator[Flood]:
    """Floods for the length of a block. Deleting the tenant then ends what the flood has left running.

    With `prepared`, the block begins only once the flood has sent what it needs beforehand, such as a long prefix.
    """
    flood = Flood(f"loadtest-{kind}-{os.urandom(4).hex()}")
    tenant_path = f"/admin/tenants/{flood.tenant_id}"
    await call_admin(session, target, "POST", "/admin/tenants", {"id": flood.tenant_id, "limits": LIMITS.get(kind, {})})
    key = (await call_admin(session, target, "POST", f"{tenant_path}/keys", {}))["key"]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", __name__, stdin=pipe, stdout=pipe)
    assert process.stdin
    assert process.stdout
    try:
        process.stdin.write(msgspec.json.encode([kind, target.url, key, model, seed, prepared]) + b"\n")
        if not await process.stdout.readline():
            raise click.ClickException(f"the {kind} flood could not start")
        yield flood
        process.stdin.close()
        if not (replies := await process.stdout.read()):
            raise click.ClickException(f"the {kind} flood ended early")
        flood.replies.update(msgspec.json.decode(replies))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        await call_admin(session, target, "DELETE", tenant_path)


async def _flood(kind: str, url: str, key: str, model: str, seed: str, prepared: bool) -> None:
    """It leaves by `os._exit`, which waits neither for its open requests nor for the thread that reads."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        flooder = Flooder(session, url, key, model, seed)
        reporting = asyncio.create_task(_report(flooder, prepared))
        try:
            while True:
                with suppress(aiohttp.ClientError):  # the server may be restarting
                    await FLOODS[kind](flooder)
                await asyncio.sleep(1)
        except Exception:
            traceback.print_exc()
            reporting.cancel()
            os._exit(1)


async def _report(flooder: Flooder, prepared: bool) -> None:
    """Writes a line when the flood has begun, and its counts when standard input closes."""
    if prepared:
        await flooder.started.wait()
        flooder.replies.clear()
    print(flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(msgspec.json.encode(flooder.replies).decode(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    os.nice(_NICENESS)
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    uvloop.run(_flood(*msgspec.json.decode(sys.stdin.readline())))
