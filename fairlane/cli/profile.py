"""`fairlane profile`."""

import os
from pathlib import Path

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin
from fairlane.engine_api import MAX_PROFILE_S
from fairlane.numbers import parse_number


@click.command()
@click.option(
    "--seconds",
    type=values.Value("SECONDS", lambda text: float(parse_number(text, MAX_PROFILE_S))),
    default="5",
    help=f"Seconds to record, up to {MAX_PROFILE_S}. Default: 5.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    default="fairlane-profile.json",
    help="File for the trace, which is replaced if it exists. Default: fairlane-profile.json.",
)
@with_admin
def profile(admin: AdminClient, seconds: float, output: Path) -> None:
    """Save a Perfetto trace of a running server's steps and kernels. Set FAIRLANE_ADMIN_KEY first."""
    if not (output.exists() or (output.parent.is_dir() and os.access(output.parent, os.W_OK))):
        raise click.ClickException(f"{output.parent} is not a folder that can be written; choose another -o")
    trace = admin.post_for_file("profile", body={"seconds": seconds})
    try:
        output.write_bytes(trace)
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from error
    steps = trace.count(b'"cat":"step"')
    click.echo(f"Wrote {output}, with {steps:,} steps. Open it in Perfetto, at https://ui.perfetto.dev", err=True)
    if not steps:
        click.echo("The server had no work. Take a profile while it serves requests.", err=True)
