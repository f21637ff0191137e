"""The findings as a summary for the terminal, and as the document of report.json."""

import statistics
from typing import Any

import msgspec

from fairlane import __version__
from fairlane.bench.report import describe_machine
from fairlane.tuning import settings_file
from fairlane.tuning.checks import Check
from fairlane.tuning.daily_cost import Day, day_of
from fairlane.tuning.findings import Findings

_NOT_SIMULATED = ("kv_host_memory", "kv_disk_space", "kv_compression", "draft_model")


def day(findings: Findings) -> Day | None:
    job = findings.job
    if not (chosen := findings.chosen):
        return None
    return day_of(findings.traffic, chosen.rate, job.busy_hours, job.price_per_hour, job.settings.currency or "USD")


def base_name(findings: Findings) -> str:
    return "your settings" if any(findings.job.base) else "the defaults"


def summary(findings: Findings) -> list[str]:
    """Sentences, in which only the currency is the user's text."""
    job = findings.job
    slo = f"{job.slo.ttft_ms:,g} ms to the first token and {job.slo.tpot_ms:,g} ms between tokens at p99"
    if not ((chosen := findings.chosen) and (costs := day(findings))):
        return [f"No setting meets the SLO of {slo}.", findings.failure or "", *_on_isolation(findings)]
    candidate = chosen.found.candidate
    lines = [f"One replica holds {chosen.rate:.3g} requests a second within {slo}."]
    if candidate == job.base:
        lines.append(f"No setting that was tried did better than {base_name(findings)}, so those stay.")
    elif findings.base_rate:
        gain = chosen.rate / findings.base_rate - 1
        lines.append(f"That is with {candidate}, and is {gain:.0%} more than with {base_name(findings)}.")
    else:
        lines.append(f"That is with {candidate}. No trial of {base_name(findings)} met the SLO.")
    cost = costs.costs[0]
    amount = f"{cost.machine_hours_per_million_tokens:.3g} machine hours (--price-per-hour gives the money)"
    if cost.per_million_tokens is not None:
        amount = f"{money(cost.per_million_tokens)} {costs.currency}"
    profile = "the traffic's own hours" if costs.is_own_profile else f"{job.busy_hours} busy hours"
    lines.append(
        f"Over a whole day of {profile}, {costs.replicas} replica{'s' if costs.replicas > 1 else ''} would be "
        f"{costs.utilization:.0%} used, and a million tokens would cost {amount}."
    )
    return [*lines, *_on_isolation(findings)]


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.3g}"


def _on_isolation(findings: Findings) -> list[str]:
    isolations = findings.isolations
    base = isolations[findings.job.base]
    if (chosen := findings.chosen) and (own := isolations[chosen.found.candidate]).is_weaker_than(base):
        return [
            f"These settings weaken isolation, as --trade-isolation allows. Beside a flood, a quiet tenant has {own} "
            f"of its times alone, in place of {base}."
        ]
    if other := findings.passed_over:
        return [
            f"With --trade-isolation it could choose {other.candidate}, which holds {other.rate:.3g} a second in "
            f"simulation. Beside a flood, a quiet tenant would then have {isolations[other.candidate]} of its times "
            f"alone, in place of {base}."
        ]
    return []


def notes(findings: Findings) -> list[str]:
    given = settings_file.given(findings.job.settings)
    carried = {"model", "slo_ttft_ms", "slo_tpot_ms", "currency", *settings_file.ENGINE_SETTINGS}
    lines = list(findings.traffic.notes)
    if left_out := [name for name in given if name not in carried]:
        lines.append(f"These settings were not used, and are not in settings.toml: {', '.join(left_out)}.")
    if real_only := [name for name in _NOT_SIMULATED if name in given]:
        lines.append(f"The real server had {', '.join(real_only)}, which the simulator does not model.")
    if (chosen := findings.chosen) and chosen.failed_rate is None:
        lines.append(
            "No trial of these settings missed the SLO, so the rate is bounded by throughput or by the time limit."
        )
    if findings.is_search_cut:
        lines.append("The search was cut short; a higher --max-minutes would let it try more settings.")
    lines += [f"There was no time to check {found.candidate}." for found in findings.unchecked]
    return lines


def document(findings: Findings) -> dict[str, Any]:
    job = findings.job
    chosen = findings.chosen
    requests = findings.traffic.requests
    means = {
        f"mean_{name}": statistics.fmean(getattr(request, name) for request in requests)
        for name in ("prompt_tokens", "cached_tokens", "output_tokens")
    }
    found = {
        "version": __version__,
        "model": job.settings.model,
        "slo": job.slo,
        "meets_slo": bool(chosen),
        "failure": findings.failure,
        "requests_per_second": chosen.rate if chosen else 0.0,
        "predicted_requests_per_second": chosen.predicted_rate * chosen.sustained_share if chosen else None,
        "default_requests_per_second": findings.base_rate,
        "settings": chosen and settings_file.values_for(job.settings, chosen.found.candidate, job.slo),
        "cost": day(findings),
        "notes": notes(findings),
        "traffic": {
            "name": findings.traffic.name,
            **means,
            "simulated_requests": findings.sample_requests,
            "trial_requests": findings.stretch_requests,
        },
        "checks": [_check(findings, check) for check in findings.checks],
        "frontiers": [
            {"settings": candidate._asdict(), "points": [{"rate": rate, "figures": each} for rate, each in points]}
            for candidate, points in findings.frontiers.items()
        ],
        "settings_tried": findings.candidates_tried,
        "step_times": findings.machine.step_times,
        "gateway_s": findings.machine.gateway_s,
        "machine": describe_machine(),
        "duration_s": findings.duration_s,
    }
    return dict(msgspec.to_builtins(found))


def _check(findings: Findings, check: Check) -> dict[str, Any]:
    candidate = check.found.candidate
    return {
        "settings": candidate._asdict(),
        "is_default": candidate == findings.job.base,
        "requests_per_second": check.rate,
        "searched_rate": check.found.rate,
        "predicted_rate": check.predicted_rate,
        "measured_rate": check.measured_rate,
        "failed_rate": check.failed_rate,
        "sustained_share": check.sustained_share,
        "isolation": findings.isolations[candidate],
        "trials": check.trials,
    }
