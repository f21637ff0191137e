"""`python -m loadtest.adapters`: what LoRA adapters cost a Fairlane server, in speed, memory and isolation."""

import secrets
import signal
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import aiohttp
import click
import uvloop

from fairlane.bench.adapter_files import AdapterFiles
from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import Slo, measure
from fairlane.bench.scenarios import neighbour
from fairlane.bench.targets import Target, call_admin, open_target, prepare, read_metric
from fairlane.bench.workloads import WORKLOADS, Workload

CHAT = WORKLOADS["chat"]
FLOOD = neighbour.FLOOD
TOUR = Workload("tour", clients=8, requests=1, input_tokens=4, output_tokens=1)  # one request for each adapter
_TOUR_STOPS = 5

_COUNT = click.IntRange(min=1)


@dataclass
class _Trial:
    session: aiohttp.ClientSession
    target: Target  # with the key of the tenant that has the adapters
    model: str
    names: list[str]
    rounds: int
    seed: str
    errors: int = 0

    def client(self, models: str | Sequence[str], tenant: int = 0) -> Client:
        return Client(self.session, self.target.as_tenant(tenant), models, chat=False)

    async def run(self, client: Client, workload: Workload, label: str) -> list[RequestResult]:
        results = await client.run(workload, f"{self.seed} {label}")
        self.errors += len([result for result in results if result.error])
        return results

    async def resident_mib(self) -> float:
        return await read_metric(self.session, self.target, "process_resident_memory_bytes") / 2**20


async def _speed(trial: _Trial) -> None:
    clients = {"base": trial.client(trial.model), "adapters": trial.client(trial.names)}
    speeds: dict[str, list[float]] = {name: [] for name in clients}
    for client in clients.values():
        await trial.run(client, replace(CHAT, requests=len(trial.names), output_tokens=8), "warm-up")
    for number in range(1, trial.rounds + 1):
        for name in sorted(clients, reverse=number % 2 == 1):
            results = await trial.run(clients[name], CHAT, f"chat {number}")
            speeds[name].append(measure([results], Slo(inf, inf)).output_tokens_per_s)
        click.echo(
            f"Round {number}: " + ", ".join(f"{name} {own[-1]:.1f}" for name, own in speeds.items()) + " tokens/s"
        )
    ratios = [ours / base for ours, base in zip(speeds["adapters"], speeds["base"], strict=True)]
    click.echo(
        f"chat with {len(trial.names)} adapters keeps {statistics.median(ratios):.1%} of the base model's speed "
        f"({min(ratios):.1%} to {max(ratios):.1%})"
    )


async def _flood(trial: _Trial) -> None:
    flooder, quiet = trial.client(trial.names), trial.client(trial.model, 1)
    memory_mib = {0: await trial.resident_mib()}
    for stop in range(1, _TOUR_STOPS + 1):
        used = len(trial.names) * stop // _TOUR_STOPS
        await trial.run(flooder, replace(TOUR, requests=used - max(memory_mib)), f"tour {stop}")
        memory_mib[used] = await trial.resident_mib()
    click.echo("Resident MiB, by adapters used: " + ", ".join(f"{n}: {mib:.0f}" for n, mib in memory_mib.items()))
    found = [
        await neighbour.run(name, client, quiet, FLOOD, trial.rounds, f"{trial.seed} {name}", 3.0)
        for name, client in (("a flood of adapters", flooder), ("a flood on the base", trial.client(trial.model)))
    ]
    trial.errors += sum(result.errors for result in found)
    click.echo(neighbour.render(found))


_TESTS: dict[str, tuple[Callable[[_Trial], Awaitable[None]], int]] = {"speed": (_speed, 16), "flood": (_flood, 1000)}


@asynccontextmanager
async def _uploaded(trial: _Trial, files: AdapterFiles) -> AsyncIterator[None]:
    """They are deleted afterwards from a server that was not started here."""
    session, url, headers = trial.session, f"{trial.target.url}/adapters", trial.target.headers
    try:
        for number, name in enumerate(trial.names):
            form = aiohttp.FormData({"name": name, "model": trial.model})
            form.add_field("config", files.config.encode(), filename="adapter_config.json")
            form.add_field("weights", files.weights(number), filename="adapter_model.safetensors")
            async with session.post(url, data=form, headers=headers) as reply:
                if not reply.ok:
                    raise click.ClickException(f"uploading {name} got {reply.status}: {(await reply.text())[:300]}")
        yield
    finally:
        for name in () if trial.target.process else trial.names:
            (await session.delete(f"{url}/{name}", headers=headers)).release()


async def _run(test: str, target: Target, count: int | None, rank: int, rounds: int, shapes: str | None) -> int:
    """Returns the number of requests that failed."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(600)) as session:
        model = (await prepare(session, target, None))["model"]
        if not target.tenant_ids:
            raise click.UsageError("this needs a Fairlane server, and for a URL its --admin-key")
        scopes = {"scopes": ["inference", "adapters"]}
        key = await call_admin(session, target, "POST", f"/admin/tenants/{target.tenant_ids[0]}/keys", scopes)
        run, default_count = _TESTS[test]
        names = [f"adapter-{number}" for number in range(count or default_count)]
        trial = _Trial(session, replace(target, key=key["key"]), model, names, rounds, secrets.token_hex(4))
        async with _uploaded(trial, AdapterFiles(shapes or model, rank)):
            await run(trial)
        return trial.errors


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("test", type=click.Choice(list(_TESTS)))
@click.argument("source", metavar="TARGET")
@click.option("--adapters", "count", type=_COUNT, help="Adapters to upload. Default: 16 for speed, 1000 for flood.")
@click.option("--rank", type=_COUNT, default=16, help="The rank of each adapter, on all seven projections.")
@click.option("--rounds", type=_COUNT, default=3, help="Rounds with the adapters, and as many without.")
@click.option("--shapes", help="Folder or hub name with the model's config.json. Default: the served model's name.")
@click.option("--admin-key", help="The admin key of a server that is given by URL.")
def main(test: str, source: str, admin_key: str | None, **options: Any) -> None:
    """Measure a Llama-shaped model with one tenant's random LoRA adapters, and without, in one run.

    `speed` runs the chat workload. `flood` uses every adapter and reports memory, and then runs the neighbour workload.
    A TARGET is a base URL, or a command that starts a server, with {port} where its port goes.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops a server started here
    with open_target("the server", source, None, admin_key=admin_key) as target:
        errors = uvloop.run(_run(test, target, **options))
    click.echo(f"Failed requests: {errors}")
    sys.exit(1 if errors else 0)


if __name__ == "__main__":
    main(prog_name="python -m loadtest.adapters")
