"""Loads and unloads models while the server runs, so that the catalogue follows what the store says."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from fairlane.errors import StartupError
from fairlane.gateway.pipeline.catalogue import Catalogue, HostedModel
from fairlane.gateway.state import ServerState
from fairlane.gateway.tasks import in_daemon_thread
from fairlane.tenancy.catalogue import ModelOrder, StoredCatalogue
from fairlane.tenancy.store_api import StoreUnavailable

logger = logging.getLogger(__name__)

_DRAIN_POLL_S = 0.05
_RETRY_S = 1.0

Status = Literal["loading", "ready", "draining", "failed"]


class Loader(Protocol):
    """Both block. They are called one at a time."""

    def load(self, settings: Mapping[str, Any]) -> HostedModel:
        """Raises StartupError, having changed nothing."""

    def unload(self, name: str) -> None:
        """For a model that is closed. It gives the memory back."""


@dataclass
class Entry:
    name: str
    settings: Mapping[str, Any]  # as `[[models]]` has them
    status: Status
    ordered_at: float = 0  # 0 for a model from the server's own settings
    model: HostedModel | None = None
    error: str | None = None


class ModelKeeper:
    """A model from the server's settings is loaded at every start, whatever was ordered before that start."""

    def __init__(
        self,
        catalogue: Catalogue,
        stored: StoredCatalogue,
        loader: Loader | None,
        first_settings: Mapping[str, Mapping[str, Any]],
        state: ServerState,
    ) -> None:
        self.entries = {
            name: Entry(name, first_settings.get(name, {"model": name}), "ready", model=model)
            for name, model in catalogue.models.items()
        }
        self._catalogue = catalogue
        self._stored = stored
        self._loader = loader
        self._state = state
        self._orders: dict[str, ModelOrder] | None = None  # None until the store has answered
        self._outdated: set[tuple[str, float]] = set()
        self._restored: list[Entry] = []  # those that the orders found at the start load
        self._refreshing = asyncio.Lock()
        self._device_turn = asyncio.Lock()
        self._due: asyncio.Queue[Entry] = asyncio.Queue()

    def statuses(self) -> dict[str, Status]:
        return {name: entry.status for name, entry in self.entries.items()}

    async def refresh(self) -> None:
        """Reads the store. Aliases and statuses change at once. Raises StoreUnavailable."""
        async with self._refreshing:
            self._catalogue.aliases = await self._stored.aliases()
            orders = await self._stored.orders()
            if is_first := self._orders is None:
                self._outdated = {(name, order.updated_at) for name, order in orders.items() if name in self.entries}
            self._orders = orders
            self._follow_orders()
            if is_first:
                self._restored = [entry for entry in self.entries.values() if entry.status == "loading"]
            self._note_restored()

    async def run(self) -> None:
        while self._orders is None:
            with suppress(StoreUnavailable):
                await self.refresh()
                break
            await asyncio.sleep(_RETRY_S)
        async with asyncio.TaskGroup() as tasks:
            while entry := await self._due.get():
                tasks.create_task(self._unload(entry) if entry.model else self._load(entry))

    def close(self) -> None:
        """Blocks until the models' threads have ended."""
        for entry in list(self.entries.values()):
            if entry.model:
                entry.model.close()

    def _note_restored(self) -> None:
        self._state.restoring_models = any(entry.status == "loading" for entry in self._restored)

    def _follow_orders(self) -> None:
        """An entry that is loading or draining finishes that first."""
        for name, order in (self._orders or {}).items():
            if (name, order.updated_at) in self._outdated:
                continue
            entry = self.entries.get(name)
            if entry and entry.ordered_at == order.updated_at:
                continue
            if order.settings is None:
                self._catalogue.unloaded_at[name] = order.updated_at
                self._catalogue.loading.discard(name)
            else:
                self._catalogue.loading.add(name)
            if entry and entry.status == "ready":
                entry.status = "draining"
                del self._catalogue.models[name]
                self._due.put_nowait(entry)
            elif entry and entry.status == "loading" and order.settings is None:
                entry.status = "draining"  # a load cannot be interrupted, so the model is unloaded when that ends
            elif entry is None or entry.status == "failed":
                self.entries.pop(name, None)
                if order.settings is not None:
                    self.entries[name] = Entry(name, order.settings, "loading", order.updated_at)
                    self._due.put_nowait(self.entries[name])

    async def _load(self, entry: Entry) -> None:
        assert self._loader
        try:
            async with self._device_turn:
                entry.model = await in_daemon_thread(partial(self._loader.load, entry.settings))
        except Exception as error:
            is_expected = isinstance(error, StartupError)
            logger.error("The model %r could not be loaded: %s", entry.name, error, exc_info=not is_expected)
            entry.status = "failed"
            entry.error = str(error) if is_expected else "an internal error; see the server's log"
        else:
            logger.info("The model %r is ready", entry.name)
            entry.status = "ready"
            self._catalogue.models[entry.name] = entry.model
        self._catalogue.loading.discard(entry.name)
        self._follow_orders()
        self._note_restored()

    async def _unload(self, entry: Entry) -> None:
        assert self._loader
        assert entry.model
        while entry.model.open_requests:
            await asyncio.sleep(_DRAIN_POLL_S)
        await asyncio.to_thread(entry.model.close)
        entry.model = None
        async with self._device_turn:
            await in_daemon_thread(partial(self._loader.unload, entry.name))
        logger.info("The model %r is unloaded", entry.name)
        del self.entries[entry.name]
        self._follow_orders()
