"""The `beside` workload: how much a plain stream slows when its neighbours switch from plain text to JSON schemas."""

import asyncio
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import click
import numpy as np

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import gaps_ms
from fairlane.bench.workloads import WORKLOADS, Workload

NAME = "beside"
NEIGHBOURS = replace(WORKLOADS["documents"], name=NAME, clients=15)
STREAM = Workload("stream", clients=1, requests=1, input_tokens=32, output_tokens=192)

_RAMP_UP_S = 2  # for the neighbours' first burst of prompts to pass
_ENDLESS_REQUESTS = 5000


@dataclass(frozen=True)
class BesideResult:
    """Each pair is (beside plain requests, beside requests with schemas). Times are inter-token latencies."""

    target: str
    median_ms: tuple[float, float]
    mean_ms: tuple[float, float]
    p99_ms: tuple[float, float]
    neighbours_served: tuple[int, int]
    errors: int


async def run(target: str, others: Client, quiet: Client, neighbours: Workload, rounds: int, seed: str) -> BesideResult:
    """The plain neighbours send the same prompts, and generate as many tokens as a sample of documents took."""
    sample = await others.run(neighbours, f"{seed} sample")
    lengths = tuple(result.output_tokens or 1 for result in sample)
    kinds = replace(neighbours, constrained=False, output_lengths=lengths), neighbours
    streams = (list[RequestResult](), list[RequestResult]())
    served = (list[RequestResult](), list[RequestResult]())
    for number, index in itertools.product(range(1, rounds + 1), range(2)):
        click.echo(f"{NAME}: round {number} of {rounds} on {target}, {('plain', 'schemas')[index]}", err=True)
        endless = replace(kinds[index], requests=_ENDLESS_REQUESTS)
        load = asyncio.create_task(others.run(endless, f"{seed} {number} {index}", served[index]))
        await asyncio.sleep(_RAMP_UP_S)
        streams[index].extend(await quiet.run(STREAM, f"{seed} stream {number} {index}"))
        load.cancel()
        await asyncio.wait([load])
    plain, schemas = (gaps_ms(results) or [float("nan")] for results in streams)
    return BesideResult(
        target,
        (statistics.median(plain), statistics.median(schemas)),
        (statistics.mean(plain), statistics.mean(schemas)),
        (float(np.percentile(plain, 99)), float(np.percentile(schemas, 99))),
        (len(served[0]), len(served[1])),
        sum(result.error is not None for result in itertools.chain(sample, *streams, *served)),
    )


def render(per_target: Sequence[BesideResult]) -> str:
    def change(plain: float, schemas: float) -> str:
        return f"{plain:.1f} to {schemas:.1f} ({schemas / plain - 1:+.1%})"

    lines = [
        f"\n\n## {NAME}: a plain stream's ITL, from plain neighbours to neighbours with schemas",
        "",
        "| Target | Median, ms | Mean, ms | p99, ms | Neighbours served | Failed |",
        "|---" * 6 + "|",
    ]
    lines += [
        f"| {r.target} | {change(*r.median_ms)} | {change(*r.mean_ms)} | {change(*r.p99_ms)} "
        f"| {r.neighbours_served[0]} and {r.neighbours_served[1]} | {r.errors} |"
        for r in per_target
    ]
    return "\n".join(lines) if per_target else ""
