"""The `hostile` workload: a quiet tenant's times beside each kind of flood, against its times alone."""

import asyncio
import itertools
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import aiohttp
import click
import psutil

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.floods.process import flooding
from fairlane.bench.metrics import Slowdown, gaps_ms, ttft_ms
from fairlane.bench.targets import Target, read_metric, read_status
from fairlane.bench.workloads import Workload

NAME = "hostile"
PROBES = Workload(NAME, clients=1, requests=12, input_tokens=64, output_tokens=12)
MAX_MEDIAN = 2
MAX_WORST = 4

_RAMP_UP_S = 1.0
_IDLE_S = 1.0
_MAX_IDLE_CHECKS = 60
_IDLE_CORES = 0.2
_PAUSE_S = (0.1, 0.3)  # between probes, which must not fall in step with the engine


@dataclass(frozen=True)
class HostileResult:
    target: str
    flood: str
    first_token: Slowdown
    token_gap: Slowdown
    peak_mib: list[float]  # of the server's resident memory, in each round
    flood_replies: dict[str, int]
    errors: int  # of the quiet tenant


@dataclass
class _Samples:
    alone: list[RequestResult] = field(default_factory=list)
    flooded: list[RequestResult] = field(default_factory=list)
    peak_mib: list[float] = field(default_factory=list)
    replies: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Trial:
    session: aiohttp.ClientSession
    target: Target
    model: str
    quiet: Client
    probes: Workload

    async def run(self, kinds: Sequence[str], rounds: int, seed: str) -> list[HostileResult]:
        if not await read_status(self.session, self.target):
            raise click.ClickException(f"{self.target.name}: {NAME} needs a Fairlane server and its --admin-key")
        samples = {kind: _Samples() for kind in kinds}
        for number, kind in itertools.product(range(1, rounds + 1), kinds):
            click.echo(f"{NAME}: round {number} of {rounds} on {self.target.name}, {kind}", err=True)
            await self._sample(kind, samples[kind], f"{seed} {kind} {number}")
        return [
            HostileResult(
                self.target.name,
                kind,
                Slowdown.of(list(map(ttft_ms, own.alone)), list(map(ttft_ms, own.flooded))),
                Slowdown.of(gaps_ms(own.alone), gaps_ms(own.flooded)),
                own.peak_mib,
                dict(own.replies),
                sum(result.error is not None for result in own.alone + own.flooded),
            )
            for kind, own in samples.items()
        ]

    async def _sample(self, kind: str, samples: _Samples, seed: str) -> None:
        """The times alone are taken just before each flood, as the machine's speed drifts."""
        for number in range(math.ceil(self.probes.requests / 3)):
            samples.alone += await self._probe(f"{seed} alone {number}")
        resident_bytes = []
        async with flooding(self.session, self.target, self.model, kind, seed) as flood:
            await asyncio.sleep(_RAMP_UP_S)
            for number in range(self.probes.requests):
                samples.flooded += await self._probe(f"{seed} {number}")
                resident_bytes.append(await read_metric(self.session, self.target, "process_resident_memory_bytes"))
        samples.peak_mib.append(max(resident_bytes) / 2**20)
        samples.replies += flood.replies
        await self._wait_until_idle(kind)

    async def _wait_until_idle(self, kind: str) -> None:
        """What a flood has left running would slow the next times alone, and so flatter the next flood."""
        metric = partial(read_metric, self.session, self.target)
        for _ in range(_MAX_IDLE_CHECKS):
            before_s = await metric("process_cpu_seconds_total")
            machine_cores = sum(await asyncio.to_thread(psutil.cpu_percent, _IDLE_S, True)) / 100
            server_cores = (await metric("process_cpu_seconds_total") - before_s) / _IDLE_S
            # Grammar workers are other processes, which show only on the server's own machine.
            if max(server_cores, machine_cores if self.target.process else 0) < _IDLE_CORES:
                break
        if not await metric("fairlane:engine_healthy"):
            raise click.ClickException(f"{self.target.name}: the engine stopped during the {kind} flood")

    async def _probe(self, seed: str) -> list[RequestResult]:
        await asyncio.sleep(random.Random(seed).uniform(*_PAUSE_S))
        return await self.quiet.run(replace(self.probes, clients=1, requests=1), seed)


def render(results: Sequence[HostileResult]) -> str:
    lines = [
        f"\n\n## {NAME}: a quiet tenant beside each flood. Target: {MAX_MEDIAN}x at the median, {MAX_WORST}x at worst",
        "",
        "| Target | Flood | First token alone, ms | Median | Worst | Token gap alone, ms | Median | Worst | Met "
        "| Peak MiB, by round | The flood's replies | Failed |",
        "|---" * 12 + "|",
    ]
    for result in results:
        slowdowns = (result.first_token, result.token_gap)
        is_met = all(each.median <= MAX_MEDIAN and each.worst <= MAX_WORST for each in slowdowns)
        cells = [
            result.target,
            result.flood,
            *map(str, slowdowns),
            "yes" if is_met and not result.errors else "NO",
            ", ".join(f"{mib:.0f}" for mib in result.peak_mib),
            ", ".join(f"{status}: {count}" for status, count in sorted(result.flood_replies.items())) or "none yet",
            str(result.errors),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) if results else ""
