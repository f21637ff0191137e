"""An embeddings or rerank request's path: route, tokenize, admit, pool, bill."""

import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

from fairlane.engine_api import Delta, PoolingRequest, Submission, Usage
from fairlane.gateway.errors import RequestAborted, engine_unavailable, shutting_down
from fairlane.gateway.pipeline.admission import Admission
from fairlane.gateway.pipeline.billing import Billing, with_details
from fairlane.gateway.pipeline.credit import CreditManager
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.engine_run import EngineRun
from fairlane.gateway.pipeline.events import Event, Started
from fairlane.gateway.pipeline.pooling_model import EmbeddingModel, PoolingModel, RerankModel
from fairlane.gateway.pipeline.pooling_request import EmbedRequest, Pooled, PoolRequest
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.pipeline.router import Router, Wanted
from fairlane.gateway.pipeline.trace_notes import note_model
from fairlane.gateway.tasks import run_until
from fairlane.tenancy.store_api import MeterStore

_NUMBER_BYTES = 4
_COUNTED_TOKENS = 1 << 17  # that an input may have while an alias chooses its target by length
_STICKY_CHARS = 4096  # of a query, by which an alias chooses its target


@dataclass(frozen=True)
class PoolingPipeline:
    router: Router
    admission: Admission
    meter: MeterStore
    engine_client: EngineClient
    billing: Billing
    revocations: Revocations

    async def pool(self, request: PoolRequest, context: RequestContext) -> AsyncGenerator[Event, None]:
        """Yields Started and then Pooled. It is used as `Pipeline.generate` is."""
        stats, engine_client = context.stats, self.engine_client
        if stats.trace:
            note_model(stats.trace, request.model)
        async with self.router.route(_wanted(request, context), context) as selection:
            model = selection.model
            size = model.result_size(request)
            if not engine_client.engine.healthy:
                raise engine_unavailable()
            encoding = model.encode_within(request, context.queue, await self.admission.prompt_limit(context))
            inputs = await run_until(encoding, context.aborted, engine_client.stopped)
            if not inputs:
                raise RequestAborted if context.aborted.is_set() else shutting_down()
            tokens = sum(len(each.tokens) for each in inputs)
            tenant = context.tenant
            submission = PoolingRequest(
                stats.request_id, tenant.id, inputs, size, tenant.weight, context.tier, context.deadline_s, model.name
            )

            # From here on nothing cancels the task: every way out waits for the engine and passes through billing.
            lease = self.billing.new_lease(context)
            grant = await self.admission.reserve(lease, tokens, 0, is_prepaid=tenant.prepaid)
            renewals = CreditManager(lease, (), grant.tokens, self.meter, engine_client.engine, 0, stats)
            run = _PoolingRun(submission, size, context, renewals, engine_client)
            try:
                async with run.submitted(self.revocations):
                    yield Started(selection.shown_name, tokens, grant.limit_status, ())
                    await run.wait()
            finally:
                ending = await run.finish()
                lease = with_details(lease, stats)
                ending, usage = await self.billing.settle(lease, ending, run.usage, stats)
            if ending.error:
                raise ending.error
            yield Pooled([], usage, 0, None, out_of_credit=False, lease=lease, results=run.results)

    async def tokenize(self, request: PoolRequest, context: RequestContext) -> tuple[Sequence[int], PoolingModel]:
        """The tokens that `pool` would bill for the request's one text, even if they overflow the context."""

        async def count_tokens(model: PoolingModel) -> int:
            return len(await model.tokenize(request, context.queue))

        wanted = replace(_wanted(request, context), count_tokens=count_tokens, prompt_param="prompt")
        async with self.router.route(wanted, context) as selection:
            return await selection.model.tokenize(request, context.queue), selection.model


class _PoolingRun(EngineRun):
    def __init__(
        self,
        submission: PoolingRequest,
        size: int,
        context: RequestContext,
        renewals: CreditManager,
        engine_client: EngineClient,
    ) -> None:
        super().__init__(context, renewals, engine_client, "deadline_ms")
        self.results: list[memoryview] = []
        self.usage = Usage()
        self._submission = submission
        self._result_bytes = size * _NUMBER_BYTES

    @property
    def running(self) -> bool:
        return self._in_engine > 0 and not self._ending.error

    async def wait(self) -> None:
        while self.running:
            self._changed.clear()
            await self._changed.wait()

    def _submissions(self) -> Sequence[Submission]:
        return [self._submission]

    def _receive(self, delta: Delta) -> None:
        pooled, size = memoryview(delta.pooled), self._result_bytes
        self.results += (pooled[first : first + size] for first in range(0, len(pooled), size))
        if finish := delta.finish:
            self.usage = finish.usage
            self._stats.scheduled_s = finish.scheduled_at_s
            self._stats.left_engine_s = time.monotonic()
            self._in_engine -= 1
            self._changed.set()
            if finish.reason == "stop":
                self._stats.finish_reasons.append(finish.reason)
            else:
                self._interrupt(self._abnormal_ending(finish.reason))


def _wanted(request: PoolRequest, context: RequestContext) -> Wanted[PoolingModel]:
    """Two models' vectors cannot be compared, so an alias gives all of a tenant's embeddings to the same target."""

    async def count_tokens(model: PoolingModel) -> int:
        return max(len(each.tokens) for each in await model.encode(request, context.queue, _COUNTED_TOKENS))

    if isinstance(request, EmbedRequest):
        return Wanted(request.model, EmbeddingModel, count_tokens, prompt_param=request.param(), is_pinned=True)
    query = request.query
    return Wanted(request.model, RerankModel, count_tokens, lambda: query[:_STICKY_CHARS], prompt_param=request.param())
