"""`python -m loadtest`: warms each target up, then runs each workload on them in alternating rounds."""

import secrets
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import aiohttp
import click
import msgspec
import uvloop

from loadtest import beside, neighbour
from loadtest.client import Client, Trace
from loadtest.metrics import Slo, measure
from loadtest.report import Comparison, Result, describe_machine, render, step_ms
from loadtest.targets import Target, open_target, prepare, read_times
from loadtest.workloads import WORKLOADS, Workload

_TWO_TENANTS = {neighbour.NAME: neighbour.FLOOD, beside.NAME: beside.NEIGHBOURS}
_COUNT = click.IntRange(min=1)
_POSITIVE = click.FloatRange(min=0, min_open=True)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("targets", nargs=-1, required=True, metavar="[NAME=]TARGET...")
@click.option(
    "-w", "--workload", "names", type=click.Choice([*WORKLOADS, *_TWO_TENANTS]), multiple=True, default=["chat"]
)
@click.option("--rounds", type=_COUNT, default=3, help="Rounds of each workload on each target.")
@click.option("--rate", type=_POSITIVE, help="Poisson arrivals a second, in place of the closed loop.")
@click.option("--clients", type=_COUNT, help="Override the workload's closed-loop clients.")
@click.option("--requests", type=_COUNT, help="Override its requests a round.")
@click.option("--input-tokens", type=_COUNT, help="Override its prompt length.")
@click.option("--output-tokens", type=_COUNT, help="Override its reply length.")
@click.option("--chat", is_flag=True, help="Use /chat/completions instead of /completions.")
@click.option("--model", help="The model to ask for. Without it, the first that each target lists.")
@click.option("--key", "keys", multiple=True, metavar="[NAME=]KEY", help="A bearer key, for all targets or for one.")
@click.option(
    "--quiet-key",
    "quiet_keys",
    multiple=True,
    metavar="[NAME=]KEY",
    help="The other tenant's, for neighbour and beside.",
)
@click.option("--slo-ttft-ms", type=_POSITIVE, default=2000.0, help="Goodput's limit on the time to first token.")
@click.option("--slo-tpot-ms", type=_POSITIVE, default=100.0, help="Goodput's limit on the time per output token.")
@click.option("--timeout", type=_POSITIVE, default=600.0, help="Seconds after which a request counts as failed.")
@click.option("--seed", help="Repeats a run's prompts; a server that has seen them may answer from its cache.")
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the report here, as JSON.",
)
def main(
    targets: Sequence[str],
    names: Sequence[str],
    keys: Sequence[str],
    quiet_keys: Sequence[str],
    slo_ttft_ms: float,
    slo_tpot_ms: float,
    json_file: Path | None,
    **options: Any,
) -> None:
    """Measure OpenAI-compatible servers side by side. The exit status is 1 if any request failed.

    A TARGET is a base URL, or a command that starts a server, with {port} where its port goes.
    """
    overridable = ("rate", "clients", "requests", "input_tokens", "output_tokens")
    overrides = {name: value for name in overridable if (value := options.pop(name))}
    workloads = [replace((WORKLOADS | _TWO_TENANTS)[name], **overrides) for name in names]
    if json_file and not json_file.parent.is_dir():
        raise click.BadParameter(f"{json_file.parent} is not a folder", param_hint="--json")
    slo, machine = Slo(slo_ttft_ms, slo_tpot_ms), describe_machine()
    options["seed"] = options["seed"] or secrets.token_hex(4)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that started servers are ended too
    with ExitStack() as running:
        opened = [running.enter_context(open_target(*target)) for target in _name_targets(targets, keys, quiet_keys)]
        facts, comparisons, paired = uvloop.run(_run(opened, workloads, slo, **options))
    pairs = neighbour.render(paired[neighbour.NAME]) + beside.render(paired[beside.NAME])
    click.echo(render(machine, facts, slo, comparisons) + pairs)
    if json_file:
        workload_reports = [msgspec.to_builtins(comparison) | {"ratio": comparison.ratio} for comparison in comparisons]
        report = {
            "machine": machine,
            "options": options,
            "slo": slo,
            "targets": facts,
            "workloads": workload_reports,
            **paired,
        }
        json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    failed = any(result.overall.errors for comparison in comparisons for result in comparison.results)
    sys.exit(failed or any(result.errors for results in paired.values() for result in results))


def _name_targets(
    targets: Sequence[str], keys: Sequence[str], quiet_keys: Sequence[str]
) -> list[tuple[str, str, str | None, str | None]]:
    """(name, URL or command, key, the quiet tenant's key) for each target."""
    sources = {}
    for number, target in enumerate(targets, 1):
        name, _, source = target.partition("=")
        if not source or any(character in name for character in " /:"):
            name, source = f"target{number}", target
        if name in sources:
            raise click.UsageError(f"two targets are named {name}")
        sources[name] = source

    def key_of(target: str, given: Sequence[str]) -> str | None:
        own = (key.removeprefix(f"{target}=") for key in given if key.startswith(f"{target}="))
        return next(own, None) or next((key for key in given if key.partition("=")[0] not in sources), None)

    return [(name, source, key_of(name, keys), key_of(name, quiet_keys)) for name, source in sources.items()]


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
) -> tuple[dict[str, Any], list[Comparison], dict[str, list[Any]]]:
    # A connection for each request: one that a server closes while idle would be counted as its failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(timeout)) as session:
        facts = {target.name: await prepare(session, target, model) for target in targets}
        clients = {target.name: Client(session, target, facts[target.name]["model"], chat=chat) for target in targets}
        comparisons, paired = [], {name: list[Any]() for name in _TWO_TENANTS}
        for workload in workloads:
            warm_up = replace(workload, requests=workload.clients, output_tokens=8, shared_tokens=0, rate=None)
            for client in clients.values():
                await client.run(warm_up, f"{seed} {workload.name} warm-up")
            if workload.name in _TWO_TENANTS:
                for target in targets:
                    second = replace(target, key=target.quiet_key or target.key)
                    pair = clients[target.name], Client(session, second, facts[target.name]["model"], chat=chat)
                    run = neighbour.run if workload.name == neighbour.NAME else beside.run
                    paired[workload.name].append(await run(target.name, *pair, workload, rounds, seed))
                continue
            traces: dict[str, list[list[Trace]]] = {name: [] for name in clients}
            before = {target.name: await read_times(session, target) for target in targets}
            for number in range(1, rounds + 1):
                for name, client in clients.items():
                    click.echo(f"{workload.name}: round {number} of {rounds} on {name}", err=True)
                    traces[name].append(await client.run(workload, f"{seed} {workload.name} {number}"))
            times = {target.name: await read_times(session, target) - before[target.name] for target in targets}
            results = [
                Result(name, [measure([r], slo) for r in ran], measure(ran, slo), step_ms(times[name]))
                for name, ran in traces.items()
            ]
            comparisons.append(Comparison(workload, results))
        return facts, comparisons, paired


if __name__ == "__main__":
    main(prog_name="python -m loadtest")
