"""A tenant's bill for a period. Nothing is rounded, so the lines add up to the total, and the total is the ledger's."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fairlane.money import Money, format_money
from fairlane.prices import TOKEN_KINDS, Terms, parse_terms
from fairlane.tenancy.payments import Entry, Payments, correction_record_id
from fairlane.tenancy.records import CORRECTION, Counts
from fairlane.tenancy.reports import Row, Sums, in_slices
from fairlane.tenancy.store_api import LedgerStore


class Line(NamedTuple):
    model: str | None
    tier: str | None
    kind: str
    tokens: int | None
    unit_price: str | None  # for a million tokens, before the discount; None if they had no price
    discount_percent: str
    amount: Money
    prepaid: bool  # it has been taken from the balance
    description: str | None = None


async def invoice(ledger: LedgerStore, payments: Payments, tenant_id: str, start_ms: int, end_ms: int) -> Row:
    groups = await Sums(ledger, tenant_id, ("model", "tier")).between(start_ms, end_ms)
    entries = await payments.entries(CORRECTION, tenant_id)
    corrections = {correction_record_id(tenant_id, entry.id): entry for entry in entries}
    sums = [(group, *each) for group, by_prices in groups.items() for each in by_prices.items()]
    lines: list[Line] = []
    requests = 0
    async for some in in_slices(sorted(sums, key=lambda each: (not each[0][0], each[:2]))):
        for (model, tier), prices, counts in some:
            terms = parse_terms(prices)
            if terms.fee:
                lines.append(_correction_line(terms, counts, corrections))
            else:
                lines += _token_lines(model, tier, terms, counts)
                requests += counts.requests
    total = sum(line.amount for line in lines)
    prepaid = sum(line.amount for line in lines if line.prepaid)
    return {
        "lines": [line._asdict() | {"amount": format_money(line.amount)} for line in lines],
        "requests": requests,
        "unpriced_requests": sum(counts.requests for _, prices, counts in sums if not prices),
        "total": format_money(total),
        "paid_from_balance": format_money(prepaid),
        "due": format_money(total - prepaid),
    }


def _token_lines(model: str, tier: str, terms: Terms, counts: Counts) -> Iterator[Line]:
    tokens = (counts.prompt_tokens - counts.cached_tokens, counts.cached_tokens, counts.completion_tokens)
    for kind, count, price, rate in zip(TOKEN_KINDS, tokens, terms.prices or [None] * 3, terms.rates, strict=True):
        if count:
            yield Line(model, tier, kind, count, price, terms.discount_percent, count * rate, terms.prepaid)


def _correction_line(terms: Terms, counts: Counts, corrections: Mapping[str, Entry]) -> Line:
    entry = corrections.get(terms.reference)
    description = entry.reason if entry else None
    if entry and entry.request_id:
        description = f"{description} ({entry.request_id})"
    return Line(None, None, CORRECTION, None, None, "0", terms.cost(*counts), terms.prepaid, description)
