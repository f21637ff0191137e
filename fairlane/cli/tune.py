"""`fairlane tune`."""

import shlex
import signal
import sys
from pathlib import Path

import click

from fairlane.cli import values
from fairlane.cli.options import with_settings
from fairlane.cli.terminal import printable
from fairlane.config import Settings
from fairlane.engine.machine import require_room_to_start
from fairlane.errors import StartupError
from fairlane.tuning.settings_file import ENGINE_SETTINGS


def _parse_price(text: str) -> float:
    if not 0 <= (price := float(values.parse_amount(text))) <= 10**12:
        raise ValueError(f"{text.strip()} is not from 0 to {10**12:,}")
    return price


@click.command(
    epilog="The flags from --config on are `fairlane serve`'s, and say what to start from. Only --max-num-seqs and "
    "--max-num-batched-tokens are ever changed. It exits with 1 if no setting meets the SLO."
)
@click.argument("model", required=False)
@click.option(
    "--traffic",
    metavar="chat|prefix|long|FILE",
    required=True,
    help="One of the load test's shapes, or a file: an exported ledger, an Azure trace or a Mooncake trace.",
)
@click.option(
    "--ttft-ms",
    type=values.positive("MS", 86_400_000),
    required=True,
    help="Time to the first token that 99% of requests must meet, in milliseconds.",
)
@click.option(
    "--tpot-ms",
    type=values.positive("MS", 86_400_000),
    required=True,
    help="Mean time between a request's tokens that 99% of requests must meet, in milliseconds.",
)
@click.option(
    "-o",
    "--output",
    metavar="FOLDER",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="Folder for settings.toml, report.html and report.json.",
)
@click.option(
    "--price-per-hour",
    type=values.Value("AMOUNT", _parse_price),
    help="Price of one replica's machine for an hour, in --currency. Default: costs are in machine hours.",
)
@click.option(
    "--busy-hours",
    type=values.whole("N", 1, 24),
    default=8,
    help="Hours a day for which a replica is taken to be full, if the traffic covers less than a day. Default: 8.",
)
@click.option(
    "--tenants", type=values.whole("N", 1, 1000), help="Tenants that send a shape's or a trace's requests. Default: 1."
)
@click.option(
    "--size-scale",
    type=values.positive("FACTOR", 100),
    default=1,
    help="Factor for every prompt's and reply's length. Default: 1.",
)
@click.option(
    "--trade-isolation",
    is_flag=True,
    help="Also consider settings under which one tenant's flood slows a quiet tenant more than it does now.",
)
@click.option(
    "--candidates",
    type=values.whole("N", 1, 10),
    default=2,
    help="How many of the search's best to check on a real server, beside the defaults. Default: 2.",
)
@click.option(
    "--trial-seconds",
    type=values.positive("SECONDS", 3600),
    default=25,
    help="Seconds of work in each trial on the real server. Longer trials are less noisy. Default: 25.",
)
@click.option(
    "--max-minutes",
    type=values.positive("MINUTES", 1440),
    default=10,
    help="Minutes after which only the trials that a result needs are begun. Default: 10.",
)
@with_settings(*ENGINE_SETTINGS, "currency")
def tune(
    settings: Settings,
    traffic: str,
    ttft_ms: float,
    tpot_ms: float,
    output: Path,
    tenants: int | None,
    size_scale: float,
    candidates: int,
    trial_seconds: float,
    max_minutes: float,
    trade_isolation: bool,
    price_per_hour: float | None,
    busy_hours: int,
) -> None:
    """Find the settings with which MODEL serves the most requests within an SLO, on this machine.

    It searches in simulation, and checks the best settings on servers of its own, which have a temporary store. It
    needs the machine to itself, and never changes a running server.
    """
    if settings.pipeline_parallel_size > 1:
        raise StartupError("the tuner does not simulate pipeline stages; tune without --pipeline-parallel-size")
    from fairlane.bench.metrics import Slo  # numpy and aiohttp take long to import, for any other command
    from fairlane.tuning import output as results
    from fairlane.tuning import report, tuner
    from fairlane.tuning.findings import Job
    from fairlane.tuning.traffic import read_traffic

    job = Job(
        settings=settings,
        slo=Slo(ttft_ms, tpot_ms),
        traffic=read_traffic(traffic, settings.model_name, tenants),
        size_scale=size_scale,
        candidates=candidates,
        trial_s=trial_seconds,
        time_limit_s=60 * max_minutes,
        trades_isolation=trade_isolation,
        price_per_hour=price_per_hour,
        busy_hours=busy_hours,
    )
    require_room_to_start()
    results.require_usable(output, click.get_current_context().params["config"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server and its folder are removed
    findings = tuner.tune(job, lambda line: click.echo(printable(line), err=True))
    results.write(output, findings)
    for line in [*report.summary(findings), *report.notes(findings), f"The report is {output / 'report.html'}."]:
        click.echo(printable(line))
    if not findings.chosen:
        if (output / results.SETTINGS).exists():
            click.echo(f"The {results.SETTINGS} there is an earlier run's, and has not been changed.")
        sys.exit(1)
    click.echo(
        printable("Serve with: " + shlex.join(["fairlane", "serve", "--config", str(output / results.SETTINGS)]))
    )
