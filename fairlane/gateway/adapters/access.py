"""Which of its tenant's adapters an API key may see, replace and delete."""

from collections.abc import Collection
from typing import NamedTuple

from starlette.requests import Request

from fairlane.batches.adapters import StoredAdapter, TenantAdapters
from fairlane.gateway.auth import caller_of
from fairlane.gateway.errors import GatewayError, forbidden


class AdapterAccess(NamedTuple):
    models: Collection[str] | None  # the key's; None reaches every adapter

    def allows(self, name: str, adapter: StoredAdapter | None) -> bool:
        """`adapter` is None if its record is damaged or missing, so that its base model is unknown."""
        return self.models is None or name in self.models or (adapter is not None and adapter.model in self.models)

    def require_may_store(self, adapters: TenantAdapters, name: str, base_model: str) -> None:
        """It reads the present record. A key that has only an adapter's name must keep that adapter's base model."""
        if self.models is None:
            return
        old = adapters.get_if_whole(name)
        if adapters.has(name) and not self.allows(name, old):
            raise may_not_replace(name)
        if base_model not in self.models and not (old and old.model == base_model):
            raise forbidden(f"This API key may not upload adapters for the model {base_model!r}.", "model")


EVERY_ADAPTER = AdapterAccess(None)


def access_of(request: Request) -> AdapterAccess:
    return AdapterAccess(caller_of(request).key.models)


def may_not_replace(name: str) -> GatewayError:
    return forbidden(f"The name {name!r} is that of an adapter that this API key may not use. Choose another.", "name")
