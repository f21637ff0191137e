"""Starts `fairlane serve` on random weights, and drives it over HTTP: `python -m loadtest.gpu.serving SETUP`."""

import math
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import aiohttp
import click
import uvloop

from fairlane.bench.metrics import Slo
from fairlane.bench.rounds import Findings, Options, run_all
from fairlane.bench.scenarios import neighbour
from fairlane.bench.targets import Target, open_target, prepare, read_status
from fairlane.bench.workloads import WORKLOADS, Workload
from loadtest.gpu.heads import check_head, write_head
from loadtest.gpu.model import LLAMA_8B, write_model
from loadtest.gpu.scoring import check_scoring
from loadtest.gpu.setups import SETUPS, SPLIT_SETUPS, Setup, describe

_WORKLOADS = (
    WORKLOADS["chat"],
    WORKLOADS["prefix"],
    replace(WORKLOADS["documents"], output_tokens=512),  # random weights may spell a document byte by byte
    WORKLOADS["copy"],  # greedy and unconstrained, so a model accepts its own drafts
    neighbour.FLOOD,
)


@dataclass(frozen=True)
class Trial:
    config: Mapping[str, Any] = field(default_factory=LLAMA_8B.copy)
    flags: Sequence[str] = ("--device", "cuda")
    workloads: Sequence[Workload] = _WORKLOADS
    probe_s: float = 0.1  # between the quiet tenant's requests; a GPU is through the flood in a second or two


def check_server(setup: Setup, trial: Trial) -> None:
    """Prints each figure when it has it, and raises with the faults at the end."""
    with tempfile.TemporaryDirectory(prefix="fairlane-gpu-check-") as name:
        write_model(model := Path(name), trial.config)
        if setup.head:
            write_head(model / "head", trial.config)
        command = [sys.executable, "-m", "fairlane", "serve", name, "--port", "{port}", "--load-format", "dummy"]
        command += ["--request-log", "false", *trial.flags, *setup.flags(model)]
        with open_target("the server", shlex.join(command), key=None) as target:
            if faults := uvloop.run(_drive(target, setup, trial)):
                raise click.ClickException("\n".join([*faults, "The server's last output:", target.last_output()]))


async def _drive(target: Target, setup: Setup, trial: Trial) -> list[str]:
    options = Options(
        rounds=1, chat=False, model=None, timeout=120, seed="gpu-check",
        sweep=False, sweep_seconds=0, attainment=0, probe_seconds=trial.probe_s,
    )  # fmt: skip
    began_s = time.monotonic()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        facts = await prepare(session, target, model=None)
        click.echo(f"started in {time.monotonic() - began_s:.0f} s")
        faults: list[str] = []
        for workload in trial.workloads:
            found = await run_all([target], [workload], [], Slo(math.inf, math.inf), options)
            click.echo(f"{workload.name}: {_figures(found)}")
            faults += [f"{workload.name}: {fault}" for fault in _faults(found)]
            if not (status := await read_status(session, target)):
                return [*faults, f"the server stopped answering during {workload.name}"]
        faults += await check_scoring(session, target, facts["model"], trial.config)
        if setup.head:
            faults += await check_head(session, target, facts["model"])
            status = await read_status(session, target) or status
    click.echo(describe(status))
    return [*faults, *setup.faults(status, trial.config)]


def _figures(found: Findings) -> str:
    for quiet in found.neighbour:
        return (
            f"the quiet tenant's first token takes {quiet.alone_ttft_ms:.1f} ms alone; under the flood "
            f"{quiet.median_ratio:.2f}x that, and {quiet.worst_ratio:.2f}x at worst, of {quiet.probes_in_flood} probes"
        )
    (comparison,) = found.comparisons
    figures, workload = comparison.results[0].overall, comparison.workload
    if workload.constrained:
        rate = figures.valid_documents / figures.duration_s
        return f"{rate:.1f} valid documents/s, {figures.valid_documents} of {workload.requests}"
    cached_tokens = sum(each.cached_tokens for sent in found.requests_by_target[0].values() for each in sent)
    return (
        f"{figures.output_tokens_per_s:.0f} output tokens/s; median {figures.ttft_ms.get('p50', math.nan):.1f} ms to "
        f"the first token and {figures.tpot_ms.get('p50', math.nan):.1f} ms a token; "
        f"{cached_tokens} of {figures.prompt_tokens} prompt tokens cached"
    )


def _faults(found: Findings) -> Iterator[str]:
    for quiet in found.neighbour:
        if quiet.errors:
            yield f"{quiet.errors} requests failed"
    for comparison in found.comparisons:
        figures = comparison.results[0].overall
        for error, count in figures.errors.items():
            yield f"{count} requests failed with {error}"
        if comparison.workload.constrained and (invalid := figures.completed - figures.valid_documents):
            yield f"{invalid} documents are invalid"


@click.command()
@click.argument("setup", type=click.Choice([*SETUPS, *SPLIT_SETUPS]))
def main(setup: str) -> None:
    check_server((SETUPS | SPLIT_SETUPS)[setup], Trial())


if __name__ == "__main__":
    main()
