"""Measures the ledger's move to PostgreSQL: whether Redis's memory stays flat, and what moving a record costs."""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any

import click
import psutil
from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.tenancy import reports
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import Details, Labels, Lease, Limits, Tenant
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.stores.redis.store import LedgerOptions, RedisStore
from loadtest.inside.postgres_server import PostgresServer, find_programs
from loadtest.inside.redis_server import redis_server

_TENANTS = 20
_USERS = 50  # of each tenant
_CLIENTS = 32
_SAMPLES = 10
_SUMS = 2000
_MODEL = "meta-llama/Llama-3.1-8B-Instruct"
_PRICES = "0.15/0.015/0.6"
_USED = Usage(500, 128, 256)
_DETAILS = Details(finish_reason="stop", prepare_ms=2, queue_ms=11, prefill_ms=180, decode_ms=2400)
_MAX_BACKLOG = 1_000_000


class _Traffic:
    """Requests of tenants with limits and prices, each admitted and then settled."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store
        self._rng = random.Random(0)
        self._keys: list[tuple[str, str]] = []

    async def add_tenants(self) -> None:
        directory = Directory(self._store.directory)
        for number in range(_TENANTS):
            await directory.add_tenant(Tenant(name := f"tenant-{number}", 0, limits=Limits(tokens_per_day=10**13)))
            self._keys.append((name, (await directory.add_key(name))[0].id))

    async def send(self, requests: int) -> None:
        waiting = itertools.islice(self._leases(), requests)

        async def client() -> None:
            for lease in waiting:
                await _retried(partial(self._store.meter.admit, lease, _USED.prompt_tokens, _USED.completion_tokens))
                await _retried(partial(self._store.ledger.settle, replace(lease, details=_DETAILS), "completed", _USED))

        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    async def billed_requests(self) -> int:
        totals = [(await reports.usage(self._store.ledger, tenant))[0] for tenant, _ in self._keys]
        return sum(total["requests"] for total in totals)

    def _leases(self) -> Iterator[Lease]:
        rng = self._rng
        while True:
            tenant, key_id = rng.choice(self._keys)
            labels = Labels(key_id, _MODEL, "default", _PRICES)
            user = f"user-{rng.randrange(_USERS)}"
            yield Lease(f"req_{rng.getrandbits(128):032x}", tenant, labels, int(1000 * time.time()), user)


async def _retried(call: Callable[[], Awaitable[object]]) -> None:
    """A long run on a busy machine meets timeouts. Every call of the store may be repeated."""
    while True:
        with suppress(StoreUnavailable):
            await call()
            return
        await asyncio.sleep(0.1)


def _processor_s(client: Any, postgres: PostgresServer) -> dict[str, float]:
    info = client.info("cpu")
    server = psutil.Process(postgres.process.pid)
    return {
        "Redis": info["used_cpu_user"] + info["used_cpu_sys"],
        "the replica": time.process_time(),
        "PostgreSQL": sum(sum(each.cpu_times()[:4]) for each in (server, *server.children())),
    }


async def _measure_drain(
    store: RedisStore, traffic: _Traffic, client: Any, postgres: PostgresServer, count: int
) -> None:
    assert store.mover
    empty_bytes = client.info("memory")["used_memory"]
    await traffic.send(count)
    click.echo(f"Redis holds {(client.info('memory')['used_memory'] - empty_bytes) / count:,.0f} bytes for a record")
    before = _processor_s(client, postgres)
    began_s = time.perf_counter()
    await store.mover.drain()
    click.echo(f"{count:,} records moved, without rests, at {count / (time.perf_counter() - began_s):,.0f} a second")
    for name, seconds in _processor_s(client, postgres).items():
        click.echo(f"  {1e6 * (seconds - before[name]) / count:5.1f} us of CPU time a record in {name}")


async def _measure_memory(store: RedisStore, traffic: _Traffic, client: Any, requests: int) -> None:
    """The keeper runs as in a server. The samples are taken when a tenth of the requests has just ended."""
    moving = asyncio.create_task(store.keeper.run())
    click.echo(f"{'requests':>10}  {'a second':>8}  {'in Redis':>8}  {'its keys':>8}  {'its MB':>7}")
    for sample in range(1, _SAMPLES + 1):
        began_s = time.perf_counter()
        await traffic.send(requests // _SAMPLES)
        rate = requests // _SAMPLES / (time.perf_counter() - began_s)
        await _retried(store.probe)
        click.echo(
            f"{sample * (requests // _SAMPLES):>10,}  {rate:>8,.0f}  {store.keeper.status.records_in_redis:>8,}  "
            f"{client.dbsize():>8,}  {client.info('memory')['used_memory'] / 1e6:>7.1f}"
        )
    while store.keeper.status.records_in_redis:
        await asyncio.sleep(0.5)
        await _retried(store.probe)
    moving.cancel()
    await asyncio.wait([moving])


async def _measure_sums(url: str, client: Any, postgres: PostgresServer) -> None:
    """What stays in Redis grows with hours and end users. The store's clock is set to see that."""
    now_s = time.time()
    async with aclosing(RedisStore(url, lambda: now_s, ledger=LedgerOptions(postgres.url()))) as store:
        assert store.mover
        await Directory(store.directory).add_tenant(Tenant("sums", 0))
        for what, step_s, user in (("hour in which a key is used", 3600, ""), ("end user's day", 0, "user-{}")):
            before_bytes = client.info("memory")["used_memory"]
            for number in range(_SUMS):
                now_s += step_s
                labels = Labels("key_0123456789abcdef", _MODEL, "default", _PRICES)
                await store.meter.admit(
                    lease := Lease(secrets.token_hex(), "sums", labels, 0, user.format(number)), 1, 1
                )
                await store.ledger.settle(lease, "completed", _USED)
            await store.mover.drain()
            click.echo(
                f"Redis keeps {(client.info('memory')['used_memory'] - before_bytes) / _SUMS:.0f} bytes for each {what}"
            )


async def _measure(url: str, client: Any, postgres: PostgresServer, requests: int, drained: int) -> int:
    """Returns the number of requests in Redis's sums."""
    async with aclosing(RedisStore(url, ledger=LedgerOptions(postgres.url(), _MAX_BACKLOG))) as store:
        await store.keeper.start()
        await (traffic := _Traffic(store)).add_tenants()
        if drained:
            await _measure_drain(store, traffic, client, postgres, drained)
        if requests:
            await _measure_memory(store, traffic, client, requests)
        click.echo(f"At rest Redis has {client.dbsize():,} keys and {client.info()['used_memory'] / 1e6:.1f} MB")
        return await traffic.billed_requests()


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(min=0), default=1_000_000, help="Requests while records are moving.")
@click.option("--drained", type=click.IntRange(min=0), default=50_000, help="Records to pile up first, and then move.")
def ledger(requests: int, drained: int) -> None:
    """Redis's memory with --ledger-url, and the move's costs. It starts a Redis and a PostgreSQL of its own."""
    if not (programs := find_programs()):
        raise click.ClickException("PostgreSQL's initdb is not installed")
    if not (sent := requests // _SAMPLES * _SAMPLES + drained):
        raise click.UsageError(f"give --drained, or at least {_SAMPLES} --requests")
    with redis_server() as (client, port), closing(PostgresServer(programs)) as postgres:
        billed = asyncio.run(_measure(f"redis://127.0.0.1:{port}", client, postgres, requests, drained))
        [(rows, request_ids, table_bytes, index_bytes)] = postgres.query(
            "SELECT count(*), count(DISTINCT request_id), pg_table_size('fairlane_ledger'), "
            "pg_indexes_size('fairlane_ledger') FROM fairlane_ledger"
        )
        if drained:
            asyncio.run(_measure_sums(f"redis://127.0.0.1:{port}", client, postgres))
    if not sent == billed == rows == request_ids:
        raise click.ClickException(f"{sent} requests left {billed} in the sums, and {rows} rows with {request_ids} ids")
    click.echo(f"PostgreSQL has each of the {sent:,} requests once")
    click.echo(f"  {table_bytes / rows:.0f} bytes a record in the table, and {index_bytes / rows:.0f} in its indexes")
