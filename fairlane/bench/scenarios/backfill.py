"""The `backfill` workload: how much a Batch API job slows another tenant's live streams."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import click

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import Metrics, Slo, measure
from fairlane.bench.workloads import Workload

NAME = "backfill"
LINES = Workload(NAME, clients=1, requests=2000, input_tokens=128, output_tokens=128)
LIVE = Workload("live", clients=1, requests=1, input_tokens=64, output_tokens=32)

_PROBES = 6
_PAUSE_S = 1.5  # before each probe, so that the batch is back at full speed


@dataclass(frozen=True)
class BackfillResult:
    target: str
    alone: Metrics
    beside: Metrics
    errors: int


async def run(target: str, owner: Client, live: Client, lines: Workload, rounds: int, seed: str) -> BackfillResult:
    async def probe(name: str) -> list[RequestResult]:
        results = []
        for number in range(_PROBES):
            await asyncio.sleep(_PAUSE_S)
            results += await live.run(LIVE, f"{seed} {name} {number}")
        return results

    alone = []
    beside = []
    for number in range(1, rounds + 1):
        click.echo(f"{NAME}: round {number} of {rounds} on {target}", err=True)
        alone.append(await probe(f"alone {number}"))
        async with owner.batch(lines, f"{seed} lines {number}"):
            beside.append(await probe(f"beside {number}"))
    figures = [measure(results, Slo(0, 0)) for results in (alone, beside)]
    return BackfillResult(target, figures[0], figures[1], sum(sum(each.errors.values()) for each in figures))


def render(per_target: Sequence[BackfillResult]) -> str:
    def change(alone: dict[str, float], beside: dict[str, float], rank: str) -> str:
        return f"{alone[rank]:.1f} to {beside[rank]:.1f}" if alone and beside else "-"

    lines = [
        f"\n\n## {NAME}: a live stream, from alone to beside another tenant's batch",
        "",
        "| Target | TTFT ms, p50 | p90 | ITL ms, p50 | p90 | Failed |",
        "|---" * 6 + "|",
    ]
    for r in per_target:
        pairs = ((r.alone.ttft_ms, r.beside.ttft_ms), (r.alone.itl_ms, r.beside.itl_ms))
        cells = (change(*pair, rank) for pair in pairs for rank in ("p50", "p90"))
        lines.append(f"| {r.target} | {' | '.join(cells)} | {r.errors} |")
    return "\n".join(lines) if per_target else ""
