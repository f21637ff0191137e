"""A ledger record as a row of `fairlane_ledger`, and back."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from fairlane.money import format_money
from fairlane.tenancy.records import Counts, Details, Labels, Lease, LedgerRecord
from fairlane.tenancy.stores.postgres.cursors import Cursor

COLUMNS = (
    *("cursor_ms", "cursor_number", "started_at", "finished_at", *Counts._fields[1:]),
    *("request_id", "tenant", *Labels._fields, "outcome", "end_user", "prepaid", "cost", "details"),
)

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
_ESCAPE = "\uffff"  # a noncharacter, which Unicode sets aside for such uses
_ESCAPED = re.compile(f"{_ESCAPE}(.)")


def escape(text: str) -> str:
    """PostgreSQL's text and jsonb cannot hold NUL."""
    return text.replace(_ESCAPE, 2 * _ESCAPE).replace("\0", f"{_ESCAPE}0")


def unescape(text: str) -> str:
    if _ESCAPE not in text:
        return text
    return _ESCAPED.sub(lambda match: "\0" if match[1] == "0" else match[1], text)


def to_row(record: LedgerRecord) -> tuple[object, ...]:
    lease = record.lease
    terms = lease.labels.terms
    details = {
        name: escape(value) if isinstance(value, str) else value
        for name, value in msgspec.to_builtins(lease.details).items()
    }
    return (
        *Cursor.parse(record.cursor),
        _EPOCH + lease.started_ms * _MILLISECOND,
        _EPOCH + record.finished_ms * _MILLISECOND,
        *record.counts[1:],
        *map(escape, (lease.request_id, lease.tenant, *lease.labels, record.outcome)),
        escape(lease.user) or None,
        terms.prepaid,
        format_money(terms.cost(*record.counts)) if terms.prices else None,
        msgspec.json.encode(details).decode(),
    )


def from_row(row: Sequence[Any]) -> LedgerRecord:
    ms, number, started_at, finished_at, prompt, cached, completion, *texts, user, _, _, details_json = row
    request_id, tenant, *labels, outcome = map(unescape, texts)
    details = msgspec.json.decode(details_json)
    details |= {name: unescape(value) for name, value in details.items() if isinstance(value, str)}
    started_ms, finished_ms = ((at - _EPOCH) // _MILLISECOND for at in (started_at, finished_at))
    lease = Lease(
        request_id, tenant, Labels(*labels), started_ms, unescape(user or ""), msgspec.convert(details, Details)
    )
    return LedgerRecord(str(Cursor(ms, number)), lease, outcome, Counts(1, prompt, cached, completion), finished_ms)
