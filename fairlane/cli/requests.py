"""`fairlane requests`."""

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin


@click.group()
def requests() -> None:
    """Look up billed requests on a running server. Set FAIRLANE_ADMIN_KEY first."""


@requests.command()
@click.argument("request_id")
@with_admin
def show(admin: AdminClient, request_id: str) -> None:
    """Show one request's cost, times and retries. REQUEST_ID is its reply's x-request-id, or its completion's id."""
    admin.show("GET", "requests", request_id)


@requests.command("list")
@click.argument("tenant")
@click.option("--limit", type=values.WHOLE, default="20", help="Number of requests to list, up to 1,000. Default: 20.")
@with_admin
def list_latest(admin: AdminClient, tenant: str, limit: int) -> None:
    """List a tenant's latest requests, newest first."""
    admin.show("GET", "ledger", query={"tenant": tenant, "order": "desc", "limit": limit})
