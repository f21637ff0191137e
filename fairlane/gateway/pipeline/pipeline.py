"""A generation request's path, for every API and for batch lines: validate, preprocess, admit, generate, bill."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace

from fairlane.gateway.errors import RequestAborted, engine_unavailable, shutting_down
from fairlane.gateway.observability.metrics import Metrics
from fairlane.gateway.observability.prefix_divergence import RecentPrompts
from fairlane.gateway.pipeline.admission import Admission, TenantQueues
from fairlane.gateway.pipeline.billing import Billing, count_usage, with_details
from fairlane.gateway.pipeline.credit import CreditManager
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.events import ChoiceDelta, Event, Finished, Output, Started
from fairlane.gateway.pipeline.generation import Generation
from fairlane.gateway.pipeline.output_processor import Choice, create_choices
from fairlane.gateway.pipeline.preprocess import PreparedRequest, Preprocessor
from fairlane.gateway.pipeline.prompt_logprobs import PromptLogprobReporter
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.gateway.pipeline.revocations import Revocations
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.gateway.pipeline.structured_output import StructuredOutput
from fairlane.gateway.pipeline.trace_notes import note_request
from fairlane.gateway.tasks import run_until
from fairlane.tenancy.pricing import Account
from fairlane.tenancy.records import Key
from fairlane.tenancy.store_api import MeterStore


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    model: ServedModel
    preprocessor: Preprocessor
    structured_output: StructuredOutput
    queues: TenantQueues
    admission: Admission
    meter: MeterStore
    park_timeout_s: float
    engine_client: EngineClient
    billing: Billing
    metrics: Metrics
    recent_prompts: RecentPrompts
    revocations: Revocations

    async def generate(self, request: GenerationRequest, context: RequestContext) -> AsyncGenerator[Event, None]:
        """Yields the request's events, or raises GatewayError, RequestAborted or StoreUnavailable.

        Use it under `contextlib.aclosing`, so that a caller that stops early is billed at once. A live request's route
        calls `refuse_early` and takes one slot of `TenantQueues` before it reads the body. The other choices
        take their slots here.
        """
        if context.stats.trace:
            note_request(context.stats.trace, request)
        self.model.require_access(context.tenant, context.key)
        self.preprocessor.validate(request)
        if not self.engine_client.engine.healthy:
            raise engine_unavailable()
        is_live = not context.stats.is_batch
        with self.queues.reserve(context.tenant.id, request.choice_count - 1 if is_live else 0):
            prepared = await self._preprocess(request, context)
            choices = create_choices(prepared, self.model, context.stats.request_id)
            reporter = None
            if request.scored_logprobs is not None:
                reporter = PromptLogprobReporter(prepared, choices, self.model)
                self.queues.hold_logprobs(context, reporter)

            # From here on nothing cancels the task: every way out waits for the engine and passes through billing.
            lease = self.billing.new_lease(context)
            grant = await self.admission.admit(lease, prepared, is_prepaid=context.tenant.prepaid)
            engine = self.engine_client.engine
            credit = CreditManager(lease, choices, grant.tokens, self.meter, engine, self.park_timeout_s, context.stats)
            generation = Generation(
                prepared, context, choices, credit, reporter, self.engine_client, self.structured_output, self.metrics
            )
            self.recent_prompts.add(context.tenant.id, prepared.prompts[0].tokens, request.cache_salt)
            deltas: list[ChoiceDelta] = []
            try:
                async with generation.submitted(self.revocations):
                    yield Started(prepared.prompt_tokens, grant.limit_status, prepared.constraints.unenforced)
                    while generation.running:
                        deltas = await generation.next_deltas()
                        if deltas and generation.running:
                            yield Output(deltas, count_usage(choices), _reasoning_tokens(choices))
            finally:
                ending = await generation.finish()
                lease = with_details(lease, context.stats)
                ending, usage = await self.billing.settle(lease, ending, choices, context.stats)
            if ending.error:
                raise ending.error
            out_of_credit = any(choice.out_of_credit for choice in choices)
            yield Finished(deltas, usage, _reasoning_tokens(choices), out_of_credit, lease)

    async def tokenize(self, request: GenerationRequest, tenant_id: str) -> Sequence[int]:
        """The tokens that `generate` would bill for the request's first prompt, even if they overflow the context."""
        self.preprocessor.validate(request)
        return await self.preprocessor.tokenize(request, tenant_id)

    async def refuse_early(self, account: Account, key: Key, body_bytes: int) -> None:
        await self.admission.refuse_early(account, key, self.model.name, body_bytes)

    def with_meter(self, meter: MeterStore) -> "Pipeline":
        """The same pipeline, taking its grants from another meter."""
        return replace(self, meter=meter, admission=Admission(meter, self.billing.writer))

    def forget(self, tenant_id: str) -> None:
        """Aborts a deleted tenant's requests, and drops what this process has cached or counted for it."""
        self.engine_client.engine.forget(tenant_id)
        self.structured_output.forget(tenant_id)
        self.metrics.forget(tenant_id)
        self.recent_prompts.forget(tenant_id)

    async def _preprocess(self, request: GenerationRequest, context: RequestContext) -> PreparedRequest:
        """Tokenizing and compiling can be slow, so an abort or the server's shutdown cancels them."""
        work = self.preprocessor.prepare(request, context)
        if prepared := await run_until(work, context.aborted, self.engine_client.stopped):
            return prepared
        raise RequestAborted if context.aborted.is_set() else shutting_down()


def _reasoning_tokens(choices: Sequence[Choice]) -> int:
    return sum(choice.reasoning_tokens for choice in choices)
