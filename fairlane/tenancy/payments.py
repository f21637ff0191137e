"""Credits add to a tenant's balance, and corrections change its bill. The caller's id makes each happen once."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from fairlane.money import MAX_TOTAL, UNIT, format_money, to_money
from fairlane.prices import correction_label
from fairlane.tenancy.documents import Documents, audit_entry, encode
from fairlane.tenancy.records import Actor, Credited, Labels, Lease, Tenant
from fairlane.tenancy.store_api import CREDITED, Change, Posting, Store

Kind = Literal["credit", "correction"]


class Entry(Struct, frozen=True):
    """A credit or a correction. Its document's kind is KIND:TENANT, and its name is its id."""

    id: str
    amount: str
    created_at: float
    reason: str | None = None
    request_id: str | None = None  # that a correction is for
    created_by: str | None = None


class CannotPost(Exception):
    def __init__(self, code: Literal["id_reused", "insufficient_balance", "total_too_large"], message: str) -> None:
        super().__init__(message)
        self.code = code


def correction_record_id(tenant_id: str, entry_id: str) -> str:
    return f"cor_{hashlib.sha256(f'{tenant_id}/{entry_id}'.encode()).hexdigest()[:32]}"


def total_of(credits: Iterable[Entry], earlier: Credited | None = None) -> Credited:
    credited = earlier or Credited()
    for credit in sorted(credits, key=lambda each: each.created_at):
        amount = to_money(credit.amount)
        total = format_money(to_money(credited.total) + amount)
        credited = Credited(total, credit.amount if amount > 0 else credited.latest)
    return credited


class Payments(Documents):
    def __init__(self, store: Store) -> None:
        super().__init__(store.directory)
        self._ledger = store.ledger

    async def entries(self, kind: Kind, tenant_id: str) -> list[Entry]:
        """Newest first."""
        return sorted(await self._scan(f"{kind}:{tenant_id}", Entry), key=lambda each: -each.created_at)

    async def post(self, kind: Kind, tenant: Tenant, entry: Entry, by: Actor) -> tuple[Entry, bool]:
        """The entry with this id, and whether it is new."""
        documents = f"{kind}:{tenant.id}"
        posted = None
        while not (earlier := (await self._read(documents, entry.id, Entry))[1]):
            if posted == "insufficient":
                message = "This would take the balance below zero, or below what requests in progress have reserved."
                raise CannotPost("insufficient_balance", message)
            change = Change(documents, entry.id, None, encode(entry))
            details = {name: getattr(entry, name) for name in ("id", "amount", "reason", "request_id")}
            posting = Posting(tenant.id, [change], audit_entry(f"{kind}.create", tenant.id, details, by), 0, None)
            posting = await (
                self._credit(posting, entry) if kind == "credit" else self._correction(posting, tenant, entry)
            )
            if (posted := await self._ledger.post(posting)) == "done":
                return entry, True
        if earlier.amount != entry.amount:
            message = f"This id was used for a {kind} of {earlier.amount}. A new {kind} needs a new id."
            raise CannotPost("id_reused", message)
        return earlier, False

    async def _credit(self, posting: Posting, entry: Entry) -> Posting:
        body, earlier = await self._read(CREDITED, posting.tenant, Credited)
        credited = total_of([entry], earlier)
        if to_money(credited.total) > MAX_TOTAL * UNIT:
            raise CannotPost("total_too_large", f"A tenant's credits may add up to {MAX_TOTAL:,} at most.")
        changes: Sequence[Change] = [*posting.changes, Change(CREDITED, posting.tenant, body, encode(credited))]
        return posting._replace(changes=changes, debit=-to_money(entry.amount))

    async def _correction(self, posting: Posting, tenant: Tenant, entry: Entry) -> Posting:
        """It is dated now, so that no past bill changes. One for a request is paid in the way that the request was."""
        corrected = await self._ledger.find(entry.request_id) if entry.request_id else None
        prepaid = corrected.lease.labels.terms.prepaid if corrected else tenant.prepaid
        record_id = correction_record_id(tenant.id, entry.id)
        labels = Labels("", "", "", correction_label(entry.amount, record_id, prepaid=prepaid))
        lease = Lease(record_id, tenant.id, labels, int(1000 * time.time()), corrected.lease.user if corrected else "")
        return posting._replace(debit=to_money(entry.amount) if prepaid else 0, correction=lease)
