"""Gives Prometheus the histograms that are kept as a `Distribution`."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fairlane.distribution import Distribution
from fairlane.gateway.observability.history import LiveTotals


def histogram_family(
    name: str, description: str, series: Iterable[tuple[Sequence[str], Distribution]], labels: Sequence[str] = ()
) -> Metric:
    family = HistogramMetricFamily(f"fairlane:{name}", description, labels=labels)
    for values, distribution in series:
        bounds = [*(str(float(bound)) for bound in distribution.bounds), "+Inf"]
        family.add_metric(values, list(zip(bounds, accumulate(distribution.counts), strict=True)), distribution.total)
    return family


class RequestHistograms(Collector):
    def __init__(self, totals: LiveTotals) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        for name, description, distribution in (
            ("request_prompt_tokens", "A request's prompt tokens, cached or not.", totals.prompt_lengths),
            ("request_generation_tokens", "A request's output tokens, if it has any.", totals.output_lengths),
            ("request_time_per_output_token_seconds", "A request's mean time per output token.", totals.output_token_s),
        ):
            yield histogram_family(name, description, [((), distribution)])
