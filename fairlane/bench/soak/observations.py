"""What the soak's clients saw, for comparison with the ledger."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Usage(NamedTuple):
    """Named as in a ledger record."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    adapter: str | None = None

    @classmethod
    def of(cls, usage: dict[str, Any], adapter: str | None) -> "Usage":
        """From the `usage` of any API's reply."""
        if "cache_read_input_tokens" in usage:  # Anthropic's
            cached = usage["cache_read_input_tokens"]
            return cls(usage["input_tokens"] + cached, cached, usage["output_tokens"], adapter)
        if "input_tokens" in usage:  # a response's
            cached = usage["input_tokens_details"]["cached_tokens"]
            return cls(usage["input_tokens"], cached, usage["output_tokens"], adapter)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return cls(usage["prompt_tokens"], cached, usage.get("completion_tokens", 0), adapter)


class Latency(NamedTuple):
    """Of one stream that was read as fast as it came."""

    source: str
    sent_s: float  # since the soak began
    ttft_ms: float
    tpot_ms: float | None


@dataclass
class Observations:
    began_s: float = field(default_factory=time.monotonic)
    completed: dict[str, Usage] = field(default_factory=dict)  # by request id
    hung_up: dict[str, tuple[int, int]] = field(default_factory=dict)  # by request id: tokens received, and max_tokens
    unnamed_hang_ups: int = 0  # clients that left before they had a request id, or were cut off by a kill
    idempotency_keys: set[str] = field(default_factory=set)  # that got a reply. Each is also a `client_request_id`
    batch_lines: int = 0  # that were completed, and are in `completed` too
    quota_refusals: int = 0
    dropped_arrivals: int = 0  # of the trace, as too many of its requests were open
    kinds: Counter[str] = field(default_factory=Counter)  # the attempts that went through
    faults: Counter[str] = field(default_factory=Counter)
    latencies: list[Latency] = field(default_factory=list)
    resident_bytes: list[tuple[float, float]] = field(default_factory=list)  # each with its time
    kills_s: list[float] = field(default_factory=list)
    is_up: asyncio.Event = field(default_factory=asyncio.Event)  # the server is not being restarted
    no_kill: asyncio.Lock = field(default_factory=asyncio.Lock)  # held across calls that cannot be repeated

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.began_s

    @property
    def kills(self) -> int:
        return len(self.kills_s)
