"""The `turns` workload: how much of many tenants' conversations is found in the cache."""

import asyncio
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import click

from loadtest.client import Client
from loadtest.metrics import ttft_ms
from loadtest.workloads import Workload

NAME = "turns"
TURNS = Workload(NAME, clients=12, requests=6, input_tokens=48, output_tokens=16)


@dataclass(frozen=True)
class Reuse:
    target: str
    hit_rate: float  # cached tokens over prompt tokens, as the server reports them
    ttft_ms: float
    errors: int


async def run(target: str, tenants: Sequence[Client], turns: Workload, rounds: int, seed: str) -> Reuse:
    """In each round, every tenant has one conversation."""
    traces = []
    for number in range(1, rounds + 1):
        click.echo(f"{NAME}: round {number} of {rounds} on {target}", err=True)
        talks = (tenant.converse(turns, f"{seed} {number} {index}") for index, tenant in enumerate(tenants))
        traces += [trace for talk in await asyncio.gather(*talks) for trace in talk]
    prompt_tokens = sum(trace.prompt_tokens or 0 for trace in traces)
    hit_rate = sum(trace.cached_tokens for trace in traces) / max(1, prompt_tokens)
    return Reuse(target, hit_rate, statistics.median(map(ttft_ms, traces)), sum(bool(trace.error) for trace in traces))


def render(results: Sequence[Reuse]) -> str:
    lines = [
        f"\n\n## {NAME}: conversations of many tenants",
        "",
        "| Target | Prompt tokens cached | TTFT ms, median | Failed |",
        "|---" * 4 + "|",
        *(f"| {r.target} | {r.hit_rate:.1%} | {r.ttft_ms:.1f} | {r.errors} |" for r in results),
    ]
    return "\n".join(lines) if results else ""
