"""`fairlane tenants`."""

import json
from typing import Any

import click

from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.options import Command
from fairlane.config import flag
from fairlane.engine_api import SERVICE_TIERS
from fairlane.tenancy.records import Limits


@click.group()
def tenants() -> None:
    """Create, change and delete tenants on a running server. Set FAIRLANE_ADMIN_KEY first."""


_LIMIT_HELP = {
    "requests_per_minute": "Requests per minute that the tenant may send",
    "tokens_per_minute": "Prompt plus output tokens per minute that the tenant may use",
    "max_concurrent": "Requests that the tenant may have open at once",
    "tokens_per_day": "Prompt plus output tokens per UTC day that the tenant may use",
    "spend_per_day": "Amount per UTC day that the tenant may spend",
    "spend_per_month": "Amount per month that the tenant may spend",
    "tokens_per_month": "Prompt plus output tokens per UTC month that the tenant may use",
}


def _tenant_options(command: Command) -> Command:
    options = [
        click.argument("tenant"),
        click.option(
            "--weight",
            metavar="NUMBER",
            type=float,
            help="The tenant's share of a busy server, relative to other tenants' weights. A new tenant has 1.",
        ),
        click.option(
            "--max-service-tier",
            type=click.Choice(SERVICE_TIERS),
            help="Highest service_tier that the tenant's requests may use.",
        ),
        *(
            click.option(flag(name), metavar="N|none", help=f"{_LIMIT_HELP[name]}; none is no limit.")
            for name in Limits.__struct_fields__
        ),
        click.option(
            "--cache-group",
            metavar="NAME|none",
            help="Share the prefix cache with the other tenants in this group; none keeps it private.",
        ),
        click.option(
            "--prices",
            metavar="JSON|none",
            help='The tenant\'s prices per million tokens, such as {"default": {"input": 0.1, "output": 0.4}}; '
            "none uses the server's.",
        ),
        click.option(
            "--suspend/--resume", "suspended", default=None, help="Refuse the tenant's requests, or accept them again."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _body(options: dict[str, Any]) -> dict[str, Any]:
    """The admin API's document for the options that were given."""
    body: dict[str, Any] = {}
    for name, value in options.items():
        if value is not None:
            fields = body.setdefault("limits", {}) if name in Limits.__struct_fields__ else body
            fields[name] = _parse(name, value)
    return body


def _parse(name: str, value: Any) -> Any:
    if value == "none":
        return None
    try:
        if name in Limits.__struct_fields__:
            return int(value)
        return json.loads(value, parse_float=str) if name == "prices" else value
    except ValueError as error:
        expected = "JSON" if name == "prices" else "a whole number"
        raise click.BadParameter(f"give {expected} or none", param_hint=flag(name)) from error


@tenants.command("list")
@with_admin
def list_all(admin: AdminClient) -> None:
    """List the tenants."""
    admin.show("GET", "tenants")


@tenants.command()
@click.argument("tenant")
@with_admin
def show(admin: AdminClient, tenant: str) -> None:
    """Show one tenant."""
    admin.show("GET", "tenants", tenant)


@tenants.command()
@_tenant_options
@with_admin
def create(admin: AdminClient, tenant: str, **options: Any) -> None:
    """Create a tenant. A limit that is not given is the server's default."""
    admin.show("POST", "tenants", body={"id": tenant} | _body(options))


@tenants.command()
@_tenant_options
@with_admin
def update(admin: AdminClient, tenant: str, **options: Any) -> None:
    """Change a tenant, with immediate effect."""
    admin.show("PATCH", "tenants", tenant, body=_body(options))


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
@click.argument("tenant")
@click.option("--cancel", metavar="BATCH_ID", help="Cancel this batch job instead of listing.")
@with_admin
def batches(admin: AdminClient, tenant: str, cancel: str | None) -> None:
    """List a tenant's last 100 batch jobs."""
    if cancel:
        admin.show("POST", "tenants", tenant, "batches", cancel, "cancel")
    else:
        admin.show("GET", "tenants", tenant, "batches", query={"limit": 100})


@tenants.command()
@click.option("--after", metavar="CURSOR", help="Print only the entries after the one with this cursor.")
@with_admin
def audit(admin: AdminClient, after: str | None) -> None:
    """Print the audit log of changes to tenants and keys, as JSON lines."""
    for entry in admin.paginate("audit", after=after):
        click.echo(json.dumps(entry))
