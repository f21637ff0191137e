"""Restarts background tasks that fail, and watches whether the store can be written."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from fairlane.gateway.state import ServerState
from fairlane.tenancy.store_api import Store, StoreUnavailable

logger = logging.getLogger(__name__)

PROBE_EVERY_S = 1.0
RESTART_AFTER_S = 1.0
_PROBE_TIMEOUT_S = 5.0
_PROBATION_RESTARTS = 3  # so that a task which fails at every restart keeps the server not ready


async def keep_running(
    name: str, run: Callable[[], Awaitable[None]], state: ServerState, *, needed_to_serve: bool = True
) -> None:
    """Calls `run` until it returns. Each failure is logged and counted."""
    state.task_failures[name] = 0
    while True:
        try:
            return await run()
        except Exception:
            logger.exception("The background task %s failed, and will be restarted", name)
        state.task_failures[name] += 1
        if needed_to_serve:
            state.tasks_trusted_at_s = time.monotonic() + _PROBATION_RESTARTS * RESTART_AFTER_S
        await asyncio.sleep(RESTART_AFTER_S)


async def watch_store(store: Store, state: ServerState) -> None:
    """Keeps `store_writable` true to the store, so that /ready itself costs the store nothing."""
    while True:
        fault = await _store_fault(store)
        if fault and state.store_writable:
            logger.error("The server is not ready, because its store cannot be written: %s", fault)
        elif not (fault or state.store_writable):
            logger.warning("The store can be written again")
        state.store_writable = not fault
        await asyncio.sleep(PROBE_EVERY_S)


async def _store_fault(store: Store) -> str | None:
    try:
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            await store.probe()
    except TimeoutError:
        return f"no reply in {_PROBE_TIMEOUT_S:g} s"
    except StoreUnavailable as error:
        return str(error) or "no reply"
    return None
