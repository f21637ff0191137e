"""Sums of the ledger for any period, and its records as rows."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from typing import Any, TypeVar

from msgspec.structs import asdict

from fairlane.money import format_money
from fairlane.prices import parse_terms
from fairlane.tenancy.periods import DAY_MS, END_OF_TIME_MS, HOUR_MS, MINUTE_MS
from fairlane.tenancy.records import Counts, Details, LedgerRecord, Rollup
from fairlane.tenancy.store_api import LedgerStore, Selection

Row = dict[str, Any]
Item = TypeVar("Item")
Group = tuple[str, ...]
ByPrices = dict[str, Counts]

SLICE_ITEMS = 64  # rollups or rows, which take about a millisecond

# No sums are stored by this group, as a tenant may give each request a key of its own. So a report reads records, and
# their number bounds its time and memory.
CACHE_KEY = "prompt_cache_key"
MAX_KEYED_RECORDS = 20_000
OLDER_REQUESTS = "(older)"  # in place of a key, for the requests before those
_RECORDS_PER_READ = 1000

_TIME_GROUPS: dict[str, Callable[[datetime], str]] = {
    "month": lambda moment: f"{moment:%Y-%m}",
    "day": lambda moment: f"{moment:%Y-%m-%d}",
    "hour": lambda moment: moment.replace(minute=0).isoformat(timespec="minutes").replace("+00:00", "Z"),
}
_LABEL_GROUPS: dict[str, Callable[[Rollup], str]] = {
    "key": lambda rollup: rollup.labels.key_id,
    "model": lambda rollup: rollup.labels.model,
    "tier": lambda rollup: rollup.labels.tier,
    "outcome": lambda rollup: rollup.outcome,
    "user": lambda rollup: rollup.user,
}
GROUPS = (*_TIME_GROUPS, *_LABEL_GROUPS, CACHE_KEY)
SERVER_GROUPS = ("month", "day", "model", "tier", "outcome")
USAGE_COLUMNS = (*Counts._fields, "cost", "unpriced_requests")
RECORD_COLUMNS = (
    *("cursor", "request_id", "tenant", "key", "model", "tier", "outcome", *Counts._fields[1:]),
    *("started_at", "finished_at", "input_price", "cached_price", "output_price", "cost"),
    *("discount_percent", "prepaid", "user", *Details.__struct_fields__),
)

_OFFSET_STEP_MS = 15 * MINUTE_MS  # every time zone's offset is a multiple of it


def iso_time(at_ms: int, zone: tzinfo = UTC) -> str:
    moment = datetime.fromtimestamp(at_ms // 1000, zone).replace(microsecond=at_ms % 1000 * 1000)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


async def usage(
    store: LedgerStore,
    tenant: str | None,
    start_ms: int = 0,
    end_ms: int = END_OF_TIME_MS,
    group_by: Sequence[str] = (),
    zone: tzinfo = UTC,
) -> tuple[Row, list[Row]]:
    """The total, and a row for each group, of requests that finished from `start_ms` up to `end_ms`.

    With no tenant it covers them all, and takes only whole UTC days and SERVER_GROUPS.
    """
    groups = await Sums(store, tenant, group_by, zone).between(start_ms, end_ms)
    total: ByPrices = {}
    rows: list[Row] = []
    async for some in in_slices(sorted(groups)):
        for group in some:
            if sums := {prices: counts for prices, counts in groups.pop(group).items() if any(counts)}:
                rows.append(row := dict(zip(group_by, group, strict=True)) | _priced(sums))
                if CACHE_KEY in group_by:
                    row["hit_rate"] = _hit_rate(row)
                for prices, counts in sums.items():
                    _add(total, prices, counts)
    return _priced(total), rows if group_by else []


def usage_columns(group_by: Sequence[str]) -> list[str]:
    return [*group_by, *USAGE_COLUMNS, *(["hit_rate"] if CACHE_KEY in group_by else [])]


class Sums:
    """Adds up a period by group and prices. It reads the longest rollups that lie within the period and one group."""

    def __init__(self, store: LedgerStore, tenant: str | None, group_by: Sequence[str], zone: tzinfo = UTC) -> None:
        self._store = store
        self._tenant = tenant
        self._group_by = group_by
        self._zone = zone
        self._by_user = "user" in group_by
        self._times = functools.cache(self._time_groups)
        self._groups: dict[Group, ByPrices] = {}

    async def between(self, start_ms: int, end_ms: int) -> dict[Group, ByPrices]:
        if self._tenant is None:
            await self._add(await self._store.daily_sums(start_ms, end_ms))
        elif CACHE_KEY in self._group_by:
            await self._add_by_cache_key(self._tenant, start_ms, end_ms)
        else:
            await self._cover(self._tenant, start_ms, end_ms, self._periods_ms())
        return self._groups

    def _periods_ms(self) -> Sequence[int]:
        if self._by_user:
            return (DAY_MS,)
        return (HOUR_MS,) if "hour" in self._group_by else (DAY_MS, HOUR_MS)

    async def _add_by_cache_key(self, tenant: str, start_ms: int, end_ms: int) -> None:
        """The newest records go under their keys. If there are more, the stored sums less those are OLDER_REQUESTS."""
        selection = Selection(start_ms, end_ms, newest_first=True)
        after = None
        left = MAX_KEYED_RECORDS
        while records := await self._store.records(tenant, after, min(left, _RECORDS_PER_READ) or 1, selection):
            if not left:
                await self._add_older(tenant, start_ms, end_ms)
                return
            async for some in in_slices(records):
                for _, lease, outcome, counts, finished_ms in some:
                    at_ms = finished_ms // _OFFSET_STEP_MS * _OFFSET_STEP_MS
                    rollup = Rollup(at_ms, lease.labels, outcome, counts, lease.user)
                    self._add_one(rollup, at_ms, lease.details.prompt_cache_key or "")
            after = records[-1].cursor
            left -= len(records)

    async def _add_older(self, tenant: str, start_ms: int, end_ms: int) -> None:
        keyed = self._groups
        self._groups = {}
        await self._cover(tenant, start_ms, end_ms, self._periods_ms())
        index = self._group_by.index(CACHE_KEY)
        async for some in in_slices(keyed.items()):
            for group, sums in some:
                older = self._groups.setdefault((*group[:index], OLDER_REQUESTS, *group[index + 1 :]), {})
                for prices, counts in sums.items():
                    _add(older, prices, Counts(*(-n for n in counts)))
                    _add(self._groups.setdefault(group, {}), prices, counts)

    async def _cover(self, tenant: str, start_ms: int, end_ms: int, periods_ms: Sequence[int]) -> None:
        for period_ms, first_ms, last_ms in _spans(start_ms, end_ms, periods_ms):
            if period_ms is None:
                for part in self._parts(first_ms, last_ms):
                    await self._add(await self._store.rollups(tenant, None, *part, self._by_user), at_ms=part[0])
                continue
            by_start: dict[int, list[Rollup]] = {}
            async for some in in_slices(await self._store.rollups(tenant, period_ms, first_ms, last_ms)):
                for rollup in some:
                    by_start.setdefault(rollup.start_ms, []).append(rollup)
            whole_ms = []
            for at_ms, rollups in sorted(by_start.items()):
                if self._times(at_ms) != self._times(at_ms + period_ms - 1):
                    for part in self._parts(at_ms, at_ms + period_ms):
                        await self._cover(tenant, *part, periods_ms[periods_ms.index(period_ms) + 1 :])
                    continue
                await self._add(rollups)
                whole_ms.append(at_ms)
            if self._by_user:
                for days_ms in (list(run) for _, run in itertools.groupby(whole_ms, self._times)):
                    await self._move_to_users(await self._store.user_sums(tenant, days_ms[0], days_ms[-1] + DAY_MS))

    def _parts(self, start_ms: int, end_ms: int) -> Iterator[tuple[int, int]]:
        """Cuts a short range wherever a month, a day or an hour of the report begins."""
        steps_ms = range(start_ms // _OFFSET_STEP_MS * _OFFSET_STEP_MS + _OFFSET_STEP_MS, end_ms, _OFFSET_STEP_MS)
        cuts_ms = [at_ms for at_ms in steps_ms if self._times(at_ms) != self._times(at_ms - _OFFSET_STEP_MS)]
        return itertools.pairwise([start_ms, *cuts_ms, end_ms])

    def _time_groups(self, at_ms: int) -> dict[str, str]:
        moment = datetime.fromtimestamp(at_ms // 1000, self._zone)
        return {name: label(moment) for name, label in _TIME_GROUPS.items() if name in self._group_by}

    async def _add(self, rollups: Iterable[Rollup], at_ms: int | None = None) -> None:
        async for some in in_slices(rollups):
            for rollup in some:
                self._add_one(rollup, rollup.start_ms if at_ms is None else at_ms, OLDER_REQUESTS)

    def _add_one(self, rollup: Rollup, at_ms: int, cache_key: str) -> None:
        times = self._times(at_ms)
        group = tuple(
            cache_key if name == CACHE_KEY else times.get(name) or _LABEL_GROUPS[name](rollup)
            for name in self._group_by
        )
        _add(self._groups.setdefault(group, {}), rollup.labels.prices, rollup.counts)

    async def _move_to_users(self, rollups: list[Rollup]) -> None:
        """Their days' rollups have been added under no user."""
        await self._add(rollups)
        await self._add(each._replace(user="", counts=Counts(*(-n for n in each.counts))) for each in rollups)


def _spans(start_ms: int, end_ms: int, periods_ms: Sequence[int]) -> Iterator[tuple[int | None, int, int]]:
    """Covers a range with the longest whole periods that fit, so that only what is left needs raw records."""
    if start_ms >= end_ms:
        return
    if not periods_ms:
        yield None, start_ms, end_ms
        return
    period, *shorter = periods_ms
    first = -(-start_ms // period) * period
    last = end_ms // period * period
    if first >= last:
        yield from _spans(start_ms, end_ms, shorter)
    else:
        yield from (*_spans(start_ms, first, shorter), (period, first, last), *_spans(last, end_ms, shorter))


async def in_slices(items: Iterable[Item]) -> AsyncIterator[list[Item]]:
    """Lets the event loop serve others between one slice and the next."""
    remaining = iter(items)
    while some := list(itertools.islice(remaining, SLICE_ITEMS)):
        yield some
        await asyncio.sleep(0)


def _add(sums: ByPrices, prices: str, counts: Counts) -> None:
    sums[prices] = sums[prices].plus(counts) if prices in sums else counts


def _priced(sums: ByPrices) -> Row:
    """A correction has a cost, and is no request."""
    costs = [parse_terms(prices).cost(*counts) for prices, counts in sums.items() if prices]
    priced = {
        "cost": format_money(sum(costs)) if costs else None,
        "unpriced_requests": sums.get("", Counts()).requests,
    }
    served = (counts for prices, counts in sums.items() if not parse_terms(prices).fee)
    return functools.reduce(Counts.plus, served, Counts())._asdict() | priced


def _hit_rate(row: Row) -> float | None:
    return round(row["cached_tokens"] / row["prompt_tokens"], 4) if row["prompt_tokens"] else None


def record_row(record: LedgerRecord, zone: tzinfo = UTC) -> Row:
    lease = record.lease
    terms = lease.labels.terms
    priced = [*terms.prices, format_money(terms.cost(*record.counts))] if terms.prices else [None] * 4
    times = (iso_time(lease.started_ms, zone), iso_time(record.finished_ms, zone))
    values = (
        *(record.cursor, lease.request_id, lease.tenant, *lease.labels[:3], record.outcome, *record.counts[1:]),
        *(*times, *priced, terms.discount_percent, terms.prepaid, lease.user or None, *asdict(lease.details).values()),
    )
    return dict(zip(RECORD_COLUMNS, values, strict=True))
