"""`python -m loadtest`: warms each target up, then runs each workload on them in alternating rounds."""

import secrets
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any

import aiohttp
import click
import msgspec
import uvloop

from loadtest.client import Client, Trace
from loadtest.metrics import Slo, measure
from loadtest.report import Comparison, Result, describe_machine, render
from loadtest.targets import Target, open_target, prepare
from loadtest.workloads import WORKLOADS, Workload

_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("targets", nargs=-1, required=True, metavar="[NAME=]TARGET...")
@click.option("-w", "--workload", "names", type=click.Choice(list(WORKLOADS)), multiple=True, default=["chat"])
@click.option("--rounds", type=_COUNT, default=3, help="Rounds of each workload on each target.")
@click.option("--rate", type=_POSITIVE, help="Poisson arrivals a second, in place of the closed loop.")
@click.option("--clients", type=_COUNT, help="Override the workload's closed-loop clients.")
@click.option("--requests", type=_COUNT, help="Override its requests a round.")
@click.option("--input-tokens", type=_COUNT, help="Override its prompt length.")
@click.option("--output-tokens", type=_COUNT, help="Override its reply length.")
@click.option("--chat", is_flag=True, help="Use /chat/completions instead of /completions.")
@click.option("--model", help="The model to ask for. Without it, the first that each target lists.")
@click.option("--key", "keys", multiple=True, metavar="[NAME=]KEY", help="A bearer key, for all targets or for one.")
@click.option("--slo-ttft-ms", type=_POSITIVE, default=2000.0, help="Goodput's limit on the time to first token.")
@click.option("--slo-tpot-ms", type=_POSITIVE, default=100.0, help="Goodput's limit on the time per output token.")
@click.option("--timeout", type=_POSITIVE, default=600.0, help="Seconds after which a request counts as failed.")
@click.option("--seed", help="Repeats a run's prompts; a server that has seen them may answer from its cache.")
@click.option("--json", "json_file", type=click.File("wb", lazy=False), help="Also write the report here, as JSON.")
def main(
    targets: Sequence[str],
    names: Sequence[str],
    keys: Sequence[str],
    slo_ttft_ms: float,
    slo_tpot_ms: float,
    json_file: IO[bytes] | None,
    **options: Any,
) -> None:
    """Measure OpenAI-compatible servers side by side. The exit status is 1 if any request failed.

    A TARGET is a base URL, or a command that starts a server, with {port} where its port goes.
    """
    overridable = ("rate", "clients", "requests", "input_tokens", "output_tokens")
    overrides = {name: value for name in overridable if (value := options.pop(name))}
    workloads = [replace(WORKLOADS[name], **overrides) for name in names]
    slo, machine = Slo(slo_ttft_ms, slo_tpot_ms), describe_machine()
    options["seed"] = options["seed"] or secrets.token_hex(4)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that started servers are ended too
    with ExitStack() as running:
        opened = [running.enter_context(open_target(*target)) for target in _name_targets(targets, keys)]
        facts, comparisons = uvloop.run(_run(opened, workloads, slo, **options))
    click.echo(render(machine, facts, slo, comparisons))
    if json_file:
        workload_reports = [msgspec.to_builtins(comparison) | {"ratio": comparison.ratio} for comparison in comparisons]
        report = {"machine": machine, "options": options, "slo": slo, "targets": facts, "workloads": workload_reports}
        json_file.write(msgspec.json.format(msgspec.json.encode(report)))
    sys.exit(any(result.overall.errors for comparison in comparisons for result in comparison.results))


def _name_targets(targets: Sequence[str], keys: Sequence[str]) -> list[tuple[str, str, str | None]]:
    """(name, URL or command, key) for each target."""
    sources = {}
    for number, target in enumerate(targets, 1):
        name, _, source = target.partition("=")
        if not source or any(character in name for character in " /:"):
            name, source = f"target{number}", target
        if name in sources:
            raise click.UsageError(f"two targets are named {name}")
        sources[name] = source
    own_keys = {name: key for name, _, key in (given.partition("=") for given in keys) if name in sources}
    shared_key = next((given for given in keys if given.partition("=")[0] not in sources), None)
    return [(name, source, own_keys.get(name, shared_key)) for name, source in sources.items()]


async def _run(
    targets: Sequence[Target],
    workloads: Sequence[Workload],
    slo: Slo,
    *,
    rounds: int,
    chat: bool,
    model: str | None,
    timeout: float,
    seed: str,
) -> tuple[dict[str, Any], list[Comparison]]:
    # A connection for each request: one that a server closes while idle would be counted as its failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(timeout)) as session:
        facts = {target.name: await prepare(session, target, model) for target in targets}
        clients = {target.name: Client(session, target, facts[target.name]["model"], chat=chat) for target in targets}
        comparisons = []
        for workload in workloads:
            warm_up = replace(workload, requests=workload.clients, output_tokens=8, shared_tokens=0, rate=None)
            for client in clients.values():
                await client.run(warm_up, f"{seed} {workload.name} warm-up")
            traces: dict[str, list[list[Trace]]] = {name: [] for name in clients}
            for number in range(1, rounds + 1):
                for name, client in clients.items():
                    click.echo(f"{workload.name}: round {number} of {rounds} on {name}", err=True)
                    traces[name].append(await client.run(workload, f"{seed} {workload.name} {number}"))
            results = [
                Result(name, [measure([r], slo) for r in ran], measure(ran, slo)) for name, ran in traces.items()
            ]
            comparisons.append(Comparison(workload, results))
        return facts, comparisons


if __name__ == "__main__":
    main(prog_name="python -m loadtest")
