"""The `neighbour` workload: how much one tenant's flood delays another, and what isolation costs in throughput."""

import asyncio
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import click

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import Slo, Slowdown, gaps_ms, measure, ttft_ms
from fairlane.bench.workloads import Workload

NAME = "neighbour"
FLOOD = Workload(NAME, clients=48, requests=48, input_tokens=384, output_tokens=64)
QUIET = Workload("quiet", clients=1, requests=8, input_tokens=64, output_tokens=8)

_NO_SLO = Slo(math.inf, math.inf)


@dataclass(frozen=True)
class NeighbourResult:
    """Ratios are to the quiet tenant's median time to first token alone, over all rounds."""

    target: str
    alone_ttft_ms: float
    median_ratio: float
    worst_ratio: float
    token_gap: Slowdown
    probes_in_flood: int  # probes sent after the flood has ended are left out
    flood_alone_tokens_per_s: float
    together_tokens_per_s: float  # of both tenants, until the flood ends
    errors: int


async def run(
    target: str, flooder: Client, quiet: Client, flood: Workload, rounds: int, seed: str, interval_s: float
) -> NeighbourResult:
    async def probe(number: int) -> list[RequestResult]:
        await asyncio.sleep(interval_s / 6)  # so that the flood is in the queue first
        return await quiet.run(replace(QUIET, interval_s=interval_s), f"{seed} probes {number}")

    alone = []
    probes = []
    floods = []
    together = []
    for number in range(1, rounds + 1):
        click.echo(f"{NAME}: round {number} of {rounds} on {target}", err=True)
        alone += await quiet.run(QUIET, f"{seed} alone {number}")
        floods.append(await flooder.run(flood, f"{seed} flood alone {number}"))
        flooded, probed = await asyncio.gather(flooder.run(flood, f"{seed} flood {number}"), probe(number))
        flood_end_s = max(result.ended_s for result in flooded)
        probes += [result for result in probed if result.sent_s < flood_end_s]
        together.append(flooded + [result for result in probed if result.ended_s <= flood_end_s])
    alone_ms = statistics.median(map(ttft_ms, alone))
    flooded_ms = [ttft_ms(result) for result in probes] or [math.nan]
    return NeighbourResult(
        target=target,
        alone_ttft_ms=alone_ms,
        median_ratio=statistics.median(flooded_ms) / alone_ms,
        worst_ratio=max(flooded_ms) / alone_ms,
        token_gap=Slowdown.of(gaps_ms(alone), gaps_ms(probes)),
        probes_in_flood=len(probes),
        flood_alone_tokens_per_s=measure(floods, _NO_SLO).output_tokens_per_s,
        together_tokens_per_s=measure(together, _NO_SLO).output_tokens_per_s,
        errors=len({id(t) for results in (alone, probes, *floods, *together) for t in results if t.error}),
    )


def render(per_target: Sequence[NeighbourResult]) -> str:
    lines = [
        f"\n\n## {NAME}: a quiet tenant's first token and token gap under another's flood",
        "",
        "| Target | Alone, ms | Flooded, median | Worst | Gap alone, ms | Median | Worst | Probes "
        "| Flood alone, tokens/s | Together | Failed |",
        "|---" * 11 + "|",
    ]
    lines += [
        f"| {r.target} | {r.alone_ttft_ms:.1f} | {r.median_ratio:.2f}x | {r.worst_ratio:.2f}x "
        f"| {r.token_gap} | {r.probes_in_flood} "
        f"| {r.flood_alone_tokens_per_s:.1f} | {r.together_tokens_per_s:.1f} | {r.errors} |"
        for r in per_target
    ]
    return "\n".join(lines) if per_target else ""
