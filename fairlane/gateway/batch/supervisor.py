"""Starts a worker for each unfinished batch, and deletes expired files."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fairlane.config import Settings
from fairlane.gateway.batch.claim import BatchClaim
from fairlane.gateway.batch.line_runner import LineDependencies
from fairlane.gateway.batch.tenant_slots import TenantSlots
from fairlane.gateway.batch.while_in_use import WhileInUse
from fairlane.gateway.batch.worker import BatchWorker
from fairlane.gateway.state import ServerState
from fairlane.gateway.storage import OutOfRoom
from fairlane.gateway.tasks import background, run_until
from fairlane.tenancy.store_api import LockStore, StoreUnavailable
from fairlane.throttle import Metered, open_tab

logger = logging.getLogger(__name__)

_SCAN_EVERY_S = 1.0
_MIN_SCAN_GAP_S = 0.1  # however fast batches are created
_CLEAN_UP_EVERY_S = 600.0
_CLEAN_UP = "/clean-up"  # its queue and its account, which no tenant can be named
_BACKOFF_S = 5.0  # after a worker fails
_LOOK_AGAIN_S = 0.05  # at a batch that must wait, times its tenant's batches: so a tenant costs 20 looks a second


class BatchSupervisor:
    def __init__(
        self, dependencies: LineDependencies, locks: LockStore, state: ServerState, settings: Settings
    ) -> None:
        self._dependencies = dependencies
        self._storage = dependencies.storage
        self._locks = locks
        self._state = state
        self._max_line_chars = settings.max_body_size
        self._holder = secrets.token_hex(8)
        self._slots = WhileInUse(lambda: TenantSlots(settings))
        self._active: set[str] = set()  # ids of the batches that have a worker
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        """Returns after `stop`, once every worker has."""
        async with asyncio.TaskGroup() as workers, background(self._scan(workers), self._clean_up()):
            await self._stopped.wait()

    def stop(self) -> None:
        """Unfinished batches go on at the next start, or on another replica."""
        self._stopped.set()

    async def _scan(self, workers: asyncio.TaskGroup) -> None:
        storage = self._storage
        while True:
            storage.batch_created.clear()
            with suppress(StoreUnavailable):
                for tenant_id, batch_id in await storage.run("/scan", storage.folder.open_batches):
                    if batch_id not in self._active and self._state.ready and not self._stopped.is_set():
                        self._active.add(batch_id)
                        workers.create_task(self._run_worker(tenant_id, batch_id))
                        await asyncio.sleep(0)  # one start in each turn of the event loop
            await asyncio.sleep(_MIN_SCAN_GAP_S)
            await run_until(asyncio.sleep(_SCAN_EVERY_S), storage.batch_created)

    async def _run_worker(self, tenant_id: str, batch_id: str) -> None:
        claim = BatchClaim(self._locks, batch_id, self._holder)
        slots = self._slots[tenant_id]
        worker = BatchWorker(self._dependencies, self._state, tenant_id, batch_id, claim, slots, self._max_line_chars)
        slots.workers += 1
        try:
            await self._in_background(f"{tenant_id}/batch", worker.run())
            await run_until(asyncio.sleep(slots.workers * _LOOK_AGAIN_S), self._stopped)
        except Exception as error:
            is_unexpected = not isinstance(error, StoreUnavailable | OutOfRoom)
            logger.error("Batch %s was interrupted, and will be retried: %s", batch_id, error, exc_info=is_unexpected)
            await run_until(asyncio.sleep(_BACKOFF_S), self._stopped)
        finally:
            slots.workers -= 1
            self._active.remove(batch_id)

    async def _in_background(self, account: str, work: Coroutine[Any, Any, None]) -> None:
        """Charges the work, with its tasks and its jobs on threads, to an account of the throttle."""
        with open_tab(self._dependencies.throttle) as tab:
            tab.assign(account, is_background=True)
            await Metered(work, tab)

    async def _clean_up(self) -> None:
        while True:
            with _logging_failure():
                await self._in_background(_CLEAN_UP, self._delete_expired())
            await asyncio.sleep(_CLEAN_UP_EVERY_S)

    async def _delete_expired(self) -> None:
        storage = self._storage
        now = await storage.run(_CLEAN_UP, storage.folder.believed_time)
        await storage.run_steps(_CLEAN_UP, storage.folder.delete_orphans(now))
        for tenant_id in await storage.run(_CLEAN_UP, storage.folder.tenants):
            with _logging_failure():
                if (tenant := await self._dependencies.directory.tenant(tenant_id)) and tenant.deleted:
                    await storage.run(_CLEAN_UP, storage.folder.delete_tenant, tenant_id)
                else:
                    await storage.run_steps(_CLEAN_UP, storage.folder.delete_expired(tenant_id, now))


@contextmanager
def _logging_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.error("Expired files could not be deleted: %s", error)
