"""Continuous batching and paged KV against what came before them, on the tuner's simulator.

Every policy runs through the real scheduler, with chunked prefills and the same step times. A baseline is only a rule
for when a request may enter it.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

import click

from fairlane.bench.traces import read_trace
from fairlane.config import Settings
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.startup.token_budget import Timing
from fairlane.tuning.replica import Candidate, Replica
from fairlane.tuning.requests import Request
from fairlane.tuning.simulator import Machine, Simulation
from fairlane.tuning.step_times import StepTimes

# An 8B Llama in bfloat16 on one H100, from the GPU figures in docs/performance.md. Those end at 256 tokens a step, so a
# further token is taken to cost its 14 GFLOP at 650 TFLOP/s.
H100: Final = StepTimes(step_s=6.3e-3, token_s=((0, 6e-6), (256, 21.5e-6)), sample_s=9e-6, pair_s=1.6e-9, read_s=46e-9)

_PAGE_TOKENS: Final = 16
_ROWS: Final = 256
_BUDGET_TOKENS: Final = 2048  # Fairlane's default on this machine is less, so that is run too
_PADDED_BATCHES: Final = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Outcome(NamedTuple):
    duration_s: float
    mean_rows: float
    kv_waste: float  # of the memory that is held over time, the share with no keys and values in it


class _Run:
    """A simulation that adds up, step by step, the KV memory that is held and that is filled."""

    def __init__(self, machine: Machine, budget_tokens: int | None = _BUDGET_TOKENS) -> None:
        self.simulation = Simulation(machine, Candidate(_ROWS, budget_tokens))
        self._row_s = 0.0
        self._held_token_s = 0.0
        self._filled_token_s = 0.0

    def step(self, reserved_tokens: int = 0) -> list[Request]:
        """Returns the requests that have ended."""
        began_s = self.simulation.now_s
        ended = self.simulation.step()
        step_s = self.simulation.now_s - began_s
        scheduler = self.simulation.scheduler
        running = [sequence for tier in scheduler.fair_queue.live for sequence in tier.running]
        self._row_s += step_s * len(running)
        self._filled_token_s += step_s * sum([sequence.kv.computed_tokens for sequence in running])
        self._held_token_s += step_s * (reserved_tokens or _PAGE_TOKENS * scheduler.kv_cache.pool.used_pages)
        assert not any(result.error for _, result in ended)
        return [request for request, _ in ended]

    def outcome(self) -> Outcome:
        duration_s = self.simulation.now_s
        return Outcome(duration_s, self._row_s / duration_s, 1 - self._filled_token_s / self._held_token_s)


def h100(pool_tokens: int, context_tokens: int) -> Machine:
    settings = Settings(device="cuda", backend="triton", max_num_seqs=_ROWS, block_size=_PAGE_TOKENS)
    decode_s, short_s, large_s = (H100.of_counts(n, 1, n * n / 2, n) for n in (1, 64, 2048))
    timing = Timing(large_s / 2048, (large_s - decode_s) / 2048, decode_s, short_s)
    first_guess = CostModel(timing.marginal_token_s, H100.step_s, H100.sample_s, H100.pair_s, H100.read_s)
    pages = pool_tokens // _PAGE_TOKENS
    replica = Replica(settings, timing, first_guess, pages, context_tokens, vocab_size=128_256, attention_tokens=26_600)
    return Machine(replica, H100)


def paged(machine: Machine, requests: Sequence[Request], budget_tokens: int | None = _BUDGET_TOKENS) -> Outcome:
    run = _Run(machine, budget_tokens)
    coming = deque(requests)
    open_requests = 0
    while coming or open_requests:
        while coming and open_requests < 2 * _ROWS:
            run.simulation.add(coming.popleft())
            open_requests += 1
        open_requests -= len(run.step())
    return run.outcome()


def reserved(machine: Machine, requests: Sequence[Request], reservation: Callable[[Request], int]) -> Outcome:
    """Continuous batching, in which a request enters once its whole reservation is free. Memory never fragments."""
    run = _Run(machine)
    coming = deque(requests)
    held: list[int] = []
    while coming or held:
        while coming and len(held) < _ROWS and _fits(machine, [*held, tokens := _in_pages(reservation(coming[0]))]):
            run.simulation.add(coming.popleft())
            held.append(tokens)
        for request in run.step(sum(held)):
            held.remove(_in_pages(reservation(request)))
    return run.outcome()


def static(machine: Machine, requests: Sequence[Request]) -> Outcome:
    """A batch is as large as fits, by its true lengths, and ends with its last request. No padding is computed."""
    run = _Run(machine)
    for batch in _batches(machine, requests, _ROWS, lambda batch: batch):
        for request in batch:
            run.simulation.add(request)
        reserved_tokens = sum(map(_slots, batch))
        while run.simulation.has_work:
            run.step(reserved_tokens)
    return run.outcome()


def padded_s(machine: Machine, requests: Sequence[Request], max_rows: int) -> float:
    """Static batches that are padded to their longest prompt and reply. A prefill is one step, so no scheduler runs."""
    total_s = 0.0
    for batch in _batches(machine, requests, max_rows, _padded):
        rows = len(batch)
        _, prompt, output, *_ = _padded(batch)[0]
        total_s += machine.step_times.of_counts(rows * prompt, rows, rows * prompt * prompt / 2, rows * prompt)
        context = rows * (prompt + output / 2)
        total_s += (output - 1) * machine.step_times.of_counts(rows, rows, context, context)
    return total_s


def _padded(batch: list[Request]) -> list[Request]:
    return [Request(0, max(each.prompt_tokens for each in batch), max(each.output_tokens for each in batch))] * len(
        batch
    )


def _batches(
    machine: Machine, requests: Sequence[Request], max_rows: int, as_held: Callable[[list[Request]], list[Request]]
) -> Iterator[list[Request]]:
    batch: list[Request] = []
    for request in requests:
        if batch and (len(batch) == max_rows or not _fits(machine, list(map(_slots, as_held([*batch, request]))))):
            yield batch
            batch = []
        batch.append(request)
    yield batch


def _slots(request: Request) -> int:
    return _in_pages(request.prompt_tokens + request.output_tokens)


def _in_pages(tokens: int) -> int:
    return -(-tokens // _PAGE_TOKENS) * _PAGE_TOKENS


def _fits(machine: Machine, reservations: Sequence[int]) -> bool:
    return sum(reservations) <= machine.replica.kv_tokens


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--pool-tokens", type=click.IntRange(min=1024), default=420_000, help="KV cache size in tokens.")
@click.option("--context-tokens", type=click.IntRange(min=32), default=8192, help="Longer prompts are cut to fit.")
@click.option("--requests", "count", type=click.IntRange(min=1), default=5000, help="From the trace's beginning.")
def batching(trace: Path, pool_tokens: int, context_tokens: int, count: int) -> None:
    """Simulate a saturated 8B model on an H100 under Fairlane's scheduler, static batching and reserved KV.

    TRACE is an Azure LLM inference trace, whose requests all wait from the start.
    """
    if _in_pages(context_tokens) > pool_tokens:
        raise click.UsageError("--pool-tokens must hold one request of --context-tokens")
    requests = []
    for call in itertools.islice(read_trace(trace), count):
        output = max(1, min(call.output_tokens, context_tokens // 2))
        requests.append(Request(0, max(1, min(call.input_tokens, context_tokens - output)), output))
    machine = h100(pool_tokens, context_tokens)
    output_tokens = sum(request.output_tokens for request in requests)
    max_tokens = max(request.output_tokens for request in requests)
    click.echo(f"{len(requests)} requests, {pool_tokens} tokens of KV, steps of {_BUDGET_TOKENS} tokens\n")
    click.echo("| Policy | Output tokens/s | Fairlane over it | Mean rows | KV waste |\n|---|---|---|---|---|")
    ours = paged(machine, requests)

    def show(name: str, duration_s: float, outcome: Outcome | None = None) -> None:
        rest = f"{outcome.mean_rows:.0f} | {outcome.kv_waste:.1%}" if outcome else " | "
        click.echo(f"| {name} | {output_tokens / duration_s:,.0f} | {duration_s / ours.duration_s:.2f}x | {rest} |")

    default_tokens = machine.replica.budgets(Candidate()).least_tokens
    policies: dict[str, Callable[[], Outcome]] = {
        "Fairlane": lambda: ours,
        f"Fairlane at its default budget of {default_tokens}": lambda: paged(machine, requests, None),
        "Reserved: the context": lambda: reserved(machine, requests, lambda _: context_tokens),
        f"Reserved: the prompt and {max_tokens} tokens": lambda: reserved(
            machine, requests, lambda request: min(context_tokens, request.prompt_tokens + max_tokens)
        ),
        "Reserved: the true length": lambda: reserved(machine, requests, _slots),
        "Static, with no padding": lambda: static(machine, requests),
    }
    for name, run in policies.items():
        show(name, (outcome := run()).duration_s, outcome)
    duration_s, rows = min((padded_s(machine, requests, rows), rows) for rows in _PADDED_BATCHES)
    show(f"Static and padded, at its best limit of {rows} rows", duration_s)
