"""Linear attention by the gated delta rule. state_layout.py, beside the backends, describes a slot.

A program keeps some columns of one head's matrix in registers, and takes its chunk a token at a time. Reading the
matrices bounds decodes, and that loop's latency bounds prefills.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 32
_COPIED_CHANNELS = 1024


class Recurrence(NamedTuple):
    matrices: Tensor
    inputs: Tensor
    conv: Tensor  # [tap, channel]
    decay_rates: Tensor  # [value head]
    decay_biases: Tensor


@triton.jit
def _inputs_at(
    position: tl.tensor, start: tl.tensor, own: tl.tensor, kept: tl.tensor, WIDTH: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    """A token's projections: the chunk's own, which begin with position `start`'s, or those that a slot has kept."""
    return tl.where(position >= start, own + (position - start) * WIDTH, kept + position % KEPT * WIDTH)


@triton.jit
def _convolve(
    position: tl.tensor, start: tl.tensor, own: tl.tensor, kept: tl.tensor, conv: tl.tensor,
    channel: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The causal convolution and SiLU."""
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        at = position + (1 - TAPS + tap)
        inputs = tl.load(_inputs_at(at, start, own, kept, WIDTH, KEPT) + channel, inside & (at >= 0), 0.0)
        total += inputs.to(tl.float32) * tl.load(conv + tap * CHANNELS + channel, inside, 0.0)
    return total / (1 + tl.exp(-total))


@triton.jit
def _delta_rule(
    x: tl.tensor, out: tl.tensor, starts: tl.tensor, context_lens: tl.tensor, slots: tl.tensor,
    matrices: tl.tensor, inputs: tl.tensor, conv: tl.tensor, decay_rates: tl.tensor, decay_biases: tl.tensor,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [block of columns, value head, chunk]."""
    head, chunk = tl.program_id(1), tl.program_id(2)
    first = tl.load(starts + chunk)
    tokens = tl.load(starts + chunk + 1) - first
    if tokens <= 0:
        return
    start = tl.load(context_lens + first) - 1
    source, target = tl.load(slots + 3 * chunk).to(tl.int64), tl.load(slots + 3 * chunk + 1).to(tl.int64)
    own, kept = x + first.to(tl.int64) * WIDTH, inputs + source * (KEPT * WIDTH)
    row, column = tl.arange(0, ROWS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells, inside = row[:, None] * VALUE + column[None, :], (row < KEY)[:, None] & (column < VALUE)[None, :]
    stored = matrices + (source * HEADS + head) * ((KEY + 1) * VALUE)
    matrix = tl.load(stored + cells, inside & (source >= 0), 0.0)
    begin = tl.max(tl.load(stored + KEY * VALUE + column, (column < VALUE) & (source >= 0), 0.0)).to(tl.int32)
    stored = matrices + (target * HEADS + head) * ((KEY + 1) * VALUE)
    stored_at = tl.maximum(begin, tl.load(slots + 3 * chunk + 2))
    queries, values = head // (HEADS // KEY_HEADS) * KEY + row, 2 * KEY_HEADS * KEY + head * VALUE + column
    for position in range(begin, start + tokens):
        if (position == stored_at) & ((stored_at > begin) | (source != target)):
            tl.store(stored + cells, matrix, inside)
            tl.store(stored + KEY * VALUE + column, stored_at.to(tl.float32), column < VALUE)
        key = _convolve(
            position, start, own, kept, conv, KEY_HEADS * KEY + queries, row < KEY, WIDTH, KEPT, CHANNELS, TAPS
        )
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        value = _convolve(position, start, own, kept, conv, values, column < VALUE, WIDTH, KEPT, CHANNELS, TAPS)
        gates = _inputs_at(position, start, own, kept, WIDTH, KEPT) + CHANNELS + head
        raw = tl.load(gates + HEADS).to(tl.float32) + tl.load(decay_biases + head)
        matrix *= tl.exp(-tl.load(decay_rates + head) * (tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))))
        change = (value - tl.sum(matrix * key[:, None], 0)) / (1 + tl.exp(-tl.load(gates).to(tl.float32)))
        matrix += key[:, None] * change[None, :]
        if position >= start:
            query = _convolve(position, start, own, kept, conv, queries, row < KEY, WIDTH, KEPT, CHANNELS, TAPS)
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
            token = first.to(tl.int64) + (position - start)
            tl.store(out + (token * HEADS + head) * VALUE + column, tl.sum(matrix * query[:, None], 0), column < VALUE)


@triton.jit
def _keep_inputs(
    x: tl.tensor, starts: tl.tensor, context_lens: tl.tensor, slots: tl.tensor, inputs: tl.tensor,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """It follows `_delta_rule`, which may still need what this overwrites. Bound by launch latency."""
    chunk, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(starts + chunk)
    tokens = tl.load(starts + chunk + 1) - first
    if tokens <= 0:
        return
    start = tl.load(context_lens + first) - 1
    source, target = tl.load(slots + 3 * chunk).to(tl.int64), tl.load(slots + 3 * chunk + 1).to(tl.int64)
    own, kept = x + first.to(tl.int64) * WIDTH, inputs + source * (KEPT * WIDTH)
    for position in range(tl.maximum(start + tokens - KEPT, tl.where(source == target, start, 0)), start + tokens):
        numbers = tl.load(_inputs_at(position, start, own, kept, WIDTH, KEPT) + column, column < WIDTH)
        tl.store(inputs + (target * KEPT + position % KEPT) * WIDTH + column, numbers, column < WIDTH)


def delta_rule(x: Tensor, starts: Tensor, context_lens: Tensor, slots: Tensor, layer: Recurrence) -> Tensor:
    """`slots` is each chunk's source, target and position. Rows of tokens that are in no chunk are left unwritten."""
    (_, heads, rows, value_dim), (taps, channels) = layer.matrices.shape, layer.conv.shape
    key_dim, chunks = rows - 1, len(starts) - 1
    out, ring = x.new_empty(len(x), heads * value_dim), {"WIDTH": x.shape[1], "KEPT": layer.inputs.shape[1]}
    _delta_rule[triton.cdiv(value_dim, _COLUMNS), heads, chunks](
        x, out, starts, context_lens, slots, *layer, **ring, CHANNELS=channels, TAPS=taps,
        KEY_HEADS=(channels - heads * value_dim) // (2 * key_dim), HEADS=heads, KEY=key_dim, VALUE=value_dim,
        ROWS=triton.next_power_of_2(key_dim), COLUMNS=_COLUMNS, maxnreg=255,
    )  # fmt: skip
    _keep_inputs[triton.cdiv(x.shape[1], _COPIED_CHANNELS), chunks](
        x, starts, context_lens, slots, layer.inputs, **ring, COLUMNS=_COPIED_CHANNELS
    )
    return out
