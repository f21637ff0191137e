"""`fairlane keys`."""

import asyncio
import time
from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.catalogue_notes import note_unknown_models
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import Options, body_of, field_option, limit_options, models_option, together
from fairlane.cli.options import with_settings
from fairlane.config import Settings
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.records import DEFAULT_SCOPES, KEY_SCOPES
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.store_factory import open_store

_DAYS = values.whole("DAYS", 1, 36_500)
_EXPIRY = values.Value(_DAYS.name, lambda text: int(time.time()) + _DAYS.parse(text) * 86_400)

_permission_options = together(
    field_option(
        "scopes",
        values.list_of(values.one_of(KEY_SCOPES)),
        f"What the key may do, comma-separated: {', '.join(KEY_SCOPES)}; "
        f"none is the default, {','.join(DEFAULT_SCOPES)}.",
    ),
    models_option("the key", "all that its tenant may"),
    limit_options("the key", "none or unlimited leaves only its tenant's limit"),
)


def _expiry_option(help_text: str, value: values.Value = _EXPIRY) -> Options:
    return click.option("--expires-in-days", "expires_at", type=value, help=help_text)


@click.group()
def keys() -> None:
    """Create, change, rotate and revoke API keys on a running server. Set FAIRLANE_ADMIN_KEY first."""


@keys.command("list")
@click.argument("tenant")
@click.option("--revoked", is_flag=True, help="List revoked keys too.")
@with_admin
def list_all(admin: AdminClient, tenant: str, revoked: bool) -> None:
    """List a tenant's keys, without their secrets."""
    admin.show("GET", "tenants", tenant, "keys", query={"revoked": revoked})


@keys.command()
@click.argument("tenant")
@click.option("--name", metavar="NAME", help="Label for the key, shown in lists and usage reports.")
@_expiry_option("Days until the new key expires. Default: never.")
@_permission_options
@with_admin
def create(admin: AdminClient, tenant: str, **options: Any) -> None:
    """Create an API key for TENANT. Its secret is shown only once."""
    admin.show("POST", "tenants", tenant, "keys", body=body_of(options))
    note_unknown_models(admin, body_of(options), of_key=True)


@keys.command()
@click.argument("tenant")
@click.argument("key_id")
@field_option("name", values.text("NAME"), "Label for the key, shown in lists and usage reports; none removes it.")
@_expiry_option("Days from now until the key expires; none is never.", _EXPIRY.or_none())
@_permission_options
@with_admin
def update(admin: AdminClient, tenant: str, key_id: str, **options: Any) -> None:
    """Change an API key, with immediate effect. Its secret stays the same."""
    admin.show("PATCH", "tenants", tenant, "keys", key_id, body=body_of(options))
    note_unknown_models(admin, body_of(options), of_key=True)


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
    type=values.WHOLE,
    help="Seconds for which the old key keeps working. Default: 0.",
)
@_expiry_option("Days until the new key expires. Default: when the old key would have.")
@with_admin
def rotate(admin: AdminClient, tenant: str, key_id: str, **options: Any) -> None:
    """Replace an API key with a new one."""
    admin.show("POST", "tenants", tenant, "keys", key_id, "rotate", body=body_of(options))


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
