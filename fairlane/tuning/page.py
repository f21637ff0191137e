"""report.html."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fairlane.bench import html_page
from fairlane.bench.charts import Lines, figure
from fairlane.bench.metrics import Metrics
from fairlane.tuning import report
from fairlane.tuning.daily_cost import Day
from fairlane.tuning.findings import Findings
from fairlane.tuning.replica import Candidate

_MAX_SHOWN = 3  # times the SLO, beyond which a latency would flatten the rest of its plot


def render(findings: Findings, document: Mapping[str, Any]) -> str:
    day = report.day(findings)
    lines = ["# Tuning", *report.summary(findings), *_inputs(document)]
    if findings.checks:
        lines += [*_checks(findings), *_trials(findings)]
    figures = []
    if day:
        lines += _costs(day)
        figures = [_frontier(findings), _hours(findings, day)]
    return html_page.page("Tuning", "\n".join(lines), figures)


def _verbatim(text: object) -> str:
    """The user's text as a code span, which no character of it can end. Not for a table."""
    spelled = (each if each.isprintable() and each != "`" else f"\\u{ord(each):04x}" for each in str(text))
    return f"`{''.join(spelled)}`"


def _table(*rows: Sequence[object]) -> list[str]:
    return [*(f"| {' | '.join(map(str, row))} |" for row in rows), ""]


def _inputs(document: Mapping[str, Any]) -> Iterator[str]:
    traffic = document["traffic"]
    machine = document["machine"]
    yield f"- Model: {_verbatim(document['model'])}"
    yield (
        f"- Traffic: {_verbatim(traffic['name'])}. On average a request has {traffic['mean_prompt_tokens']:,.0f} "
        f"prompt tokens, of which {traffic['mean_cached_tokens']:,.0f} are cached, and "
        f"{traffic['mean_output_tokens']:,.0f} output tokens."
    )
    yield f"- Machine: {machine['processor']}, {machine['cores']} cores, on {machine['date']}"
    yield (
        f"- {document['settings_tried']} settings were simulated with {traffic['simulated_requests']:,} requests. "
        f"The run took {document['duration_s'] / 60:.1f} minutes."
    )
    yield from (f"- {note}" for note in document["notes"])
    if document["settings"]:
        yield "## settings.toml"
        yield from (f"- {_verbatim(f'{name} = {value}')}" for name, value in document["settings"].items())


def _cells(candidate: Candidate) -> list[object]:
    return [setting or "default" for setting in candidate]


def _checks(findings: Findings) -> list[str]:
    rows = [
        (
            *_cells(check.found.candidate),
            *(f"{rate:.3g}" for rate in (check.found.rate, check.predicted_rate, check.measured_rate)),
            f"{check.failed_rate:.3g}" if check.failed_rate else "none",
            f"**{check.rate:.3g}**" if check is findings.chosen else f"{check.rate:.3g}",
            findings.isolations[check.found.candidate],
        )
        for check in findings.checks
    ]
    header = (
        "Search",
        "Predicted",
        "Highest that met the SLO",
        "Lowest that missed",
        "Holds",
        "A quiet tenant beside a flood",
    )
    return [
        "## Requests a second",
        f"Each trial plays the {findings.stretch_requests} consecutive requests that decide the traffic's p99. Their "
        "rate is predicted just before the trials. What a replica holds is the measured rate, less any share that the "
        "simulator loses on the whole traffic. The last column is simulated, as multiples of the tenant's times alone.",
        *_table((*Candidate._fields, *header), *rows),
    ]


def _trials(findings: Findings) -> list[str]:
    def p99(measured: Mapping[str, float], predicted: Mapping[str, float]) -> str:
        return f"{measured['p99']:,.1f} ({predicted['p99']:,.1f})" if measured and predicted else "none"

    rows = [
        (
            *_cells(check.found.candidate),
            f"{trial.rate:.3g}",
            f"{trial.attainment:.1%}",
            p99(trial.measured.ttft_ms, trial.predicted.ttft_ms),
            p99(trial.measured.tpot_ms, trial.predicted.tpot_ms),
            p99(trial.measured.itl_ms, trial.predicted.itl_ms),
            f"{trial.step_slowdown:.2f}x",
        )
        for check in findings.checks
        for trial in check.trials
    ]
    header = "Requests a second", "Met the SLO", "First token", "Token gap", "Single gaps", "Steps' time"
    return [
        "## Trials on the real server",
        "Times are in ms at p99, with the prediction in brackets. A request's token gap is the mean of its single "
        "gaps. The steps' time is relative to the cost model, and shows how the machine's speed drifted.",
        *_table((*Candidate._fields, *header), *rows),
    ]


def _costs(day: Day) -> list[str]:
    rows = [
        (
            cost.fleet,
            f"{cost.machine_hours:,.1f}",
            f"{cost.requests:,.0f}",
            f"{cost.machine_hours_per_million_tokens:.3g}",
            *(
                "no price" if amount is None else report.money(amount)
                for amount in (cost.per_million_tokens, cost.per_million_output_tokens)
            ),
        )
        for cost in day.costs
    ]
    profile = "The day is the traffic's own average." if day.is_own_profile else "The traffic covers less than a day."
    price = "Give --price-per-hour for amounts."
    if day.price_per_hour is not None:
        price = f"A machine costs {day.price_per_hour:,g} {_verbatim(day.currency)} an hour, busy or idle."
    header = (
        "Machine hours",
        "Requests",
        "Machine hours a million tokens",
        "Cost of a million tokens",
        "Of output alone",
    )
    return ["## A day's cost", f"{profile} {price} Tokens are prompt and output.", *_table(("Fleet", *header), *rows)]


def _frontier(findings: Findings) -> str:
    """Throughput is the output tokens that a rate asks for, so that a short trial compares with the long simulation."""
    job = findings.job
    requests = findings.traffic.requests
    output_tokens = sum(request.output_tokens for request in requests) / len(requests)
    series: dict[str, Sequence[tuple[float, Metrics]]] = {}
    for check in findings.checks:
        if points := findings.frontiers.get(check.found.candidate):
            name = "Untuned" if check.found.candidate == job.base else "Tuned"
            series[f"{name}, simulated"] = points
            series[f"{name}, real"] = sorted(
                ((trial.rate, trial.measured) for trial in check.trials), key=lambda p: p[0]
            )

    def panel(label: str, metric: str, limit_ms: float) -> Lines:
        lines = {
            name: [
                (rate * output_tokens, latency_ms)
                for rate, figures in points
                if (latency_ms := getattr(figures, metric).get("p99", math.inf)) <= _MAX_SHOWN * limit_ms
            ]
            for name, points in series.items()
        }
        return Lines("Output tokens a second", label, lines, has_legend=metric == "ttft_ms", y_rules=[limit_ms])

    return figure(
        "Throughput and latency, with the SLO dotted",
        panel("First token at p99, ms", "ttft_ms", job.slo.ttft_ms),
        panel("Token gap at p99, ms", "tpot_ms", job.slo.tpot_ms),
    )


def _hours(findings: Findings, day: Day) -> str:
    assert findings.chosen
    load = [(hour + edge, count / 3600) for hour, count in enumerate(day.requests_by_hour) for edge in (0, 1)]
    label = "Hour of the day, UTC" if day.is_own_profile else "Hour of an assumed day"
    rule = [day.replicas * findings.chosen.rate]
    return figure(
        "The day, with what its replicas hold dotted",
        Lines(label, "Requests a second", {"Load": load}, has_legend=False, y_rules=rule),
    )
