"""The soak's checks of money. Amounts are worked out here from the records' token counts, and must match exactly."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from fairlane.bench.soak.accounts import BALANCE, DISCOUNT_PERCENT, PRICES, SPEND_PER_DAY, SPEND_PER_MONTH, Account
from fairlane.bench.soak.checks import CORRECTION, Check, Record

# The start of a record's `finished_at` that names the window in which it counts.
_WINDOW_CHARACTERS = {BALANCE: 0, SPEND_PER_MONTH: len("2027-01"), SPEND_PER_DAY: len("2027-01-01")}


@dataclass(frozen=True)
class Books:
    """What the server says of an account once it is idle."""

    account: Account
    records: Sequence[Record]
    invoice: dict[str, Any]
    credits: dict[str, Any]
    used: dict[str, Any]
    today: str  # in UTC, as `used` was read


def all_checks(books: Sequence[Books]) -> list[Check]:
    return [costs(books), invoices(books), meters(books), *(limit(each) for each in books if each.account.limit)]


def costs(books: Sequence[Books]) -> Check:
    requests = [record for each in books for record in each.records if record["outcome"] != CORRECTION]
    wrong = [record for record in requests if record["cost"] is None or Decimal(record["cost"]) != _price(record)]
    corrected = all(
        _sum(record for record in each.records if record["outcome"] == CORRECTION) == each.account.corrections
        for each in books
    )
    text = f"costs: {len(wrong)} of {len(requests)} records differ from their tokens at the prices that were set"
    return not wrong and corrected, text + (
        "" if corrected else ", and the corrections differ from those that were made"
    )


def invoices(books: Sequence[Books]) -> Check:
    def is_right(each: Books) -> bool:
        total = _sum(each.records)
        prepaid = total if each.account.limit == BALANCE else 0
        stated = [Decimal(each.invoice[name]) for name in ("total", "paid_from_balance", "due")]
        lines = sum(Decimal(line["amount"]) for line in each.invoice["lines"])
        return [lines, *stated] == [total, total, prepaid, total - prepaid]

    wrong = [each for each in books if not is_right(each)]
    total = sum(_sum(each.records) for each in books)
    return not wrong, f"invoices: {len(wrong)} of {len(books)} differ from their records, which cost {total:f}"


def meters(books: Sequence[Books]) -> Check:
    """The counters that enforce the limits."""

    def is_right(each: Books) -> bool:
        spent = [
            _sum(record for record in each.records if record["finished_at"].startswith(window))
            for window in (each.today, each.today[: _WINDOW_CHARACTERS[SPEND_PER_MONTH]])
        ]
        counted = [Decimal(each.used[name]) for name in ("spend_today", "spend_this_month", "spend_held", "open")]
        return counted == [*spent, 0, 0]

    wrong = [each for each in books if not is_right(each)]
    return not wrong, f"meters: {len(wrong)} of {len(books)} differ from their records, or still hold a reservation"


def limit(books: Books) -> Check:
    """A limit that never ran out has not been tested, so that fails too."""
    account = books.account
    overruns = _overruns(books)
    passed = account.times_run_out > 0 and not overruns
    text = f"{account.limit}: ran out {account.times_run_out} times, and was overrun {overruns} times"
    if account.limit == BALANCE:
        charged = _sum(books.records)
        balance = Decimal(books.credits["balance"])
        listed = sum(Decimal(credit["amount"]) for credit in books.credits["data"])
        passed = passed and listed == account.allowed and balance == account.allowed - charged
        text += f"; {account.allowed:f} was paid, {listed:f} credited and {charged:f} charged, and {balance:f} is left"
    return passed, text


def _overruns(books: Books) -> int:
    """The records after which more had been spent than was allowed when they ended."""
    account = books.account
    assert account.limit
    top_ups = deque(account.top_ups)
    spent: defaultdict[str, Decimal] = defaultdict(Decimal)
    overruns = 0
    for record in sorted(books.records, key=lambda record: record["finished_at"]):
        while top_ups and top_ups[0].last_finished_at < record["finished_at"]:
            top_ups.popleft()
        if record["outcome"] == CORRECTION and account.limit == SPEND_PER_MONTH:
            continue  # a correction belongs to no key
        window = record["finished_at"][: _WINDOW_CHARACTERS[account.limit]]
        spent[window] += Decimal(record["cost"] or 0)
        if spent[window] > (top_ups[0].allowed if top_ups else account.allowed):
            overruns += 1
    return overruns


def _price(record: Record) -> Decimal:
    prices = PRICES.get(record["tier"], PRICES["default"])
    cached = record["cached_tokens"]
    tokens: dict[str, int] = {
        "input": record["prompt_tokens"] - cached,
        "cached": cached,
        "output": record["completion_tokens"],
    }
    listed = sum(count * Decimal(prices[kind]) for kind, count in tokens.items())
    return listed * (1 - Decimal(DISCOUNT_PERCENT) / 100) / 10**6


def _sum(records: Iterable[Record]) -> Decimal:
    return sum((Decimal(record["cost"] or 0) for record in records), Decimal(0))
