"""The `turns` workload: the prefix cache's hit rate on many tenants' multi-turn conversations."""

import asyncio
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import click

from fairlane.bench.client import Client
from fairlane.bench.metrics import ttft_ms
from fairlane.bench.workloads import Workload

NAME = "turns"
TURNS = Workload(NAME, clients=12, requests=6, input_tokens=48, output_tokens=16)


@dataclass(frozen=True)
class TurnsResult:
    target: str
    hit_rate: float  # cached tokens over prompt tokens, as the server reports them
    ttft_ms: float
    errors: int


async def run(target: str, tenants: Sequence[Client], turns: Workload, rounds: int, seed: str) -> TurnsResult:
    """In each round, every tenant has one conversation."""
    results = []
    for number in range(1, rounds + 1):
        click.echo(f"{NAME}: round {number} of {rounds} on {target}", err=True)
        conversations = (tenant.converse(turns, f"{seed} {number} {index}") for index, tenant in enumerate(tenants))
        results += [result for conversation in await asyncio.gather(*conversations) for result in conversation]
    prompt_tokens = sum(result.prompt_tokens or 0 for result in results)
    hit_rate = sum(result.cached_tokens for result in results) / max(1, prompt_tokens)
    return TurnsResult(
        target, hit_rate, statistics.median(map(ttft_ms, results)), sum(bool(result.error) for result in results)
    )


def render(per_target: Sequence[TurnsResult]) -> str:
    lines = [
        f"\n\n## {NAME}: conversations of many tenants",
        "",
        "| Target | Prompt tokens cached | TTFT ms, median | Failed |",
        "|---" * 4 + "|",
        *(f"| {r.target} | {r.hit_rate:.1%} | {r.ttft_ms:.1f} | {r.errors} |" for r in per_target),
    ]
    return "\n".join(lines) if per_target else ""
