"""Two kinds of KV headroom, each against none, on the tuner's simulator.

Offloading ahead is in the product. The reserve is not, and is kept here so that its figure can be repeated.
"""

import dataclasses
import itertools
import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NamedTuple

import click
import numpy as np
from msgspec.structs import replace

from fairlane.bench.client import RequestResult
from fairlane.bench.traces import BLOCK_TOKENS, TraceRequest, read_trace
from fairlane.engine.kv_cache.offload.store import OffloadStore, Page
from fairlane.engine.kv_cache.prefix import PrefixHit
from fairlane.engine.scheduler import sequence as engine
from fairlane.engine.scheduler.partial_plan import PartialPlan
from fairlane.engine.scheduler.preemption import Preemptor
from fairlane.engine.step_plan import StepPlan
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Prompts, Request
from fairlane.tuning.simulator import Machine, Simulation
from loadtest.inside.batching import h100

_PAGE_TOKENS: Final = 64  # four times a server's, which makes the simulation faster
_PAGE_BYTES: Final = _PAGE_TOKENS * (128 << 10)  # an 8B Llama's, in bfloat16
_HOST_BYTES: Final = 256 << 30
_CONTEXT_TOKENS: Final = 128_000
_SETTINGS: Final = Candidate(256, 2048)
_COPY_CALL_S: Final = 1e-4
_LOST_OVERLAP_S: Final = 1e-3  # the host's part of a step, for which the GPU idles after a copy has waited for it
_RESERVE_TOKENS: Final = 256  # for each running sequence
_LOADS: Final = ((0.45, 1), (0.65, 1), (0.35, 4))  # requests a second, and tenants
_CELLS: Final = [(pool_tokens, *load) for pool_tokens in (130_000, 200_000, 420_000) for load in _LOADS]

# A good request has its first token, and each further one, within these.
_FIRST_TOKEN_S: Final = 10.0
_GAP_S: Final = 0.5

_COLUMNS: Final = (
    *("KV tokens", "Requests/s", "Tenants", "Goodput", "p99 first token, s", "p99 gap, ms"),
    *("Stalled", "Preemptions", "Recomputed tokens"),
)


class Cell(NamedTuple):
    pool_tokens: int
    rate: float
    tenants: int


class Outcome(NamedTuple):
    goodput: float  # the share of good requests
    first_token_s: float  # p99
    gap_s: float  # p99
    stalled: float  # the share of requests with a gap that is too long
    preemptions: int
    recomputed_tokens: int


class _ReservingPreemptor(Preemptor):
    """A new prompt waits unless it leaves pages for the running sequences to grow into, or has a right to preempt."""

    def admit(
        self, plan: PartialPlan, sequence: engine.Sequence, hit: PrefixHit, row_victim: engine.Sequence | None
    ) -> bool:
        if self._would_take_reserve(sequence, hit) and not self._page_victim(plan, sequence):
            self._sequences.mark_blocked(sequence, plan.step)
            return False
        return super().admit(plan, sequence, hit, row_victim)

    def _would_take_reserve(self, sequence: engine.Sequence, hit: PrefixHit) -> bool:
        pool = self._kv_cache.pool
        if sequence.has_run or not (running := len(self._sequences.running)):
            return False
        revived = sum(not pool.is_used(page) for page in hit.shared_pages)
        left = pool.free_pages - revived - self._kv_cache.missing_pages(sequence.kv, hit)
        return left * pool.page_tokens < (running + 1) * _RESERVE_TOKENS


class _TracePrompts(Prompts):
    """For requests that are added in the trace's order. A block's tokens are all its hash."""

    def __init__(self, calls: Sequence[TraceRequest]) -> None:
        self._calls = iter(calls)

    def make(self, request: Request) -> list[int]:
        blocks = ([1 + block] * BLOCK_TOKENS for block in next(self._calls).blocks)
        return list(itertools.chain.from_iterable(blocks))[: request.prompt_tokens]


class _Server(Simulation):
    """It is also its own page copier. As the real one does, a copy waits for the launched step and blocks the next."""

    page_bytes = _PAGE_BYTES

    def __init__(self, machine: Machine, calls: Sequence[TraceRequest], copy_bytes_per_s: float | None) -> None:
        offload = OffloadStore(self, _HOST_BYTES, None) if copy_bytes_per_s else None
        super().__init__(machine, _SETTINGS, offload, _TracePrompts(calls))
        self.recomputed_tokens = 0
        self._page_s = _PAGE_BYTES / copy_bytes_per_s if copy_bytes_per_s else 0.0

    def forward(self, plan: StepPlan) -> None:
        sequences = self.scheduler.sequences_in(plan)
        for chunk in plan.chunks:
            self.recomputed_tokens += max(0, min(chunk.end, sequences[chunk.row].peak_computed_tokens) - chunk.start)
        super().forward(plan)

    def export(self, pages: Sequence[int]) -> list[bytes]:
        self._copy(len(pages))
        return [b"page"] * len(pages)

    def load(self, pages: Sequence[int], contents: Sequence[Page]) -> None:
        self._copy(len(pages))

    def _copy(self, pages: int) -> None:
        if pages:
            began_s = self.now_s
            self.synchronize()
            self.now_s += (_LOST_OVERLAP_S if self.now_s > began_s else 0) + _COPY_CALL_S + pages * self._page_s


def _machine(pool_tokens: int) -> Machine:
    machine = h100(pool_tokens, _CONTEXT_TOKENS)
    settings = replace(machine.replica.settings, block_size=_PAGE_TOKENS)
    replica = dataclasses.replace(machine.replica, settings=settings, pages=pool_tokens // _PAGE_TOKENS, overlaps=True)
    return dataclasses.replace(machine, replica=replica)


def _requests(calls: Sequence[TraceRequest], cell: Cell) -> list[Request]:
    """Poisson arrivals, as the trace's times are too coarse to slow down. A conversation has one tenant."""
    rng = random.Random(0)
    times_s = itertools.accumulate(rng.expovariate(cell.rate) for _ in calls)
    return [
        Request(at_s, call.input_tokens, max(1, call.output_tokens), 0, call.blocks[:2][-1] % cell.tenants)
        for at_s, call in zip(times_s, calls, strict=True)
    ]


def run(calls: Sequence[TraceRequest], cell: Cell, part: str, copy_bytes_per_s: float, *, is_on: bool) -> Outcome:
    server = _Server(_machine(cell.pool_tokens), calls, copy_bytes_per_s if part == "offload" else None)
    scheduler = server.scheduler
    if scheduler.kv_cache.ahead and not is_on:
        scheduler.kv_cache.ahead.ready_share = 0
    if part == "reserve" and is_on:
        scheduler._preemptor = scheduler._planner._preemptor = _ReservingPreemptor(scheduler._sequences)
    results = [result for _, result in server.play(_requests(calls, cell))]
    scheduler.audit()
    if any(result.error for result in results):
        raise click.ClickException(f"a request does not fit {min(cell.pool_tokens, _CONTEXT_TOKENS):,} tokens")
    return _outcome(results, scheduler.stats().preemptions, server.recomputed_tokens)


def _outcome(results: Sequence[RequestResult], preemptions: int, recomputed_tokens: int) -> Outcome:
    first_tokens_s = np.array([result.arrivals_s[0] - result.sent_s for result in results])
    gaps_s = [np.diff(result.arrivals_s) for result in results]
    has_stalled = np.array([own.max(initial=0) > _GAP_S for own in gaps_s])
    return Outcome(
        float(np.mean((first_tokens_s <= _FIRST_TOKEN_S) & ~has_stalled)),
        float(np.percentile(first_tokens_s, 99)),
        float(np.percentile(np.concatenate(gaps_s), 99)),
        float(has_stalled.mean()),
        preemptions,
        recomputed_tokens,
    )


def verdict(pairs: Sequence[tuple[Outcome, Outcome]]) -> str:
    """For outcomes without and with a part. Fewer preemptions count only through what a client sees."""
    points = [100 * (on.goodput - off.goodput) for off, on in pairs]
    mean_points = statistics.mean(points)
    first_token = statistics.geometric_mean(on.first_token_s / off.first_token_s for off, on in pairs)
    gap = statistics.geometric_mean(on.gap_s / off.gap_s for off, on in pairs)
    gains = mean_points >= 1 or min(first_token, gap) <= 0.9
    harms = mean_points < -0.5 or min(points) < -2 or max(first_token, gap) > 1.05
    return (
        f"It {'wins' if gains and not harms else 'does not win'}: goodput {mean_points:+.1f} points (from "
        f"{min(points):+.1f} to {max(points):+.1f}), p99 first token {first_token - 1:+.1%}, p99 gap {gap - 1:+.1%}"
    )


def _row(cell: Cell, off: Outcome, on: Outcome) -> str:
    def shown(each: Outcome) -> list[str]:
        times = f"{each.first_token_s:.1f}", f"{1000 * each.gap_s:.0f}"
        return [
            f"{each.goodput:.1%}",
            *times,
            f"{each.stalled:.1%}",
            f"{each.preemptions}",
            f"{each.recomputed_tokens:,}",
        ]

    changes = map(" → ".join, zip(shown(off), shown(on), strict=True))
    return f"| {cell.pool_tokens:,} | {cell.rate:g} | {cell.tenants} | {' | '.join(changes)} |"


@click.command(context_settings={"show_default": True})
@click.argument("part", type=click.Choice(["offload", "reserve"]))
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--cell",
    "cells",
    type=(click.IntRange(min=1024), click.FloatRange(min=0, min_open=True), click.IntRange(min=1)),
    multiple=True,
    metavar="TOKENS RATE TENANTS",
    help="A KV cache size, requests per second and a number of tenants; repeat the flag for several. Default: nine.",
)
@click.option("--skip", type=click.IntRange(min=0), default=1000, help="Requests of the trace to leave out first.")
@click.option("--requests", "count", type=click.IntRange(min=1), default=300, help="Requests in each run.")
@click.option(
    "--copy-gb-per-s", type=click.FloatRange(min=0.1), default=10.0, help="Speed of copies to and from host memory."
)
def headroom(
    part: str, trace: Path, cells: Sequence[tuple[int, float, int]], skip: int, count: int, copy_gb_per_s: float
) -> None:
    """Simulate an 8B model on an H100 without and with one kind of KV headroom.

    `offload` copies cold pages to host memory ahead of need, and `reserve` keeps pages for running streams. TRACE is a
    Mooncake trace.
    """
    calls = read_trace(trace)[skip : skip + count]
    if not (calls and all(0 < call.input_tokens <= BLOCK_TOKENS * len(call.blocks) for call in calls)):
        raise click.ClickException(f"{trace} needs requests after the first {skip}, each with hash_ids for its prompt")
    click.echo(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|")
    pairs = []
    for cell in map(Cell._make, cells or _CELLS):
        off, on = (run(calls, cell, part, 1e9 * copy_gb_per_s, is_on=is_on) for is_on in (False, True))
        pairs.append((off, on))
        click.echo(_row(cell, off, on))
    click.echo(f"\n{verdict(pairs)}")
