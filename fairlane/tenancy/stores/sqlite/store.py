"""Opens the data folder's database, recovers from a crash, and assembles the store's parts."""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from fairlane.tenancy.stores.sqlite import data_folder
from fairlane.tenancy.stores.sqlite.change_log import ChangeLog
from fairlane.tenancy.stores.sqlite.database import Database
from fairlane.tenancy.stores.sqlite.directory import SqliteDirectory
from fairlane.tenancy.stores.sqlite.file_system import require_shared_locks
from fairlane.tenancy.stores.sqlite.integrity import has_store
from fairlane.tenancy.stores.sqlite.ledger import SqliteLedger
from fairlane.tenancy.stores.sqlite.locks import SingleServerLocks
from fairlane.tenancy.stores.sqlite.meter import SqliteMeter
from fairlane.tenancy.stores.sqlite.outbox import SqliteOutbox
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, migrate


class SqliteStore:
    def __init__(
        self,
        folder: Path,
        clock: Callable[[], float] | None = None,
        *,
        beside_server: bool = False,
        moving: bool = False,
    ) -> None:
        """`beside_server` is for a command that runs while a server may have the folder. `moving` is for move-to-redis.

        Beside a server it takes no lock and recovers nothing, so it serves only `check` and uncached documents.
        """
        path = folder / FILE_NAME
        require_shared_locks(path)
        with ExitStack() as resources, data_folder.opening(folder):
            if not moving:
                data_folder.require_not_moved(folder)
            if not beside_server:
                resources.enter_context(data_folder.locked(folder))
                data_folder.require_finished(folder)
                if not has_store(folder):
                    data_folder.create_database(path)
            is_logged = data_folder.require_intact(folder)
            data_folder.make_private(folder)
            migrate(path)
            self.database = resources.enter_context(closing(Database(path)))
            self.directory = SqliteDirectory(self.database, ChangeLog(folder))
            self.meter = SqliteMeter(self.database, self.directory, clock)
            self.ledger = SqliteLedger(self.database, self.directory, self.meter)
            self.outbox = SqliteOutbox(self.database)
            self.locks = SingleServerLocks()
            self.keeper = None  # the ledger is on disk
            if not beside_server:
                self._recover(is_logged=is_logged)
            self._resources = resources.pop_all()

    async def check(self) -> list[str]:
        """Opening the store has checked what it holds."""
        await self.database.probe()
        return []

    async def probe(self) -> None:
        await self.database.probe()
        await self.directory.flush_change_log()

    async def aclose(self) -> None:
        self._resources.close()

    def _recover(self, *, is_logged: bool) -> None:
        self.directory.load_cache()
        self.database.start_witness()
        self.ledger.settle_orphaned_leases()
        with suppress(sqlite3.OperationalError, OSError):  # a full disk must not stop the server starting
            # A killed server's last commit may not have been synced, and the change log must not lead the disk.
            self.database.write_now()
            if not is_logged:
                self.directory.rewrite_change_log()
