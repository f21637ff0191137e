"""Tells open requests that their key has been revoked."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from fairlane.gateway.pipeline.request import RequestContext
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.store_api import StoreUnavailable

_RETRY_S = 0.25


class Revocations:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._watchers: dict[str, set[Callable[[], None]]] = {}  # by key id
        self._last_revoked_s = -math.inf

    def revoke(self, key_id: str) -> None:
        """Call it once the store has the revocation. The key's requests are aborted by the time it returns."""
        self._last_revoked_s = time.monotonic()
        for on_revoked in self._watchers.get(key_id, ()):
            on_revoked()

    async def watch(self, context: RequestContext, on_revoked: Callable[[], None]) -> None:
        """Runs until it is cancelled. A revocation while the request's body was being read counts too."""
        watchers = self._watchers.setdefault(context.key_id, set())
        watchers.add(on_revoked)
        try:
            if context.stats.arrived_s <= self._last_revoked_s and await self._is_revoked(context):
                on_revoked()
            await asyncio.Future()
        finally:
            watchers.remove(on_revoked)
            if not watchers:
                del self._watchers[context.key_id]

    async def _is_revoked(self, context: RequestContext) -> bool:
        while True:
            with suppress(StoreUnavailable):
                key = await self._directory.key_by_id(context.tenant.id, context.key_id)
                return bool(key and key.revoked_at and not key.retired_by_rotation)
            await asyncio.sleep(_RETRY_S)
