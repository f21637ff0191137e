"""The Markdown report: the machine, the targets, and each workload's metrics."""

import platform
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from fairlane.bench.metrics import Metrics, Slo
from fairlane.bench.probes import Reading, usable_cores
from fairlane.bench.workloads import SAMPLING, Workload

_PACKAGES = ("fairlane", "torch", "numpy", "numba", "tokenizers", "uvicorn", "aiohttp")
_VECTOR_FLAGS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve")


@dataclass(frozen=True)
class Result:
    target: str
    rounds: Sequence[Metrics]
    overall: Metrics
    step_ms: dict[str, float] = field(default_factory=dict)  # by phase, if the server reports it
    steps: int = 0  # of all rounds, likewise

    def rates(self, workload: Workload) -> list[float]:
        """Each round's throughput, in the workload's unit a second."""
        if workload.constrained:
            return [f.valid_documents / f.duration_s for f in self.rounds]
        return [(f.prompt_tokens if workload.counts_prompts else f.output_tokens) / f.duration_s for f in self.rounds]


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    results: Sequence[Result]
    readings: Sequence[Reading] = ()  # of the probes, if they ran: one before each round, and one after the last

    @property
    def ratio(self) -> float | None:
        """The first target's throughput over the fastest other's. None if any request failed."""
        first, *others = (statistics.median(result.rates(self.workload)) for result in self.results)
        fastest = max(others, default=0)
        if not fastest or any(result.overall.errors for result in self.results):
            return None
        return first / fastest


def step_ms(totals: Mapping[str, float]) -> dict[str, float]:
    return {
        name: 1000 * seconds / totals["steps"]
        for name, seconds in totals.items()
        if name != "steps" and totals["steps"]
    }


def describe_machine() -> dict[str, Any]:
    """The machine that the load generator runs on, which is also the servers' if it started them."""
    cpu: dict[str, str] = {}
    with suppress(OSError):
        pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        cpu = {name.strip(): value.strip() for name, _, value in pairs}
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "processor": cpu.get("model name", platform.machine()),
        "vector_units": [flag for flag in _VECTOR_FLAGS if flag in flags],
        "cores": usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


def render(machine: dict[str, Any], targets: dict[str, Any], slo: Slo, comparisons: Sequence[Comparison]) -> str:
    """The report as Markdown."""
    lines = [
        f"# Load test, {machine['date']}",
        "",
        f"- Hardware: {machine['processor']} ({', '.join(machine['vector_units'])}), {machine['cores']} cores, "
        f"{machine['memory_gib']} GiB, {machine['system']}",
        f"- Versions here: {_pairs(machine['versions'])}",
        f"- Sampling: {_pairs(SAMPLING)}; order notes and copies are greedy",
        f"- Goodput counts requests with TTFT within {slo.ttft_ms:g} ms and TPOT within {slo.tpot_ms:g} ms",
    ]
    for name, facts in targets.items():
        lines.append(
            f"- {name}: `{facts['source']}`, model {facts['model']}, version {facts.get('version', 'unknown')}"
        )
        if "note" in facts:
            lines.append(f"  - Note: {facts['note']}")
        if "settings" in facts:
            lines.append(f"  - Settings: {_pairs(facts['settings'])}")
    for comparison in comparisons:
        lines += ["", *_section(comparison)]
    return "\n".join(lines)


def _describe(load: Workload) -> str:
    if load.replay:
        return f"{load.requests} requests of {load.replay}" + (f", at {load.rate:g} a second" if load.rate else "")
    arrivals = f"Poisson arrivals at {load.rate:g} a second" if load.rate else f"closed loop of {load.clients}"
    shared = f"{load.shared_tokens} shared + " if load.shared_tokens else ""
    sizes = "order notes" if load.notes else f"{shared}{load.input_tokens} in, {load.output_tokens} out"
    return f"{load.requests} requests, {arrivals}, {sizes}"


def _section(comparison: Comparison) -> list[str]:
    load = comparison.workload
    lines = [
        f"## {load.name}: {_describe(load)}",
        "",
        f"| Target | {load.unit}/s, median (rounds) | Requests/s | Goodput/s | TTFT ms, p50 / p90 / p99 | TPOT ms "
        "| ITL ms | Tokens in / out | Failed |",
        "|---" * 9 + "|",
    ]
    for result in comparison.results:
        overall = result.overall
        rates = result.rates(load)
        places = 2 if load.constrained else 1
        rounds = ", ".join(f"{rate:.{places}f}" for rate in rates)
        spreads = (overall.ttft_ms, overall.tpot_ms, overall.itl_ms)
        cells = [
            result.target,
            f"{statistics.median(rates):.{places}f} ({rounds})",
            f"{overall.requests_per_s:.2f}",
            f"{overall.goodput_per_s:.2f}",
            *(" / ".join(f"{value:.1f}" for value in spread.values()) or "-" for spread in spreads),
            f"{overall.prompt_tokens} / {overall.output_tokens}",
            str(sum(overall.errors.values())),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if load.constrained:
        sizes = (f"{r.target} {r.overall.output_tokens / max(1, r.overall.completed):.1f}" for r in comparison.results)
        lines += ["", f"Tokens a document: {', '.join(sizes)}."]
    if comparison.ratio:
        lines += ["", f"{comparison.results[0].target} over the fastest other: **{comparison.ratio:.2f}x**"]
    for result in comparison.results:
        if phases := result.step_ms:
            step = sum(ms for name, ms in phases.items() if name != "gateway")
            python = sum(ms for name, ms in phases.items() if name not in ("forward", "sample"))
            each = ", ".join(f"{name} {ms:.2f}" for name, ms in phases.items())
            lines += [
                "",
                f"{result.target}, ms a step: {each}. Python and gateway are {python / step:.1%} of {step:.1f}. "
                f"A step makes {result.overall.output_tokens / result.steps:.2f} tokens.",
            ]
        for error, count in result.overall.errors.items():
            lines += ["", f"{result.target} failed {count} times: {error!r}"]
    return lines


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)
