"""`fairlane credits` and `fairlane corrections`."""

from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import body_of, together
from fairlane.cli.terminal import echo_json

_NEGATIVE_ARGUMENTS = {"ignore_unknown_options": True}  # or -5 would be taken for an option

_entry_options = together(
    click.argument("tenant"),
    click.argument("amount", type=values.AMOUNT),
    click.option(
        "--id",
        metavar="ID",
        required=True,
        help="Your own id for this entry, such as a payment's. Repeating the command with it adds nothing more.",
    ),
)


@click.group("credits")
def credit_commands() -> None:
    """Add to prepaid tenants' balances, and list what was added. Set FAIRLANE_ADMIN_KEY first."""


@credit_commands.command("add", context_settings=_NEGATIVE_ARGUMENTS)
@_entry_options
@click.option("--reason", metavar="TEXT", help="Note to keep with the credit. The tenant can read it.")
@with_admin
def add_credit(admin: AdminClient, tenant: str, **fields: Any) -> None:
    """Add AMOUNT, in the server's currency, to a tenant's balance. A negative amount takes credit back."""
    echo_json(credit := admin.request("POST", "tenants", tenant, "credits", body=body_of(fields)))
    if not credit["prepaid"]:
        click.echo(
            f"The tenant spends no balance until you run `fairlane tenants update {tenant} --prepaid`.", err=True
        )


@credit_commands.command("list")
@click.argument("tenant")
@with_admin
def list_credits(admin: AdminClient, tenant: str) -> None:
    """Show a tenant's balance and credits."""
    admin.show("GET", "tenants", tenant, "credits")


@click.group()
def corrections() -> None:
    """Correct tenants' bills with new, audited records. Set FAIRLANE_ADMIN_KEY first."""


@corrections.command("add", context_settings=_NEGATIVE_ARGUMENTS)
@_entry_options
@click.option("--reason", metavar="TEXT", required=True, help="Why the bill is corrected. The invoice shows it.")
@click.option("--request-id", metavar="ID", help="Id of the billed request that the correction is for.")
@with_admin
def add_correction(admin: AdminClient, tenant: str, **fields: Any) -> None:
    """Add AMOUNT, in the server's currency, to a tenant's present bill. A negative amount is a refund."""
    admin.show("POST", "tenants", tenant, "corrections", body=body_of(fields))


@corrections.command("list")
@click.argument("tenant")
@with_admin
def list_corrections(admin: AdminClient, tenant: str) -> None:
    """List the corrections to a tenant's bills."""
    admin.show("GET", "tenants", tenant, "corrections")
