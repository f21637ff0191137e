"""Hands each finished request to whatever observes them: the metrics, the request log and so on."""

import time
from collections.abc import Callable

from fairlane.gateway.observability.request_stats import RequestStats


class RequestRecorder:
    def __init__(self, *observers: Callable[[RequestStats], None], is_tracing: bool = False) -> None:
        self.is_tracing = is_tracing  # then each request's stats need their `trace`
        self._observers = observers

    def record(self, stats: RequestStats) -> None:
        """Call it once for each request, when the request has ended."""
        stats.ended_s = time.monotonic()
        for observe in self._observers:
            observe(stats)
