"""What a store holds. Times are Unix seconds unless their names say otherwise."""

import hashlib
import operator
import secrets
from typing import Annotated, Any, Final, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, field

from fairlane.engine_api import ServiceTier
from fairlane.prices import PriceTable, Terms, TierPrices, parse_terms

BATCH_TIER: Final = "batch"  # the priority tier of the Batch API's requests

Outcome = Literal["completed", "cancelled", "deadline_exceeded", "interrupted", "failed"]
CORRECTION: Final = "correction"  # in place of an outcome, in a record that is no request's

KeyScope = Literal["inference", "usage", "keys", "adapters"]
KEY_SCOPES: tuple[KeyScope, ...] = get_args(KeyScope)
DEFAULT_SCOPES: tuple[KeyScope, ...] = ("inference", "usage", "adapters")  # so a leaked key can make no successor

Name = Annotated[str, Meta(max_length=256)]
Models = Annotated[list[Annotated[str, Meta(min_length=1, max_length=256)]], Meta(max_length=100)]

# Redis's Lua counts in doubles, which are exact up to 2^53.
Rate = Annotated[int, Meta(ge=1, le=10**14)]
Quota = Annotated[int, Meta(ge=0, le=10**14)]


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """None is no limit. Tokens are prompt plus completion; days and months are UTC; amounts are decimals."""

    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    max_concurrent: Rate | None = None
    tokens_per_day: Quota | None = None
    tokens_per_month: Quota | None = None
    spend_per_day: str | None = None
    spend_per_month: str | None = None
    max_prompt_tokens: Rate | None = None  # of each prompt. No meter counts it


NO_LIMITS = Limits()


class Tenant(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    created_at: int
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1
    max_service_tier: ServiceTier = "default"
    limits: Limits = NO_LIMITS
    suspended: bool = False
    cache_group: Annotated[str, Meta(min_length=1, max_length=64)] | None = None
    prices: TierPrices = field(default_factory=dict)  # for every model
    deleted: bool = False  # the document stays, so that the id and its ledger are never reused
    name: Name | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    plan: str | None = None
    default_service_tier: ServiceTier = "default"
    discount_percent: str = "0"
    billing_day: Annotated[int, Meta(ge=1, le=31)] = 1
    prepaid: bool = False
    low_balance: str | None = None
    models: Models | None = None  # None is all of them
    model_prices: PriceTable = field(default_factory=dict)
    overrides: list[str] | None = None  # the settings that its plan does not change; see plans.py
    past_billing_days: list[tuple[int, int]] = field(default_factory=list)  # until when, in ms, and which day

    @property
    def active(self) -> bool:
        return not (self.suspended or self.deleted)


class Key(Struct, frozen=True):
    """An API key, without its secret."""

    id: str
    tenant: str
    secret_hash: str
    name: str | None
    created_at: int
    expires_at: int | None
    revoked_at: int | None = None
    replaced_by: str | None = None  # the id of its successor, if it was rotated
    last_chars: str | None = None  # of its secret
    scopes: tuple[KeyScope, ...] = DEFAULT_SCOPES
    models: Models | None = None
    budget_id: str | None = None  # of the Budget with its limits, which a rotation passes on
    created_by: str | None = None  # the tenant's key that made it

    @property
    def retired_by_rotation(self) -> bool:
        """False for a key that was revoked during its rotation's grace period."""
        return bool(self.replaced_by) and (not self.revoked_at or self.revoked_at >= (self.expires_at or 0))


class Budget(Struct, frozen=True):
    """A key's limits, under the key's id. What the key uses also counts against `parent`'s limits, and so on up.

    So neither rotating a key nor making more keys with it escapes its limits.
    """

    limits: Limits = NO_LIMITS
    parent: str | None = None


class Credited(Struct, frozen=True):
    """The sum of a tenant's credits. Its balance is this less the cost of its prepaid records."""

    total: str = "0"
    latest: str = "0"  # of the credits above zero


class Actor(NamedTuple):
    """Who makes a change: an admin key, a tenant's key, or a command or setting."""

    name: str
    key_id: str | None = None


class AuditEntry(Struct, frozen=True):
    at: float
    action: str
    tenant: str | None
    details: dict[str, Any]
    actor: str | None = None
    actor_key_id: str | None = None


class Labels(NamedTuple):
    """What usage can be grouped by, besides time and outcome."""

    key_id: str
    model: str
    tier: str
    prices: str

    @property
    def terms(self) -> Terms:
        return parse_terms(self.prices)

    @property
    def is_rate_limited(self) -> bool:
        """Whether the per-minute and concurrency limits apply. Only quotas apply to the Batch API's requests."""
        return self.tier != BATCH_TIER


class Details(Struct, frozen=True, omit_defaults=True):
    """What a record tells beyond its bill. It is stored as JSON and never summed, so a new field needs no migration."""

    finish_reason: str | None = None
    limit: str | None = None  # that slowed the reply or cut it short
    throttled_ms: int | None = None  # of waiting for that limit
    prepare_ms: int | None = None
    queue_ms: int | None = None
    prefill_ms: int | None = None
    decode_ms: int | None = None
    client_request_id: str | None = None
    retry_count: int | None = None
    retry_of: str | None = None
    batch_id: str | None = None
    alias: str | None = None
    adapter: str | None = None
    prompt_cache_key: str | None = None
    preemptions: int | None = None


NO_DETAILS = Details()


class Lease(Struct, frozen=True, omit_defaults=True):
    """An admitted request's reservation against its tenant's limits, from admission until it is settled."""

    request_id: str
    tenant: str
    labels: Labels
    started_ms: int
    user: str = ""  # the tenant's own customer
    details: Details = NO_DETAILS

    @property
    def outcome_if_expired(self) -> Outcome | None:
        """A Batch API request leaves no record, because it will be run again."""
        return "interrupted" if self.labels.is_rate_limited else None


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, self, other))


class LedgerRecord(NamedTuple):
    cursor: str
    lease: Lease
    outcome: str
    counts: Counts
    finished_ms: int


class Rollup(NamedTuple):
    """The sum of the records with these labels and this outcome, in the hour or day that begins at `start_ms`."""

    start_ms: int
    labels: Labels
    outcome: str
    counts: Counts
    user: str = ""


class Message(Struct, frozen=True):
    """An event in one webhook's outbox."""

    id: str
    body: str
    created_ms: int
    due_ms: int | None  # of the next attempt; None once it is delivered or given up
    attempts: int = 0
    delivered: bool = False
    last_result: str | None = None


def hash_secret(secret: str) -> str:
    """Secrets are 256 random bits, which cannot be guessed, so a fast hash is enough."""
    return hashlib.sha256(secret.encode()).hexdigest()


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_hex(32)


def key_prefix(tenant_id: str) -> str:
    """A tenant's keys all share a prefix, by which a load balancer routes its requests to one replica's KV cache."""
    return f"fl-{hashlib.sha256(tenant_id.encode()).hexdigest()[:8]}_"
