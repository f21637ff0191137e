"""The console's pages and invoices on a large store, and what opening them does to live streams."""

import asyncio
import itertools
import shlex
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
import click

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import Slo, measure
from fairlane.bench.targets import Target, open_target, prepare
from fairlane.bench.workloads import Workload
from fairlane.tenancy import sqlite_to_redis
from fairlane.tenancy.stores.sqlite.integrity import has_store
from loadtest.inside.large_store import LARGE_TENANT, fill

_STREAMS = Workload("streams", clients=4, requests=24, input_tokens=32, output_tokens=200)
_PAUSE_S = 1.0  # of the operator, between pages


def pages() -> dict[str, list[str]]:
    """What each page asks of the admin API."""
    today = datetime.now(UTC)
    recent = f"from={today - timedelta(29):%F}"
    last_month = f"{today.replace(day=1) - timedelta(1):%Y-%m}"
    tenant = f"tenants/{LARGE_TENANT}"
    bills = [f"{tenant}/invoice", f"{tenant}/invoice?month={last_month}"]
    return {
        "overview": [f"usage?{recent}&group_by=day", "tenants?refused=true&used=true&limit=5", "status", "history"],
        "usage of all tenants, by month": ["usage?group_by=month"],
        "tenants": ["tenants?used=true&limit=50&after=t00100"],
        "a search that reads every tenant": ["tenants?used=true&limit=50&search=9999"],
        "the large tenant": [f"{tenant}?used=true", *bills, f"{tenant}/usage?{recent}&group_by=day"],
        "its usage by key": [f"{tenant}/usage?{recent}&group_by=key"],
        "its usage by end user": [f"{tenant}/usage?{recent}&group_by=user"],
        "its keys and credits": [f"{tenant}/keys?revoked=true", f"{tenant}/credits"],
        "its recent requests": [f"ledger?tenant={LARGE_TENANT}&order=desc&limit=50"],
        "its invoice, for a month in Kathmandu": [f"{bills[1]}&time_zone=Asia/Kathmandu&format=html"],
        "its invoice, for all time": [f"{tenant}/invoice?from=0"],
        "one request": [f"requests/req_{1:032x}"],
        "the audit log": ["audit?order=desc&limit=50"],
    }


async def _open_pages(session: aiohttp.ClientSession, target: Target, times_s: dict[str, list[float]]) -> None:
    async def get(path: str) -> None:
        async with session.get(f"{target.root}/admin/{path}", headers=target.admin_headers) as reply:
            reply.raise_for_status()
            await reply.read()

    for name, paths in itertools.cycle(pages().items()):
        began_s = time.perf_counter()
        await asyncio.gather(*map(get, paths))
        times_s[name].append(time.perf_counter() - began_s)
        await asyncio.sleep(_PAUSE_S)


async def _measure(command: str, rounds: int) -> None:
    times_s: dict[str, list[float]] = defaultdict(list)
    results: dict[str, list[list[RequestResult]]] = defaultdict(list)
    with open_target("fairlane", command, None) as target:
        async with aiohttp.ClientSession() as session:
            began_s = time.perf_counter()
            client = Client(session, target, (await prepare(session, target, None))["model"], chat=False)
            click.echo(f"The server started in {time.perf_counter() - began_s:.0f} s")
            for number in range(rounds):
                results["alone"].append(await client.run(_STREAMS, f"alone {number}"))
                operator = asyncio.create_task(_open_pages(session, target, times_s))
                results["beside the pages"].append(await client.run(_STREAMS, f"beside {number}"))
                if not operator.cancel():
                    operator.result()
    for name, each in times_s.items():
        click.echo(f"{name}: median {1000 * statistics.median(each):.0f} ms, longest {1000 * max(each):.0f} ms")
    for name, traces in results.items():
        figures = measure(traces, Slo(0, 0))
        gaps = ", ".join(f"{label} {ms:.1f}" for label, ms in figures.itl_ms.items())
        click.echo(
            f"streams {name}: {figures.output_tokens_per_s:.0f} tokens/s, errors {figures.errors}; gaps in ms: {gaps}"
        )


@click.command(context_settings={"show_default": True})
@click.option("--tenants", type=click.IntRange(1, 99_999), default=10_000, help="Tenants in the store.")
@click.option("--records", type=click.IntRange(min=2), default=10_000_000, help="Records in the ledger.")
@click.option("--folder", type=click.Path(path_type=Path), help="Keep the store here, and use it if it is there.")
@click.option("--redis-url", help="Move the store into this empty Redis first.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Model that serves the streams.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Rounds of streams, with pages and without.")
def console(tenants: int, records: int, folder: Path | None, redis_url: str | None, model: str, rounds: int) -> None:
    """An operator opens a page a second, beside four streams. Ten million records take 4 GB and minutes to write."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        if not has_store(folder):
            fill(folder, tenants, records)
            if redis_url:
                asyncio.run(sqlite_to_redis.move(folder, redis_url))
        flags = ["--data-dir", str(folder), "--speculative", "off", *(["--redis-url", redis_url] if redis_url else [])]
        asyncio.run(
            _measure(shlex.join([sys.executable, "-m", "fairlane", "serve", model, *flags]) + " --port {port}", rounds)
        )
