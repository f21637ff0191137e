"""The row that says whose ledger a database holds and how much of it, and whether that is what Redis expects."""

from typing import Any, NamedTuple

from fairlane.tenancy.store_api import LedgerUnavailable
from fairlane.tenancy.stores.postgres.cursors import START, Cursor, Moved
from fairlane.tenancy.stores.postgres.schema import FORMAT

_SELECT = "SELECT format, ledger_id, cursor_ms, cursor_number, rows_deleted FROM fairlane_ledger_state"


class State(NamedTuple):
    ledger_id: str | None = None
    end: Cursor = START
    rows_deleted: bool = False

    def is_foreign(self, moved: Moved) -> bool:
        return self.ledger_id != moved.ledger_id and self.end != START

    def lacks_records(self, moved: Moved) -> bool:
        return self.rows_deleted or self.end < moved.end

    def require_own(self, moved: Moved) -> None:
        if self.is_foreign(moved):
            raise LedgerUnavailable(
                "the database at --ledger-url holds the ledger of another Redis; give the right URLs, or if this Redis "
                "has lost its data, run `fairlane restore FILE --redis-url URL --ledger-url URL`"
            )

    def require_whole(self, moved: Moved) -> None:
        if self.lacks_records(moved):
            cause = "rows were deleted" if self.rows_deleted else "it is new, emptied or from an older backup"
            raise LedgerUnavailable(
                f"the database at --ledger-url lacks usage records that have left Redis, as {cause}; give the database "
                "that has them, run `fairlane restore`, or accept the loss by starting one server once with "
                "--ledger-accept-data-loss true"
            )


async def read_state(connection: Any, *, lock: bool = False) -> State:
    if not (row := await connection.fetchrow(_SELECT + (" FOR UPDATE" if lock else ""))):
        return State()
    version, ledger_id, ms, number, rows_deleted = row
    if version != FORMAT:
        raise LedgerUnavailable(
            f"the database at --ledger-url has format {version}, and this version of Fairlane reads {FORMAT}; "
            "upgrade Fairlane"
        )
    return State(ledger_id, Cursor(ms, number), rows_deleted)
