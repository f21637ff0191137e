"""Bounds how many calls of one kind are in the store at once, so that a flood of them waits behind itself."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from fairlane.tenancy.store_api import StoreUnavailable


def _store_is_slow() -> Exception:
    return StoreUnavailable("too many calls are waiting for it")


class Lanes:
    """A semaphore for each name, such as a tenant's id. One that nobody holds or awaits takes no memory."""

    def __init__(self, width: int, timeout_s: float, timeout_error: Callable[[], Exception] = _store_is_slow) -> None:
        self._width = width
        self._timeout_s = timeout_s
        self._timeout_error = timeout_error
        self._lanes: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def enter(self, name: Hashable) -> AsyncIterator[None]:
        if (lane := self._lanes.get(name)) is None:
            lane = self._lanes[name] = asyncio.Semaphore(self._width)
        try:
            async with asyncio.timeout(self._timeout_s if lane.locked() else None):
                await lane.acquire()
        except TimeoutError:
            raise self._timeout_error() from None
        try:
            yield
        finally:
            lane.release()
