"""Notes on standard error about a change that the server accepts, but that may not do what was meant."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import click

from fairlane.cli.client import AdminClient
from fairlane.cli.terminal import printable
from fairlane.prices import EVERY_MODEL


@dataclass(frozen=True)
class ServedNames:
    """The models that are ready or loading, and the aliases."""

    tasks: Mapping[str, str | None]  # None while no model behind the name is loaded

    @classmethod
    def read(cls, admin: AdminClient) -> "ServedNames":
        entries = admin.request("GET", "models")["data"]
        models = {each["name"]: each.get("task") for each in entries if each["status"] in ("ready", "loading")}
        aliases = {
            alias["name"]: next(filter(None, (models.get(target["model"]) for target in alias["targets"])), None)
            for alias in admin.request("GET", "aliases")["data"]
        }
        return cls(models | aliases)

    def has_no_output(self, name: str) -> bool:
        return self.tasks.get(name) in ("embed", "rerank")

    def note_unknown(self, names: Iterable[str], consequence: str) -> None:
        for name in names:
            if name not in self.tasks:
                served = _listed(self.tasks) or "none"
                _note(f"{name!r} is no model or alias of this server, {consequence}. The server has {served}.")


def note_unknown_models(admin: AdminClient, body: Mapping[str, Any], *, of_key: bool = False) -> None:
    """For the `models` of a tenant, a plan or a key. Only a key's may name an adapter."""
    if names := body.get("models"):
        unless = " unless it is an adapter of the tenant" if of_key else ""
        ServedNames.read(admin).note_unknown(names, f"so it allows nothing yet{unless}")


def note_unpriced(admin: AdminClient, models: Iterable[str], alias: str | None = None) -> None:
    """An alias's own price covers all of its targets. A server with no prices is free on purpose."""
    prices = admin.request("GET", "prices")["prices"]
    priced = {name for name, tiers in prices.items() if "default" in tiers}
    if not prices or priced & {EVERY_MODEL, alias}:
        return
    for name in dict.fromkeys(models):
        if name not in priced:
            _note(
                f"The server has no default price for {name!r}. Where no other price applies, its requests are free, "
                "and prepaid tenants are refused. Set one with `fairlane prices set --model`."
            )


def note_aliases_of(admin: AdminClient, model: str) -> None:
    aliases = admin.request("GET", "aliases")["data"]
    if names := [alias["name"] for alias in aliases if model in alias["model_statuses"]]:
        _note(f"These aliases still name {model!r}: {_listed(names)}. Change them with `fairlane aliases set`.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
