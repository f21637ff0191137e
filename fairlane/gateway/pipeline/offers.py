"""What a model name means to one caller: a model, an alias's targets, or the tenant's own adapter on its base model."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fairlane.engine_api import TIERS, Adapter, Tier
from fairlane.gateway.errors import GatewayError, shorten
from fairlane.gateway.pipeline.catalogue import Catalogue, HostedModel, Task
from fairlane.gateway.pipeline.request import may_use_model
from fairlane.prices import PriceTable
from fairlane.tenancy.catalogue import Alias, AliasTarget
from fairlane.tenancy.pricing import Account
from fairlane.tenancy.records import Key, Tenant

_MAX_LISTED_NAMES = 10
_LOADING_RETRY_MS = 5000


class NamedAdapter(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def model(self) -> str:
        """Its base model's name."""

    @property
    def created_at(self) -> int: ...


class AdapterSource(Protocol):
    """Tenants' own adapters. Each method may raise StoreUnavailable."""

    async def find(self, tenant: Tenant, name: str) -> NamedAdapter | None:
        """It is asked for every request."""

    async def list(self, tenant_id: str) -> Sequence[NamedAdapter]: ...

    def open(self, tenant_id: str, adapter: NamedAdapter, model: HostedModel) -> AbstractAsyncContextManager[Adapter]:
        """For the length of a request. Raises GatewayError if the adapter cannot run here."""


class Candidate(NamedTuple):
    model: HostedModel
    target: AliasTarget


class BilledAs(NamedTuple):
    name: str  # in the ledger
    priced_as: str  # in the price list


@dataclass(frozen=True)
class Offer:
    name: str
    candidates: Sequence[Candidate]  # at least one, and all of one task
    created_at: int
    alias: Alias | None = None
    adapter: NamedAdapter | None = None

    @property
    def usual_model(self) -> HostedModel:
        return max(self.candidates, key=lambda candidate: candidate.target.weight).model

    @property
    def weighted_targets(self) -> list[AliasTarget]:
        """Loaded or not."""
        if self.alias:
            return [target for target in self.alias.targets if target.weight]
        return [candidate.target for candidate in self.candidates]

    @property
    def task(self) -> Task:
        return self.candidates[0].model.task

    @property
    def context_tokens(self) -> int:
        """The longest that a caller can count on, whichever target it gets."""
        unlimited = [model.context_tokens for model, target in self.candidates if not target.max_prompt_tokens]
        return min(unlimited, default=max(model.context_tokens for model, _ in self.candidates))

    def billed_as(self, model: HostedModel, tenant: Tenant, price_tables: Sequence[PriceTable], tier: Tier) -> BilledAs:
        """The model that ran, unless an alias has a price of its own, or stands for a model that is hidden."""
        if self.alias and any({tier, "default"} & table.get(self.name, {}).keys() for table in price_tables):
            return BilledAs(self.name, self.name)
        return BilledAs(model.name if may_use_model(tenant, None, model.name) else self.name, model.name)


class Offers:
    """An adapter hides an alias of its name, and an alias a model. An alias may be used whatever its targets are."""

    def __init__(self, catalogue: Catalogue, adapters: AdapterSource | None = None) -> None:
        self.catalogue = catalogue
        self.adapters = adapters

    async def find(self, name: str, tenant: Tenant, key: Key | None) -> Offer | None:
        if self.adapters and (adapter := await self.adapters.find(tenant, name)):
            return self._of_adapter(adapter, tenant, key)
        return self._shared(name) if may_use_model(tenant, key, name) else None

    async def require(
        self,
        name: str,
        tenant: Tenant,
        key: Key | None,
        param: str = "model",
        *,
        queued_at: float | None = None,
        is_pinned: bool = False,
    ) -> Offer:
        """`queued_at` is for a batch's line, which waits for a model that has been unloaded since then.

        `is_pinned` is for a request that waits for an alias's target, as no other can stand in for that.
        """
        if offer := await self.find(name, tenant, key):
            return offer
        needed = await self._models_behind(name, tenant, key)
        catalogue = self.catalogue
        is_awaited = queued_at and any(catalogue.unloaded_at.get(each, 0) >= queued_at for each in needed)
        if is_awaited or not catalogue.loading.isdisjoint(needed):
            raise _loading(name, param)
        if is_pinned and needed and name in catalogue.aliases:
            raise self.absent(name, needed, param)
        raise self._not_found(name, tenant, key, param)

    def absent(self, alias: str, models: Iterable[str], param: str) -> GatewayError:
        """For a request that needs one of these unloaded targets. They may be hidden, so it names only the alias."""
        if not self.catalogue.loading.isdisjoint(models):
            return _loading(alias, param)
        message = (
            f"The model {shorten(alias)!r} cannot take this request now, as the model behind it is not loaded. "
            "Try again later, or tell the operator of this service."
        )
        return GatewayError(503, message, param=param, code="model_unavailable", retry_after_ms=_LOADING_RETRY_MS)

    async def all(self, tenant: Tenant, key: Key | None) -> list[Offer]:
        offers = {name: self._shared(name) for name in self.shared_names(tenant, key)}
        for adapter in await self.adapters.list(tenant.id) if self.adapters else ():
            offers[adapter.name] = self._of_adapter(adapter, tenant, key)
        return list(filter(None, offers.values()))

    def shared_names(self, tenant: Tenant, key: Key | None) -> list[str]:
        """Of the models and aliases that the caller may use."""
        return [name for name in self.catalogue.names() if may_use_model(tenant, key, name)]

    def bills(self, account: Account, key: Key | None) -> list[tuple[BilledAs, Tier]]:
        """The ways in which the caller's requests could be billed."""
        offers = filter(None, map(self._shared, self.shared_names(account.tenant, key)))
        bills = (
            (offer.billed_as(model, account.tenant, account.price_tables, tier), tier)
            for offer in offers
            for model, _ in offer.candidates
            for tier in TIERS
        )
        return list(dict.fromkeys(bills))

    def default_name(self, tenant: Tenant, key: Key | None) -> str:
        """For a request that need not name a model: the first that the caller may generate with."""
        offers = filter(None, map(self._shared, self.shared_names(tenant, key)))
        return next((offer.name for offer in offers if offer.task == "generate"), "")

    def _shared(self, name: str) -> Offer | None:
        models = self.catalogue.models
        if alias := self.catalogue.aliases.get(name):
            loaded = [Candidate(models[each.model], each) for each in alias.targets if each.model in models]
            weighted = [candidate for candidate in loaded if candidate.target.weight] or loaded
            candidates = [candidate for candidate in weighted if candidate.model.task == weighted[0].model.task]
            return Offer(name, candidates, int(alias.updated_at), alias=alias) if candidates else None
        model = models.get(name)
        return Offer(name, [Candidate(model, AliasTarget(name, 1))], model.created_at) if model else None

    def _of_adapter(self, adapter: NamedAdapter, tenant: Tenant, key: Key | None) -> Offer | None:
        model = self.catalogue.models.get(adapter.model)
        if not (model and _may_use_adapter(tenant, key, adapter)):
            return None
        return Offer(adapter.name, [Candidate(model, AliasTarget(model.name, 1))], adapter.created_at, adapter=adapter)

    async def _models_behind(self, name: str, tenant: Tenant, key: Key | None) -> list[str]:
        if self.adapters and (adapter := await self.adapters.find(tenant, name)):
            return [adapter.model] if _may_use_adapter(tenant, key, adapter) else []
        if not may_use_model(tenant, key, name):
            return []
        alias = self.catalogue.aliases.get(name)
        return [target.model for target in alias.targets] if alias else [name]

    def _not_found(self, name: str, tenant: Tenant, key: Key | None, param: str) -> GatewayError:
        """It is the same for a model that the caller may not use."""
        names = self.shared_names(tenant, key)
        hint = "GET /v1/models lists those that it may."
        if 0 < len(names) <= _MAX_LISTED_NAMES:
            hint = f"This server serves {', '.join(map(repr, names))}."
        message = f"The model {shorten(name)!r} does not exist, or this API key may not use it. {hint}"
        if not name:  # from `default_name`
            message = f"This API key may use no model that serves this route. {hint}"
        return GatewayError(404, message, param=param, code="model_not_found")


def _loading(name: str, param: str) -> GatewayError:
    message = f"The model {shorten(name)!r} is being loaded. Try again shortly."
    return GatewayError(503, message, param=param, code="model_loading", retry_after_ms=_LOADING_RETRY_MS)


def _may_use_adapter(tenant: Tenant, key: Key | None, adapter: NamedAdapter) -> bool:
    """The tenant needs the base model. A key may be held to the adapter alone."""
    key_names = key.models if key else None
    is_keys = key_names is None or adapter.name in key_names or adapter.model in key_names
    return is_keys and may_use_model(tenant, None, adapter.model)
