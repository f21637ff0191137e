"""What the metrics and the log know of one request. Of the caller's text it holds only its own id for the
request, its prompt cache key, and a bad field's name.
"""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from fairlane.engine_api import KVCompression, Tier, Usage
from fairlane.gateway.errors import GatewayError
from fairlane.tenancy.records import BATCH_TIER, Details, Outcome

_DETAILS = (
    *("finish_reason", "limit", "client_request_id", "retry_count", "retry_of", "batch_id", "alias", "adapter"),
    *("prompt_cache_key", "preemptions"),
)


@dataclass(slots=True)
class TraceNotes:
    """What only a trace needs. A request has these only if tracing is on."""

    headers: dict[str, str] = field(default_factory=dict)  # of W3C Trace Context
    model: str | None = None  # as the caller named it
    choices: int = 1
    sampling: dict[str, float | None] = field(default_factory=dict)  # by the GenAI conventions' names


@dataclass(slots=True)
class RequestStats:
    """Timestamps that end in `_s` are on the monotonic clock, and None if the request never got that far."""

    method: str
    route: str | None = None
    request_id: str = field(default_factory=lambda: f"req_{secrets.token_hex(16)}")
    status: int = 0
    code: str | None = None  # of its error
    param: str | None = None  # the field that its error names
    tenant: str | None = None
    key_id: str | None = None
    tier: Tier | None = None
    model: str = ""  # as the ledger names it
    priced_as: str = ""
    served_by: str | None = None  # the model that ran
    alias: str | None = None
    adapter: str | None = None
    batch_id: str | None = None
    outcome: Outcome | None = None  # as in the ledger
    usage: Usage | None = None
    finish_reasons: list[str] = field(default_factory=list)
    longest_choice_tokens: int = 0
    is_inference: bool = False
    limit: str | None = None  # that refused it, slowed it or cut it short
    spent_limit: str | None = None  # the same, if waiting for other requests would not have helped
    client_request_id: str | None = None
    prompt_cache_key: str | None = None
    preemptions: int | None = None  # of all its choices, if there were any
    retry_count: int | None = None  # as its client says
    retry_of: str | None = None
    response_id: str | None = None
    peer: str | None = None  # the replica that was last asked for its KV pages
    remote_prefill_tokens: int | None = None  # that arrived, computed for it there
    remote_cached_tokens: int | None = None  # that arrived from another replica's cache
    peer_fallback: str | None = None  # why some did not
    kv_compression: KVCompression | None = None  # once any choice's output has come from a compressed KV cache
    trace: TraceNotes | None = None

    arrived_at: float = field(default_factory=time.time)
    arrived_s: float = field(default_factory=time.monotonic)
    read_s: float | None = None  # when its whole body had arrived
    submitted_s: float | None = None
    scheduled_s: float | None = None
    first_token_s: float | None = None
    left_engine_s: float | None = None
    ended_s: float | None = None

    grammar_s: float | None = None  # these are durations
    ledger_s: float | None = None
    throttled_s: float | None = None

    def note_error(self, error: GatewayError) -> None:
        self.code = error.code
        self.param = error.param
        self.limit = error.limit or self.limit
        self.spent_limit = None if error.retryable else error.limit

    @property
    def finish_reason(self) -> str | None:
        """Of several choices, `length` if any was cut short."""
        return min(self.finish_reasons, default=None)

    def details(self) -> Details:
        """For its ledger record."""
        spans_s = {
            "throttled_ms": self.throttled_s,
            "prepare_ms": _between(self.arrived_s, self.submitted_s),
            "queue_ms": self.queue_s,
            "prefill_ms": _between(self.scheduled_s, self.first_token_s),
            "decode_ms": _between(self.first_token_s, self.left_engine_s),
        }
        spans_ms = {name: max(0, round(1000 * span_s)) for name, span_s in spans_s.items() if span_s is not None}
        fields: dict[str, Any] = {name: getattr(self, name) or None for name in _DETAILS} | spans_ms
        return Details(**fields)

    @property
    def is_batch(self) -> bool:
        return self.tier == BATCH_TIER

    @property
    def duration_s(self) -> float | None:
        return _between(self.arrived_s, self.ended_s)

    @property
    def ttft_s(self) -> float | None:
        return _between(self.arrived_s, self.first_token_s)

    @property
    def queue_s(self) -> float | None:
        """An engine that has stopped does not report when it scheduled the request."""
        return _between(self.submitted_s, self.scheduled_s or (None if self.first_token_s else self.left_engine_s))

    @property
    def tpot_s(self) -> float | None:
        decoding_s = _between(self.first_token_s, self.left_engine_s)
        gaps = self.longest_choice_tokens - 1
        return decoding_s / gaps if decoding_s is not None and gaps > 0 else None

    @property
    def gateway_s(self) -> float | None:
        """From the body to the engine, and from the engine to the last byte, less the ledger write."""
        before_s = _between(self.read_s, self.submitted_s)
        after_s = _between(self.left_engine_s, self.ended_s)
        return None if before_s is None or after_s is None else before_s + after_s - (self.ledger_s or 0)


def _between(earlier_s: float | None, later_s: float | None) -> float | None:
    return None if earlier_s is None or later_s is None else later_s - earlier_s
