"""`python -m loadtest.disaggregation`: one prefill and one decode replica against two mixed ones, on the same cores."""

import asyncio
import itertools
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import click
import numpy as np
import uvloop

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import ttft_ms
from fairlane.bench.targets import Target, open_target, prepare, read_metric
from fairlane.bench.workloads import Workload

STREAM = Workload("stream", clients=1, requests=1, input_tokens=32, output_tokens=256)
LONG = Workload("long", clients=1, requests=1, input_tokens=4000, output_tokens=16)
MIXED, APART = "two mixed", "prefill + decode"
TENANCIES = {
    "one": "One tenant sends all",
    "two": "The streams are a second tenant's",
    "many": "A tenant for each stream",
}

_START_TIMEOUT_S = 30
_COUNT = click.IntRange(min=1)


@dataclass(frozen=True)
class Load:
    streams: int
    long_clients: int
    prompts: int  # for each long client, in a round
    prompt_tokens: int


@dataclass
class Figures:
    """A round lasts from its first long prompt to the end of its last. Streams count only during that time."""

    seconds: float = 0.0
    gaps_ms: list[float] = field(default_factory=list)
    stream_tokens: float = 0.0
    prompt_tokens: int = 0
    long_ttft_ms: list[float] = field(default_factory=list)
    stream_ttft_ms: list[float] = field(default_factory=list)
    errors: int = 0

    def add(self, longs: Sequence[RequestResult], streams: Sequence[RequestResult]) -> None:
        began_s = min(result.sent_s for result in longs)
        ended_s = max(result.ended_s for result in longs)
        self.seconds += ended_s - began_s
        self.errors += len([result for result in (*longs, *streams) if result.error])
        self.prompt_tokens += sum(result.prompt_tokens or 0 for result in longs)
        self.long_ttft_ms += map(ttft_ms, longs)
        for result in streams:
            gaps = [(a, b) for a, b in itertools.pairwise(result.arrivals_s) if b > began_s and a < ended_s]
            self.gaps_ms += [1000 * (b - a) for a, b in gaps]
            chunks = len([at_s for at_s in result.arrivals_s if began_s < at_s <= ended_s])
            self.stream_tokens += (result.output_tokens or 0) * chunks / max(1, len(result.arrivals_s))
            if began_s < result.sent_s < ended_s:
                self.stream_ttft_ms.append(ttft_ms(result))

    def gap_ms(self, rank: int) -> float:
        return _percentile(self.gaps_ms, rank)

    def __str__(self) -> str:
        """As cells of a table."""
        cells = [f"{self.gap_ms(50):.1f}", f"{self.gap_ms(99):.1f}"]
        cells += [f"{tokens / self.seconds:.0f}" for tokens in (self.stream_tokens, self.prompt_tokens)]
        cells += [f"{_percentile(values, 50):.0f}" for values in (self.stream_ttft_ms, self.long_ttft_ms)]
        return " | ".join(cells)


def _percentile(values: Sequence[float], rank: int) -> float:
    return float(np.percentile(values, rank)) if values else float("nan")


async def _round(
    streamers: Sequence[Client], senders: Sequence[Client], load: Load, seed: str
) -> tuple[list[RequestResult], list[RequestResult]]:
    """Clients keep to one replica, and each has as many. Returns the long requests, and the streams."""
    streams: list[RequestResult] = []
    is_over = asyncio.Event()

    async def stream(number: int) -> None:
        # The first replies differ in length, or the streams would all end and begin together.
        workload = replace(STREAM, output_tokens=STREAM.output_tokens * (number + 1) // load.streams)
        for turn in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            streams.extend(await streamers[number].run(workload, f"{seed} {number} {turn}"))
            workload = STREAM

    long = replace(LONG, requests=load.prompts, input_tokens=load.prompt_tokens)
    streaming = asyncio.gather(*map(stream, range(load.streams)))
    while not streams:
        await asyncio.sleep(0.01)
    sent = await asyncio.gather(*(senders[n % len(senders)].run(long, f"{seed} {n}") for n in range(load.long_clients)))
    is_over.set()
    await streaming
    return list(itertools.chain(*sent)), streams


async def _run(replicas: dict[str, Target], load: Load, tenancies: Sequence[str], rounds: int) -> int:
    """Returns the number of requests that failed."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(600)) as session:
        decode = replicas["decode"]
        model = (await prepare(session, decode, None, tenants=1 + load.streams))["model"]
        async with asyncio.timeout(_START_TIMEOUT_S):
            while not await read_metric(session, decode, "fairlane:kv_peers", "prefill"):
                await asyncio.sleep(0.1)

        def clients(fleet: str, tenant: int) -> list[Client]:
            keyed = decode.as_tenant(tenant)
            entries = [decode] if fleet == APART else [replicas["mixed 1"], replicas["mixed 2"]]
            return [Client(session, replace(keyed, url=entry.url), model, chat=False) for entry in entries]

        seed = secrets.token_hex(4)
        for number, client in enumerate([*clients(MIXED, 0), *clients(APART, 0)]):
            await client.run(replace(LONG, input_tokens=min(1000, load.prompt_tokens)), f"{seed} warm-up {number}")
        errors = 0
        for tenancy in tenancies:
            found = {MIXED: Figures(), APART: Figures()}
            for number in range(rounds):
                for fleet in sorted(found, reverse=number % 2 == 1):
                    tenants = {"one": [0], "two": [1], "many": range(1, 1 + load.streams)}[tenancy]
                    each = [clients(fleet, tenants[stream % len(tenants)]) for stream in range(load.streams)]
                    streamers = [own[stream % len(own)] for stream, own in enumerate(each)]
                    label = f"{seed} {tenancy} {fleet} {number}"
                    found[fleet].add(*await _round(streamers, clients(fleet, 0), load, label))
            click.echo(render(TENANCIES[tenancy], found))
            errors += sum(figures.errors for figures in found.values())
        received = await read_metric(session, decode, "fairlane:kv_peer_received_tokens_total", "prefill")
        fallbacks = await read_metric(session, decode, "fairlane:kv_peer_fallbacks_total")
        click.echo(f"Tokens prefilled remotely: {received:.0f}. Fallbacks: {fallbacks:.0f}. Failed requests: {errors}")
        return errors


def render(title: str, found: dict[str, Figures]) -> str:
    head = "p50 gap, ms | p99 gap, ms | Streams' tokens/s | Long prompts' tokens/s | Streams' TTFT, ms | Long TTFT, ms"
    lines = [f"| {title} | {head} |", "|---" * 7 + "|", *(f"| {fleet} | {row} |" for fleet, row in found.items())]
    ratio = found[APART].gap_ms(99) / found[MIXED].gap_ms(99)
    return "\n".join([*lines, f"The p99 gap is {ratio:.2f}x that of two mixed replicas.", ""])


@contextmanager
def _redis(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", ""]
    try:
        process = subprocess.Popen(
            [*command, "--appendonly", "yes", "--appendfsync", "always"], stdout=subprocess.DEVNULL
        )
    except FileNotFoundError as error:
        raise click.ClickException("redis-server is not installed") from error
    with process:
        try:
            give_up_at_s = time.monotonic() + _START_TIMEOUT_S
            while time.monotonic() < give_up_at_s:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("command")
@click.option("--streams", type=_COUNT, default=8, help="Clients that each keep one short-prompt stream open.")
@click.option("--long-clients", type=_COUNT, default=2, help="Clients that each send one long prompt after another.")
@click.option("--prompts", type=_COUNT, default=1, help="Long prompts of each such client in a round.")
@click.option("--prompt-tokens", type=_COUNT, default=LONG.input_tokens, help="Tokens of a long prompt.")
@click.option("--rounds", type=_COUNT, default=2, help="Rounds for each pair of replicas.")
@click.option(
    "--tenants",
    type=click.Choice(list(TENANCIES)),
    multiple=True,
    default=list(TENANCIES),
    help="Whether the streams are the long prompts' tenant's, a second tenant's, or each a tenant's of its own.",
)
def main(command: str, tenants: Sequence[str], rounds: int, **load: Any) -> None:
    """Measure streams' token gaps beside long prompts, with prefill and decode apart and together, in one run.

    COMMAND starts one Fairlane server, with {port} where its port goes. Four are started, on a Redis of their own.
    Each replica of a pair is pinned to half of the cores that this process may use, so give it as many --threads.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops the servers
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise click.ClickException("this needs two cores, one for each replica")
    first, second = cores[: len(cores) // 2], cores[-(len(cores) // 2) :]
    os.environ["FAIRLANE_PEER_KEY"] = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder, _redis(folder) as redis_url, ExitStack() as running:
        replicas = {}
        for name, own in (("mixed 1", first), ("mixed 2", second), ("prefill", first), ("decode", second)):
            flags = shlex.join(["--role", name.split()[0], "--redis-url", redis_url, "--files-dir", f"{folder}/files"])
            pinned = f"taskset --cpu-list {','.join(map(str, own))} {command} {flags}"
            replicas[name] = running.enter_context(open_target(name, pinned, None))
            uvloop.run(_await_ready(replicas[name]))  # a replica times its steps as it starts, so it starts alone
        errors = uvloop.run(_run(replicas, Load(**load), tenants, rounds))
    sys.exit(1 if errors else 0)


async def _await_ready(target: Target) -> None:
    async with aiohttp.ClientSession() as session:
        await prepare(session, target, None)


if __name__ == "__main__":
    main(prog_name="python -m loadtest.disaggregation")
