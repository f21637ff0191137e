"""`fairlane aliases`."""

from decimal import Decimal
from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.catalogue_notes import note_unpriced
from fairlane.cli.client import AdminClient, SlashedName, with_admin
from fairlane.numbers import parse_whole


def _parse_target(text: str) -> dict[str, Any]:
    """The last = divides it, so a model whose name has one is given with its weight."""
    model, equals, rest = text.rpartition("=")
    if not equals:
        return {"model": text}
    weight, at, lengths = rest.partition("@")
    target = {"model": model.strip(), "weight": float(values.parse_amount(weight.strip().removesuffix("%")))}
    if not at:
        return target
    least, dash, most = lengths.partition("-")
    if not dash:
        raise ValueError(f"{lengths!r} is not a range of prompt tokens, such as 0-2000 or 2001-")
    bounds = {"min_prompt_tokens": least, "max_prompt_tokens": most}
    return target | {name: parse_whole(bound) for name, bound in bounds.items() if bound.strip()}


def _parse_share(text: str) -> float:
    number, percent, rest = text.strip().partition("%")
    share = Decimal(values.parse_amount(number + rest)) / (100 if percent else 1)
    if not 0 <= share <= 1:
        raise ValueError(f"{text!r} is not from 0 to 1, or from 0% to 100%")
    return float(share)


@click.group()
def aliases() -> None:
    """Point a name at models, for canaries and shadow traffic. Set FAIRLANE_ADMIN_KEY first."""


@aliases.command("list")
@with_admin
def list_all(admin: AdminClient) -> None:
    """List the aliases, each with its targets and its shadow report."""
    admin.show("GET", "aliases")


@aliases.command()
@click.argument("name")
@with_admin
def show(admin: AdminClient, name: str) -> None:
    """Show one alias. Its shadow report compares replies and latency, on the replica that answers."""
    admin.show("GET", "aliases", SlashedName(name))


@aliases.command("set")
@click.argument("name")
@click.argument("targets", metavar="TARGET...", nargs=-1, required=True, type=values.Value("TARGET", _parse_target))
@click.option("--shadow", metavar="MODEL", help="Model that runs copies of the requests, unbilled, on idle capacity.")
@click.option(
    "--shadow-share",
    type=values.Value("SHARE", _parse_share),
    help="Share of the requests that the shadow model repeats, such as 0.1 or 10%. Default: all of them.",
)
@with_admin
def set_alias(
    admin: AdminClient, name: str, targets: tuple[dict[str, Any], ...], shadow: str | None, shadow_share: float | None
) -> None:
    """Create an alias, or replace all of it.

    A TARGET is MODEL, MODEL=WEIGHT, or MODEL=WEIGHT@MIN-MAX to take only prompts of MIN to MAX tokens.

    \b
      fairlane aliases set chat small=95 large=5
      fairlane aliases set chat small=1@0-2000 large=1@2001-
    """
    body: dict[str, Any] = {"targets": targets}
    if shadow is not None:
        body["shadow"] = {"model": shadow, "share": 1 if shadow_share is None else shadow_share}
    elif shadow_share is not None:
        raise click.UsageError("--shadow-share needs --shadow")
    admin.show("PUT", "aliases", SlashedName(name), body=body)
    note_unpriced(admin, (target["model"] for target in targets), alias=name)


@aliases.command()
@click.argument("name")
@with_admin
def delete(admin: AdminClient, name: str) -> None:
    """Delete an alias. Its models stay loaded."""
    admin.show("DELETE", "aliases", SlashedName(name))
