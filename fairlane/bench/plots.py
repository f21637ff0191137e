"""The figures of a load test's HTML report."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from fairlane.bench.charts import Bars, Lines, cumulative, figure
from fairlane.bench.client import RequestResult
from fairlane.bench.metrics import gaps_ms, ttft_ms
from fairlane.bench.report import Comparison
from fairlane.bench.rounds import Findings
from fairlane.bench.sweep import Sweep


def figures(found: Findings) -> Iterator[str]:
    for comparison, requests_by_target in zip(found.comparisons, found.requests_by_target, strict=True):
        yield _comparison(comparison, requests_by_target)
    for workload, sweeps in itertools.groupby(found.sweeps, lambda sweep: sweep.workload):
        yield _sweeps(workload, list(sweeps))
    if found.neighbour:
        ratios = {each.target: each.median_ratio for each in found.neighbour}
        yield figure("neighbour", Bars("The quiet tenant's median TTFT, flooded / alone", ratios))
    if found.beside:
        ratios = {each.target: each.median_ms[1] / each.median_ms[0] for each in found.beside}
        yield figure("beside", Bars("Median ITL, beside schemas / beside plain text", ratios))
    if found.turns:
        hit_rates = {each.target: each.hit_rate for each in found.turns}
        yield figure("turns", Bars("The share of prompt tokens that were cached", hit_rates))


def _comparison(comparison: Comparison, requests_by_target: dict[str, list[RequestResult]]) -> str:
    load = comparison.workload
    rates = {result.target: statistics.median(result.rates(load)) for result in comparison.results}
    done = {name: [request for request in own if not request.error] for name, own in requests_by_target.items()}
    ttfts = {name: cumulative(list(map(ttft_ms, own))) for name, own in done.items()}
    gaps = {name: cumulative(gaps_ms(own)) for name, own in done.items()}
    return figure(
        load.name,
        Bars(f"{load.unit} a second", rates),
        Lines("Time to first token, ms", "Cumulative share", ttfts, has_legend=False),
        Lines("Inter-token latency, ms", "Cumulative share", gaps, has_legend=False),
    )


def _sweeps(workload: str, sweeps: Sequence[Sweep]) -> str:
    steps = {sweep.target: sorted(sweep.steps, key=lambda step: step.rate) for sweep in sweeps}
    met = {name: [(step.rate, step.attainment) for step in own] for name, own in steps.items()}
    ttfts = {
        name: [(step.rate, step.figures.ttft_ms.get("p90", math.nan)) for step in own] for name, own in steps.items()
    }
    return figure(
        f"{workload}, by rate",
        Lines("Requests a second", "Share that met the SLO", met, y_rules=[sweeps[0].wanted_attainment]),
        Lines("Requests a second", "Time to first token at p90, ms", ttfts, has_legend=False),
    )
