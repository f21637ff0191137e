"""A Redis store whose records move to a real PostgreSQL."""

import itertools
import random
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from fairlane.tenancy.stores.redis import mover
from fairlane.tenancy.stores.redis.store import LedgerOptions, RedisStore
from loadtest.inside.postgres_server import find_programs
from tests.support import program, stores

_numbers = itertools.count()


def postgres_programs():
    """Their folder. Without them the test is skipped, except in CI."""
    return find_programs() or Path(program("initdb")).parent


class LedgerDatabase:
    """An empty database on a server that the tests share."""

    def __init__(self, server, options=""):
        self.server = server
        self.name = f"ledger_{next(_numbers)}"
        self.url = server.url(self.name)
        server.query(f"CREATE DATABASE {self.name} {options}")

    def query(self, sql):
        return self.server.query(sql, self.name)

    def request_ids(self):
        return [each for (each,) in self.query("SELECT request_id FROM fairlane_ledger ORDER BY cursor_number")]

    def disconnect_all(self):
        self.server.query(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{self.name}'")

    def copy(self):
        self.disconnect_all()
        return LedgerDatabase(self.server, f"TEMPLATE {self.name}")


class Died(Exception):
    pass


@contextmanager
def intercepted(store, operation, before):
    """Awaits `before` ahead of each of the store's calls of one Lua operation."""
    call = store._connection.call

    async def intercept(name, *arguments, **options):
        if name == operation:
            await before()
        return await call(name, *arguments, **options)

    with patch.object(store._connection, "call", intercept):
        yield


async def die():
    raise Died


class LedgerHarness(stores.Harness):
    """Records move when the test says so."""

    def __init__(self, runner, folder, url, ledger_url, *, accepts_ledger_loss=False, **options):
        self.ledger_options = LedgerOptions(ledger_url, accept_data_loss=accepts_ledger_loss)
        self.options = options
        super().__init__(runner, folder, url)

    def _open(self):
        def open_store(*arguments):
            return RedisStore(*arguments, ledger=self.ledger_options, **self.options)

        with patch.object(stores, "RedisStore", open_store):
            super()._open()

    def drain(self):
        self.run(self.store.mover.drain())

    def copy_only(self):
        """As a replica that dies between PostgreSQL's commit and Redis's deletion."""
        with intercepted(self.store, "drop_moved", die), suppress(Died):
            self.drain()


class MovingHarness(LedgerHarness):
    """After each call, the records are moved, moved in part, only copied, or left."""

    def __init__(self, runner, *arguments):
        self._runner = runner
        self._rng = random.Random(0)
        super().__init__(self, *arguments)

    def run(self, call):
        closes = call.__qualname__ == "RedisStore.aclose"
        result = self._runner.run(call)
        if not closes:
            self._runner.run(self._move_some())
        return result

    async def _move_some(self):
        moves = self.store.mover
        choice = self._rng.random()
        if choice < 0.3:
            await moves.drain()
        elif choice < 0.5:
            with patch.object(mover, "RECORDS_PER_MOVE", 1):
                await moves.move_batch(await moves.last_cursor())
        elif choice < 0.7:
            with intercepted(self.store, "drop_moved", die), suppress(Died):
                await moves.drain()
