"""--files-dir, as the event loop uses it."""

from collections.abc import Callable
from typing import Any, TypeVar

from fairlane.batches.folder import BatchFolder
from fairlane.batches.space import DiskFull, NoRoom, TooManyOpenBatches
from fairlane.batches.steps import Steps, advance
from fairlane.config import Settings
from fairlane.executor import FairExecutor
from fairlane.gateway.errors import GatewayError
from fairlane.tenancy.store_api import StoreUnavailable

_THREADS = 8
_THREADS_PER_QUEUE = 2  # so that one tenant's large files leave threads for the others
_SLICE_S = 0.002

Result = TypeVar("Result")


class Interrupted(Exception):
    """Long work was told not to go on."""


class OutOfRoom(GatewayError):
    def __init__(self, cause: NoRoom) -> None:
        if isinstance(cause, TooManyOpenBatches):
            super().__init__(429, str(cause), code=cause.code, retryable=False, retry_after_ms=60_000)
        elif isinstance(cause, DiskFull):
            super().__init__(507, str(cause), code=cause.code, retryable=False)
        else:
            super().__init__(400, str(cause), code=cause.code)


class Storage:
    def __init__(self, settings: Settings) -> None:
        self.max_lifetime_s = max(1, round(86_400 * settings.file_lifetime_days))
        self.folder = BatchFolder(settings.files_folder, settings.max_tenant_file_space, self.max_lifetime_s)
        self._executor = FairExecutor("fairlane-files", threads=_THREADS, threads_per_tenant=_THREADS_PER_QUEUE)

    async def run(self, queue: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs blocking work on a thread. Queues share the threads fairly: each is a tenant, or a kind of its work."""
        try:
            return await self._executor.run(queue, function, *arguments)
        except NoRoom as error:
            raise OutOfRoom(error) from error
        except OSError as error:
            raise StoreUnavailable(f"--files-dir: {error}") from error

    async def run_steps(self, queue: str, steps: Steps[Result], go_on: Callable[[], bool] = lambda: True) -> Result:
        """Runs long work in slices. Each is charged to the caller's tab, and waits while the throttle holds that."""
        while go_on():
            if end := await self.run(queue, advance, steps, _SLICE_S):
                result: Result = end[0]
                return result
        raise Interrupted

    def close(self) -> None:
        self._executor.close()
