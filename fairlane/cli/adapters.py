"""`fairlane adapters`."""

import click

from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.terminal import echo_json_lines


@click.group()
def adapters() -> None:
    """See and delete the LoRA adapters that tenants have uploaded. Set FAIRLANE_ADMIN_KEY first."""


@adapters.command("list")
@click.argument("tenant")
@with_admin
def list_all(admin: AdminClient, tenant: str) -> None:
    """List a tenant's adapters by name, one on each line."""
    after = None
    while True:
        page = admin.request("GET", "tenants", tenant, "adapters", query={"after": after})
        echo_json_lines(page["data"])
        if not page["has_more"]:
            return
        after = page["last_id"]


@adapters.command()
@click.argument("tenant")
@click.argument("name")
@with_admin
def delete(admin: AdminClient, tenant: str, name: str) -> None:
    """Delete a tenant's adapter. Requests that are using it finish."""
    admin.show("DELETE", "tenants", tenant, "adapters", name)
