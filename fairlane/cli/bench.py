"""`fairlane bench`: warms each target up, then runs each workload on them in alternating rounds."""

import secrets
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop

from fairlane.bench import baseline, html_page, plots, sweep, verdict
from fairlane.bench.metrics import Slo
from fairlane.bench.report import describe_machine, render
from fairlane.bench.rounds import MULTI_TENANT, Findings, Options, as_tenants, run_all
from fairlane.bench.scenarios import backfill, beside, hostile, neighbour, turns
from fairlane.bench.targets import Target, open_target
from fairlane.bench.workloads import WORKLOADS, Workload
from fairlane.cli import values
from fairlane.cli.bench_options import (
    POSITIVE,
    REPORT,
    check_outputs,
    flood_option,
    pop_replay,
    trace_options,
    write_output,
)

TRACE = "trace"

_COUNT = values.whole("N", 1, 10**9)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("targets", nargs=-1, required=True, metavar="[NAME=]TARGET...")
@click.option(
    "-w",
    "--workload",
    "names",
    type=click.Choice([*WORKLOADS, *MULTI_TENANT]),
    multiple=True,
    help="A workload to run; repeat the flag for several. Default: chat.",
)
@trace_options
@click.option("--mix", metavar="WORKLOAD[@RATE],...", help="Run these workloads at once, each as a separate tenant.")
@click.option("--sweep", is_flag=True, help="Find the highest rate at which requests meet the SLO.")
@click.option("--sweep-seconds", type=POSITIVE, default=30.0, help="Minimum seconds for which --sweep sends each rate.")
@click.option(
    "--attainment",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.9,
    help="The fraction of requests that must meet the SLO for --sweep to pass a rate.",
)
@click.option(
    "--rounds", type=_COUNT, help="Rounds of each workload on each target. Default: 3, or 10 with --save or --baseline."
)
@click.option(
    "--rate", type=POSITIVE, help="Send Poisson arrivals at this many requests a second, instead of a closed loop."
)
@click.option("--clients", type=_COUNT, help="Concurrent clients in a closed loop. Default: the workload's.")
@click.option("--requests", type=_COUNT, help="Requests per round. Default: the workload's.")
@click.option("--input-tokens", type=_COUNT, help="Prompt length in tokens. Default: the workload's.")
@click.option("--output-tokens", type=_COUNT, help="Reply length in tokens. Default: the workload's.")
@click.option(
    "--probe-seconds",
    type=POSITIVE,
    default=3.0,
    help="Seconds between the quiet tenant's requests in the neighbour workload.",
)
@flood_option("for the hostile workload")
@click.option("--chat", is_flag=True, help="Use /chat/completions instead of /completions.")
@click.option("--model", help="The model to request. Default: the first that each target lists.")
@click.option("--other-model", help="The model that every tenant but the first requests. Default: the same.")
@click.option(
    "--key", "keys", multiple=True, metavar="[NAME=]KEY", help="An API key, for all targets or for the one named."
)
@click.option(
    "--other-key",
    "--quiet-key",
    "other_keys",
    multiple=True,
    metavar="[NAME=]KEY",
    help="Another tenant's API key, for multi-tenant workloads; repeat the flag for several.",
)
@click.option(
    "--admin-key",
    "admin_keys",
    multiple=True,
    metavar="[NAME=]KEY",
    help="A Fairlane server's admin key, used to create the test's tenants.",
)
@click.option("--slo-ttft-ms", type=POSITIVE, default=2000.0, help="The SLO for time to first token, in milliseconds.")
@click.option("--slo-tpot-ms", type=POSITIVE, default=100.0, help="The SLO for time per output token, in milliseconds.")
@click.option("--timeout", type=POSITIVE, default=600.0, help="Seconds after which a request counts as failed.")
@click.option(
    "--seed", help="Seed for the prompts. A server that has seen the same seed may have them in its prefix cache."
)
@click.option("--json", "json_file", type=REPORT, help="Also write the report to this file, as JSON.")
@click.option("--html", "html_file", type=REPORT, help="Also write the report to this file, as HTML with plots.")
@click.option("--save", "save_file", type=REPORT, help="Save this run to this file, as a baseline for later runs.")
@click.option(
    "--baseline",
    "baseline_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Compare this run with the one that --save wrote to this file.",
)
@click.option(
    "--tolerance",
    type=values.percent(values.positive("PERCENT", 99)),
    default=10.0,
    help="With --baseline, a run passes if a slowdown of this size is ruled out, and fails if one of half is certain.",
)
@click.option(
    "--remote",
    is_flag=True,
    help="With --save or --baseline: the server is on another machine, behind a local port or command.",
)
def bench(
    targets: Sequence[str],
    names: Sequence[str],
    keys: Sequence[str],
    other_keys: Sequence[str],
    admin_keys: Sequence[str],
    mix: str | None,
    json_file: Path | None,
    html_file: Path | None,
    save_file: Path | None,
    baseline_file: Path | None,
    tolerance: float,
    remote: bool,
    **options: Any,
) -> None:
    """Measure the speed of OpenAI-compatible servers.

    A TARGET is a base URL, or a command that starts a server, with {port} where its port goes. The exit status is 1 if
    any request failed, except in a sweep. With --baseline, it is 3 for a regression, and 4 if the machine drifted too
    far or was too noisy to tell.
    """
    check_outputs(
        {"--json": json_file, "--html": html_file, "--save": save_file},
        inputs={"--baseline": baseline_file, "--trace": options["trace"]},
    )
    workloads, mixed = _choose_workloads(names, mix, options)
    slo = Slo(options.pop("slo_ttft_ms"), options.pop("slo_tpot_ms"))
    is_recorded = bool(save_file or baseline_file)
    options["seed"] = options["seed"] or secrets.token_hex(4)
    options["rounds"] = options["rounds"] or (10 if is_recorded else 3)
    if is_recorded:
        _require_comparable(targets, workloads, options)
    definitions = {
        load.name: baseline.define(load, chat=options["chat"], other_model=options["other_model"])
        for load in ([*workloads, *as_tenants(mixed)] if is_recorded else ())
    }
    if saved := baseline.read(baseline_file) if baseline_file else None:
        baseline.require_same_workloads(saved, definitions)
    machine = describe_machine()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops the servers started here
    with ExitStack() as running:
        named = _name_targets(targets, keys, other_keys, admin_keys)
        opened = [running.enter_context(open_target(*target)) for target in named]
        remote_address = _remote_address(opened[0], is_forwarded=remote)
        is_probed = is_recorded and not remote_address
        found = uvloop.run(run_all(opened, workloads, mixed, slo, Options(**options, is_probed=is_probed)))
    run = _record(found, definitions, machine, remote_address) if is_recorded else None
    judgement = verdict.judge(saved, run, tolerance) if saved and run else None
    text = _as_markdown(found, machine, slo) + (verdict.render(judgement) if judgement else "")
    click.echo(text)
    if save_file and run:
        write_output(save_file, baseline.encode(run))
        click.echo(verdict.render_precision(run, tolerance), err=True)
    if json_file:
        report = {"machine": machine, "options": options, "slo": slo, **_as_json(found), "baseline": judgement}
        write_output(json_file, msgspec.json.format(msgspec.json.encode(report)))
    if html_file:
        write_output(html_file, html_page.page("Load test", text, plots.figures(found)).encode())
    sys.exit(1 if found.has_failures else judgement.verdict.exit_status if judgement else 0)


def _choose_workloads(
    names: Sequence[str], mix: str | None, options: dict[str, Any]
) -> tuple[list[Workload], list[Workload]]:
    """Those that run one after another, and those that run at once."""
    known = _known_workloads(options)
    if not mix:
        names = [*names, TRACE] if TRACE in known else names or ["chat"]
    if options["sweep"] and (mix or any(name in MULTI_TENANT for name in names)):
        raise click.UsageError("--sweep works only with single-tenant workloads, and not with --mix")
    return [known[name] for name in names], _read_mix(mix, known) if mix else []


def _require_comparable(targets: Sequence[str], workloads: Sequence[Workload], options: dict[str, Any]) -> None:
    flags = "--save and --baseline"
    if len(targets) > 1:
        raise click.UsageError(f"{flags} take one target. Several targets are compared with each other")
    if options["sweep"]:
        raise click.UsageError(f"{flags} do not work with --sweep")
    if scenarios := [workload.name for workload in workloads if workload.name in MULTI_TENANT]:
        raise click.UsageError(f"{flags} do not work with {scenarios[0]}. Use {', '.join(WORKLOADS)}, --trace or --mix")
    if not baseline.MIN_ROUNDS <= options["rounds"] <= baseline.MAX_ROUNDS:
        raise click.UsageError(f"{flags} need {baseline.MIN_ROUNDS} to {baseline.MAX_ROUNDS} --rounds")


def _remote_address(target: Target, *, is_forwarded: bool) -> str | None:
    if is_forwarded:
        return "forwarded"
    return None if target.is_on_loopback else target.address


def _record(
    found: Findings, definitions: dict[str, dict[str, str]], machine: dict[str, Any], remote_address: str | None
) -> baseline.Run | None:
    if found.has_failures:
        click.echo("Requests failed, so this run is neither saved nor compared.", err=True)
        return None
    workloads = {
        each.workload.name: baseline.rounds_of(
            each.workload, definitions[each.workload.name], each.results[0], each.readings
        )
        for each in found.comparisons
    }
    (facts,) = found.facts.values()
    return baseline.describe_run(machine, remote_address, facts, workloads)


def _as_markdown(found: Findings, machine: dict[str, Any], slo: Slo) -> str:
    text = render(machine, found.facts, slo, found.comparisons) + sweep.render(found.sweeps)
    text += neighbour.render(found.neighbour) + beside.render(found.beside)
    return text + turns.render(found.turns) + backfill.render(found.backfill) + hostile.render(found.hostile)


def _as_json(found: Findings) -> dict[str, Any]:
    return {
        "targets": found.facts,
        "workloads": [msgspec.to_builtins(each, enc_hook=str) | {"ratio": each.ratio} for each in found.comparisons],
        "sweeps": [msgspec.to_builtins(each) | {"best_rate": each.best_rate} for each in found.sweeps],
        "neighbour": found.neighbour,
        "beside": found.beside,
        "turns": found.turns,
        "backfill": found.backfill,
        "hostile": found.hostile,
    }


def _known_workloads(options: dict[str, Any]) -> dict[str, Workload]:
    """The workloads by name, with the command line's overrides, which are removed from `options`."""
    overridable = ("rate", "clients", "requests", "input_tokens", "output_tokens")
    overrides = {name: value for name in overridable if (value := options.pop(name))}
    known = WORKLOADS | MULTI_TENANT
    if replay := pop_replay(options):
        known[TRACE] = Workload(TRACE, 1, len(replay.output_lengths), input_tokens=32, output_tokens=8, replay=replay)
    return {name: replace(workload, **overrides) for name, workload in known.items()}


def _read_mix(mix: str, known: dict[str, Workload]) -> list[Workload]:
    workloads = []
    allowed = [name for name in known if name not in MULTI_TENANT]
    for item in mix.split(","):
        name, _, rate = item.strip().partition("@")
        if name == TRACE and name not in known:
            raise click.UsageError("--mix trace needs --trace")
        if name not in allowed:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(allowed)}", param_hint="--mix")
        workloads.append(replace(known[name], rate=POSITIVE(rate)) if rate else known[name])
    return workloads


def _name_targets(
    targets: Sequence[str], keys: Sequence[str], other_keys: Sequence[str], admin_keys: Sequence[str]
) -> list[tuple[str, str, str | None, list[str], str | None]]:
    """(name, URL or command, key, other tenants' keys, admin key) for each target."""
    sources = {}
    for number, target in enumerate(targets, 1):
        name, _, source = target.partition("=")
        if not source or any(character in name for character in " /:"):
            name = f"target{number}"
            source = target
        if name in sources:
            raise click.UsageError(f"two targets are named {name}")
        sources[name] = source

    def keys_of(target: str, given: Sequence[str]) -> list[str]:
        own = [key.removeprefix(f"{target}=") for key in given if key.startswith(f"{target}=")]
        return own or [key for key in given if key.partition("=")[0] not in sources]

    def key_of(target: str, given: Sequence[str]) -> str | None:
        return next(iter(keys_of(target, given)), None)

    return [
        (name, source, key_of(name, keys), keys_of(name, other_keys), key_of(name, admin_keys))
        for name, source in sources.items()
    ]
