"""Connections to the database at --ledger-url. No use of one outlasts a timeout, and no error shows the URL."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

import asyncpg

from fairlane.errors import StartupError
from fairlane.tenancy.store_api import LedgerUnavailable
from fairlane.tenancy.stores.lanes import Lanes

Lane = Literal["reports", "look-ups", "moves"]

TIMEOUT_S = 5.0
_LANE_CONNECTIONS = 3
_MAX_CONNECTIONS = 2 * _LANE_CONNECTIONS + 1  # a replica makes one move at a time

# An unescaped @, / or # in a password would make a part of it the host, the database or a setting, which errors name.
_URL = re.compile(r"postgres(ql)?://([^@/?#]*@)?[^@/?#]*(/[^@/?#]*)?(\?[^@#]*)?")
# libpq's own option, which asyncpg would send to the server as a setting. TIMEOUT_S covers connecting.
_CONNECT_TIMEOUT = re.compile(r"(?<=[?&])connect_timeout=\d+(&|$)")
_URL_FORM = (
    "--ledger-url must be postgresql://[USER[:PASSWORD]@]HOST[:PORT]/DATABASE[?NAME=VALUE], with valid options, and "
    "with any @, /, ?, # or % inside a part written as %40, %2F, %3F, %23 or %25"
)
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.TargetServerAttributeNotMatched,
)


class Unreachable(LedgerUnavailable):
    """The server is down or hangs. Any other LedgerUnavailable needs an operator."""


class Database:
    def __init__(self, url: str) -> None:
        """It connects at the first use."""
        if not _URL.fullmatch(url):
            raise StartupError(_URL_FORM)
        self._url = _CONNECT_TIMEOUT.sub("", url).rstrip("?&")
        self._pool: Any = None
        self._lanes = Lanes(_LANE_CONNECTIONS, TIMEOUT_S, _too_slow)
        self._hung_until_s = 0.0

    @asynccontextmanager
    async def connection(self, lane: Lane) -> AsyncIterator[Any]:
        """Any exception drops the connection, and so its transaction: a server that hangs would not answer ROLLBACK.

        For a while after a move or a look-up has timed out, only moves try, so that other callers do not each wait.
        """
        if lane != "moves" and time.monotonic() < self._hung_until_s:
            raise _too_slow()
        try:
            async with self._lanes.enter(lane), asyncio.timeout(TIMEOUT_S):
                connection = await self._acquire()
                try:
                    yield connection
                    await self._pool.release(connection)
                    self._hung_until_s = 0
                except BaseException:
                    with suppress(asyncpg.InterfaceError):  # it is back in the pool
                        connection.terminate()
                    raise
        except TimeoutError:
            if lane != "reports":  # which may be slow by itself
                self._hung_until_s = time.monotonic() + TIMEOUT_S
            raise _too_slow() from None
        except _OUTAGES as error:
            raise Unreachable(f"cannot reach the database at --ledger-url: {error}") from error
        except (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            raise LedgerUnavailable(f"cannot use the database at --ledger-url: {error}") from error

    def close(self) -> None:
        if self._pool:
            self._pool.terminate()

    async def _acquire(self) -> Any:
        self._pool = self._pool or await asyncpg.create_pool(
            self._url,
            min_size=0,
            max_size=_MAX_CONNECTIONS,
            reset=_keep_session,
            server_settings={"application_name": "fairlane"},
        )
        try:
            return await self._pool.acquire()
        except OSError:  # a refused certificate is a ValueError too
            raise
        except (ValueError, IndexError, OverflowError):  # the parser's message quotes a part of the URL
            raise LedgerUnavailable(_URL_FORM) from None


async def _keep_session(connection: object) -> None:
    """Nothing here changes a session, so the pool's reset would be a wasted round trip."""


def _too_slow() -> Exception:
    return Unreachable(f"the database at --ledger-url has not answered in {TIMEOUT_S:g} s")
