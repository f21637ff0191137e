"""Keeps this replica's engine on the step budgets and row limits that the store has for its role."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import msgspec

from fairlane.engine_api import EnginePort, StepBounds, StepSettings
from fairlane.gateway.pipeline.catalogue import Catalogue
from fairlane.tenancy.records import Actor
from fairlane.tenancy.step_settings import ByModel, StoredStepSettings
from fairlane.tenancy.store_api import StoreUnavailable

logger = logging.getLogger(__name__)

_REREAD_S = 10.0


class LiveSettings:
    def __init__(self, stored: StoredStepSettings, role: str, catalogue: Catalogue, engine: EnginePort) -> None:
        self.role = role
        self.overrides: ByModel = {}  # as they are stored. They may name models that are not loaded
        self._stored = stored
        self._catalogue = catalogue
        self._engine = engine
        self.first_model = next(iter(catalogue.models), "")  # which the server's own flags describe
        self._refreshing = asyncio.Lock()

    def bounds(self) -> dict[str, StepBounds]:
        """Of the loaded models that generate text."""
        return {name: each for name in self._catalogue.models if (each := self._engine.step_bounds(name))}

    def changed_for(self, model: str) -> dict[str, int]:
        """The values in force here, of the settings that are no longer as they were at the start."""
        changed: dict[str, int] = {}
        if (settings := self.overrides.get(model)) and (bounds := self._engine.step_bounds(model)):
            if bounds.rows_under(settings) != bounds.rows:
                changed["max_num_seqs"] = bounds.rows_under(settings)
            if settings.max_num_batched_tokens:
                changed["max_num_batched_tokens"] = bounds.budget_under(settings)
        return changed

    def changed(self) -> dict[str, int]:
        """The same for all models. The first model's go by the flags' names, and another's are `MODEL.NAME`."""
        return {
            name if model == self.first_model else f"{model}.{name}": value
            for model in self.overrides
            for name, value in self.changed_for(model).items()
        }

    async def change(self, change: Callable[[ByModel], ByModel], by: Actor) -> None:
        await self._stored.change(self.role, change, by)
        await self.refresh()

    async def refresh(self) -> None:
        """Raises StoreUnavailable."""
        async with self._refreshing:
            overrides = await self._stored.get(self.role)
            for model in {**self.overrides, **overrides}:
                if overrides.get(model) != self.overrides.get(model):
                    _log(model, overrides.get(model))
            if overrides != self.overrides:
                self.overrides = overrides
                self._engine.set_step_settings(overrides)

    async def run(self) -> None:
        """For a store that was down at the start, and for a change that was written although its call failed."""
        while True:
            await asyncio.sleep(_REREAD_S)
            with suppress(StoreUnavailable):
                await self.refresh()


def _log(model: str, settings: StepSettings | None) -> None:
    if settings:
        values = " and ".join(f"{name} to {value}" for name, value in msgspec.to_builtins(settings).items())
        logger.warning("For %r, an admin has set %s. `fairlane settings reset` undoes that", model, values)
    else:
        logger.info("The settings of %r are back as they were at the start", model)
