"""`fairlane keys`."""

import asyncio
import time
from collections.abc import Callable

import click

from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.options import Command, with_settings
from fairlane.config import Settings
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.store_factory import open_store


def _expiry_option(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--expires-in-days",
        "days",
        metavar="DAYS",
        type=click.IntRange(1, 36_500),
        help=f"Days until the new key expires. Default: {default}.",
    )


def _expires_at(days: int | None) -> int | None:
    return days and int(time.time()) + days * 86_400


@click.group()
def keys() -> None:
    """Create, rotate and revoke API keys on a running server. Set FAIRLANE_ADMIN_KEY first."""


@keys.command("list")
@click.argument("tenant")
@with_admin
def list_all(admin: AdminClient, tenant: str) -> None:
    """List a tenant's keys, without their secrets."""
    admin.show("GET", "tenants", tenant, "keys")


@keys.command()
@click.argument("tenant")
@click.option("--name", metavar="NAME", help="Label for the key, shown when keys are listed.")
@_expiry_option("never")
@with_admin
def create(admin: AdminClient, tenant: str, name: str | None, days: int | None) -> None:
    """Create an API key for TENANT. Its secret is shown only once."""
    admin.show("POST", "tenants", tenant, "keys", body={"name": name, "expires_at": _expires_at(days)})


@keys.command()
@click.argument("tenant")
@click.argument("key_id")
@with_admin
def revoke(admin: AdminClient, tenant: str, key_id: str) -> None:
    """Revoke an API key, with immediate effect."""
    admin.show("DELETE", "tenants", tenant, "keys", key_id)


@keys.command()
@click.argument("tenant")
@click.argument("key_id")
@click.option(
    "--grace-seconds",
    metavar="SECONDS",
    type=int,
    default=0,
    help="Seconds for which the old key keeps working. Default: 0.",
)
@_expiry_option("when the old key would have")
@with_admin
def rotate(admin: AdminClient, tenant: str, key_id: str, grace_seconds: int, days: int | None) -> None:
    """Replace an API key with a new one."""
    body = {"grace_seconds": grace_seconds, "expires_at": _expires_at(days)}
    admin.show("POST", "tenants", tenant, "keys", key_id, "rotate", body=body)


@keys.command()
@with_admin
def rotate_admin(admin: AdminClient) -> None:
    """Replace the admin key."""
    admin.show("POST", "key", "rotate", body={})


@keys.command()
@with_settings("data_dir", "redis_url", "redis_accept_data_loss")
def reset_admin(settings: Settings) -> None:
    """Replace a lost admin key, by writing to the database or Redis. The server may be running."""
    try:
        click.echo(asyncio.run(_reset_admin(settings)))
    except StoreUnavailable as error:
        raise click.ClickException(f"cannot write to the store: {error}") from error
    click.echo("A server that was started with FAIRLANE_ADMIN_KEY set keeps using that key.", err=True)


async def _reset_admin(settings: Settings) -> str:
    store = open_store(settings, beside_server=True)
    admin_keys = AdminKeys(store.directory)
    try:
        while not (secret := await admin_keys.replace_root(await admin_keys.root_hash(), "admin_key.reset")):
            pass
        return secret
    finally:
        await store.aclose()
