"""The real scheduler, with many backlogged tenants whose request sizes come from a trace."""

import gc
import itertools
import random
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np

from fairlane.bench.traces import read_trace
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.step_plan import run_plan
from fairlane.engine_api import Delta, EngineRequest, SamplingParams
from loadtest.inside.runner import EmptyRunner, empty_kv_cache

WEIGHTS = (1, 2, 4)
_PAGE_TOKENS = 16
_BACKLOG = 6  # open requests of each tenant


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tenants", type=click.IntRange(min=3), default=1000, help="Backlogged tenants.")
@click.option("--steps", type=click.IntRange(min=1), default=100_000, help="Engine steps to simulate.")
@click.option("--rows", type=click.IntRange(min=1), default=256, help="Most sequences per step.")
@click.option("--budget-tokens", type=click.IntRange(min=1), default=4096, help="Most tokens per step.")
@click.option("--pool-tokens", type=click.IntRange(min=32_768), default=1 << 20, help="KV cache size in tokens.")
def fairness(trace: Path, tenants: int, steps: int, rows: int, budget_tokens: int, pool_tokens: int) -> None:
    """Measure tenants' shares of service, and the scheduler's time per step.

    TRACE is an Azure LLM inference trace, over which each tenant loops.
    """
    sizes = [(max(1, call.input_tokens), max(1, call.output_tokens)) for call in read_trace(trace)]
    rng = random.Random(0)
    numbers = itertools.count()
    kv_cache = empty_kv_cache(pool_tokens // _PAGE_TOKENS, _PAGE_TOKENS)
    runner = EmptyRunner()
    scheduler = Scheduler(kv_cache, rows=rows, budget_tokens=budget_tokens, context_tokens=pool_tokens)
    positions = [rng.randrange(len(sizes)) for _ in range(tenants)]
    owners: dict[str, int] = {}
    service: Counter[int] = Counter()

    def send(tenant: int) -> None:
        positions[tenant] += 1
        (prompt_tokens, output_tokens) = sizes[positions[tenant] % len(sizes)]
        number = next(numbers)
        owners[str(number)] = tenant
        prompt = [number, *[0] * (prompt_tokens - 1)]
        weight = WEIGHTS[tenant % len(WEIGHTS)]
        scheduler.add(
            EngineRequest(str(number), str(tenant), prompt, SamplingParams(output_tokens), (), output_tokens, weight)
        )

    def count(delta: Delta) -> int:
        assert delta.finish
        tenant = owners.pop(delta.request_id)
        usage = delta.finish.usage
        service[tenant] += usage.prompt_tokens - usage.cached_tokens + 2 * usage.completion_tokens
        return tenant

    for tenant in [*range(tenants)] * _BACKLOG:
        send(tenant)
    gc.freeze()  # as the server does
    plan_ms = []
    commit_ms = []
    chunks = 0
    computed_tokens = 0
    for _ in range(steps):
        began = time.perf_counter()
        plan = scheduler.schedule()
        plan_ms.append(1000 * (time.perf_counter() - began))
        result = run_plan(runner, plan)
        began = time.perf_counter()
        deltas = scheduler.commit(scheduler.launch(plan), result)
        commit_ms.append(1000 * (time.perf_counter() - began))
        chunks += len(plan.chunks)
        computed_tokens += sum(len(chunk.tokens) for chunk in plan.chunks)
        for delta in deltas:
            if delta.finish:
                send(count(delta))
    load = scheduler.stats()
    for request_id in list(owners):
        count(*scheduler.abort(request_id))
    scheduler.audit()

    due = service.total() / sum(WEIGHTS[tenant % len(WEIGHTS)] for tenant in range(tenants))
    click.echo(f"{tenants} tenants, {steps} steps, {next(numbers)} requests, {computed_tokens} tokens computed")
    click.echo(f"{chunks / steps:.1f} rows a step; {load.displacements} displacements, {load.preemptions} preemptions")
    for index, weight in enumerate(WEIGHTS):
        shares = [service[tenant] / weight / due for tenant in range(index, tenants, len(WEIGHTS))]
        click.echo(
            f"weight {weight}: service / fair share {np.mean(shares):.3f}, from {min(shares):.3f} to {max(shares):.3f}"
        )
    for name, times in (("plan", plan_ms), ("commit", commit_ms)):
        click.echo(
            f"{name}: mean {np.mean(times):.3f} ms, p50 {np.median(times):.3f}, p99 {np.percentile(times, 99):.3f}"
        )
