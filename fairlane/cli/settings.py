"""`fairlane settings`."""

from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import body_of, field_option
from fairlane.engine_api import StepSettings

_model_option = click.option(
    "--model", metavar="NAME", help="The one model to change. Default: every model that generates text."
)


@click.group()
def settings() -> None:
    """Change a running server's sequences and tokens per step. Set FAIRLANE_ADMIN_KEY first."""


@settings.command()
@with_admin
def show(admin: AdminClient) -> None:
    """Show each model's values on the replica that answers: now, at the start, and the most that they can be."""
    admin.show("GET", "settings")


@settings.command("set")
@field_option("max_num_seqs", values.WHOLE, "Sequences in one engine step; none is the value from the start.")
@field_option("max_num_batched_tokens", values.WHOLE, "Tokens in one engine step; none is the value from the start.")
@_model_option
@with_admin
def change(admin: AdminClient, model: str | None, **options: Any) -> None:
    """Change them on every replica with the same --role. They last, through restarts too, until they are reset."""
    if not (body := body_of(options)):
        raise click.UsageError("give --max-num-seqs, --max-num-batched-tokens, or both")
    admin.show("PATCH", "settings", body=body | {"model": model})


@settings.command()
@_model_option
@with_admin
def reset(admin: AdminClient, model: str | None) -> None:
    """Put both back as each replica was started."""
    admin.show("PATCH", "settings", body=dict.fromkeys(StepSettings.__struct_fields__) | {"model": model})
