"""`fairlane soak`."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import click
import uvloop

from fairlane.bench.report import describe_machine
from fairlane.bench.soak import report
from fairlane.bench.soak.accounts import LIMITS
from fairlane.bench.soak.run import Plan, describe_failure, run_soak
from fairlane.bench.targets import open_target
from fairlane.cli import values
from fairlane.cli.bench_options import REPORT, check_outputs, flood_option, pop_replay, trace_options, write_output


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("target")
@click.option(
    "--minutes", type=values.positive("MINUTES", 1e6), default=30.0, help="Minutes for which to send requests."
)
@click.option(
    "--clients",
    type=values.whole("N", len(LIMITS), 10_000),
    default=8,
    help="Concurrent clients, shared among four tenants.",
)
@click.option(
    "--kills",
    type=values.whole("N", 0, 10_000),
    default=5,
    help="Times to kill and restart the server, if TARGET is a command.",
)
@flood_option("to run beside the clients")
@trace_options
@click.option(
    "--shapes",
    metavar="MODEL",
    help="The folder or hub name whose config.json gives the adapters' shapes. Default: the served model's name.",
)
@click.option(
    "--admin-key",
    envvar="FAIRLANE_ADMIN_KEY",
    show_envvar=True,
    help="An owner's admin key, if TARGET is a URL. It is used to create tenants, an alias and a webhook.",
)
@click.option("--seed", default="0", help="Seed for the clients' random choices.")
@click.option(
    "--html",
    "html_file",
    type=REPORT,
    help="Also write the checks, and memory and latency by the minute, to this file.",
)
def soak(
    target: str,
    minutes: float,
    kills: int,
    floods: Sequence[str],
    admin_key: str | None,
    html_file: Path | None,
    **options: Any,
) -> None:
    """Check a test server for leaks and billing errors under long, hostile load.

    TARGET is an otherwise idle Fairlane server: its URL, or its command with {port} where the port goes. Give it a
    --kv-cache-memory that fills in the first minutes. The exit status is 1 if a check fails.
    """
    check_outputs({"--html": html_file}, inputs={"--trace": options["trace"]})
    if (replay := pop_replay(options)) and not replay.lap_s:
        raise click.BadParameter("all its requests have the same time, so it has no pace to keep", param_hint="--trace")
    machine = describe_machine()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops a server started here
    with open_target("the target", target, None, (), admin_key) as opened:
        if not opened.admin_key:
            raise click.UsageError("a URL needs --admin-key")
        plan = Plan(60 * minutes, kills=kills if opened.process else 0, floods=floods, replay=replay, **options)
        try:
            outcome = uvloop.run(run_soak(opened, plan))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise click.ClickException(describe_failure(opened, error)) from None
    for verdict, text in report.verdicts(outcome):
        click.echo(f"{verdict:<4}  {text}")
    if html_file:
        write_output(html_file, report.page(outcome, machine).encode())
    sys.exit(0 if all(passed for passed, _ in outcome.checks) else 1)
