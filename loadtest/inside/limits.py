"""The CPU roofline: peak bandwidth and FLOP/s, and the tokens a second that they allow each workload."""

import statistics
import time
import timeit
from dataclasses import replace
from typing import Any, Final, NamedTuple

import click
import numpy as np
import torch

from fairlane.bench.workloads import WORKLOADS, Workload
from fairlane.engine.backends.cpu.compiler import Floats, Kernel, kernel, primitive
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Extent
from fairlane.engine.backends.cpu.simd import (
    F32_LANES,
    I32_LANES,
    PAIRS,
    VECTOR,
    Builder,
    Value,
    add_int16_pairs,
    load,
    multiply_add,
    splat,
    store,
)
from fairlane.engine.backends.cpu.storage import allocate
from fairlane.engine.backends.cpu.thread_pool import ThreadPool, Work
from fairlane.engine.kv_cache.spec import PagedSpec
from fairlane.engine.machine import usable_cores
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.loader import read_config
from fairlane.errors import StartupError
from fairlane.model_folder import find_model

_TASK_FLOATS: Final = 1 << 18
_ITERATIONS: Final = 1 << 17
_CHAINS: Final = 10  # enough multiply-adds in flight for two units with a latency of five


class _Numbers(NamedTuple):
    numbers: Floats


@kernel(_Numbers)
def _read(a: Any, task: int, scratch: Any) -> None:
    """Four streams at once, which is faster than one."""
    own, quarter = a.numbers + task * _TASK_FLOATS, _TASK_FLOATS // 4
    total = splat(0.0)
    for i in range(0, quarter, 16):  # one load from each cache line
        at = own + i
        total = total + ((load(at) + load(at + quarter)) + (load(at + 2 * quarter) + load(at + 3 * quarter)))
    store(scratch, total)


@kernel(_Numbers)
def _multiply(arguments: Any, task: int, scratch: Any) -> None:
    x = arguments.numbers
    a, b, c, d, e = load(x + 1), load(x + 2), load(x + 3), load(x + 4), load(x + 5)
    f, g, h, i, j, k = load(x + 6), load(x + 7), load(x + 8), load(x + 9), load(x + 10), load(x)
    for _ in range(_ITERATIONS):
        a, b, c, d = multiply_add(a, k, k), multiply_add(b, k, k), multiply_add(c, k, k), multiply_add(d, k, k)
        e, f, g, h = multiply_add(e, k, k), multiply_add(f, k, k), multiply_add(g, k, k), multiply_add(h, k, k)
        i, j = multiply_add(i, k, k), multiply_add(j, k, k)
    store(scratch, a + b + c + d + e + f + g + h + i + j)


@primitive(VECTOR(VECTOR, VECTOR))
def _add_pairs(builder: Builder, x: Value, total: Value) -> Value:
    """The product depends on the sum, so that it cannot be moved out of a loop."""
    a, b = (builder.bitcast(each, PAIRS) for each in (x, total))
    return builder.bitcast(add_int16_pairs(builder, a, b, builder.bitcast(total, I32_LANES)), F32_LANES)


@kernel(_Numbers)
def _multiply_int16(arguments: Any, task: int, scratch: Any) -> None:
    x = arguments.numbers
    a, b, c, d, e = load(x + 1), load(x + 2), load(x + 3), load(x + 4), load(x + 5)
    f, g, h, i, j, k = load(x + 6), load(x + 7), load(x + 8), load(x + 9), load(x + 10), load(x)
    for _ in range(_ITERATIONS):
        a, b, c, d, e = _add_pairs(k, a), _add_pairs(k, b), _add_pairs(k, c), _add_pairs(k, d), _add_pairs(k, e)
        f, g, h, i, j = _add_pairs(k, f), _add_pairs(k, g), _add_pairs(k, h), _add_pairs(k, i), _add_pairs(k, j)
    store(scratch, a + b + c + d + e + f + g + h + i + j)


class Machine(NamedTuple):
    bytes_per_s: float
    flops: float
    int16_ops: float

    def __str__(self) -> str:
        bandwidth, flops, int16_ops = (each / 1e9 for each in self)
        return f"{bandwidth:.1f} GB/s read, {flops:.0f} GFLOP/s in float32, {int16_ops:.0f} GOP/s in int16"


class Probes:
    def __init__(self, threads: int) -> None:
        self._pool = ThreadPool(threads)
        self._numbers = allocate((512 * _TASK_FLOATS,), torch.float32).fill_(0.5)
        self._scratch = torch.zeros(threads, 1024)

    def measure(self) -> Machine:
        """Once each, in about 60 ms."""
        tasks = 64 * self._pool.size
        flops = 2 * LANES * _CHAINS * _ITERATIONS * tasks
        return Machine(
            self._numbers.nbytes / self._time_s(_read, 512),
            flops / self._time_s(_multiply, tasks),
            2 * flops / self._time_s(_multiply_int16, tasks),
        )

    def _time_s(self, work: Kernel, tasks: int) -> float:
        arguments = np.frombuffer(work.pack(_Numbers(self._numbers)), np.int64)
        stages = np.array([[work.address, work.takes_range, arguments.ctypes.data, 0, 1, tasks, 0, 0, 0]])
        began_s = time.perf_counter()
        self._pool.run(Work(stages, [row.data_ptr() for row in self._scratch]), (1,) * len(Extent))
        return time.perf_counter() - began_s


def _blas_flops() -> float:
    """numpy's float32 GEMM at its best, which some take for the peak."""
    square = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=5))


def limit_tokens_per_s(machine: Machine, config: ModelConfig, load: Workload, weight_bytes: float, ops: float) -> float:
    """The slower of the arithmetic, and of reading the weights and contexts each step (a shared context once)."""
    head = config.vocab_size * config.hidden_size
    layers = config.layer_parameters
    per_position = 2 * config.pair_parameters
    own_tokens, outputs = load.input_tokens + load.output_tokens - 1, load.requests * load.output_tokens
    tokens = load.shared_tokens + load.requests * own_tokens
    positions = load.shared_tokens**2 / 2 + load.requests * own_tokens * (load.shared_tokens + own_tokens / 2)
    arithmetic_s = (2 * (layers * tokens + head * outputs) + per_position * positions) / ops
    steps = outputs / load.clients
    token_bytes = sum(2 * spec.numbers for spec in config.cache_specs() if isinstance(spec, PagedSpec))
    context_tokens = load.shared_tokens + load.clients * (load.input_tokens + load.output_tokens / 2)
    read_bytes = steps * ((layers + head) * weight_bytes + context_tokens * token_bytes)
    return outputs / max(arithmetic_s, read_bytes / machine.bytes_per_s)


@click.command(context_settings={"show_default": True})
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--input-tokens", type=click.IntRange(min=1), help="Prompt tokens, in place of each workload's own.")
@click.option("--output-tokens", type=click.IntRange(min=1), help="Output tokens, in place of each workload's own.")
def limits(model: str, **sizes: Any) -> None:
    """Read bandwidth, arithmetic, and the limit that their medians set on each workload of a model without MoE."""
    try:
        config = read_config(find_model(model, weights=False))
    except StartupError as error:
        raise click.ClickException(str(error)) from error
    probes = Probes(usable_cores())
    readings = list(zip(*(probes.measure() for _ in range(50)), strict=True))
    machine = Machine(*map(statistics.median, readings))
    click.echo(f"median: {machine}\nbest: {Machine(*map(max, readings))}\nBLAS: {_blas_flops() / 1e9:.0f} GFLOP/s")
    formats = {
        "16 bits in float32": (2, machine.flops),
        "12 bits": (1.5, machine.int16_ops),
        "int8": (1, machine.int16_ops),
    }
    for name in ("solo", "chat", "prefix", "long"):
        load = replace(WORKLOADS[name], **{key: size for key, size in sizes.items() if size})
        scale = load.input_tokens / load.output_tokens if load.counts_prompts else 1
        each = (
            f"{scale * limit_tokens_per_s(machine, config, load, *costs):.1f} with {form}"
            for form, costs in formats.items()
        )
        click.echo(f"{name}, {load.unit.lower()}/s at most: {', '.join(each)}")
