"""A generation request's path, for every API and for batch lines: route, preprocess, admit, generate, bill."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace

from msgspec import structs

from fairlane.gateway.errors import RequestAborted, engine_unavailable, shutting_down
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.observability.prefix_divergence import RecentPrompts
from fairlane.gateway.pipeline.admission import Admission, TenantQueues
from fairlane.gateway.pipeline.billing import Billing, count_usage, with_details
from fairlane.gateway.pipeline.credit import CreditManager
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.events import ChoiceDelta, Event, Finished, Output, Started
from fairlane.gateway.pipeline.generation import Generation
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.kv_sources import KVSources
from fairlane.gateway.pipeline.offers import Offers
from fairlane.gateway.pipeline.output_processor import Choice, create_choices
from fairlane.gateway.pipeline.pooling import PoolingPipeline
from fairlane.gateway.pipeline.pooling_request import PoolRequest
from fairlane.gateway.pipeline.preprocess import PreparedRequest
from fairlane.gateway.pipeline.prompt_logprobs import PromptLogprobReporter
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext, TextInput
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.pipeline.router import Router, Selection, Wanted
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.gateway.pipeline.shadow import ShadowTraffic, shadow_tenant
from fairlane.gateway.pipeline.trace_notes import note_request
from fairlane.gateway.tasks import run_until
from fairlane.tenancy.pricing import Account
from fairlane.tenancy.records import Key
from fairlane.tenancy.store_api import MeterStore


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    router: Router
    queues: TenantQueues
    admission: Admission
    meter: MeterStore
    park_timeout_s: float
    engine_client: EngineClient
    billing: Billing
    metrics: Metrics
    recent_prompts: RecentPrompts
    revocations: Revocations
    shadow_traffic: ShadowTraffic
    kv_sources: KVSources | None = None

    @property
    def offers(self) -> Offers:
        return self.router.offers

    @property
    def pooling(self) -> PoolingPipeline:
        parts = self.router, self.admission, self.meter, self.engine_client, self.billing, self.revocations
        return PoolingPipeline(*parts)

    def run(self, request: GenerationRequest | PoolRequest, context: RequestContext) -> AsyncGenerator[Event, None]:
        if isinstance(request, GenerationRequest):
            return self.generate(request, context)
        return self.pooling.pool(request, context)

    async def generate(self, request: GenerationRequest, context: RequestContext) -> AsyncGenerator[Event, None]:
        """Yields the request's events, or raises GatewayError, RequestAborted or StoreUnavailable.

        Use it under `contextlib.aclosing`, so that a caller that stops early is billed at once. A live request's route
        calls `refuse_early` and takes one slot of `TenantQueues` before it reads the body. The other choices
        take their slots here.
        """
        if context.stats.trace:
            note_request(context.stats.trace, request)
        async with AsyncExitStack() as held:
            selection = await held.enter_async_context(self.route(request, context))
            model = selection.model
            model.preprocessor.validate(request)
            if not self.engine_client.engine.healthy:
                raise engine_unavailable()
            is_live = not context.stats.is_batch
            held.enter_context(self.queues.reserve(context.tenant.id, request.choice_count - 1 if is_live else 0))
            prepared = await self._preprocess(model, request, context)
            choices = create_choices(prepared, model.served, context.stats.request_id)
            reporter = None
            if request.scored_logprobs is not None:
                reporter = PromptLogprobReporter(prepared, choices, model.served)
                self.queues.hold_logprobs(context, reporter)

            # From here on nothing cancels the task: every way out waits for the engine and passes through billing.
            lease = self.billing.new_lease(context)
            grant = await self.admission.admit(lease, prepared, is_prepaid=context.tenant.prepaid)
            engine = self.engine_client.engine
            credit = CreditManager(lease, choices, grant.tokens, self.meter, engine, self.park_timeout_s, context.stats)
            generation = Generation(
                prepared,
                context,
                choices,
                credit,
                reporter,
                self.engine_client,
                selection,
                self.metrics,
                self.kv_sources,
            )
            self.recent_prompts.add(context.tenant.id, prepared.prompts[0].tokens, request.cache_salt)
            sample = self.shadow_traffic.sample(selection.offer.alias, prepared, context)
            deltas: list[ChoiceDelta] = []
            try:
                async with generation.submitted(self.revocations):
                    unenforced = prepared.constraints.unenforced
                    yield Started(selection.shown_name, prepared.prompt_tokens, grant.limit_status, unenforced)
                    while generation.running:
                        deltas = await generation.next_deltas()
                        if sample:
                            sample.add(deltas)
                        if deltas and generation.running:
                            yield Output(
                                deltas, count_usage(choices), _reasoning_tokens(choices), context.stats.kv_compression
                            )
            finally:
                ending = await generation.finish()
                lease = with_details(lease, context.stats)
                ending, usage = await self.billing.settle(lease, ending, count_usage(choices), context.stats)
            if ending.error:
                raise ending.error
            out_of_credit = any(choice.out_of_credit for choice in choices)
            if sample and not out_of_credit:
                self.shadow_traffic.offer(sample)
            yield Finished(
                deltas, usage, _reasoning_tokens(choices), context.stats.kv_compression, out_of_credit, lease
            )

    def route(
        self, request: GenerationRequest, context: RequestContext
    ) -> AbstractAsyncContextManager[Selection[GenerativeModel]]:
        """A text completion has no turns to tell its conversation by, so its end user stands for that if it has one."""

        async def count_tokens(model: GenerativeModel) -> int:
            return max([len(await model.tokenize(each, context.queue)) for each in _one_for_each_prompt(request)])

        def conversation() -> str:
            is_by_user = context.user and isinstance(request.input, TextInput)
            return context.user if is_by_user else f"{context.user}\0{request.opening}"

        params = request.param("model"), request.param("prompt")
        return self.router.route(Wanted(request.model, GenerativeModel, count_tokens, conversation, *params), context)

    async def tokenize(self, request: GenerationRequest, context: RequestContext) -> tuple[Sequence[int], ServedModel]:
        """The tokens that `generate` would bill for the request's first prompt, even if they overflow the context."""
        async with self.route(request, context) as selection:
            return await selection.model.tokenize(request, context.queue), selection.model.served

    async def refuse_early(self, account: Account, key: Key, body_bytes: int) -> None:
        catalogue = self.offers.catalogue
        priced_aliases = (name for table in account.price_tables for name in table if name in catalogue.aliases)
        await self.admission.refuse_early(account, key, [*catalogue.models, *priced_aliases], body_bytes)

    def with_meter(self, meter: MeterStore) -> "Pipeline":
        """The same pipeline, taking its grants from another meter."""
        return replace(self, meter=meter, admission=Admission(meter, self.billing.writer))

    def forget(self, tenant_id: str) -> None:
        """Aborts a deleted tenant's requests, and drops what this process has cached or counted for it."""
        for each in (tenant_id, shadow_tenant(tenant_id)):
            self.engine_client.engine.forget(each)
            for model in self.offers.catalogue.models.values():
                model.forget(each)
        if self.kv_sources:
            self.kv_sources.forget(tenant_id)
        self.shadow_traffic.forget(tenant_id)
        self.metrics.forget(tenant_id)
        self.recent_prompts.forget(tenant_id)

    async def _preprocess(
        self, model: GenerativeModel, request: GenerationRequest, context: RequestContext
    ) -> PreparedRequest:
        """Tokenizing and compiling can be slow, so an abort or the server's shutdown cancels them."""
        work = model.preprocessor.prepare(request, context, await self.admission.prompt_limit(context))
        if prepared := await run_until(work, context.aborted, self.engine_client.stopped):
            return prepared
        raise RequestAborted if context.aborted.is_set() else shutting_down()


def _one_for_each_prompt(request: GenerationRequest) -> Iterator[GenerationRequest]:
    yield request  # which is also checked as a whole
    if isinstance(text := request.input, TextInput):
        for prompt in text.prompts[1:]:
            yield structs.replace(request, input=structs.replace(text, prompts=[prompt]))


def _reasoning_tokens(choices: Sequence[Choice]) -> int:
    return sum(choice.reasoning_tokens for choice in choices)
