"""`fairlane webhooks`."""

from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import body_of
from fairlane.tenancy.webhooks import EVENT_TYPES

_id_argument = click.argument("webhook_id", metavar="ID")


@click.group()
def webhooks() -> None:
    """Set the URLs that are told of limits and low balances. Set FAIRLANE_ADMIN_KEY first."""


@webhooks.command("list")
@with_admin
def list_all(admin: AdminClient) -> None:
    """List the webhooks, without their secrets."""
    admin.show("GET", "webhooks")


@webhooks.command()
@click.argument("receiver", metavar="URL")
@click.option(
    "--events",
    type=values.list_of(values.one_of(EVENT_TYPES)),
    help=f"Events to send, comma-separated: {', '.join(EVENT_TYPES)}. Default: all of them.",
)
@click.option(
    "--thresholds",
    type=values.list_of(values.percent(values.whole("PERCENT", 1, 99))),
    help="Percentages of a quota, 1 to 99 and comma-separated, at which limit.threshold is sent. Default: 80.",
)
@with_admin
def create(admin: AdminClient, receiver: str, **options: Any) -> None:
    """Send events to URL. The secret that signs them is shown only once."""
    admin.show("POST", "webhooks", body={"url": receiver} | body_of(options))


@webhooks.command()
@_id_argument
@with_admin
def delete(admin: AdminClient, webhook_id: str) -> None:
    """Delete a webhook, with the messages that it has not yet been sent."""
    admin.show("DELETE", "webhooks", webhook_id)


@webhooks.command("test")
@_id_argument
@with_admin
def send_test(admin: AdminClient, webhook_id: str) -> None:
    """Queue a webhook.test event. `fairlane webhooks messages` shows whether it arrived."""
    admin.show("POST", "webhooks", webhook_id, "test")


@webhooks.command()
@_id_argument
@with_admin
def messages(admin: AdminClient, webhook_id: str) -> None:
    """List a webhook's last 100 messages, and how their delivery went."""
    admin.show("GET", "webhooks", webhook_id, "messages", query={"limit": 100})
