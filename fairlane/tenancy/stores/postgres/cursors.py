"""Positions in the ledger. A record keeps its Redis stream id, "TIME-NUMBER", as its cursor in PostgreSQL."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_PART = 10**18 - 1


class Cursor(NamedTuple):
    ms: int
    number: int  # counts the records, so it alone names one

    @classmethod
    def parse(cls, text: str | None) -> "Cursor":
        return cls(*map(int, text.split("-"))) if text else START

    @property
    def previous(self) -> "Cursor":
        """The last that a record could have before this one."""
        return Cursor(self.ms, self.number - 1) if self.number else max(START, Cursor(self.ms - 1, MAX_PART))

    def __str__(self) -> str:
        return f"{self.ms}-{self.number}"


START = Cursor(0, 0)  # before every record


class Moved(NamedTuple):
    """What Redis says that the database holds."""

    ledger_id: str | None  # None until a database has been used
    end: Cursor  # the records up to here have left Redis
    refunded: Sequence[int]  # the numbers of rows that no longer count, although the database may not know it yet
    refund_count: int  # it grows with each such refund
