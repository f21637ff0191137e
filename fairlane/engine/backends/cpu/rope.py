"""QK norm, RoPE and the KV cache write, fused."""

from typing import Any, Final, NamedTuple

import numpy as np
import torch

from fairlane.engine.backends import fp8
from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.compiler import kernel, native
from fairlane.engine.backends.cpu.gemm_inputs import encode_int16, padded
from fairlane.engine.backends.cpu.norm import rms_norm
from fairlane.engine.backends.cpu.paged_layer import PagedLayer, entry_at, paged_arguments, scales_at
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import as_bytes, as_floats, as_ints, as_shorts, copy, prefetch_floats
from fairlane.engine.backends.cpu.storage import write_number
from fairlane.engine.backends.kv_layout import MAX_KEY_NORM, MAX_VALUE_SIZE

_TOKENS_AHEAD: Final = 2  # of a prefetch


@native
def _to_code_range(numbers: Any, count: int, out: Any) -> Any:
    """Scales `numbers` to FP8's range in `out`, and returns the dequantization scale."""
    peak = np.float32(fp8.MIN_PEAK)
    for i in range(count):
        peak = max(peak, abs(numbers[i]))
    factor = np.float32(fp8.MAX_VALUE) / peak
    for i in range(count):
        out[i] = numbers[i] * factor
    return peak * np.float32(1 / fp8.MAX_VALUE)


@native
def _norm_and_rotate(a: Any, head: Any, weight: Any, position: int, scratch: Any, out: Any) -> None:
    if a.normed:
        rms_norm(head, weight, a.eps, scratch, a.head_dim)
        head = scratch
    if 2 * a.pairs < a.head_dim:
        copy(head, out, a.head_dim)
    cos = a.cos_sin_cache + position * 2 * a.pairs
    sin, low, high = cos + a.pairs, a.first_rotated, a.first_rotated + a.pair_distance
    for i in range(a.pairs):
        out[low + i] = head[low + i] * cos[i] - head[high + i] * sin[i]
    for i in range(a.pairs):
        out[high + i] = head[high + i] * cos[i] + head[low + i] * sin[i]


@native
def _write_key(a: Any, entry: int, offset: int, key: Any) -> None:
    if a.is_paired:
        scales_at(a, entry)[offset] = encode_int16(key, a.head_dim, MAX_KEY_NORM, MAX_KEY_NORM)
        pairs = as_ints(as_floats(a.pages + 2 * entry))
        for i in range(a.head_dim >> 1):
            pairs[i * a.page_tokens + offset] = as_ints(key)[i]
        return
    if a.scaled:
        scales_at(a, entry)[offset] = _to_code_range(key, a.head_dim, key)
    for i in range(a.head_dim):
        write_number(a.pages, entry + i * a.page_tokens + offset, a.page_format, key[i])


@native
def _write_value(a: Any, entry: int, offset: int, value: Any) -> None:
    values, scale_at = entry + a.page_tokens * a.head_dim, a.value_scales_start + offset
    if a.is_paired:
        scales_at(a, entry)[scale_at] = encode_int16(value, a.head_dim, np.inf, MAX_VALUE_SIZE)
        own = as_shorts(a.pages + 2 * (values + (offset & -2) * a.head_dim + (offset & 1)))
        for i in range(a.head_dim):
            own[2 * i] = as_shorts(as_bytes(value))[i]
        return
    if a.scaled:
        scales_at(a, entry)[scale_at] = _to_code_range(value, a.head_dim, value)
    for i in range(a.head_dim):
        write_number(a.pages, values + offset * a.head_dim + i, a.page_format, value[i])


@native
def rope_and_cache_head(a: Any, token: int, kv_head: int, scratch: Any) -> None:
    """One KV head of one token, with its queries. It needs two padded heads of scratch."""
    position, group, x = a.positions[token], a.heads // a.kv_heads, a.qkv + token * a.qkv_stride
    for head in range(kv_head * group, (kv_head + 1) * group):
        out = a.queries + (token * a.query_stride + head * a.head_dim)
        _norm_and_rotate(a, x + head * a.head_dim, a.query_weight, position, scratch, out)
    if not a.writes_cache:
        return
    key, value = scratch + a.head_dim, x + (a.heads + a.kv_heads + kv_head) * a.head_dim
    _norm_and_rotate(a, x + (a.heads + kv_head) * a.head_dim, a.key_weight, position, scratch, key)
    page, offset = divmod(a.slots[token], a.page_tokens)
    entry = entry_at(a, page, kv_head)
    _write_key(a, entry, offset, key)
    if a.is_latent:
        return
    if a.norms_values:
        rms_norm(value, a.value_weight, a.eps, scratch, a.head_dim)
    else:
        copy(value, scratch, a.head_dim)
    _write_value(a, entry, offset, scratch)


@native
def _prefetch_head(a: Any, token: int, kv_head: int) -> None:
    x, group = a.qkv + token * a.qkv_stride, a.heads // a.kv_heads
    prefetch_floats(x + kv_head * group * a.head_dim, group * a.head_dim)
    prefetch_floats(x + (a.heads + kv_head) * a.head_dim, a.head_dim)
    prefetch_floats(x + (a.heads + a.kv_heads + kv_head) * a.head_dim, a.head_dim)
    prefetch_floats(a.queries + (token * a.query_stride + kv_head * group * a.head_dim), group * a.head_dim)


@kernel(PagedLayer)
def _rope_and_cache(a: Any, task: int, scratch: Any) -> None:
    """Bound by scattered reads and writes."""
    tokens = a.split_tokens[0] if a.is_fused else a.token_span[1]
    kv_head, nth = divmod(task, tokens)
    ahead = nth + _TOKENS_AHEAD
    if ahead < tokens:
        _prefetch_head(a, a.split_tokens[1 + ahead] if a.is_fused else ahead, kv_head)
    rope_and_cache_head(a, a.split_tokens[1 + nth] if a.is_fused else nth, kv_head, scratch)


class Rope(NamedTuple):
    qkv: Activations
    layer: AttentionParams
    queries: Activations


def rope_and_cache(program: Program, batch: BatchLayout, rope: Rope, split_tokens: torch.Tensor | None = None) -> None:
    """For all tokens, or only for those listed."""
    arguments = paged_arguments(program, batch, rope.qkv, rope.queries, rope.layer)
    program.launch(
        _rope_and_cache,
        arguments._replace(split_tokens=split_tokens, is_fused=split_tokens is not None),
        Extent.TOKENS,
        tasks_across=arguments.kv_heads,
        count=split_tokens,
        scratch_floats=2 * padded(arguments.head_dim),
        operation=rope,
    )
