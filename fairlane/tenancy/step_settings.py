"""The step budgets and row limits that an admin has set. The replicas of one role follow one document."""

import time
from collections.abc import Callable, Mapping
from typing import Final

import msgspec
from msgspec import Struct

from fairlane.engine_api import StepSettings
from fairlane.tenancy.documents import Documents, differences, encode
from fairlane.tenancy.records import Actor
from fairlane.tenancy.store_api import Change

STEP_SETTINGS: Final = "step-settings"  # the kind of their documents, by role

ByModel = Mapping[str, StepSettings]


class _Document(Struct, frozen=True):
    updated_at: float
    models: dict[str, StepSettings]


class StoredStepSettings(Documents):
    async def get(self, role: str) -> ByModel:
        _, document = await self._read(STEP_SETTINGS, role, _Document)
        return document.models if document else {}

    async def change(self, role: str, change: Callable[[ByModel], ByModel], by: Actor) -> None:
        """`change` is called again if another writer got there first. No change leaves no audit entry."""
        while True:
            body, document = await self._read(STEP_SETTINGS, role, _Document)
            old = document.models if document else {}
            new = {model: settings for model, settings in change(old).items() if settings != StepSettings()}
            details = {"role": role, "models": differences(msgspec.to_builtins(old), msgspec.to_builtins(new))}
            swap = Change(STEP_SETTINGS, role, body, encode(_Document(time.time(), new)))
            if new == old or await self._write("settings.update", None, details, by, swap):
                return
