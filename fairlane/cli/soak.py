"""`fairlane soak`."""

import signal
import sys

import aiohttp
import click
import uvloop

from fairlane.bench.soak.run import run_soak
from fairlane.bench.targets import open_target


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True})
@click.argument("target")
@click.option(
    "--minutes", type=click.FloatRange(0, 1e6, min_open=True), default=30.0, help="Minutes for which to send requests."
)
@click.option("--clients", type=click.IntRange(min=1), default=8, help="Concurrent clients.")
@click.option(
    "--kills",
    type=click.IntRange(min=0),
    default=5,
    help="Times to kill and restart the server, if TARGET is a command.",
)
@click.option(
    "--admin-key",
    envvar="FAIRLANE_ADMIN_KEY",
    show_envvar=True,
    help="The admin key, if TARGET is a URL. It is used to create tenants.",
)
@click.option("--seed", default="0", help="Seed for the clients' random choices.")
def soak(target: str, minutes: float, clients: int, kills: int, admin_key: str | None, seed: str) -> None:
    """Check a test server for leaks and billing errors under long, hostile load.

    TARGET is an otherwise idle Fairlane server: its URL, or its command with {port} where the port goes. Give it a
    --kv-cache-memory that fills in the first minutes. The exit status is 1 if a check fails.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also stops a server started here
    with open_target("the target", target, None, (), admin_key) as opened:
        if not opened.admin_key:
            raise click.UsageError("a URL needs --admin-key")
        try:
            results = uvloop.run(run_soak(opened, 60 * minutes, clients, kills if opened.process else 0, seed))
        except* aiohttp.ClientError as errors:
            raise click.ClickException(f"the server stopped answering: {errors.exceptions[0]}") from None
    for passed, text in results:
        click.echo(f"{'ok' if passed else 'FAIL':<4}  {text}")
    sys.exit(0 if all(passed for passed, _ in results) else 1)
