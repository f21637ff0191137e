"""`fairlane prices`."""

from dataclasses import dataclass
from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.catalogue_notes import ServedNames
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.fields import body_of, together
from fairlane.cli.terminal import echo_json
from fairlane.engine_api import TIERS
from fairlane.prices import EVERY_MODEL

_PER_MILLION = "in the server's currency per million tokens"

_owner_options = together(
    click.option("--tenant", metavar="ID", help="Use this tenant's own prices instead of the server's."),
    click.option("--plan", metavar="ID", help="Use this plan's prices instead of the server's."),
)
_selector_options = together(
    click.option(
        "--model", metavar="NAME", default=EVERY_MODEL, help="Model that the price is for. Default: every model."
    ),
    click.option(
        "--tier",
        type=values.one_of(TIERS),
        default="default",
        help="Tier that the price is for. Default: default, whose price also applies to any tier without one.",
    ),
    _owner_options,
)


@dataclass
class _PriceList:
    """The server's prices, or those of one tenant or plan."""

    admin: AdminClient
    path: tuple[str, ...]
    document: dict[str, Any]

    @classmethod
    def read(cls, admin: AdminClient, tenant: str | None, plan: str | None) -> "_PriceList":
        path: tuple[str, ...] = ("prices",)
        if tenant is not None and plan is not None:
            raise click.UsageError("give either --tenant or --plan")
        if tenant is not None:
            path = ("tenants", tenant)
        if plan is not None:
            path = ("plans", plan)
        return cls(admin, path, admin.request("GET", *path))

    @property
    def _is_servers(self) -> bool:
        return self.path == ("prices",)

    def by_model(self) -> dict[str, Any]:
        if self._is_servers:
            return dict(self.document["prices"])
        table = {EVERY_MODEL: self.document["prices"]} | self.document["model_prices"]
        return {model: tiers for model, tiers in table.items() if tiers}

    def has(self, model: str, tier: str) -> bool:
        return tier in self.by_model().get(model, {})

    def change(self, model: str, tier: str, price: dict[str, str | None] | None) -> None:
        body: dict[str, Any]
        if self._is_servers:
            body = {"prices": {model: {tier: price}}}
        elif model == EVERY_MODEL and model not in self.document["model_prices"]:
            body = {"prices": {tier: price}}
        else:
            body = {"model_prices": {model: {tier: price}}}
        self.document = self.admin.request("PATCH", *self.path, body=body)

    def show(self) -> None:
        echo_json(self.document if self._is_servers else {"id": self.document["id"], "prices": self.by_model()})


@click.group()
def prices() -> None:
    """Show and change prices on a running server. Set FAIRLANE_ADMIN_KEY first."""


@prices.command()
@_owner_options
@with_admin
def show(admin: AdminClient, tenant: str | None, plan: str | None) -> None:
    """Show the prices per million tokens, by model and tier. The model * is every model."""
    _PriceList.read(admin, tenant, plan).show()


@prices.command("set")
@_selector_options
@click.option("--input", type=values.AMOUNT, help=f"Price of prompt tokens, {_PER_MILLION}.")
@click.option(
    "--output",
    type=values.AMOUNT,
    help=f"Price of output tokens, {_PER_MILLION}. A model that embeds or reranks needs none.",
)
@click.option(
    "--cached",
    type=values.AMOUNT.or_none(),
    help=f"Price of prompt tokens that hit the prefix cache, {_PER_MILLION}; none is the input price.",
)
@with_admin
def set_price(admin: AdminClient, model: str, tier: str, tenant: str | None, plan: str | None, **given: Any) -> None:
    """Set a price, for requests that begin from now on. What is not named stays as it is."""
    if not (price := body_of(given)):
        raise click.UsageError("give at least one of --input, --output and --cached")
    price_list = _PriceList.read(admin, tenant, plan)
    served = ServedNames.read(admin)
    has_no_output = served.has_no_output(model)
    if is_new := not price_list.has(model, tier):
        if has_no_output:
            price.setdefault("output", "0")
        if not {"input", "output"} <= price.keys():
            needed = "--input" if has_no_output else "both --input and --output"
            raise click.UsageError(f"{_no_price(model, tier)} yet, so give {needed}")
    price_list.change(model, tier, price)
    price_list.show()
    if is_new and "cached" not in price and not has_no_output:
        click.echo("Cached prompt tokens cost this --input too. Give --cached to make them cheaper.", err=True)
    if model != EVERY_MODEL:
        served.note_unknown([model], "so the price does not apply yet")


@prices.command()
@_selector_options
@with_admin
def unset(admin: AdminClient, model: str, tier: str, tenant: str | None, plan: str | None) -> None:
    """Remove the price of one model and tier. A request that no other price applies to costs nothing."""
    price_list = _PriceList.read(admin, tenant, plan)
    if not price_list.has(model, tier):
        raise click.ClickException(f"{_no_price(model, tier)}; `fairlane prices show` lists the prices")
    price_list.change(model, tier, None)
    price_list.show()


def _no_price(model: str, tier: str) -> str:
    models = "all models" if model == EVERY_MODEL else f"the model {model!r}"
    return f"this price list has no price for {models} in the tier {tier}"
