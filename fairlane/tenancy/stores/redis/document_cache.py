"""A replica's cache of the documents that every request reads after its key: tenants, plans and prices.

Every reply from the script says where the audit log ends, and the cache answers only if it has followed the log that
far. Otherwise the documents are read, and the same call says which others have changed. A request's key is always read
from Redis, and that reply vouches for the rest. So no change is missed, and nothing is trusted while Redis is away.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from fairlane.tenancy.stores.redis.connection import Connection

MAX_DOCUMENTS = 10_000  # the most recently used
MAX_ENTRIES_BEHIND = 200  # of the audit log; a cache that is further behind is emptied

_Name = tuple[str, str]  # a kind and a name


class DocumentCache:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._bodies: OrderedDict[_Name, str | None] = OrderedDict()
        self._cursor: str | None = None  # of the audit entry after which the bodies were right

    async def get_many(self, names: Sequence[_Name]) -> list[str | None]:
        if self._cursor != self._connection.audit_end or not all(name in self._bodies for name in names):
            return await self._read(names)
        for name in names:
            self._bodies.move_to_end(name)
        return [self._bodies[name] for name in names]

    async def _read(self, names: Sequence[_Name]) -> list[str | None]:
        cursor = self._cursor
        end, changes, bodies = await self._connection.call(
            "get_with_changes", cursor or "", MAX_ENTRIES_BEHIND, *itertools.chain(*names), lane="documents"
        )
        if self._cursor == cursor:  # or another read has moved it meanwhile
            self._drop(changes)
            self._cursor = end
        if self._cursor == end:
            self._keep(names, bodies)
        return list(bodies)

    def _drop(self, changes: list[str] | None) -> None:
        if changes is None:
            self._bodies.clear()
        for changed in changes or ():
            for name in msgspec.json.decode(changed, type=list[_Name]):
                self._bodies.pop(name, None)

    def _keep(self, names: Sequence[_Name], bodies: Sequence[str | None]) -> None:
        self._bodies.update(zip(names, bodies, strict=True))
        while len(self._bodies) > MAX_DOCUMENTS:
            self._bodies.popitem(last=False)
