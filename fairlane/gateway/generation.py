"""A job's time in the engine: its choices, their credit, and the one ledger record that it ends with."""

import asyncio
import logging
import time
from dataclasses import replace

from starlette.requests import ClientDisconnect

from fairlane.gateway.choice import Choice, Update
from fairlane.gateway.errors import ApiError, store_unavailable
from fairlane.gateway.job import Job
from fairlane.gateway.services import Services
from fairlane.messages import Delta, Request, Usage
from fairlane.tenancy.records import Key, LedgerRecord, Outcome
from fairlane.tenancy.store import StoreUnavailable
from fairlane.tokenize.detokenizer import Detokenizer

logger = logging.getLogger(__name__)

# How far the engine may run ahead of the client. It bounds what a slow reader costs.
CREDIT_TOKENS = 128


class Generation:
    """Call `start` before anything can `cancel`, then `updates` while `running`, and always `settle`."""

    def __init__(self, services: Services, key: Key, request_id: str, job: Job) -> None:
        self._services = services
        self._engine = services.dispatcher.engine
        self._key = key
        self._request_id = request_id
        self._choices_each = job.choices_each
        self._started_at = time.time()
        self._outcome: Outcome = "completed"
        self._pending: dict[int, Update] = {}
        self._news = asyncio.Event()
        self._choices: dict[str, Choice] = {}
        for prompt in job.prompts:
            for number in range(job.choices_each):
                index = len(self._choices)
                request = Request(
                    id=f"{request_id}/{index}",
                    tenant=key.tenant,
                    prompt=prompt.tokens,
                    sampling=replace(prompt.sampling, choice=number),
                    cache_namespace=(key.tenant, job.cache_salt),
                    credit_tokens=CREDIT_TOKENS,
                )
                detokenizer = Detokenizer(services.model.encoder.vocabulary, job.stops, begins_text=job.begins_text)
                self._choices[request.id] = Choice(index, request, detokenizer, prompt.echo)
        self._in_engine = self._unfinished = len(self._choices)

    @property
    def choice_count(self) -> int:
        return len(self._choices)

    @property
    def running(self) -> bool:
        return self._unfinished > 0 and self._outcome == "completed"

    def start(self) -> None:
        self._services.dispatcher.submit([choice.request for choice in self._choices.values()], self._receive)

    def cancel(self) -> None:
        self._interrupt("cancelled")

    async def updates(self, timeout_s: float | None = None) -> list[Update]:
        """What is new, or nothing after `timeout_s`. Asking shows that the client has taken what came before."""
        for choice in self._choices.values():
            self._grant(choice)
        if not self._pending and self.running:
            self._news.clear()
            timer = timeout_s and asyncio.get_running_loop().call_later(timeout_s, self._news.set)
            await self._news.wait()
            if timer:
                timer.cancel()
        updates, self._pending = list(self._pending.values()), {}
        self._unfinished -= sum(update.finish_reason is not None for update in updates)
        return updates

    async def settle(self) -> Usage:
        """Ends what still runs, and writes the ledger. Raises unless the reply is whole and its record durable."""
        if self._unfinished:
            self.cancel()
        while self._in_engine:
            self._news.clear()
            await self._news.wait()
        usage = Usage() if self._outcome == "failed" else self._usage()
        record = LedgerRecord(
            request_id=self._request_id,
            tenant=self._key.tenant,
            key_id=self._key.id,
            model=self._services.model.name,
            outcome=self._outcome,
            usage=usage,
            started_at=self._started_at,
            finished_at=time.time(),
        )
        try:
            await self._services.store.record(record)
        except StoreUnavailable as error:
            logger.error("Request %s could not be recorded, and is not billed: %s", self._request_id, error)
            raise store_unavailable() from error
        if self._outcome == "failed":
            raise ApiError(500, "The engine could not finish this request, and it is not billed", code="engine_error")
        if self._outcome == "cancelled":
            raise ClientDisconnect
        return usage

    def _receive(self, delta: Delta) -> None:
        if delta.finish:
            self._in_engine -= 1
            self._news.set()
        try:
            self._absorb(delta)
        except Exception:  # other requests' deltas come in the same call, and must still arrive
            logger.exception("Request %s failed in decoding", self._request_id)
            self._interrupt("failed")

    def _absorb(self, delta: Delta) -> None:
        choice = self._choices[delta.request_id]
        update = choice.absorb(delta)
        if update is None:
            # Nothing to send, so nothing will ask for more: a run of silent tokens must not use up the credit.
            if choice.index not in self._pending:
                self._grant(choice)
        elif update.finish_reason in ("error", "abort"):
            self._interrupt("failed")
        else:
            if update.finish_reason and not delta.finish:
                self._engine.abort(delta.request_id)
            if (earlier := self._pending.setdefault(choice.index, update)) is not update:
                earlier.extend(update)
            self._news.set()

    def _interrupt(self, outcome: Outcome) -> None:
        if self._outcome == "completed":
            self._outcome = outcome
            for request_id in self._choices:
                self._engine.abort(request_id)
            self._news.set()

    def _grant(self, choice: Choice) -> None:
        spent = CREDIT_TOKENS - (choice.granted_tokens - choice.read_tokens)
        if spent >= CREDIT_TOKENS // 2 and not choice.finish_reason:
            choice.granted_tokens += spent
            self._engine.grant(choice.request.id, spent)

    def _usage(self) -> Usage:
        """A prompt counts once, however many choices it has, as its first choice found it."""
        usages = [choice.usage or Usage() for choice in self._choices.values()]
        firsts = usages[:: self._choices_each]
        return Usage(
            sum(usage.prompt_tokens for usage in firsts),
            sum(usage.cached_tokens for usage in firsts),
            sum(usage.completion_tokens for usage in usages),
        )
