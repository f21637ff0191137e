"""Two backlogged tenants, of which the first reaches all three replicas and the second only two."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path

import click

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.targets import call_admin
from fairlane.bench.workloads import Workload
from loadtest.routing.fleet import REPLICAS, Fleet

REACH = (REPLICAS, REPLICAS - 1)


async def run(
    fleet: Fleet, configuration: Path, load: Workload, weights: Sequence[float], warm_up_s: float, duration_s: float
) -> list[float]:
    """Each tenant's service in the requests that end after the warm-up. It has `load.clients` for each replica."""
    admin = fleet.replicas[0]
    for tenant, weight in zip(admin.tenant_ids, weights, strict=True):
        await call_admin(fleet.session, admin, "PATCH", f"/admin/tenants/{tenant}", {"weight": weight})
    ended: list[list[RequestResult]] = [[], []]

    async def flood(number: int) -> None:
        async with fleet.behind_haproxy(configuration, REACH[number]) as front:
            client = Client(fleet.session, front.as_tenant(number), fleet.model, chat=False)
            await asyncio.gather(*(send(client, number, each) for each in range(load.clients * REACH[number])))

    async def send(client: Client, number: int, each: int) -> None:
        one = Workload(load.name, 1, 1, load.input_tokens, load.output_tokens)
        while True:
            await client.run(one, f"{number} {each} {len(ended[number])}", ended[number])

    async with asyncio.TaskGroup() as tasks:
        floods = [tasks.create_task(flood(number)) for number in range(len(REACH))]
        await asyncio.sleep(warm_up_s)
        began_s = time.perf_counter()
        await asyncio.sleep(duration_s)
        counted = [[result for result in own if result.ended_s > began_s] for own in ended]
        for task in floods:
            task.cancel()
    if failed := next((result for own in counted for result in own if result.error), None):
        raise click.ClickException(f"a request failed: {failed.error}")
    if not all(counted):
        raise click.ClickException("a tenant finished no request; raise --seconds")
    return [sum(map(_service, own)) for own in counted]


def render(service: Sequence[float], weights: Sequence[float], duration_s: float) -> str:
    lines = ["| Replicas reached | Weight | Service a second | Share | Of its fair share |", "|---" * 5 + "|"]
    for reach, weight, own in zip(REACH, weights, service, strict=True):
        share = own / sum(service)
        lines.append(
            f"| {reach} | {weight:g} | {own / duration_s:.0f} | {share:.1%} | {share * sum(weights) / weight:.1%} |"
        )
    return "\n".join(lines)


def _service(result: RequestResult) -> float:
    return (result.prompt_tokens or 0) - result.cached_tokens + 2 * (result.output_tokens or 0)
