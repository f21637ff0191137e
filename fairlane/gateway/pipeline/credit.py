"""Keeps a request's choices supplied with credit: the output tokens that the engine may generate for them.

This one mechanism serves rate limits, quotas, balances and slow readers. A choice gets more credit only while its
tenant has tokens and its client is reading, and the scheduler parks a choice that has none.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress

from fairlane.engine_api import EnginePort
from fairlane.gateway.errors import store_unavailable, tenant_suspended
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.pipeline.billing import Ending, count_usage
from fairlane.gateway.pipeline.output_processor import Choice
from fairlane.tenancy.meter import MIN_GRANT_TOKENS, Grant
from fairlane.tenancy.records import Lease
from fairlane.tenancy.store_api import LEASE_S, MeterStore, StoreUnavailable

# The most unspent credit that a request holds. It bounds what a slow reader costs, and what a crash leaves unbilled.
MAX_CREDIT_TOKENS = 128
# A choice is topped up once it has spent half of its credit and has at most this much left, to cover the store's delay.
TOP_UP_AT_TOKENS = 32
RENEW_EVERY_S = LEASE_S / 3
GIVE_UP_AFTER_S = LEASE_S * 0.8  # without a renewal; other replicas may reclaim the lease at LEASE_S

_RETRY_S = 0.25
# The range of waits for an empty token bucket to refill.
_MIN_POLL_S = 0.05
_MAX_POLL_S = 2.0


def max_credit_per_choice(choice_count: int) -> int:
    """How far each choice may run ahead of its client."""
    return max(1, MAX_CREDIT_TOKENS // max(1, choice_count))


class CreditManager:
    def __init__(
        self,
        lease: Lease,
        choices: Sequence[Choice],
        first_grant_tokens: int,
        meter: MeterStore,
        engine: EnginePort,
        park_timeout_s: float,
        stats: RequestStats,
    ) -> None:
        """Divides the first grant between the choices, which have not been submitted yet. With none, it only renews."""
        self._lease = lease
        self._choices = choices
        self._meter = meter
        self._engine = engine
        self._park_timeout_s = park_timeout_s
        self._stats = stats
        self._max_credit_tokens = max_credit_per_choice(len(choices))
        self._spare_tokens = first_grant_tokens
        self._requested_tokens = 0  # in the latest renewal
        self._renewed_at_s = time.monotonic()
        self._starved_since_s: float | None = None
        self._waiting_for: tuple[str, float] | None = None  # the bucket that was empty at that renewal, and when
        self._has_unsaved_prompt = False  # a prompt has been computed, and the lease should record that
        self._renew_now = asyncio.Event()
        self._distribute()
        if any(choice.prompt.sampling.max_tokens and not choice.granted_tokens for choice in choices):
            self._renew_now.set()

    def on_delivered(self, choice: Choice, delivered_tokens: int) -> None:
        """The client has taken more of a choice's output."""
        if not choice.delivered_tokens:
            self._has_unsaved_prompt = True
        choice.delivered_tokens = delivered_tokens
        if self._has_unsaved_prompt or self._wanted_tokens(choice):
            self._renew_now.set()

    def on_finished(self, choice: Choice) -> None:
        """The engine is done with a choice, so its unspent credit can go to the others."""
        self._spare_tokens += choice.granted_tokens - choice.output_tokens

    async def run(self) -> Ending:
        """Renews the lease and tops up the choices until it is cancelled. It returns only if the request must end."""
        wait_s = RENEW_EVERY_S
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._renew_now.wait()
            self._renew_now.clear()
            self._has_unsaved_prompt = False
            grant = await self._renew()
            if grant is None:
                return Ending("failed", store_unavailable())
            if not grant.limit_status.active:
                return Ending("cancelled", tenant_suspended())
            self._count_throttled_time()
            self._spare_tokens += grant.tokens
            for choice, tokens in self._distribute():
                self._engine.grant(choice.request_id, tokens)
                self._starved_since_s = None
            is_short = any(map(self._wanted_tokens, self._choices))
            if not (is_short or self._has_unsaved_prompt):
                self._renew_now.clear()  # the tokens delivered during the renewal asked for what it has brought
            wait_s = self._handle_shortage(grant) if is_short else RENEW_EVERY_S

    def _wanted_tokens(self, choice: Choice) -> int:
        if choice.finish_reason or choice.out_of_credit or choice.delivered_tokens < choice.top_up_at_tokens:
            return 0
        target_tokens = min(choice.delivered_tokens + self._max_credit_tokens, choice.prompt.sampling.max_tokens)
        return target_tokens - choice.granted_tokens

    def _distribute(self) -> list[tuple[Choice, int]]:
        """Divides the spare credit evenly, starting with the choice that has had the least."""
        grants = []
        wanting = sorted(filter(self._wanted_tokens, self._choices), key=lambda choice: choice.granted_tokens)
        for index, choice in enumerate(wanting):
            if tokens := min(self._wanted_tokens(choice), math.ceil(self._spare_tokens / (len(wanting) - index))):
                self._spare_tokens -= tokens
                choice.granted_tokens += tokens
                half_spent_tokens = (choice.delivered_tokens + choice.granted_tokens + 1) // 2
                choice.top_up_at_tokens = max(half_spent_tokens, choice.granted_tokens - TOP_UP_AT_TOKENS)
                grants.append((choice, tokens))
        return grants

    async def _renew(self) -> Grant | None:
        """None if the lease is gone, or the store stayed unavailable until it was about to be."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._renewed_at_s + GIVE_UP_AFTER_S - time.monotonic()):
                while True:
                    asked_at_s = time.monotonic()
                    self._requested_tokens = max(0, sum(map(self._wanted_tokens, self._choices)) - self._spare_tokens)
                    try:
                        grant = await self._meter.renew(self._lease, count_usage(self._choices), self._requested_tokens)
                    except StoreUnavailable:
                        await asyncio.sleep(_RETRY_S)
                    else:
                        self._renewed_at_s = asked_at_s
                        return grant
        return None

    def _starved_choices(self) -> list[Choice]:
        return [c for c in self._choices if self._wanted_tokens(c) and c.granted_tokens == c.output_tokens]

    def _count_throttled_time(self) -> None:
        """A choice that has spent its credit has been waiting since its last token."""
        if self._waiting_for and (starved := self._starved_choices()):
            self._stats.limit, since_s = self._waiting_for
            waited_s = time.monotonic() - max(since_s, min(choice.last_token_at_s for choice in starved))
            self._stats.throttled_s = (self._stats.throttled_s or 0) + waited_s
        self._waiting_for = None

    def _handle_shortage(self, grant: Grant) -> float:
        """Aborts the choices that can get no more credit, and returns how long to wait before the next renewal."""
        if grant.tokens or not self._requested_tokens:
            return 0
        if not (spent := grant.limit_status.exceeded(0, requests=0)):
            return _MIN_POLL_S
        limit = max(spent, key=lambda each: each.kind.is_quota)
        now_s = time.monotonic()
        self._waiting_for = None if limit.kind.is_quota else (limit.title, now_s)
        starved = self._starved_choices()
        self._starved_since_s = (self._starved_since_s or now_s) if starved else None
        if limit.kind.is_quota or now_s - (self._starved_since_s or now_s) >= self._park_timeout_s:
            for choice in starved:
                self._stats.limit = limit.title
                choice.out_of_credit = True
                self._engine.abort(choice.request_id)
        if limit.kind.is_quota:
            return _MAX_POLL_S
        refill_s = 60 * MIN_GRANT_TOKENS * limit.meter.open_requests / limit.limit
        return min(max(refill_s, _MIN_POLL_S), _MAX_POLL_S, self._park_timeout_s)
