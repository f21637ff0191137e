"""QK norm, RoPE and the KV cache write, fused."""

from typing import Any

import numpy as np

from fairlane.engine.backends import fp8
from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.compiler import kernel, native
from fairlane.engine.backends.cpu.norm_embedding import rms_norm
from fairlane.engine.backends.cpu.paged_layer import PagedLayer, entry_at, paged_arguments, scales_at
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import copy
from fairlane.engine.backends.cpu.storage import write_number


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


@kernel(PagedLayer)
def _rope_and_cache(arguments: Any, task: int, scratch: Any) -> None:
    """One KV head of one token, with its queries. x is [token][queries, keys, values]. Bound by scattered writes."""
    a = arguments[0]
    kv_head, token = divmod(task, a.token_span[1])
    position, group, x = a.positions[token], a.heads // a.kv_heads, a.x + token * a.x_stride
    for head in range(kv_head * group, (kv_head + 1) * group):
        out = a.out + (token * a.out_stride + head * a.head_dim)
        _norm_and_rotate(a, x + head * a.head_dim, a.query_weight, position, scratch, out)
    if not a.writes_cache:
        return
    key, value = scratch + a.head_dim, x + (a.heads + a.kv_heads + kv_head) * a.head_dim
    _norm_and_rotate(a, x + (a.heads + kv_head) * a.head_dim, a.key_weight, position, scratch, key)
    page, offset = divmod(a.slots[token], a.page_tokens)
    keys = entry_at(a, page, kv_head)
    if a.scaled:
        scales_at(a, keys)[offset] = _to_code_range(key, a.head_dim, key)
    for i in range(a.head_dim):
        write_number(a.pages, keys + i * a.page_tokens + offset, a.page_format, key[i])
    if a.is_latent:
        return
    if a.norms_values:
        rms_norm(value, a.value_weight, a.eps, scratch, a.head_dim)
        value = scratch
    if a.scaled:
        scales_at(a, keys)[a.value_scales_start + offset] = _to_code_range(value, a.head_dim, scratch)
        value = scratch
    for i in range(a.head_dim):
        write_number(a.pages, keys + (a.page_tokens + offset) * a.head_dim + i, a.page_format, value[i])


def rope_and_cache(program: Program, batch: BatchLayout, qkv: Activations, layer: AttentionParams) -> Activations:
    arguments, queries = paged_arguments(program, batch, qkv, layer, layer.layout.head_dim)
    program.launch(
        _rope_and_cache,
        arguments,
        Extent.TOKENS,
        tasks_across=arguments.kv_heads,
        scratch_floats=2 * arguments.head_dim,
    )
    return queries
