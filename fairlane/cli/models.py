"""`fairlane models`."""

import time
from typing import Any

import click

from fairlane.cli.catalogue_notes import note_aliases_of, note_unpriced
from fairlane.cli.client import AdminClient, SlashedName, with_admin
from fairlane.cli.fields import together
from fairlane.cli.terminal import echo_json, printable
from fairlane.config import flag, help_text, placeholder
from fairlane.config.models import MODEL_FIELDS

_POLL_S = 0.25

# Values stay text, so that the server checks them as it does its own flags.
_setting_options = together(
    *(
        click.option(flag(name), metavar=placeholder(name), help=help_text(name))
        for name in MODEL_FIELDS
        if name not in ("name", "model", "chat_template")
    )
)
_no_wait_option = click.option("--no-wait", is_flag=True, help="Return as soon as the server has the order.")


@click.group()
def models() -> None:
    """Load and unload models on a running server. Set FAIRLANE_ADMIN_KEY first."""


@models.command("list")
@with_admin
def list_all(admin: AdminClient) -> None:
    """List the models, each with its status, memory and open requests on the replica that answers."""
    admin.show("GET", "models")


@models.command()
@click.argument("model")
@click.option("--name", metavar="NAME", help="Name that clients use for the model. Default: MODEL.")
@_setting_options
@_no_wait_option
@with_admin
def load(admin: AdminClient, no_wait: bool, **settings: str | None) -> None:
    """Load MODEL, a hub name or a folder on the server, on every replica, and wait until it is ready.

    If --load-format or a setting listed after it is left out, the server's own applies.
    """
    entry = admin.request("POST", "models", body={name: text for name, text in settings.items() if text is not None})
    name = entry["name"]
    note_unpriced(admin, [name])
    if not no_wait:
        entry = _wait_while(admin, name, "loading")
        if not entry or entry["status"] != "ready":
            cause = (entry and entry["error"]) or "it has been unloaded meanwhile"
            raise click.ClickException(printable(f"{name} was not loaded: {cause}"))
    echo_json(entry)


@models.command()
@click.argument("name")
@_no_wait_option
@with_admin
def unload(admin: AdminClient, name: str, no_wait: bool) -> None:
    """Unload a model on every replica, and wait until it has gone. Its open requests finish first.

    It also clears a failed load.
    """
    entry = admin.request("DELETE", "models", SlashedName(name))
    note_aliases_of(admin, name)
    if not no_wait:
        entry = _wait_while(admin, name, "draining") or {"name": name, "status": "unloaded"}
    echo_json(entry)


def _wait_while(admin: AdminClient, name: str, status: str) -> dict[str, Any] | None:
    """The model's entry once it has another status, or None once it has gone."""
    while True:
        entry = next((each for each in admin.request("GET", "models")["data"] if each["name"] == name), None)
        if not entry or entry["status"] != status:
            return entry
        time.sleep(_POLL_S)
