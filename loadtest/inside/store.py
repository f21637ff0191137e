"""Measures how many requests a second one Redis holds, which limits all replicas together.

The real server, with no model, streams replies while its commands to Redis are recorded, background calls included.
One server cannot load Redis fully, so the recording is then replayed on many connections, with new request ids.
"""

import asyncio
import shlex
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import click

from fairlane.bench.targets import Target, call_admin, open_target, prepare
from fairlane.tenancy.stores.redis.schema import PREFIX
from loadtest.inside.redis_server import redis_server
from loadtest.inside.redis_traffic import name_of, recording_proxy, replay, with_new_request_ids

_THIS_CHECKOUT = Path(__file__).parents[2]
_TENANTS = 8  # of each kind
_STREAMS = 32
_STEP_S = 0.003
_PROMPT_TOKENS = 500
_MAX_TOKENS = 4096  # of a request, whose reply a stop string ends, as most end before their max_tokens

_PRICE = {"input": "0.15", "cached": "0.015", "output": "0.6"}
_PLAN_LIMITS = {
    "requests_per_minute": 10**7,
    "tokens_per_minute": 10**10,
    "max_concurrent": 10**5,
    "tokens_per_day": 10**12,
    "tokens_per_month": 10**13,
    "spend_per_day": "100000",
    "spend_per_month": "2500000.5",
}
_KEY_LIMITS = {"tokens_per_minute": 10**9, "spend_per_day": "50000"}
_KINDS = {"plain": "no limits or prices", "limited": "a plan with every limit, prices, a balance and key limits"}


@dataclass
class _Recording:
    """What one checkout sent for one kind of tenant, and what each replay of that cost."""

    name: str
    kind: str
    client: Any
    port: int
    commands: list[bytes]
    requests: int
    recorded_s: float
    rounds: list[dict[str, float]] = field(default_factory=list)

    def median(self, figure: str) -> float:
        return statistics.median(each[figure] for each in self.rounds)


async def _add_tenant(session: aiohttp.ClientSession, target: Target, kind: str, name: str) -> str:
    """Returns its key."""
    is_limited = kind == "limited"
    settings = {"plan": "limited", "prepaid": True, "discount_percent": "12.5"} if is_limited else {}
    await call_admin(session, target, "POST", "/admin/tenants", {"id": name, **settings})
    if is_limited:
        await call_admin(session, target, "POST", f"/admin/tenants/{name}/credits", {"id": "a", "amount": "1000000"})
    key = {"limits": _KEY_LIMITS} if is_limited else {}
    return str((await call_admin(session, target, "POST", f"/admin/tenants/{name}/keys", key))["key"])


async def _stream(session: aiohttp.ClientSession, target: Target, key: str, output_tokens: int) -> None:
    body = {"model": "fake", "prompt": [7] * _PROMPT_TOKENS, "stream": True, "user": "someone"}
    body |= {"max_tokens": _MAX_TOKENS, "stop": "a", "min_tokens": output_tokens}
    body |= {"stream_options": {"include_usage": True}}
    async with session.post(
        f"{target.url}/completions", headers={"authorization": f"Bearer {key}"}, json=body
    ) as reply:
        if f'"completion_tokens":{output_tokens},' not in (text := await reply.text()):
            raise click.ClickException(f"a reply did not have {output_tokens} tokens: {text[-500:]}")


async def _serve(
    target: Target, commands: list[bytes], requests: int, output_tokens: int
) -> dict[str, tuple[list[bytes], float]]:
    """By kind of tenant, the commands and their duration. Each key has been used once before."""
    recorded = {}
    async with aiohttp.ClientSession() as session:
        await prepare(session, target, None)
        plan = {"id": "limited", "limits": _PLAN_LIMITS, "prices": {"default": _PRICE}}
        await call_admin(session, target, "POST", "/admin/plans", plan)

        async def client(keys: Iterator[str]) -> None:
            for key in keys:
                await _stream(session, target, key, output_tokens)

        for kind in _KINDS:
            keys = [await _add_tenant(session, target, kind, f"{kind}-{number}") for number in range(_TENANTS)]
            await asyncio.gather(*(_stream(session, target, key, output_tokens) for key in keys))
            commands.clear()
            began_s = time.perf_counter()
            waiting = (keys[number % _TENANTS] for number in range(requests))
            await asyncio.gather(*(client(waiting) for _ in range(_STREAMS)))
            recorded[kind] = list(commands), time.perf_counter() - began_s
    return recorded


def _record(name: str, checkout: Path, stack: ExitStack, requests: int, output_tokens: int) -> list[_Recording]:
    client, port = stack.enter_context(redis_server())
    with recording_proxy(port) as (proxy_port, commands):
        environment = [f"PYTHONPATH={checkout}", f"FAIRLANE_REDIS_URL=redis://127.0.0.1:{proxy_port}"]
        python = shlex.join(["env", *environment, sys.executable, "-P"])
        with open_target(name, f"{python} -m loadtest.inside fake-server {{port}} {_STEP_S}", None) as target:
            recorded = asyncio.run(_serve(target, commands, requests, output_tokens))
    return [_Recording(name, kind, client, port, sent, requests, took_s) for kind, (sent, took_s) in recorded.items()]


def _counters(client: Any) -> dict[str, float]:
    info = client.info("all")
    return {
        "processor_s": info["used_cpu_user"] + info["used_cpu_sys"],
        "script_s": info["cmdstat_evalsha"]["usec"] / 1e6,
        "commands": info["total_commands_processed"],
        "logged_bytes": info["aof_current_size"],
        "memory_bytes": info["used_memory"],
        "records": int(client.hget(PREFIX + "state", "records")),
        "elapsed_s": time.perf_counter(),
    }


def _replay_round(recording: _Recording, replicas: int) -> None:
    copies = [with_new_request_ids(recording.commands) for _ in range(replicas)]
    requests = replicas * recording.requests
    before = _counters(recording.client)
    replay(recording.port, copies)
    each = {name: (value - before[name]) / requests for name, value in _counters(recording.client).items()}
    if each["records"] != 1:
        raise click.ClickException(f"{requests} requests were replayed, and left {each['records']:.3f} records each")
    recording.rounds.append(each)


def _report(recording: _Recording) -> None:
    rates = [1 / each["elapsed_s"] for each in recording.rounds]
    median = recording.median
    calls = Counter(map(name_of, recording.commands))
    by_name = ", ".join(f"{name} {count / recording.requests:.2f}" for name, count in calls.most_common())
    click.echo(
        f"  {recording.name}: {statistics.median(rates):.0f} requests a second ({min(rates):.0f} to {max(rates):.0f})\n"
        f"    {1e6 * median('processor_s'):.0f} us of Redis CPU time a request, {1e6 * median('script_s'):.0f} in "
        f"scripts; {median('commands'):.0f} commands, {median('logged_bytes'):.0f} bytes logged, "
        f"{median('memory_bytes'):.0f} bytes of memory\n"
        f"    {calls.total() / recording.requests:.2f} round trips, recorded at "
        f"{recording.requests / recording.recorded_s:.0f} requests a second: {by_name}"
    )


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(min=1), default=64, help="Requests to record, for each kind of tenant.")
@click.option("--replicas", type=click.IntRange(min=1), default=100, help="Connections that each replay the recording.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, help="Replays, of which the median is shown.")
@click.option("--output-tokens", type=click.IntRange(1, _MAX_TOKENS), default=256, help="Output tokens per request.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A checkout of another commit, to measure in turn with this one.",
)
def store(requests: int, replicas: int, rounds: int, output_tokens: int, baseline: Path | None) -> None:
    """The requests a second that one Redis holds. It starts a redis-server of its own, on loopback."""
    if baseline and not (baseline / "loadtest").is_dir():
        raise click.BadParameter(f"{baseline} is not a checkout of Fairlane", param_hint="--baseline")
    checkouts = {"this checkout": _THIS_CHECKOUT} | ({"baseline": baseline} if baseline else {})
    with ExitStack() as stack:
        recordings = [each for item in checkouts.items() for each in _record(*item, stack, requests, output_tokens)]
        for _ in range(rounds):
            for recording in recordings:
                _replay_round(recording, replicas)
        version = recordings[0].client.info()["redis_version"]
    click.echo(f"Redis {version}, appendfsync always, {output_tokens} output tokens a request, {replicas} replicas")
    for kind, description in _KINDS.items():
        click.echo(f"Tenants with {description}:")
        own, *others = (each for each in recordings if each.kind == kind)
        for recording in (own, *others):
            _report(recording)
        for other in others:
            click.echo(f"  {other.median('elapsed_s') / own.median('elapsed_s'):.2f} times the baseline's rate")
