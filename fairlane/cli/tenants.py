"""`fairlane tenants`."""

from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.catalogue_notes import note_unknown_models
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import account_options, body_of, field_option, together
from fairlane.cli.terminal import echo_json, echo_json_lines

_BATCHES_PER_PAGE = 100

_tenant_options = together(
    click.argument("tenant"),
    field_option(
        "plan",
        values.text("ID"),
        "Plan from which the tenant takes each setting that it has not set itself; none takes it off its plan.",
    ),
    account_options(of_plan=False),
)


@click.group()
def tenants() -> None:
    """Create, change and delete tenants on a running server. Set FAIRLANE_ADMIN_KEY first."""


@tenants.command("list")
@click.option("--search", metavar="TEXT", help="List only tenants whose id or name has this text, in any case.")
@click.option("--plan", metavar="ID", help="List only tenants on this plan.")
@click.option(
    "--refused", is_flag=True, help="List only tenants whose latest request was refused, in the last 10 minutes."
)
@click.option("--used", is_flag=True, help="Add each tenant's present use of its limits, and its balance.")
@click.option("--deleted", is_flag=True, help="List deleted tenants too.")
@with_admin
def list_all(admin: AdminClient, **filters: str | bool | None) -> None:
    """List the tenants."""
    admin.show("GET", "tenants", query=filters)


@tenants.command()
@click.argument("tenant")
@with_admin
def show(admin: AdminClient, tenant: str) -> None:
    """Show one tenant, with its present use of its limits, and its balance."""
    admin.show("GET", "tenants", tenant, query={"used": True})


@tenants.command()
@click.argument("tenant")
@with_admin
def prices(admin: AdminClient, tenant: str) -> None:
    """Show the prices per million tokens that are in force for a tenant, before its discount, and their source."""
    admin.show("GET", "tenants", tenant, "prices")


@tenants.command()
@_tenant_options
@with_admin
def create(admin: AdminClient, tenant: str, **options: Any) -> None:
    """Create a tenant. A limit that is not given is the plan's, or else the server's default."""
    admin.show("POST", "tenants", body={"id": tenant} | body_of(options))
    note_unknown_models(admin, body_of(options))


@tenants.command()
@_tenant_options
@with_admin
def update(admin: AdminClient, tenant: str, **options: Any) -> None:
    """Change a tenant, with immediate effect."""
    admin.show("PATCH", "tenants", tenant, body=body_of(options))
    note_unknown_models(admin, body_of(options))


@tenants.command()
@click.argument("tenant")
@click.confirmation_option(
    prompt="The tenant's keys will stop working, and its id can never be reused. Delete it?",
    help="Delete without asking for confirmation.",
)
@with_admin
def delete(admin: AdminClient, tenant: str) -> None:
    """Delete a tenant. Its usage records are kept."""
    admin.show("DELETE", "tenants", tenant)


@tenants.command()
@click.argument("tenant")
@with_admin
def prefixes(admin: AdminClient, tenant: str) -> None:
    """Show the token at which a tenant's recent prompts diverge, and so stop hitting the prefix cache."""
    admin.show("GET", "tenants", tenant, "prefixes")


@tenants.command()
@click.argument("tenant", required=False)
@click.option("--cancel", metavar="BATCH_ID", help="Cancel this batch job of TENANT instead of listing.")
@with_admin
def batches(admin: AdminClient, tenant: str | None, cancel: str | None) -> None:
    """List TENANT's last 100 batch jobs, or the unfinished ones of all tenants."""
    query = {"limit": _BATCHES_PER_PAGE}
    if tenant is None:
        if cancel:
            raise click.UsageError("--cancel needs TENANT")
        pages = admin.pages("batches", query, cursor_field="last_id")
        echo_json({"object": "list", "data": [batch for page in pages for batch in page["data"]]})
    elif cancel:
        admin.show("POST", "tenants", tenant, "batches", cancel, "cancel")
    else:
        admin.show("GET", "tenants", tenant, "batches", query=query)


@tenants.command()
@click.option("--after", metavar="CURSOR", help="Print only the entries after the one with this cursor.")
@with_admin
def audit(admin: AdminClient, after: str | None) -> None:
    """Print the audit log of who changed what, as JSON lines."""
    for page in admin.pages("audit", {"after": after}):
        echo_json_lines(page["data"])
