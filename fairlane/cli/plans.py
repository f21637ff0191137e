"""`fairlane plans`."""

from typing import Any

import click

from fairlane.cli.catalogue_notes import note_unknown_models
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import account_options, body_of


@click.group()
def plans() -> None:
    """Manage plans: limits and prices that many tenants share. Set FAIRLANE_ADMIN_KEY first."""


@plans.command("list")
@with_admin
def list_all(admin: AdminClient) -> None:
    """List the plans."""
    admin.show("GET", "plans")


@plans.command()
@click.argument("plan")
@with_admin
def show(admin: AdminClient, plan: str) -> None:
    """Show one plan."""
    admin.show("GET", "plans", plan)


@plans.command()
@click.argument("plan")
@account_options(of_plan=True)
@with_admin
def create(admin: AdminClient, plan: str, **options: Any) -> None:
    """Create a plan. A tenant on it takes each of its settings, unless the tenant has its own."""
    admin.show("POST", "plans", body={"id": plan} | body_of(options))
    note_unknown_models(admin, body_of(options))


@plans.command()
@click.argument("plan")
@account_options(of_plan=True)
@with_admin
def update(admin: AdminClient, plan: str, **options: Any) -> None:
    """Change a plan, with immediate effect on every tenant that is on it."""
    admin.show("PATCH", "plans", plan, body=body_of(options))
    note_unknown_models(admin, body_of(options))


@plans.command()
@click.argument("plan")
@with_admin
def delete(admin: AdminClient, plan: str) -> None:
    """Delete a plan that no tenant is on."""
    admin.show("DELETE", "plans", plan)
