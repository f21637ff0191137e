"""Runs each workload on the targets in alternating rounds, so that drift in the machine's speed affects all equally."""

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
import click

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.metrics import Slo, measure
from fairlane.bench.probes import Probes, Reading
from fairlane.bench.report import Comparison, Result, step_ms
from fairlane.bench.scenarios import backfill, beside, hostile, neighbour, turns
from fairlane.bench.sweep import Sweep
from fairlane.bench.targets import Target, prepare, read_step_times
from fairlane.bench.workloads import Workload

MULTI_TENANT = {
    neighbour.NAME: neighbour.FLOOD,
    beside.NAME: beside.NEIGHBOURS,
    turns.NAME: turns.TURNS,
    backfill.NAME: backfill.LINES,
    hostile.NAME: hostile.PROBES,
}


@dataclass(frozen=True)
class Options:
    rounds: int
    chat: bool
    model: str | None
    timeout: float
    seed: str
    sweep: bool
    sweep_seconds: float
    attainment: float
    probe_seconds: float
    floods: Sequence[str] = ()
    other_model: str | None = None
    is_probed: bool = False  # the machine's own speed is read between rounds


@dataclass
class Findings:
    """Everything that a run measured."""

    facts: dict[str, Any]
    comparisons: list[Comparison] = field(default_factory=list)
    requests_by_target: list[dict[str, list[RequestResult]]] = field(default_factory=list)  # per comparison
    sweeps: list[Sweep] = field(default_factory=list)
    neighbour: list["neighbour.NeighbourResult"] = field(default_factory=list)
    beside: list["beside.BesideResult"] = field(default_factory=list)
    backfill: list["backfill.BackfillResult"] = field(default_factory=list)
    hostile: list["hostile.HostileResult"] = field(default_factory=list)
    turns: list["turns.TurnsResult"] = field(default_factory=list)

    @property
    def has_failures(self) -> bool:
        failed = any(result.overall.errors for comparison in self.comparisons for result in comparison.results)
        return failed or any(
            each.errors
            for kind in (self.neighbour, self.beside, self.turns, self.backfill, self.hostile)
            for each in kind
        )


async def run_all(
    targets: Sequence[Target], workloads: Sequence[Workload], mix: Sequence[Workload], slo: Slo, options: Options
) -> Findings:
    # One connection per request: if a server closed an idle one, its reuse would count as a failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(options.timeout)) as session:
        tenants = max(len(mix), *(load.clients if load.name == turns.NAME else 0 for load in workloads), 2)
        facts = {target.name: await prepare(session, target, options.model, tenants) for target in targets}
        for target in targets:
            if target.key and (mix or tenants > 2) and len(target.other_keys) < tenants - 1:
                facts[target.name]["note"] = note = f"fewer than {tenants} keys were given, so some tenants share a key"
                click.echo(f"{target.name}: {note}; see --other-key", err=True)
        rounds = _RoundRunner(session, targets, Findings(facts), slo, options, Probes() if options.is_probed else None)
        for workload in workloads:
            await rounds.warm_up(workload)
            if workload.name in MULTI_TENANT:
                await rounds.tenants(workload)
            else:
                await (rounds.sweep(workload) if options.sweep else rounds.compare([workload]))
        if mix:
            await rounds.warm_up(mix[0])
            await rounds.compare(as_tenants(mix))
        return rounds.found


def as_tenants(mix: Sequence[Workload]) -> list[Workload]:
    """The workloads of a mix, under the names that the report gives them."""
    return [replace(load, name=f"tenant {number} of the mix, {load.name}") for number, load in enumerate(mix, 1)]


@dataclass
class _RoundRunner:
    session: aiohttp.ClientSession
    targets: Sequence[Target]
    found: Findings
    slo: Slo
    options: Options
    probes: Probes | None = None

    def probe(self, round_s: float = 0) -> list[Reading]:
        return [self.probes.read(round_s)] if self.probes else []

    def client(self, target: Target, tenant: int = 0) -> Client:
        model = (tenant and self.options.other_model) or self.found.facts[target.name]["model"]
        return Client(self.session, target.as_tenant(tenant), model, chat=self.options.chat)

    async def warm_up(self, workload: Workload) -> None:
        short = replace(workload, requests=workload.clients, output_tokens=8, shared_tokens=0, rate=None, replay=None)
        for target in self.targets:
            await self.client(target).run(short, f"{self.options.seed} {workload.name} warm-up")

    async def tenants(self, workload: Workload) -> None:
        for target in self.targets:
            given = (self.client(target), self.client(target, 1), workload, self.options.rounds, self.options.seed)
            if workload.name == neighbour.NAME:
                self.found.neighbour.append(await neighbour.run(target.name, *given, self.options.probe_seconds))
            elif workload.name == backfill.NAME:
                self.found.backfill.append(await backfill.run(target.name, *given))
            elif workload.name == hostile.NAME:
                model = self.found.facts[target.name]["model"]
                trial = hostile.Trial(self.session, target, model, self.client(target), workload)
                self.found.hostile += await trial.run(self.options.floods, self.options.rounds, self.options.seed)
            elif workload.name == beside.NAME:
                self.found.beside.append(await beside.run(target.name, *given))
            else:
                clients = [self.client(target, tenant) for tenant in range(workload.clients)]
                self.found.turns.append(await turns.run(target.name, clients, *given[2:]))

    async def compare(self, loads: Sequence[Workload]) -> None:
        """Runs the workloads at once, each as a separate tenant."""
        session = self.session
        targets = self.targets
        rounds = self.options.rounds
        requests_by_target: list[dict[str, list[list[RequestResult]]]] = [
            {target.name: [] for target in targets} for _ in loads
        ]
        before = {target.name: await read_step_times(session, target) for target in targets}
        readings = self.probe()
        for number in range(1, rounds + 1):
            began_s = time.monotonic()
            for target in targets:
                click.echo(
                    f"{'mix' if loads[1:] else loads[0].name}: round {number} of {rounds} on {target.name}", err=True
                )
                runs = (
                    self.client(target, tenant).run(load, f"{self.options.seed} {load.name} {number}")
                    for tenant, load in enumerate(loads)
                )
                for own, ran in zip(requests_by_target, await asyncio.gather(*runs), strict=True):
                    own[target.name].append(ran)
            readings += self.probe(time.monotonic() - began_s)
        times = {target.name: await read_step_times(session, target) - before[target.name] for target in targets}
        for load, own in zip(loads, requests_by_target, strict=True):
            results = [
                Result(
                    name,
                    [measure([r], self.slo) for r in ran],
                    measure(ran, self.slo),
                    {} if loads[1:] else step_ms(times[name]),
                    0 if loads[1:] else int(times[name]["steps"]),
                )
                for name, ran in own.items()
            ]
            self.found.comparisons.append(Comparison(load, results, readings))
            self.found.requests_by_target.append(
                {name: [request for r in ran for request in r] for name, ran in own.items()}
            )

    async def sweep(self, workload: Workload) -> None:
        options = self.options
        sweeps = [Sweep(workload.name, target.name, workload.rate or 1, options.attainment) for target in self.targets]
        while any(sweep.next_rate() for sweep in sweeps):
            for target, sweep in zip(self.targets, sweeps, strict=True):
                if rate := sweep.next_rate():
                    click.echo(f"{workload.name}: {rate:.3g} a second on {target.name}", err=True)
                    # Fewer requests could not show 90% attainment.
                    requests = max(10, math.ceil(rate * options.sweep_seconds))
                    seed = f"{options.seed} {workload.name} {rate}"
                    requests_sent = await self.client(target).run(replace(workload, rate=rate, requests=requests), seed)
                    sweep.record(rate, measure([requests_sent], self.slo))
        self.found.sweeps += sweeps
