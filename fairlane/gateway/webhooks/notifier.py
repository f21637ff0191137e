"""Fills each webhook's outbox and empties it, beside the requests and never in their way.

One replica at a time works for a webhook. It follows the ledger, and looks at the meters of whoever was billed. A
refusal leaves no record, so the replica that refused looks itself.
"""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress

import httpx2

from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.tasks import background, cancel_until_ended
from fairlane.gateway.webhooks import sender
from fairlane.gateway.webhooks.events import messages_for
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.periods import DAY_MS
from fairlane.tenancy.records import Message
from fairlane.tenancy.store_api import BadCursor, Selection, Store, StoreUnavailable
from fairlane.tenancy.webhooks import Webhook, Webhooks

logger = logging.getLogger(__name__)

POLL_S = 0.5
CLAIM_S = 10.0
KEPT_MS = 40 * DAY_MS  # longer than any month, in which an event must not come again

_RECORDS_PER_READ = 256
_ATTEMPTS_AT_ONCE = 8
_PRUNE_EVERY_S = 3600
_REMEMBERED_IDS = 50_000

_Stopping = Mapping[tuple[str, str], set[str]]  # by tenant and key, the limits that have stopped a request


class Notifier:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._directory = Directory(store.directory)
        self._webhooks = Webhooks(store.directory)
        self._holder = secrets.token_hex(8)
        self._workers: dict[str, asyncio.Task[None]] = {}  # by webhook
        self._refused: dict[tuple[str, str], set[str]] = {}
        self._added: OrderedDict[tuple[str, str], None] = OrderedDict()  # it only saves calls to the store

    def on_request_end(self, stats: RequestStats) -> None:
        if stats.spent_limit and stats.tenant:
            self._refused.setdefault((stats.tenant, stats.key_id or ""), set()).add(stats.spent_limit)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            try:
                while True:
                    with suppress(StoreUnavailable):
                        webhooks = await self._webhooks.all()
                        await self._start_workers(webhooks, tasks)
                        refused, self._refused = self._refused, {}
                        for webhook in webhooks:
                            await self._add_events(webhook, refused, None)
                    await asyncio.sleep(POLL_S)
            finally:
                for worker in self._workers.values():
                    cancel_until_ended(worker)

    async def _start_workers(self, webhooks: list[Webhook], tasks: asyncio.TaskGroup) -> None:
        self._workers = {name: worker for name, worker in self._workers.items() if not worker.done()}
        for webhook in webhooks:
            if webhook.id not in self._workers and await self._claim(webhook):
                self._workers[webhook.id] = tasks.create_task(self._work_for(webhook))

    async def _claim(self, webhook: Webhook) -> bool:
        return await self._store.locks.claim(webhook.id, self._holder, CLAIM_S)

    async def _work_for(self, webhook: Webhook) -> None:
        """Until it is deleted, the store fails, or another replica has taken it."""
        client = await asyncio.to_thread(sender.new_client, webhook.url)
        with suppress(StoreUnavailable):
            async with client, background(self._follow_ledger(webhook), self._deliver(webhook, client)):
                while await self._webhooks.get(webhook.id) and await self._claim(webhook):
                    await asyncio.sleep(2 * POLL_S)

    async def _follow_ledger(self, webhook: Webhook) -> None:
        ledger = self._store.ledger
        cursor = None
        while True:
            with suppress(StoreUnavailable):
                cursor = cursor or await self._store.outbox.cursor(webhook.id) or webhook.first_cursor
                try:
                    records = await ledger.records(None, cursor, _RECORDS_PER_READ)
                except BadCursor:  # the data has moved here from the other kind of store
                    records = await ledger.records(None, None, 1, Selection(newest_first=True))
                billed: dict[tuple[str, str], set[str]] = {}
                for lease in (record.lease for record in records):
                    stopping = billed.setdefault((lease.tenant, lease.labels.key_id), set())
                    if lease.details.limit and lease.details.finish_reason == "length":
                        stopping.add(lease.details.limit)
                if records:
                    await self._add_events(webhook, billed, records[-1].cursor)
                    cursor = records[-1].cursor
                if len(records) == _RECORDS_PER_READ:
                    continue
            await asyncio.sleep(POLL_S)

    async def _add_events(self, webhook: Webhook, callers: _Stopping, cursor: str | None) -> None:
        for (tenant_id, key_id), stopping in callers.items():
            status = await self._store.meter.limit_status(tenant_id, key_id)
            if status.allowances() and (account := await self._directory.account(tenant_id)):
                messages = messages_for(webhook, account, status, stopping)
                if new := [message for message in messages if (webhook.id, message.id) not in self._added]:
                    await self._store.outbox.add(webhook.id, new, None)
                    self._added.update(((webhook.id, message.id), None) for message in new)
            await asyncio.sleep(0)
        while len(self._added) > _REMEMBERED_IDS:
            self._added.popitem(last=False)
        if cursor:
            await self._store.outbox.add(webhook.id, [], cursor)

    async def _deliver(self, webhook: Webhook, client: httpx2.AsyncClient) -> None:
        outbox = self._store.outbox
        prune_at_s = time.monotonic()
        while True:
            with suppress(StoreUnavailable):
                now_ms = int(1000 * time.time())
                if time.monotonic() >= prune_at_s:
                    await outbox.prune(webhook.id, now_ms - KEPT_MS)
                    prune_at_s = time.monotonic() + _PRUNE_EVERY_S
                if due := await outbox.due(webhook.id, now_ms, _ATTEMPTS_AT_ONCE):
                    await asyncio.gather(*(self._send(webhook, client, message) for message in due))
                    continue
            await asyncio.sleep(POLL_S)

    async def _send(self, webhook: Webhook, client: httpx2.AsyncClient, message: Message) -> None:
        """It is not sent again while the store cannot note the attempt."""
        message = await sender.attempt(client, webhook, message)
        if message.due_ms is None and not message.delivered:
            logger.error("Webhook %s has not taken message %s, which is given up", webhook.id, message.id)
        while True:
            with suppress(StoreUnavailable):
                return await self._store.outbox.update(webhook.id, message)
            await asyncio.sleep(POLL_S)
