"""The CPU backend's kernels, each timed alone on a real model's layers, beside the machine's peaks."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import click

from fairlane.engine.backends.cpu import attention, gemm
from fairlane.engine.backends.cpu.program import Program
from fairlane.engine.runner.cpu import CpuRunner
from fairlane.engine.step_plan import Chunk, NewRequestData, StepPlan
from fairlane.engine_api import SamplingParams
from loadtest.inside.engine import engine, model_argument
from loadtest.inside.limits import Probes

_STEPS: Final = ((1, 1, 96), (16, 1, 192), (16, 1, 1024), (1, 96, 0), (1, 384, 1024))  # rows, tokens each, context
_ROUNDS: Final = 7


def _seconds(work: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    work()
    return time.perf_counter() - began_s


@click.command(context_settings={"show_default": True})
@model_argument
@click.option("--cpu-activations", default="auto", help="As for `fairlane serve`.")
@click.option("--kv-cache-memory", default="1GiB", help="As for `fairlane serve`. Steps that do not fit are left out.")
def kernels(model: str, **flags: Any) -> None:
    """The layers' GEMMs and attention in steps of several shapes, for a model of Llama's shape.

    Each figure is a median of rounds that alternate with the peaks' own, as a shared machine's speed drifts.
    """
    parts = click.get_current_context().with_resource(engine(model, device="cpu", **flags))
    runner, page_tokens = parts.runner, parts.settings.block_size
    assert isinstance(runner, CpuRunner)
    program, config = runner.forward_pass, runner.model.config
    assert isinstance(program, Program)
    for pool in runner.model.cache.pools:
        pool.fill_(0.01)
    probes = Probes(parts.settings.threads or 1)
    alone = {"GEMM": gemm._gemm, "attention": attention._attend}
    table_parameters = config.vocab_size * config.hidden_size * (1 if config.tied_embeddings else 2)
    weight_bytes = runner.model.weight_bytes * config.layer_parameters / (config.layer_parameters + table_parameters)
    pair_flops = 2 * config.pair_parameters
    for rows, tokens, context in _STEPS:
        pages = -(-(context + tokens) // page_tokens)
        if rows * pages * page_tokens > parts.capacity.kv_tokens or context + tokens > parts.context_tokens:
            continue
        setup = NewRequestData(SamplingParams(max_tokens=1), [0], ())
        chunks = [Chunk(r, context, range(tokens), range(r, rows * pages, rows), True, setup) for r in range(rows)]
        works = {"all": partial(runner.forward, StepPlan(chunks))}
        works |= {name: partial(program.run_only, kernel) for name, kernel in alone.items()}
        rounds = [({name: _seconds(work) for name, work in works.items()}, probes.measure()) for _ in range(_ROUNDS)]
        s = {name: statistics.median(times[name] for times, _ in rounds) for name in works}
        bandwidth, floats, integers = map(statistics.median, zip(*(machine for _, machine in rounds), strict=True))
        gemm_flops = 2 * config.layer_parameters * rows * tokens / s["GEMM"]
        kv_bytes = rows * (context + tokens) * parts.capacity.kv_bytes_per_token / s["attention"]
        attention_flops = pair_flops * rows * tokens * (context + tokens / 2) / s["attention"]
        click.echo(
            f"{rows} x {tokens} tokens after {context}: "
            + ", ".join(f"{name} {1000 * seconds:.2f} ms" for name, seconds in s.items())
            + f"\n  GEMM: {weight_bytes / s['GEMM'] / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s, "
            f"{gemm_flops / integers:.0%} of int16's {integers / 1e9:.0f} GOP/s, "
            f"{gemm_flops / floats:.0%} of float32's {floats / 1e9:.0f} GFLOP/s"
            f"\n  attention: {kv_bytes / bandwidth:.0%} of the bandwidth, {attention_flops / floats:.0%} of float32's"
        )
