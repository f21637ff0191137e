"""A soak's memory and latency by the minute, as a table and as plots."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fairlane.bench.charts import Lines, Point, figure
from fairlane.bench.soak.observations import Observations

Columns = dict[str, dict[int, float]]  # by name, and then by the minute, counted from 1

_MEMORY = "Resident memory, MiB"
_TTFT = "Time to first token, ms"
_TPOT = "Time per output token, ms"
_STREAMS = "Streams timed"


def by_minute(observed: Observations) -> dict[str, Columns]:
    """A stream counts in the minute in which it was sent. A minute with no sample has no value."""
    memory = _minutes((at_s, size / 2**20) for at_s, size in observed.resident_bytes)
    panels = {_MEMORY: {"median": _percentile(memory, 50), "highest": _percentile(memory, 100)}}
    panels |= {_STREAMS: {}, _TTFT: {}, _TPOT: {}}
    for source in sorted({each.source for each in observed.latencies}):
        own = [each for each in observed.latencies if each.source == source]
        ttfts = _minutes((each.sent_s, each.ttft_ms) for each in own)
        tpots = _minutes((each.sent_s, each.tpot_ms) for each in own if each.tpot_ms is not None)
        panels[_STREAMS][source] = {minute: len(values) for minute, values in ttfts.items()}
        for rank in (50, 99):
            panels[_TTFT][f"{source} p{rank}"] = _percentile(ttfts, rank)
            panels[_TPOT][f"{source} p{rank}"] = _percentile(tpots, rank)
    return panels


def table(panels: dict[str, Columns]) -> str:
    minutes = sorted({minute for columns in panels.values() for column in columns.values() for minute in column})
    headings = [f"{title}: {' / '.join(columns)}" for title, columns in panels.items()]
    lines = [f"| Minute | {' | '.join(headings)} |", "|---" * (1 + len(panels)) + "|"]
    for minute in minutes:
        cells = (
            " / ".join(f"{column[minute]:,.0f}" if minute in column else "-" for column in columns.values())
            for columns in panels.values()
        )
        lines.append(f"| {minute} | {' | '.join(cells)} |")
    return "\n".join(lines)


def figures(panels: dict[str, Columns], kills_s: Sequence[float]) -> list[str]:
    kills = [at_s / 60 for at_s in kills_s]
    x_label = "Minutes. A dotted line is a kill" if kills else "Minutes"

    def lines(title: str) -> Lines:
        series = {name: _points(column) for name, column in panels[title].items()}
        return Lines(x_label, title, series, x_rules=kills)

    return [figure("Memory", lines(_MEMORY), lines(_STREAMS)), figure("Latency", lines(_TTFT), lines(_TPOT))]


def _points(column: dict[int, float]) -> list[Point]:
    return [(minute - 0.5, value) for minute, value in sorted(column.items())]


def _minutes(samples: Iterable[tuple[float, float]]) -> dict[int, list[float]]:
    found = defaultdict(list)
    for at_s, value in samples:
        found[math.floor(at_s / 60) + 1].append(value)
    return found


def _percentile(minutes: dict[int, list[float]], rank: int) -> dict[int, float]:
    return {minute: float(np.percentile(values, rank)) for minute, values in minutes.items()}
