"""Where tokens are billed: which tokens count, at what price, and the one ledger record that a request ends with."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.engine_api import Usage
from fairlane.gateway.errors import GatewayError, store_unavailable
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.pipeline.output_processor import Choice
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.tenancy.ledger_writer import LedgerWriter
from fairlane.tenancy.pricing import label_for
from fairlane.tenancy.records import Labels, Lease, LedgerRecord, Outcome
from fairlane.tenancy.store_api import LedgerStore


class Ending(NamedTuple):
    """How a request ended: what the ledger says, and what the caller is told."""

    outcome: Outcome | None  # None is a refusal by the scheduler, which leaves no record
    error: Exception | None = None

    @classmethod
    def after(cls, error: Exception) -> "Ending":
        """Only an error of the server's own makes a request free."""
        is_callers_fault = isinstance(error, GatewayError) and error.status < 500
        return cls("cancelled" if is_callers_fault else "failed", error)


COMPLETED = Ending("completed")


def count_usage(choices: Sequence[Choice]) -> Usage:
    """The billable tokens so far. A prompt counts once, by whichever of its choices computed the most of it."""
    by_prompt: dict[int, Choice] = {}
    for choice in choices:
        counted = by_prompt.setdefault(choice.prompt_index, choice)
        if (choice.prompt_tokens, -choice.cached_tokens) > (counted.prompt_tokens, -counted.cached_tokens):
            by_prompt[choice.prompt_index] = choice
    return Usage(
        prompt_tokens=sum(choice.prompt_tokens for choice in by_prompt.values()),
        cached_tokens=sum(choice.cached_tokens for choice in by_prompt.values()),
        completion_tokens=sum(choice.output_tokens for choice in choices),
    )


def with_details(lease: Lease, stats: RequestStats) -> Lease:
    return replace(lease, details=stats.details())


class Billing:
    def __init__(self, ledger: LedgerStore, writer: LedgerWriter) -> None:
        self._ledger = ledger
        self.writer = writer

    def new_lease(self, context: RequestContext) -> Lease:
        """The lease carries the price on arrival, so that a later change of prices leaves the record alone."""
        stats = context.stats
        prices = label_for(context.tenant, context.price_tables, stats.priced_as, context.tier)
        labels = Labels(context.key_id, stats.model, context.tier, prices)
        return Lease(
            stats.request_id, context.tenant.id, labels, int(stats.arrived_at * 1000), context.user, stats.details()
        )

    async def settle(self, lease: Lease, ending: Ending, usage: Usage, stats: RequestStats) -> tuple[Ending, Usage]:
        """Writes a request's record. A completed request whose record cannot be written fails, and costs nothing.

        A batch line is billed only if it completes, and then by `settle_batch_line`, once its result is on disk.
        """
        if stats.is_batch:
            if ending.error:
                await self.release(lease)
            return ending, usage
        if ending.outcome in (None, "failed"):
            usage = Usage()
        began_s = time.monotonic()
        recorded = await self.writer.settle(lease, ending.outcome, usage)
        if not recorded and ending.outcome == "completed":
            ending = Ending("failed", store_unavailable())
            usage = Usage()
        stats.ledger_s = time.monotonic() - began_s
        stats.outcome = ending.outcome
        stats.usage = usage
        return ending, usage

    async def settle_batch_line(self, lease: Lease, usage: Usage) -> bool:
        """False if the lease has expired, so that the line must be run again. Raises StoreUnavailable."""
        return await self._ledger.settle(lease, "completed", usage)

    async def earlier_bill(self, lease: Lease) -> Usage | None:
        """What a batch line has been billed already. Drops any lease of an earlier try. Raises StoreUnavailable."""
        if await self._ledger.settle(lease, None, Usage()) or not (record := await self._ledger.find(lease.request_id)):
            return None
        return Usage(*record.counts[1:])

    async def close_abandoned(self, lease: Lease) -> LedgerRecord | None:
        """The record of a request that no replica is running. An open lease ends free. Raises StoreUnavailable."""
        await self.writer.settle_deferred(lease.request_id)
        await self._ledger.settle(lease, "interrupted", Usage())
        return await self._ledger.find(lease.request_id)

    async def refund_record(self, record: LedgerRecord) -> None:
        """Raises StoreUnavailable."""
        await self._ledger.settle(record.lease, "failed", Usage())

    async def refund(self, context: RequestContext) -> None:
        """For a request that was billed, and then failed by the server's fault. It is retried if the store is down."""
        context.stats.outcome = "failed"
        context.stats.usage = Usage()
        await self.writer.settle(self.new_lease(context), "failed", Usage())

    async def release(self, lease: Lease) -> None:
        """Returns a lease with no charge and no record."""
        await self.writer.settle(lease, None, Usage())
