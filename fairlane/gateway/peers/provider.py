"""The answering side: sends cached KV pages to other replicas, and on a prefill replica computes prompts for them.

Nothing here meets a meter or the ledger. The replica that has the request admits it and bills it.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from fairlane.engine_api import MAX_RUN_BYTES, Adapter, Delta, EngineRequest, KVFormat, Page, SamplingParams
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.peers.channel import Channel, accept
from fairlane.gateway.peers.messages import (
    Holding,
    KeepAlive,
    Message,
    PeerFault,
    Probe,
    Pull,
    Refusal,
    Run,
    Work,
    page_digests,
    silence_s,
)
from fairlane.gateway.peers.source import Asker, PeerSource
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.offers import Offers
from fairlane.gateway.pipeline.request import cache_namespace
from fairlane.gateway.state import ServerState
from fairlane.gateway.tasks import background, cancel_until_ended
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import BATCH_TIER, Tenant
from fairlane.tenancy.store_api import StoreUnavailable

logger = logging.getLogger(__name__)

_KEEP_ALIVES = 4  # in the time after which silence counts as death
_KEPT_DELETIONS = 1000


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


@dataclass(eq=False)
class _Job:
    pull: Pull
    model: GenerativeModel
    kv_format: KVFormat
    channel: Channel
    answers: asyncio.Queue[Message]
    sent: int = 0  # pages
    computed_pages: int = 0  # the pull's last so many are computed for it. Until its prompt has a row, none is

    def note_cached(self, cached_tokens: int | None) -> None:
        if self.pull.work and cached_tokens is not None:
            self.computed_pages = (len(self.pull.work.tokens) - cached_tokens) // self.kv_format.page_tokens

    @property
    def unsent_cached_pages(self) -> int:
        return max(0, len(self.pull.block_hashes) - self.computed_pages - self.sent)


class Provider:
    def __init__(
        self,
        asker: Asker,
        offers: Offers,
        directory: Directory,
        engine_client: EngineClient,
        state: ServerState,
        metrics: Metrics,
    ) -> None:
        self._asker = asker
        self._settings = asker.settings
        self._offers = offers
        self._directory = directory
        self._engine_client = engine_client
        self._engine = engine_client.engine
        self._state = state
        self._metrics = metrics
        self._jobs: dict[_Job, asyncio.Task[None]] = {}
        self._deleted_tenants: deque[str] = deque(maxlen=_KEPT_DELETIONS)  # the directory's cache may lag

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One connection. The asker computes for itself whatever it does not get, so a fault only ends it."""
        with closing(writer):
            try:
                async with asyncio.timeout(self._settings.header_timeout):
                    channel = await accept(reader, writer, self._asker.link.key)
                    request = await channel.receive()
                try:
                    await self._answer(request, channel)
                except _Refused as refused:
                    channel.send(refused.refusal)
            except PeerFault as fault:
                if fault.fault == "unauthorized":
                    self._asker.metrics.rejected.inc()
            except TimeoutError:
                pass
            except Exception:
                logger.exception("Another replica's request for KV pages failed")

    def forget(self, tenant_id: str) -> None:
        """Drops a deleted tenant's pages that are on their way."""
        self._deleted_tenants.append(tenant_id)
        for job, task in self._jobs.items():
            if job.pull.tenant == tenant_id:
                cancel_until_ended(task)

    async def _answer(self, request: Message, channel: Channel) -> None:
        if not isinstance(request, Probe | Pull):
            raise _Refused(Refusal("different", "a connection begins with a probe or a pull"))
        model, kv_format = self._model_for(request.identity)
        if isinstance(request, Probe):
            queued_pages = sum(len(job.pull.block_hashes) - job.sent for job in self._jobs)
            channel.send(Holding(self._engine.cached_pages(model.name, request.block_hashes), queued_pages))
            return
        job = _Job(request, model, kv_format, channel, asyncio.Queue(2))
        with self._counted(job), model.in_use():
            async with background(self._listen(job), self._keep_alive(job)), AsyncExitStack() as held:
                producer = ""
                try:
                    tenant = await self._tenant_of(request)
                    if work := request.work:
                        adapter = await held.enter_async_context(self._adapter_for(work, tenant, model))
                        producer = held.enter_context(self._computing(job, work, tenant, adapter))
                except (StoreUnavailable, GatewayError) as error:
                    raise _Refused(Refusal("refused", "the tenant or its adapter cannot be read")) from error
                await self._send_pages(job, producer)

    def _model_for(self, identity: bytes) -> tuple[GenerativeModel, KVFormat]:
        for model in self._offers.catalogue.models.values():
            if isinstance(model, GenerativeModel) and model.kv_format and model.kv_format.identity == identity:
                return model, model.kv_format
        raise _Refused(Refusal("different", "it has no model with those weights and that KV format"))

    @contextmanager
    def _counted(self, job: _Job) -> Iterator[None]:
        """As an open request, so that a shutdown waits for it."""
        if not (self._state.accepting and self._engine.healthy):
            raise _Refused(Refusal("refused", "it is stopping"))
        task = asyncio.current_task()
        assert task
        self._jobs[job] = task
        self._state.open_requests += 1
        try:
            yield
        finally:
            self._state.open_requests -= 1
            del self._jobs[job]

    async def _listen(self, job: _Job) -> None:
        """Raises when the asker hangs up, which cancels the job."""
        while True:
            await job.answers.put(await job.channel.receive())

    async def _keep_alive(self, job: _Job) -> None:
        while self._engine.healthy:
            await asyncio.sleep(silence_s(job.pull.timeout_s) / _KEEP_ALIVES)
            job.channel.send(KeepAlive())
        raise _Refused(Refusal("refused", "its engine is stuck or has stopped"))

    async def _tenant_of(self, pull: Pull) -> Tenant:
        account = await self._directory.account(pull.tenant)
        if not account or account.tenant.deleted or pull.tenant in self._deleted_tenants:
            raise _Refused(Refusal("refused", "there is no such tenant"))
        if not pull.cache_namespace or pull.cache_namespace != cache_namespace(
            account.tenant, pull.cache_namespace[-1]
        ):
            raise _Refused(Refusal("refused", "the cache namespace is not the tenant's"))
        return account.tenant

    @asynccontextmanager
    async def _adapter_for(self, work: Work, tenant: Tenant, model: GenerativeModel) -> AsyncIterator[Adapter | None]:
        if not work.adapter_name:
            yield None
            return
        adapters = self._offers.adapters
        if not (adapters and (named := await adapters.find(tenant, work.adapter_name))):
            raise _Refused(Refusal("different", "it does not have the adapter"))
        async with adapters.open(tenant.id, named, model) as adapter:
            if adapter.content_hash != work.adapter_hash:
                raise _Refused(Refusal("different", "it has another upload of the adapter"))
            yield adapter

    @contextmanager
    def _computing(self, job: _Job, work: Work, tenant: Tenant, adapter: Adapter | None) -> Iterator[str]:
        """Queues the prompt as its tenant's and tier's work, and yields its id. It is aborted when the block ends."""
        if self._settings.role != "prefill":
            raise _Refused(Refusal("refused", "it is not a prefill replica"))
        if max(work.tokens, default=0) >= job.model.served.vocab_size:
            raise _Refused(Refusal("different", "a token is not in its vocabulary"))
        submitted_s = time.monotonic()
        request = EngineRequest(
            id=f"peer_{secrets.token_hex(16)}",
            tenant=tenant.id,
            prompt=[*work.tokens, 0],  # a prompt's last token never comes from a cache, and nor would its page
            sampling=SamplingParams(max_tokens=0, temperature=0),
            cache_namespace=job.pull.cache_namespace,
            credit_tokens=0,
            weight=tenant.weight,
            tier=work.tier,
            deadline_s=None if work.remaining_s is None else submitted_s + work.remaining_s,
            model=job.model.name,
            adapter=adapter,
        )
        # The asker, for one, has the earlier turns of a conversation.
        source = PeerSource(self._asker, job.kv_format, request, RequestStats("PEER"))
        self._engine_client.submit(
            [replace(request, kv_source=source)], partial(self._observe, job, request, submitted_s)
        )
        try:
            yield request.id
        finally:
            self._engine.abort(request.id)

    def _observe(self, job: _Job, request: EngineRequest, submitted_s: float, delta: Delta) -> None:
        if not delta.finish:
            return
        if delta.finish.usage.prompt_tokens:
            job.note_cached(delta.finish.usage.cached_tokens)
        if request.tier != BATCH_TIER:
            self._metrics.on_queue_wait(request.tenant, (delta.finish.scheduled_at_s or time.monotonic()) - submitted_s)
            self._metrics.on_preemptions(request.tenant, delta.finish.preemptions)

    async def _send_pages(self, job: _Job, producer: str) -> None:
        """The engine is asked for more while those in hand are sent, so it copies them out right after their step."""
        hashes = job.pull.block_hashes
        run_pages = job.kv_format.run_pages
        # A copy delays every stream, and only a prefill replica has none.
        export_pages = MAX_RUN_BYTES // job.kv_format.page_bytes if self._settings.role == "prefill" else run_pages
        export = self._engine.export_pages(job.model.name, hashes[:export_pages], producer)
        try:
            while job.sent < len(hashes):
                pages, cached_tokens = await asyncio.wrap_future(export)
                job.note_cached(cached_tokens)
                if not pages:
                    raise _Refused(Refusal("refused", "it has not computed the pages, or has evicted them"))
                if (end := job.sent + len(pages)) < len(hashes):
                    export = self._engine.export_pages(job.model.name, hashes[end : end + export_pages], producer)
                for first in range(0, len(pages), run_pages):
                    await self._send_run(job, pages[first : first + run_pages])
        finally:
            export.cancel()

    async def _send_run(self, job: _Job, pages: Sequence[Page]) -> None:
        transfer = self._asker.link.transfer
        hashes = job.pull.block_hashes[job.sent : job.sent + len(pages)]
        digests = await asyncio.to_thread(page_digests, job.kv_format.identity, hashes, pages)
        async with asyncio.timeout(job.pull.timeout_s):
            await job.answers.get()  # Next
        async with transfer.offer(pages) as address, asyncio.timeout(2 * silence_s(job.pull.timeout_s)):
            job.channel.send(Run(transfer.metadata, address, digests, job.unsent_cached_pages))
            await job.answers.get()  # Taken
        job.sent += len(pages)
        kind = "prefill" if job.pull.work else "cached"
        self._asker.metrics.sent.labels(kind).inc(len(pages) * job.kv_format.page_tokens)
