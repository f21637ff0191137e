"""Linear attention by the gated delta rule, a token at a time, so that chunking changes no bit.

A task copies one head's matrix to its scratch as [block of columns][key_dim][COLUMNS]. A block stays in L1 for both of
a token's passes over it, and multiply-adds bound the rest.
"""

from typing import Any, Final, NamedTuple

import numpy as np

from fairlane.engine.backends.base import DeltaRuleParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.compiler import Floats, Ints, kernel, native
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import copy, exp, load, multiply_add, splat, store

_COLUMNS: Final = 4 * LANES
_SOURCE, _TARGET, _POSITION = range(_SLOT_FIELDS := 3)  # as in StateSlots


class _Layer(NamedTuple):
    chunk_starts: Ints
    context_lens: Ints
    slots: Ints
    matrices: Floats
    inputs: Floats
    kept_tokens: int
    width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    channels: int
    taps: int
    conv: Floats
    decay_rates: Floats
    decay_biases: Floats
    x: Floats
    x_stride: int
    out: Floats
    out_stride: int
    vector_floats: int  # of scratch for each of a token's query, key, value and output


@native
def _inputs_at(a: Any, chunk: int, position: int) -> Any:
    """A token's projections: the chunk's own, or those that its source slot has kept."""
    first = a.chunk_starts[chunk]
    start = a.context_lens[first] - 1
    if position >= start:
        return a.x + (first + position - start) * a.x_stride
    return a.inputs + (a.slots[chunk * _SLOT_FIELDS + _SOURCE] * a.kept_tokens + position % a.kept_tokens) * a.width


@native
def _convolve(a: Any, chunk: int, position: int, channel: int, count: int, out: Any) -> None:
    """The causal convolution and SiLU, for `count` channels."""
    for i in range(a.vector_floats):
        out[i] = 0
    for tap in range(max(0, a.taps - 1 - position), a.taps):
        inputs, weights = (
            _inputs_at(a, chunk, position + 1 - a.taps + tap) + channel,
            a.conv + (tap * a.channels + channel),
        )
        for i in range(count):
            out[i] += inputs[i] * weights[i]
    for i in range(0, count, LANES):
        store(out + i, load(out + i) / (splat(1.0) + exp(splat(0.0) - load(out + i))))


@native
def _normalize(vector: Any, count: int, length: float) -> None:
    squares = np.float32(1e-6)
    for i in range(count):
        squares += vector[i] * vector[i]
    factor = np.float32(length / np.sqrt(squares))
    for i in range(count):
        vector[i] *= factor


@native
def _project(block: Any, vector: Any, count: int) -> Any:
    a = b = c = d = splat(0.0)
    for i in range(count):
        row, factor = block + i * _COLUMNS, splat(vector[i])
        a, b = multiply_add(load(row), factor, a), multiply_add(load(row + LANES), factor, b)
        c, d = multiply_add(load(row + 2 * LANES), factor, c), multiply_add(load(row + 3 * LANES), factor, d)
    return a, b, c, d


@native
def _update(block: Any, key: Any, value: Any, count: int, decay: Any, strength: Any) -> None:
    """Decays the matrix, and moves what it recalls for the key toward the value."""
    a, b, c, d = _project(block, key, count)
    a, b = (load(value) - a * decay) * strength, (load(value + LANES) - b * decay) * strength
    c, d = (load(value + 2 * LANES) - c * decay) * strength, (load(value + 3 * LANES) - d * decay) * strength
    for i in range(count):
        row, factor = block + i * _COLUMNS, splat(key[i])
        store(row, multiply_add(a, factor, load(row) * decay))
        store(row + LANES, multiply_add(b, factor, load(row + LANES) * decay))
        store(row + 2 * LANES, multiply_add(c, factor, load(row + 2 * LANES) * decay))
        store(row + 3 * LANES, multiply_add(d, factor, load(row + 3 * LANES) * decay))


@native
def _stored_matrix(a: Any, slot: int, head: int) -> Any:
    return a.matrices + (slot * a.value_heads + head) * (a.key_dim + 1) * a.value_dim


@native
def _load_matrix(a: Any, slot: int, head: int, matrix: Any) -> int:
    """Returns the tokens that it covers."""
    for column in range(0, a.value_dim, _COLUMNS):
        count = min(_COLUMNS, a.value_dim - column) if slot >= 0 else 0
        for i in range(a.key_dim):
            row = matrix + (column * a.key_dim + i * _COLUMNS)
            copy(_stored_matrix(a, slot, head) + (i * a.value_dim + column), row, count)
            for j in range(count, _COLUMNS):
                row[j] = 0
    return int(_stored_matrix(a, slot, head)[a.key_dim * a.value_dim]) if slot >= 0 else 0


@native
def _store_matrix(a: Any, slot: int, head: int, matrix: Any, position: int) -> None:
    stored = _stored_matrix(a, slot, head)
    for column in range(0, a.value_dim, _COLUMNS):
        for i in range(a.key_dim):
            row = matrix + (column * a.key_dim + i * _COLUMNS)
            copy(row, stored + (i * a.value_dim + column), min(_COLUMNS, a.value_dim - column))
    for j in range(a.value_dim):
        stored[a.key_dim * a.value_dim + j] = position


@kernel(_Layer)
def _delta_rule(a: Any, task: int, scratch: Any) -> None:
    """One value head of one chunk."""
    chunk, head = divmod(task, a.value_heads)
    query, key, value = scratch, scratch + a.vector_floats, scratch + 2 * a.vector_floats
    result, matrix = scratch + 3 * a.vector_floats, scratch + 4 * a.vector_floats
    slots, first = a.slots + chunk * _SLOT_FIELDS, a.chunk_starts[chunk]
    start, key_head = a.context_lens[first] - 1, head // (a.value_heads // a.key_heads)
    begin = _load_matrix(a, slots[_SOURCE], head, matrix)
    for position in range(begin, start + a.chunk_starts[chunk + 1] - first):
        if position == max(begin, slots[_POSITION]) and (position > begin or slots[_SOURCE] != slots[_TARGET]):
            _store_matrix(a, slots[_TARGET], head, matrix, position)
        _convolve(a, chunk, position, (a.key_heads + key_head) * a.key_dim, a.key_dim, key)
        _normalize(key, a.key_dim, 1.0)
        _convolve(a, chunk, position, 2 * a.key_heads * a.key_dim + head * a.value_dim, a.value_dim, value)
        gates = _inputs_at(a, chunk, position) + (a.channels + head)
        strength, raw = 1 / (1 + np.exp(-gates[0])), gates[a.value_heads] + a.decay_biases[head]
        decay = np.exp(-a.decay_rates[head] * (max(raw, 0) + np.log1p(np.exp(-abs(raw)))))
        for column in range(0, a.value_dim, _COLUMNS):
            _update(matrix + column * a.key_dim, key, value + column, a.key_dim, splat(decay), splat(strength))
        if position >= start:
            _convolve(a, chunk, position, key_head * a.key_dim, a.key_dim, query)
            _normalize(query, a.key_dim, 1 / np.sqrt(a.key_dim))
            for column in range(0, a.value_dim, _COLUMNS):
                sums = _project(matrix + column * a.key_dim, query, a.key_dim)
                for nth in range(len(sums)):
                    store(result + (column + nth * LANES), sums[nth])
            copy(result, a.out + ((first + position - start) * a.out_stride + head * a.value_dim), a.value_dim)


@kernel(_Layer)
def _keep_inputs(a: Any, chunk: int, scratch: Any) -> None:
    """It follows `_delta_rule`, which may still need what this overwrites. Bound by memory bandwidth."""
    slots, first = a.slots + chunk * _SLOT_FIELDS, a.chunk_starts[chunk]
    start = a.context_lens[first] - 1
    end = start + a.chunk_starts[chunk + 1] - first
    for position in range(max(end - a.kept_tokens, start if slots[_SOURCE] == slots[_TARGET] else 0), end):
        kept = a.inputs + (slots[_TARGET] * a.kept_tokens + position % a.kept_tokens) * a.width
        copy(_inputs_at(a, chunk, position), kept, a.width)


def delta_rule(program: Program, batch: BatchLayout, x: Activations, layer: DeltaRuleParams) -> Activations:
    spec = layer.spec
    out = program.buffer(spec.value_heads * spec.value_dim, Extent.TOKENS)
    vector_floats = -(-max(spec.key_dim, spec.value_dim) // _COLUMNS) * _COLUMNS
    arguments = _Layer(
        batch.chunk_starts, batch.context_lens, batch.states, layer.matrices, layer.inputs, layer.inputs.shape[1],
        x.width, spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.channels, spec.conv_taps,
        layer.conv, layer.decay_rates, layer.decay_biases, x.data, x.stride, out.data, out.stride, vector_floats,
    )  # fmt: skip
    scratch_floats = (4 + spec.key_dim) * vector_floats
    program.launch(_delta_rule, arguments, Extent.CHUNKS, tasks_across=spec.value_heads, scratch_floats=scratch_floats)
    program.launch(_keep_inputs, arguments, Extent.CHUNKS)
    return out
