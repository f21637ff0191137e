"""This server's load over the last ten minutes, for the console's charts."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, replace

from fairlane.engine_api import EnginePort

SAMPLE_EVERY_S = 2.0
_KEPT_SAMPLES = 300


@dataclass(slots=True)
class LiveTotals:
    output_tokens: int = 0
    first_tokens: int = 0
    ttft_s: float = 0
    gaps: int = 0
    gaps_s: float = 0


class History:
    def __init__(self, totals: LiveTotals, engine: EnginePort) -> None:
        self.samples: deque[dict[str, float | None]] = deque(maxlen=_KEPT_SAMPLES)
        self._totals = totals
        self._engine = engine

    async def run(self) -> None:
        while True:
            before = replace(self._totals)
            prefilled_tokens = self._engine.stats.prefilled_tokens
            began_s = time.monotonic()
            await asyncio.sleep(SAMPLE_EVERY_S)
            took_s = time.monotonic() - began_s
            totals = self._totals
            stats = self._engine.stats
            sample = {
                "at": time.time(),
                "output_tokens_per_second": (totals.output_tokens - before.output_tokens) / took_s,
                "prompt_tokens_per_second": (stats.prefilled_tokens - prefilled_tokens) / took_s,
                "first_token_ms": _mean_ms(totals.ttft_s - before.ttft_s, totals.first_tokens - before.first_tokens),
                "token_gap_ms": _mean_ms(totals.gaps_s - before.gaps_s, totals.gaps - before.gaps),
                "kv_percent": 100 * stats.kv_used_share,
                "running": stats.running,
                "waiting": stats.waiting,
            }
            self.samples.append({name: value and round(value, 1) for name, value in sample.items()})


def _mean_ms(total_s: float, count: int) -> float | None:
    return 1000 * total_s / count if count else None
