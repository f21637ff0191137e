"""The aliases that an admin has set, and the models that one has loaded or unloaded. Every replica follows them."""

import time
from typing import Any, Final

import msgspec
from msgspec import Struct

from fairlane.tenancy.documents import Documents, encode
from fairlane.tenancy.records import Actor
from fairlane.tenancy.store_api import Change

ALIAS: Final = "alias"  # the kinds of their documents, by name
MODEL_ORDER: Final = "model"


class AliasTarget(Struct, frozen=True, omit_defaults=True):
    model: str
    weight: float
    min_prompt_tokens: int | None = None
    max_prompt_tokens: int | None = None

    @property
    def is_limited(self) -> bool:
        return bool(self.min_prompt_tokens or self.max_prompt_tokens)

    def takes(self, prompt_tokens: int) -> bool:
        return (self.min_prompt_tokens or 0) <= prompt_tokens <= (self.max_prompt_tokens or prompt_tokens)


class Shadow(Struct, frozen=True):
    model: str
    share: float


class Alias(Struct, frozen=True):
    name: str
    updated_at: float
    targets: tuple[AliasTarget, ...] = ()  # none once it is deleted
    shadow: Shadow | None = None

    @property
    def models(self) -> list[str]:
        """Its targets, and its shadow model."""
        names = [target.model for target in self.targets]
        return [*names, self.shadow.model] if self.shadow else names


class ModelOrder(Struct, frozen=True):
    name: str
    updated_at: float
    settings: dict[str, Any] | None  # as `[[models]]` has them; None is an order to unload


class StoredCatalogue(Documents):
    async def aliases(self) -> dict[str, Alias]:
        return {alias.name: alias for alias in await self._scan(ALIAS, Alias) if alias.targets}

    async def orders(self) -> dict[str, ModelOrder]:
        return {order.name: order for order in await self._scan(MODEL_ORDER, ModelOrder)}

    async def set_alias(self, name: str, targets: tuple[AliasTarget, ...], shadow: Shadow | None, by: Actor) -> None:
        await self._put("alias.set", ALIAS, Alias(name, time.time(), targets, shadow), by)

    async def delete_alias(self, name: str, by: Actor) -> None:
        await self._put("alias.delete", ALIAS, Alias(name, time.time()), by)

    async def load_model(self, name: str, settings: dict[str, Any], by: Actor) -> None:
        await self._put("model.load", MODEL_ORDER, ModelOrder(name, time.time(), settings), by)

    async def unload_model(self, name: str, by: Actor) -> None:
        await self._put("model.unload", MODEL_ORDER, ModelOrder(name, time.time(), None), by)

    async def _put(self, action: str, kind: str, document: Alias | ModelOrder, by: Actor) -> None:
        details = {name: value for name, value in msgspec.to_builtins(document).items() if value}
        del details["updated_at"]
        while True:
            change = Change(kind, document.name, await self._store.get(kind, document.name), encode(document))
            if await self._write(action, None, details, by, change):
                return
