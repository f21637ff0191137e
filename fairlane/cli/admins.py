"""`fairlane admins`."""

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin
from fairlane.tenancy.admin_keys import ROLES


@click.group()
def admins() -> None:
    """Create and revoke admin keys with names and roles. Set FAIRLANE_ADMIN_KEY first."""


@admins.command("list")
@with_admin
def list_all(admin: AdminClient) -> None:
    """List the named admin keys, without their secrets."""
    admin.show("GET", "keys")


@admins.command()
@click.argument("name")
@click.option(
    "--role",
    type=values.one_of(ROLES),
    required=True,
    help="A viewer reads; an operator also changes tenants, keys, plans, prices and credits; "
    "an owner also manages admin keys and webhooks.",
)
@with_admin
def create(admin: AdminClient, name: str, role: str) -> None:
    """Create an admin key, whose changes the audit log shows under NAME. Its secret is shown only once."""
    admin.show("POST", "keys", body={"name": name, "role": role})


@admins.command()
@click.argument("key_id", metavar="ID")
@with_admin
def revoke(admin: AdminClient, key_id: str) -> None:
    """Revoke a named admin key, with immediate effect."""
    admin.show("DELETE", "keys", key_id)


@admins.command()
@with_admin
def whoami(admin: AdminClient) -> None:
    """Show the name and role of the key in FAIRLANE_ADMIN_KEY."""
    admin.show("GET", "key")
