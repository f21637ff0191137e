"""The two metrics that every token touches, as plain numbers: the library would take a lock for each update."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector


class TokenMetrics(Collector):
    """Only the event loop's thread may use it."""

    def __init__(self, bounds_s: Sequence[float]) -> None:
        self.made: Counter[str] = Counter()  # by the tenant's label
        self._bounds_s = bounds_s
        self._gaps = [0] * (len(bounds_s) + 1)
        self._gaps_s = 0.0

    def add_gap(self, gap_s: float) -> None:
        self._gaps[bisect_left(self._bounds_s, gap_s)] += 1
        self._gaps_s += gap_s

    def collect(self) -> Iterator[Metric]:
        made = CounterMetricFamily("fairlane:generation_tokens", "Tokens made.", labels=["tenant"])
        for tenant, tokens in self.made.items():
            made.add_metric([tenant], tokens)
        yield made
        names = [*(str(float(bound_s)) for bound_s in self._bounds_s), "+Inf"]
        buckets, text = (
            list(zip(names, accumulate(self._gaps), strict=True)),
            "Between deliveries of a choice's tokens.",
        )
        yield HistogramMetricFamily("fairlane:inter_token_latency_seconds", text, buckets, self._gaps_s)
