"""One JSON line for each request, on standard output."""

import sys
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.json_lines import encode_line

_MAX_WAITING = 50_000
_FLUSH_EVERY_S = 0.2
_FIELDS = (
    "request_id",
    "method",
    "route",
    "status",
    "code",
    "param",
    "tenant",
    "key_id",
    "tier",
    "served_by",
    "alias",
    "batch_id",
    "outcome",
    "finish_reason",
    "limit",
    "client_request_id",
    "prompt_cache_key",
    "preemptions",
    "retry_count",
    "retry_of",
    "peer",
    "remote_prefill_tokens",
    "remote_cached_tokens",
    "peer_fallback",
    "kv_compression",
)
_DURATIONS = ("duration", "queue", "ttft", "tpot", "gateway", "ledger", "throttled")


class RequestLog:
    """A thread writes the log. If its reader stalls, lines are dropped and counted, and the server never waits."""

    def __init__(self, *, enabled: bool) -> None:
        self.dropped_lines = 0
        self._waiting: deque[RequestStats] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fairlane-log", daemon=True) if enabled else None
        if self._thread:
            self._thread.start()

    def add(self, stats: RequestStats) -> None:
        if len(self._waiting) >= _MAX_WAITING:
            self.dropped_lines += 1
        elif self._thread:
            self._waiting.append(stats)

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join(2)

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_EVERY_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        if not (count := len(self._waiting)):
            return
        data = b"".join([_line(self._waiting.popleft()) for _ in range(count)])
        # Bypasses sys.stdout's buffer: a stalled write would hold its lock, which the process needs in order to exit.
        with suppress(OSError, ValueError), open(sys.stdout.fileno(), "wb", closefd=False) as out:
            out.write(data)
            out.flush()
            return
        self.dropped_lines += count


def _line(stats: RequestStats) -> bytes:
    times_s = {name: getattr(stats, f"{name}_s") for name in _DURATIONS}
    fields = {
        "time": datetime.fromtimestamp(stats.arrived_at, UTC),
        **{name: value for name in _FIELDS if (value := getattr(stats, name)) is not None},
        **(msgspec.to_builtins(stats.usage) or {}),
        **{f"{name}_ms": round(1000 * seconds, 2) for name, seconds in times_s.items() if seconds is not None},
    }
    return encode_line(fields) + b"\n"
