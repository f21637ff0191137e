"""`fairlane bench`: warms each target up, then runs each workload on them in alternating rounds."""

import math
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

from fairlane.bench import html_page, plots, sweep
from fairlane.bench.floods.kinds import FLOODS
from fairlane.bench.metrics import Slo
from fairlane.bench.report import describe_machine, render
from fairlane.bench.rounds import MULTI_TENANT, Options, run_all
from fairlane.bench.scenarios import backfill, beside, hostile, neighbour, turns
from fairlane.bench.targets import open_target
from fairlane.bench.traces import Replay, read_trace
from fairlane.bench.workloads import WORKLOADS, Workload

TRACE = "trace"

_COUNT = click.IntRange(min=1)
_REPORT = click.Path(dir_okay=False, writable=True, path_type=Path)


class _Positive(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("NaN is not allowed", param, ctx)
        return number


_POSITIVE = _Positive(0, 1e9, min_open=True)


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
@click.option(
    "--trace",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Replay this Azure (CSV) or Mooncake (JSON lines) request trace.",
)
@click.option("--speed", type=_POSITIVE, default=1.0, help="Replay the trace this many times as fast.")
@click.option(
    "--size-scale", type=_POSITIVE, default=1.0, help="Multiply the trace's prompt and reply lengths by this."
)
@click.option(
    "--context-tokens",
    type=click.IntRange(min=2),
    default=8000,
    help="Truncate the trace's requests to this many tokens.",
)
@click.option("--mix", metavar="WORKLOAD[@RATE],...", help="Run these workloads at once, each as a separate tenant.")
@click.option("--sweep", is_flag=True, help="Find the highest rate at which requests meet the SLO.")
@click.option(
    "--sweep-seconds", type=_POSITIVE, default=30.0, help="Minimum seconds for which --sweep sends each rate."
)
@click.option(
    "--attainment",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.9,
    help="The fraction of requests that must meet the SLO for --sweep to pass a rate.",
)
@click.option("--rounds", type=_COUNT, default=3, help="Rounds of each workload on each target.")
@click.option(
    "--rate", type=_POSITIVE, help="Send Poisson arrivals at this many requests a second, instead of a closed loop."
)
@click.option("--clients", type=_COUNT, help="Concurrent clients in a closed loop. Default: the workload's.")
@click.option("--requests", type=_COUNT, help="Requests per round. Default: the workload's.")
@click.option("--input-tokens", type=_COUNT, help="Prompt length in tokens. Default: the workload's.")
@click.option("--output-tokens", type=_COUNT, help="Reply length in tokens. Default: the workload's.")
@click.option(
    "--probe-seconds",
    type=_POSITIVE,
    default=3.0,
    help="Seconds between the quiet tenant's requests in the neighbour workload.",
)
@click.option(
    "--flood",
    "floods",
    type=click.Choice(list(FLOODS)),
    multiple=True,
    default=list(FLOODS),
    show_default="all",
    help="A kind of flood for the hostile workload; repeat the flag for several.",
)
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
@click.option("--slo-ttft-ms", type=_POSITIVE, default=2000.0, help="The SLO for time to first token, in milliseconds.")
@click.option(
    "--slo-tpot-ms", type=_POSITIVE, default=100.0, help="The SLO for time per output token, in milliseconds."
)
@click.option("--timeout", type=_POSITIVE, default=600.0, help="Seconds after which a request counts as failed.")
@click.option(
    "--seed", help="Seed for the prompts. A server that has seen the same seed may have them in its prefix cache."
)
@click.option("--json", "json_file", type=_REPORT, help="Also write the report to this file, as JSON.")
@click.option("--html", "html_file", type=_REPORT, help="Also write the report to this file, as HTML with plots.")
def bench(
    targets: Sequence[str],
    names: Sequence[str],
    keys: Sequence[str],
    other_keys: Sequence[str],
    admin_keys: Sequence[str],
    mix: str | None,
    json_file: Path | None,
    html_file: Path | None,
    **options: Any,
) -> None:
    """Measure the speed of OpenAI-compatible servers.

    A TARGET is a base URL, or a command that starts a server, with {port} where its port goes. The exit status is 1 if
    any request failed, except in a sweep.
    """
    for file, flag in ((json_file, "--json"), (html_file, "--html")):
        if file and not file.parent.is_dir():
            raise click.BadParameter(f"{file.parent} is not a folder", param_hint=flag)
    known = _known_workloads(options)
    mixed = _read_mix(mix, known) if mix else []
    if not mix:
        names = [*names, TRACE] if TRACE in known else names or ["chat"]
    workloads = [known[name] for name in names]
    if options["sweep"] and (mix or any(workload.name in MULTI_TENANT for workload in workloads)):
        raise click.UsageError("--sweep works only with single-tenant workloads, and not with --mix")
    slo = Slo(options.pop("slo_ttft_ms"), options.pop("slo_tpot_ms"))
    machine = describe_machine()
    options["seed"] = options["seed"] or secrets.token_hex(4)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops the servers started here
    with ExitStack() as running:
        named = _name_targets(targets, keys, other_keys, admin_keys)
        opened = [running.enter_context(open_target(*target)) for target in named]
        found = uvloop.run(run_all(opened, workloads, mixed, slo, Options(**options)))
    text = render(machine, found.facts, slo, found.comparisons) + sweep.render(found.sweeps)
    text += neighbour.render(found.neighbour) + beside.render(found.beside)
    text += turns.render(found.turns) + backfill.render(found.backfill) + hostile.render(found.hostile)
    click.echo(text)
    if json_file:
        report = {
            "machine": machine,
            "options": options,
            "slo": slo,
            "targets": found.facts,
            "workloads": [
                msgspec.to_builtins(each, enc_hook=str) | {"ratio": each.ratio} for each in found.comparisons
            ],
            "sweeps": [msgspec.to_builtins(each) | {"best_rate": each.best_rate} for each in found.sweeps],
            "neighbour": found.neighbour,
            "beside": found.beside,
            "turns": found.turns,
            "backfill": found.backfill,
            "hostile": found.hostile,
        }
        json_file.write_bytes(msgspec.json.format(msgspec.json.encode(report)))
    if html_file:
        html_file.write_text(html_page.page("Load test", text, plots.figures(found)), "utf-8")
    sys.exit(1 if found.has_failures else 0)


def _known_workloads(options: dict[str, Any]) -> dict[str, Workload]:
    """The workloads by name, with the command line's overrides, which are removed from `options`."""
    overridable = ("rate", "clients", "requests", "input_tokens", "output_tokens")
    overrides = {name: value for name in overridable if (value := options.pop(name))}
    known = WORKLOADS | MULTI_TENANT
    trace = options.pop("trace")
    scaling = {name: options.pop(name) for name in ("speed", "size_scale", "context_tokens")}
    if trace:
        replay = Replay(trace.name, read_trace(trace), **scaling)
        known[TRACE] = Workload(TRACE, 1, len(replay.output_lengths), input_tokens=32, output_tokens=8, replay=replay)
    elif (scaling["speed"], scaling["size_scale"]) != (1, 1):
        raise click.UsageError("--speed and --size-scale need --trace")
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
        workloads.append(replace(known[name], rate=_POSITIVE(rate)) if rate else known[name])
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
