"""Runs a batch's lines through the OpenAI adapter and the pipeline, so that each is journaled and billed once."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from fairlane.batches import results
from fairlane.batches.journal import Billed, Journal, LineResult
from fairlane.batches.lines import Line, ScannedLine, scan_lines
from fairlane.batches.records import BatchError, line_request_id, new_id
from fairlane.batches.steps import Steps
from fairlane.engine_api import Usage
from fairlane.gateway.batch.billed_meter import BilledMeter
from fairlane.gateway.batch.storage import BatchStorage
from fairlane.gateway.batch.tenant_slots import TenantSlots
from fairlane.gateway.errors import (
    GatewayError,
    RequestAborted,
    as_gateway_error,
    release_frames,
    tenant_suspended,
    unsupported,
)
from fairlane.gateway.inference.call import Call, Reply
from fairlane.gateway.inference.client_ids import as_label
from fairlane.gateway.observability.recorder import RequestRecorder
from fairlane.gateway.observability.request_stats import RequestStats, TraceNotes
from fairlane.gateway.openai.adapter.call import CompletionCall, parse_call
from fairlane.gateway.openai.adapter.errors import error_document
from fairlane.gateway.openai.pooling.calls import POOLING_PARSERS
from fairlane.gateway.openai.responses.call import ResponsesAdapter
from fairlane.gateway.openai.responses.protocol import RESPONSES_PATH
from fairlane.gateway.pipeline.events import Finished
from fairlane.gateway.pipeline.pipeline import Pipeline
from fairlane.gateway.pipeline.pooling_request import Pooled, PoolRequest
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.gateway.storage import Interrupted, OutOfRoom
from fairlane.gateway.tasks import run_until
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.meter import Allowance
from fairlane.tenancy.records import BATCH_TIER, Key, Labels, Lease
from fairlane.tenancy.store_api import MeterStore, StoreUnavailable
from fairlane.throttle import Throttle

logger = logging.getLogger(__name__)

RETRY_S = 1.0
_MAX_SERVER_ERRORS = 3  # of one line, before the error becomes its result
_MAX_QUOTA_FAILURES = 3  # lines that exhaust the quota while running alone; the rest then fail untried unless it grows
_SMALL_BODY_BYTES = 16 << 10
_SMALL_REPLY_TOKENS = 256

Result = TypeVar("Result")


class _QuotaExhausted(GatewayError):
    def __init__(self, limit: str | None, *, retryable: bool) -> None:
        message = "A quota, a spend limit or the prepaid balance has too little left for this request's whole reply."
        super().__init__(429, message, code="insufficient_quota", retryable=retryable, limit=limit)


@dataclass(frozen=True)
class LineDependencies:
    """What running a line needs, the same for every batch."""

    pipeline: Pipeline
    directory: Directory
    meter: MeterStore
    storage: BatchStorage
    recorder: RequestRecorder
    throttle: Throttle
    responses: ResponsesAdapter


class LineRunner:
    def __init__(
        self,
        dependencies: LineDependencies,
        tenant_id: str,
        key_id: str,
        batch_id: str,
        journal: Journal,
        slots: TenantSlots,
        owns_batch: Callable[[], bool] = lambda: True,
    ) -> None:
        """`owns_batch` is asked on the writing thread, just before each write to the journal."""
        self._pipeline = dependencies.pipeline
        self._billing = dependencies.pipeline.billing
        self._directory = dependencies.directory
        self._meter = dependencies.meter
        self._recorder = dependencies.recorder
        self._responses = dependencies.responses
        self._in_thread = partial(dependencies.storage.run, f"{tenant_id}/journal")
        self._storage = dependencies.storage
        self._queue = f"{tenant_id}/lines"
        self._tenant_id = tenant_id
        self._key_id = key_id
        self._batch_id = batch_id
        self._journal = journal
        self._slots = slots
        self._owns_batch = owns_batch
        self._stopped = asyncio.Event()
        self._has_logged_loss = False
        self.latest_key: Key | None = (
            None  # the batch's, or the last that has replaced it; its worker keeps it up to date
        )
        self.queued_at: float | None = None  # when the batch was created
        self.out_of_room: BatchError | None = None  # set if it stopped because a result did not fit on disk
        self._near_quota = False  # then lines run one at a time, so that what is left goes to whole replies
        self._quota_periods: list[tuple[str, int, range | None]] | None = None  # each one's title, size and period
        self._quotas_at_failures: list[list[Allowance]] = []

    def stop(self) -> None:
        """Aborts the running lines, which are not billed."""
        self._stopped.set()

    async def recover(self) -> None:
        """Bills the results that a crash left in the journal unbilled."""
        for number, (lease, usage, *_) in list(self._journal.unbilled.items()):
            await self._retry(partial(self._recover_line, number, lease, usage))

    async def run(self, source: Path, *, only_billed: bool = False) -> bool:
        """Returns True when every line has a result, or False after a stop.

        `only_billed` is for a batch that is ending early: it runs just the billed lines whose answers were lost.
        """
        with closing(scan_lines(source)) as lines:
            async with asyncio.TaskGroup() as tasks:
                while await self._start_line(lines, tasks, only_billed=only_billed):
                    pass
        return not self._stopped.is_set()

    async def _recover_line(self, number: int, lease: Lease, usage: Usage) -> None:
        """The ledger's record may be for a later try, whose result was lost. This result is then not the one billed."""
        settled = await self._billing.settle_batch_line(lease, usage)
        if settled and await self._billing.earlier_bill(lease) == usage:
            await self._write(Billed(number, usage))
        else:
            del self._journal.unbilled[number]

    async def _start_line(self, lines: Iterator[ScannedLine], tasks: asyncio.TaskGroup, *, only_billed: bool) -> bool:
        """A line is read only once its tenant has room for it. False at the end of the file, or after a stop."""
        slots = self._slots
        if not await self._acquire(slots.reading):
            return False
        try:
            if not slots.has_room:
                await run_until(slots.wait_for_room(), self._stopped)
            # A job on a thread waits for the throttle, so lines start no faster than the tenant's share allows.
            found = await self._storage.run_steps(
                self._queue, self._next_due(lines), lambda: not self._stopped.is_set()
            )
            if not found:
                return False
            number, line = found
            if not only_billed or number in self._journal.lost or await self._earlier_bill(number):
                held = ExitStack()
                held.enter_context(slots.holding(choices=1, line_bytes=len(line.body)))
                task = tasks.create_task(self._run_line(number, line, may_wait=not only_billed))
                task.add_done_callback(lambda _: held.close())
            return True
        except Interrupted:
            return False
        except StoreUnavailable as error:
            logger.error("Batch %s was interrupted, and will be retried: %s", self._batch_id, error)
            self.stop()
            return False
        finally:
            slots.reading.release()

    def _next_due(self, lines: Iterator[ScannedLine]) -> Steps[tuple[int, Line] | None]:
        for found in lines:
            if found and isinstance(found[1], Line) and found[0] not in self._journal.finished:
                return found[0], found[1]
            yield
        return None

    async def _acquire(self, lock: asyncio.Lock) -> bool:
        """Other batches may hold the lock for long, and a stop must not wait for them."""
        return not self._stopped.is_set() and bool(await run_until(lock.acquire(), self._stopped))

    async def _run_line(self, number: int, line: Line, *, may_wait: bool) -> None:
        """Tries a line until it has a result, which may be an error."""
        server_errors = itertools.count(1)
        while not self._stopped.is_set():
            stats = RequestStats("POST", line.url, tenant=self._tenant_id, key_id=self._key_id, batch_id=self._batch_id)
            stats.request_id = line_request_id(self._batch_id, number)
            stats.tier = BATCH_TIER
            stats.is_inference = True
            stats.trace = TraceNotes() if self._recorder.is_tracing else None
            try:
                if await self._attempt(number, line, stats):
                    self._recorder.record(stats)
                    return
            except RequestAborted:
                return
            except Exception as error:
                failure = as_gateway_error(error, stats.request_id)
                release_frames(error)
                waits = _is_transient(failure) or (may_wait and failure.status == 403)
                if not waits and (failure.status < 500 or next(server_errors) == _MAX_SERVER_ERRORS):
                    await self._fail(number, line, stats, failure)
                    return
            await run_until(asyncio.sleep(RETRY_S), self._stopped)

    async def _fail(self, number: int, line: Line, stats: RequestStats, error: GatewayError) -> None:
        output = results.output_line(number, line.custom_id, error.status, stats.request_id, error_document(error))
        await self._write(LineResult(number, output))
        stats.status = error.status
        stats.note_error(error)
        self._recorder.record(stats)

    async def _attempt(self, number: int, line: Line, stats: RequestStats) -> bool:
        """Whether the line was journaled and billed. If not, it leaves no record."""
        call = await self._compute(partial(self._parse, line), is_small=len(line.body) <= _SMALL_BODY_BYTES)
        choice_count = call.request.choice_count if isinstance(call, CompletionCall) else 1
        with self._slots.holding(choices=min(choice_count, self._slots.max_choices) - 1):
            bill = await self._earlier_bill(number)
            if bill or number in self._journal.lost:
                return await self._answer_again(number, line, call, stats, bill or self._journal.lost[number])
            answer = self._answer_alone if self._near_quota else self._answer
            return await answer(number, line, call, stats)

    def _parse(self, line: Line) -> Call:
        parsers = POOLING_PARSERS | {RESPONSES_PATH: self._responses.parse}
        call = parsers.get(line.url, partial(parse_call, line.url))(bytes(line.body))
        for name in ("stream", "deadline_ms"):
            if getattr(call.delivery, name):
                raise unsupported(name, "Leave it out of a batch's requests.")
        return call

    async def _earlier_bill(self, number: int) -> Usage | None:
        labels = Labels(self._key_id, "", BATCH_TIER, "")
        return await self._billing.earlier_bill(
            Lease(line_request_id(self._batch_id, number), self._tenant_id, labels, 0)
        )

    async def _answer_alone(self, number: int, line: Line, call: Call, stats: RequestStats) -> bool:
        if not await self._acquire(self._slots.exclusive):
            return False
        try:
            self._check_for_new_quota(quotas := await self._quotas())
            failures = self._quotas_at_failures
            if len(failures) >= _MAX_QUOTA_FAILURES and not _has_grown(quotas, failures[-1]):
                raise _QuotaExhausted(None, retryable=False)
            return not self._stopped.is_set() and await self._answer(number, line, call, stats)
        except _QuotaExhausted as error:
            if not error.retryable:
                self._quotas_at_failures.append(await self._quotas())
            raise
        finally:
            self._slots.exclusive.release()

    def _check_for_new_quota(self, quotas: list[Allowance]) -> None:
        """With new limits or credit, or in a new day or month, lines run together again."""
        current = [(quota.title, quota.limit, quota.period_ms) for quota in quotas]
        if self._quota_periods not in (None, current):
            self._near_quota = False
            self._quotas_at_failures = []
        self._quota_periods = current

    async def _quotas(self) -> list[Allowance]:
        status = await self._meter.limit_status(self._tenant_id, self._key_id)
        return [each for each in status.allowances() if each.kind.is_quota]

    async def _answer(self, number: int, line: Line, call: Call, stats: RequestStats) -> bool:
        context = await self._context(stats, call)
        request, reply = await call.open(context)
        with closing(reply):
            finished = await self._generate(request, context, reply)
            try:
                parts = await reply.end(finished)
            except Exception:
                await self._billing.release(finished.lease)
                raise
        lease, usage = finished.lease, finished.usage
        stats.status = 200
        stats.outcome = "completed"
        stats.usage = usage
        if not await self._write_answer(number, line, parts, finished):
            await self._billing.release(lease)
            return False
        billed = await self._retry(partial(self._billing.settle_batch_line, lease, usage))
        if billed is False:  # the lease has expired, so the line must run again
            self._journal.unbilled.pop(number, None)
        return bool(billed) and await self._write(Billed(number, usage))

    async def _generate(
        self, request: GenerationRequest | PoolRequest, context: RequestContext, reply: Reply
    ) -> Finished:
        self._slots.generating += 1
        try:
            async with aclosing(self._pipeline.run(request, context)) as events:
                finished = await reply.collect(events)
            if finished.out_of_credit:
                ran_alone = self._near_quota and self._slots.generating == 1
                self._near_quota = True
                await self._billing.release(finished.lease)
                raise _QuotaExhausted(context.stats.limit, retryable=not ran_alone)
            return finished
        finally:
            self._slots.generating -= 1

    async def _answer_again(self, number: int, line: Line, call: Call, stats: RequestStats, bill: Usage | None) -> bool:
        """For a line that was billed, and whose answer was lost. The new one is free, with the bill's usage."""
        if not self._has_logged_loss:
            self._has_logged_loss = True
            logger.error("The journal of batch %s has lost billed answers, which are run again free", self._batch_id)
        context = await self._context(stats, call)
        request, reply = await call.open(context)
        line_id = stats.request_id
        stats.request_id = new_id("req_")  # so that nothing that this run does touches the line's record
        pipeline = self._pipeline.with_meter(BilledMeter(self._meter))
        with closing(reply):
            async with aclosing(pipeline.run(request, msgspec.structs.replace(context, is_billed=True))) as events:
                finished = await reply.collect(events)
            lease = msgspec.structs.replace(finished.lease, request_id=line_id)
            finished = msgspec.structs.replace(finished, usage=bill or finished.usage, lease=lease)
            parts = await reply.end(finished)
        stats.status = 200
        is_written = await self._write_answer(number, line, parts, finished)
        return is_written and await self._write(Billed(number, finished.usage))

    async def _context(self, stats: RequestStats, call: Call) -> RequestContext:
        account = await self._directory.account(self._tenant_id)
        if not (account and account.tenant.active):
            raise tenant_suspended()
        stats.prompt_cache_key = as_label(call.delivery.prompt_cache_key) or None
        return RequestContext(
            stats=stats,
            tenant=account.tenant,
            key_id=self._key_id,
            tier=BATCH_TIER,
            aborted=self._stopped,
            key=self.latest_key,
            price_tables=account.price_tables,
            user=as_label(call.delivery.user),
            queued_at=self.queued_at,
        )

    async def _write_answer(self, number: int, line: Line, parts: Iterator[bytes], finished: Finished) -> bool:
        lease = finished.lease
        usage = finished.usage

        def encode() -> str:
            return results.output_line(number, line.custom_id, 200, lease.request_id, msgspec.Raw(b"".join(parts)))

        is_small = len(line.body) <= _SMALL_BODY_BYTES and usage.completion_tokens <= _SMALL_REPLY_TOKENS
        is_small &= not isinstance(finished, Pooled) or sum(map(len, finished.results)) <= _SMALL_BODY_BYTES
        output = await self._compute(encode, is_small=is_small)
        return await self._write(LineResult(number, output, usage, lease, finished.reasoning_tokens))

    async def _compute(self, work: Callable[[], Result], *, is_small: bool) -> Result:
        """Small work stays on the event loop, as handing it to a thread would cost more."""
        return work() if is_small else await self._storage.run(self._queue, work)

    async def _write(self, entry: LineResult | Billed) -> bool:
        def add() -> bool:
            if not self._owns_batch():
                return False
            with suppress(FileNotFoundError):  # the tenant has been deleted
                self._journal.add(entry)
                return True
            return False

        try:
            written = await self._retry(lambda: self._in_thread(add))
        except OutOfRoom as error:
            self.out_of_room = BatchError(error.code, error.message)
            written = False
        if not written:
            self.stop()
        return bool(written)

    async def _retry(self, call: Callable[[], Awaitable[Result]]) -> Result | None:
        """Tries until the store or the disk is back. None if a stop came first."""
        for attempt in itertools.count():
            with suppress(StoreUnavailable):
                return await call()
            if self._stopped.is_set():
                break
            if attempt == 0:
                logger.error("Batch %s is waiting for the store, or for space in --files-dir", self._batch_id)
            await asyncio.sleep(RETRY_S)
        return None


def _has_grown(quotas: list[Allowance], earlier: list[Allowance]) -> bool:
    return any(now.remaining > then.remaining for now, then in zip(quotas, earlier, strict=False))


def _is_transient(error: GatewayError) -> bool:
    """Whether the cause is a state of the server or the tenant that will change."""
    return error.status == 503 or (error.status == 429 and error.retryable)
