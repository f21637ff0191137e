"""Advances one batch from whatever state it is in, until it ends or this replica gives it up."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec

from fairlane import disk
from fairlane.batches import results
from fairlane.batches.journal import Journal
from fairlane.batches.lines import validate_input
from fairlane.batches.records import FILE_PREFIX, BatchError, BatchErrors, BatchJob, File, Status, new_id
from fairlane.gateway.batch.claim import BatchClaim
from fairlane.gateway.batch.line_runner import LineDependencies, LineRunner
from fairlane.gateway.batch.tenant_slots import TenantSlots
from fairlane.gateway.state import ServerState
from fairlane.gateway.storage import Interrupted, OutOfRoom
from fairlane.gateway.tasks import background
from fairlane.tenancy.records import Key
from fairlane.tenancy.store_api import StoreUnavailable

logger = logging.getLogger(__name__)

_POLL_S = 0.25
_KEY_REVOKED = BatchError("key_revoked", "The batch was cancelled, because the API key that created it was revoked.")
_INPUT_DAMAGED = BatchError("input_damaged", "Some requests were not run: the input was damaged on the server's disk.")


class BatchWorker:
    def __init__(
        self,
        dependencies: LineDependencies,
        state: ServerState,
        tenant_id: str,
        batch_id: str,
        claim: BatchClaim,
        slots: TenantSlots,
        max_line_chars: int,
    ) -> None:
        storage = dependencies.storage
        self._dependencies = dependencies
        self._state = state
        self._tenant_id = tenant_id
        self._batch_id = batch_id
        self._claim = claim
        self._slots = slots
        self._max_line_chars = max_line_chars
        self._folder = storage.folder
        self._workspace = storage.folder.workspace(tenant_id, batch_id)
        self._latest_key: Key | None = None  # the batch's key, or the last that replaced it
        # Two queues, so that reading a large file does not delay progress reports and cancellation.
        self._quick_io = partial(storage.run, f"{tenant_id}/state")
        self._bulk_io = partial(storage.run_steps, f"{tenant_id}/bulk", go_on=self._may_go_on)

    async def run(self) -> None:
        if not await self._claim.acquire():
            return
        try:
            async with background(self._claim.keep()):
                if job := await self._quick_io(self._folder.job, self._tenant_id, self._batch_id):
                    if not job.batch.ended_at:
                        with suppress(Interrupted):
                            await self._advance(job)
                    if job.batch.ended_at and self._claim.is_held():
                        await self._quick_io(self._folder.remove, self._tenant_id, self._workspace.path)
        finally:
            await self._claim.release()

    def _may_go_on(self) -> bool:
        return self._state.ready and self._claim.is_held()

    async def _advance(self, job: BatchJob) -> None:
        """Returns at once if the batch must wait for its model, or for its turn among its tenant's batches."""
        batch = job.batch
        await self._cancel_if_key_is_revoked(job)
        can_run = (job.base_model or batch.model) in ("", *self._dependencies.pipeline.offers.catalogue.names())
        if not (can_run or _early_end(job)):
            return
        if not batch.in_progress_at:
            async with self._slots.idle_batch:
                await self._validate(job)
        if batch.ended_at or (self._slots.running_batches.locked() and not _early_end(job)):
            return
        async with self._slots.idle_batch if _early_end(job) else self._slots.running_batches:
            await self._quick_io(self._workspace.prepare)
            with closing(await self._quick_io(Journal, self._workspace.journal, self._workspace.journaling)) as journal:
                await self._bulk_io(journal.replay())
                status = await self._answer(job, journal, can_run=can_run)
                if status and not journal.unbilled and self._claim.is_held() and self._workspace.path.exists():
                    await self._finalize(job, journal, status)

    async def _validate(self, job: BatchJob) -> None:
        batch = job.batch
        await self._quick_io(self._workspace.prepare)
        found = await self._bulk_io(validate_input(self._workspace.input, self._max_line_chars, batch.endpoint))
        if found.errors:
            batch.set_status("failed")
            batch.errors = BatchErrors(found.errors)
        else:
            batch.set_status("in_progress")
            batch.request_counts.total = found.lines
            job.unanswered_bytes = results.unanswered_bytes(found)
        await self._save(job)

    async def _answer(self, job: BatchJob, journal: Journal, *, can_run: bool) -> Status | None:
        """Returns how the batch ends, or None if it was only interrupted."""
        counts = job.batch.request_counts
        if (missing := counts.completed - journal.completed - len(journal.unbilled)) > 0:
            logger.error("The journal of batch %s is damaged: it lacks %d answers", self._batch_id, missing)
        # A batch that expired while no server had it may come from a backup that is older than the ledger.
        may_lack_answers = missing > 0 or journal.damaged_entries or _early_end(job) == "expired"
        self._workspace.unanswered_bytes = job.unanswered_bytes
        if not _early_end(job) and (problem := await self._hold_room(journal)):
            await self._end_with(job, problem)
        has_run_all = await self._run_lines(job, journal, only_billed=False)
        if len(journal.finished) == counts.total or has_run_all:
            job.batch.errors = None
            if len(journal.finished) >= counts.total:
                return "completed"
            await self._end_with(job, _INPUT_DAMAGED)
        if _early_end(job) and may_lack_answers and can_run:
            await self._run_lines(job, journal, only_billed=True)
            if not self._may_go_on():
                return None
        return _early_end(job)

    async def _hold_room(self, journal: Journal) -> BatchError | None:
        try:
            await self._quick_io(self._workspace.hold_room, journal.output_bytes)
        except OutOfRoom as error:
            return BatchError(error.code, error.message)
        return None

    async def _end_with(self, job: BatchJob, problem: BatchError) -> None:
        logger.warning("Batch %s is stopping: %s", self._batch_id, problem.message)
        job.batch.errors = BatchErrors([problem])
        await self._save(job)

    async def _run_lines(self, job: BatchJob, journal: Journal, *, only_billed: bool) -> bool:
        """Publishes progress while the lines run, and stops them when the batch or this replica must."""
        runner = LineRunner(
            self._dependencies, self._tenant_id, job.key_id, self._batch_id, journal, self._slots, self._claim.is_held
        )

        runner.latest_key = self._latest_key
        runner.queued_at = job.batch.created_at

        def is_wanted() -> bool:
            return only_billed or not _early_end(job)

        async def run() -> bool:
            await runner.recover()
            return is_wanted() and await runner.run(self._workspace.input, only_billed=only_billed)

        async with background(run()) as (running,):
            try:
                while not running.done():
                    await asyncio.wait([running], timeout=_POLL_S)
                    with suppress(StoreUnavailable):
                        if not await self._quick_io(self._workspace.path.exists):  # its tenant was deleted
                            break
                        await self._cancel_if_key_is_revoked(job)
                        runner.latest_key = self._latest_key
                        await self._publish_progress(job, journal)
                    if not (is_wanted() and self._may_go_on()):
                        runner.stop()
            finally:  # stopped and not cancelled, so that no write is under way when the journal closes
                runner.stop()
                await asyncio.wait([running])
        if runner.out_of_room and not _early_end(job):
            await self._end_with(job, runner.out_of_room)
        return bool(running.result())

    async def _cancel_if_key_is_revoked(self, job: BatchJob) -> None:
        """A rotation hands the batch to the new key. A key that merely expires does not stop it."""
        if _early_end(job):
            return
        find = partial(self._dependencies.directory.key_by_id, self._tenant_id)
        key = await find(self._latest_key.id if self._latest_key else job.key_id)
        while key and key.replaced_by:
            key = await find(key.replaced_by)
        self._latest_key = key
        if key and key.revoked_at:
            await self._quick_io(self._folder.cancel, self._tenant_id, self._batch_id)
            job.batch.cancelling_at = int(time.time())
            await self._end_with(job, _KEY_REVOKED)

    async def _publish_progress(self, job: BatchJob, journal: Journal) -> None:
        batch = job.batch
        counts = batch.request_counts
        counts_before = msgspec.structs.astuple(counts)
        batch.cancelling_at = await self._quick_io(self._folder.cancelled_at, self._tenant_id, batch.id)
        counts.completed = journal.completed
        counts.failed = len(journal.finished) - journal.completed
        usage = journal.usage
        batch.usage = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": journal.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if msgspec.structs.astuple(counts) != counts_before:
            await self._save(job)

    async def _finalize(self, job: BatchJob, journal: Journal, status: Status) -> None:
        """If there was never room to list the unanswered requests, the result files leave them out."""
        await self._publish_progress(job, journal)
        batch = job.batch
        job.result_ids = job.result_ids or [new_id(FILE_PREFIX), new_id(FILE_PREFIX)]
        batch.set_status("finalizing")
        await self._save(job)
        ending = None if await self._hold_room(journal) else status
        paths = await self._bulk_io(results.write_results(self._workspace, journal, ending))
        batch.output_file_id, batch.error_file_id = [
            await self._quick_io(self._add_result_file, job, path, file_id, kind)
            for path, file_id, kind in zip(paths, job.result_ids, ("output", "error"), strict=True)
        ]
        batch.request_counts.failed = batch.request_counts.total - batch.request_counts.completed
        batch.set_status("cancelled" if batch.cancelling_at else status)
        await self._save(job)

    def _add_result_file(self, job: BatchJob, path: Path, file_id: str, kind: str) -> str | None:
        """None if the file would be empty."""
        size_bytes = disk.size_of(path)
        if size_bytes and self._claim.is_held():
            now = int(time.time())
            name = f"{self._batch_id}_{kind}.jsonl"
            file = File(file_id, size_bytes, now, now + job.output_lifetime_s, name, "batch_output")
            self._folder.add_file(self._tenant_id, file, path)
        return file_id if size_bytes else None

    async def _save(self, job: BatchJob) -> None:
        if not self._claim.is_held():
            raise StoreUnavailable("this replica's claim on the batch has lapsed")
        await self._quick_io(self._folder.save_job, self._tenant_id, job)


def _early_end(job: BatchJob) -> Status | None:
    if job.batch.cancelling_at:
        return "cancelled"
    if job.batch.errors:
        return "failed"
    return "expired" if time.time() >= job.batch.expires_at else None
