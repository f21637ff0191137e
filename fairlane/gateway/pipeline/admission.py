"""Admits a request against its tenant's queue depth, rate limits and quotas."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakSet

from fairlane.engine_api import SERVICE_TIERS, Usage
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.pipeline.credit import max_credit_per_choice
from fairlane.gateway.pipeline.limit_errors import (
    BUSY_RETRY_MS,
    limit_exceeded,
    not_priced,
    tenant_queue_full,
    token_bucket_empty,
)
from fairlane.gateway.pipeline.preprocess import PreparedRequest
from fairlane.gateway.pipeline.prompt_limit import PromptLimit, prompt_limit
from fairlane.gateway.pipeline.prompt_logprobs import PromptLogprobReporter
from fairlane.gateway.pipeline.request import RequestContext
from fairlane.gateway.pipeline.scored_tokens import ScoredPrompt
from fairlane.tenancy.ledger_writer import LedgerWriter
from fairlane.tenancy.meter import Grant
from fairlane.tenancy.pricing import Account, label_for
from fairlane.tenancy.records import NO_LIMITS, Key, Labels, Lease
from fairlane.tenancy.store_api import LedgerUnavailable, MeterStore, StoreUnavailable

MAX_OPEN_SCORINGS = 4  # times the prompt logprobs of the largest request, that a tenant's open requests may have

_SMALL_BODY_BYTES = 4 << 10
_BYTES_PER_TOKEN = 4


class TenantQueues:
    """Bounds each tenant's open work in this process: a slot for each choice, or for each body that is being read.

    The scheduler bounds the queue as a whole.
    """

    def __init__(self, max_depth: int) -> None:
        self._max_depth = max_depth
        self._depths: Counter[str] = Counter()
        self._scored: defaultdict[tuple[str, bool], WeakSet[ScoredPrompt]] = defaultdict(WeakSet)

    @contextmanager
    def reserve(self, tenant_id: str, slots: int = 1) -> Iterator[None]:
        if self._depths[tenant_id] + slots > self._max_depth:
            raise tenant_queue_full(self._max_depth)
        self._depths[tenant_id] += slots
        try:
            yield
        finally:
            self._depths[tenant_id] -= slots
            if not self._depths[tenant_id]:
                del self._depths[tenant_id]

    def hold_logprobs(self, context: RequestContext, reporter: PromptLogprobReporter) -> None:
        """Prompts count for as long as they are in memory, which for a whole reply is until it has been sent.

        A tenant's batch lines have as much room again, so that they cannot keep its live requests out.
        """
        held = self._scored[context.tenant.id, context.stats.is_batch]
        limit = MAX_OPEN_SCORINGS * reporter.max_logprobs
        if sum(prompt.logprob_count for prompt in (*held, *reporter.prompts)) > limit:
            message = (
                f"Too many prompt logprobs in progress: the limit is {limit:,}, counting each token and its "
                "alternatives in each choice. Try again when some requests have finished."
            )
            raise GatewayError(429, message, code="rate_limit_exceeded", retry_after_ms=BUSY_RETRY_MS)
        held.update(reporter.prompts)


class Admission:
    def __init__(self, meter: MeterStore, ledger_writer: LedgerWriter) -> None:
        self._meter = meter
        self._ledger_writer = ledger_writer

    async def refuse_early(self, account: Account, key: Key, models: Sequence[str], body_bytes: int) -> None:
        """Refuses before the body is read if no prompt at all would be admitted, with the cheapest model and tier.

        An empty token bucket's retry time depends on the prompt's length. For a large body that is guessed, and a small
        one is tokenized first, which costs less than a wrong guess's retry.
        """
        tenant = account.tenant
        if tenant.limits == NO_LIMITS and not (tenant.prepaid or key.budget_id):
            return
        tables = account.price_tables
        offers = (
            Labels(key.id, model, tier, label_for(tenant, tables, model, tier))
            for model in models or [""]
            for tier in SERVICE_TIERS
        )
        cheapest = min(offers, key=lambda labels: labels.terms.max_cost(1, 1))
        recent = self._meter.recent_status(tenant.id, key.id)
        if recent and not recent.for_request(cheapest).exceeded(1):
            return  # `admit` has the last word
        status = (await self._meter.limit_status(tenant.id, key.id)).for_request(cheapest)
        exceeded = status.exceeded(1)
        if any(each.name != "tokens_per_minute" for each in exceeded):
            raise limit_exceeded(status, None)
        if exceeded and body_bytes > _SMALL_BODY_BYTES:
            raise token_bucket_empty(status, exceeded[0], min(body_bytes // _BYTES_PER_TOKEN, exceeded[0].limit - 1))

    async def prompt_limit(self, context: RequestContext) -> PromptLimit | None:
        return None if context.is_billed else await prompt_limit(self._meter, context.tenant, context.key)

    async def admit(self, lease: Lease, prepared: PreparedRequest, *, is_prepaid: bool) -> Grant:
        """Opens the lease, which reserves the prompt and the first credit from the limits of its tenant and key."""
        request = prepared.request
        max_credit = max_credit_per_choice(request.choice_count)
        wanted_tokens = request.n * sum(min(max_credit, prompt.sampling.max_tokens) for prompt in prepared.prompts)
        return await self.reserve(lease, prepared.prompt_tokens, wanted_tokens, is_prepaid=is_prepaid)

    async def reserve(self, lease: Lease, prompt_tokens: int, wanted_tokens: int, *, is_prepaid: bool) -> Grant:
        if is_prepaid and not lease.labels.prices:
            raise not_priced()
        try:
            # A grant of 0 is a refusal, so a request that generates nothing takes one token, and returns it.
            grant = await self._meter.admit(lease, prompt_tokens, max(1, wanted_tokens))
        except LedgerUnavailable:  # its backlog is full, so no lease was opened
            raise
        except StoreUnavailable:
            self._ledger_writer.settle_later(lease, None, Usage())  # the store may have opened the lease after all
            raise
        if not grant.tokens:
            raise limit_exceeded(grant.limit_status, prompt_tokens)
        return grant
