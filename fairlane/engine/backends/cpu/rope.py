"""QK norm, RoPE and the KV cache write, fused."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fairlane.engine.backends import fp8
from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.compiler import kernel, native
from fairlane.engine.backends.cpu.norm import rms_norm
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


@native
def rope_and_cache_head(a: Any, token: int, kv_head: int, scratch: Any) -> None:
    """One KV head of one token, with its queries. It needs two heads of scratch."""
    position, group, x = a.positions[token], a.heads // a.kv_heads, a.qkv + token * a.qkv_stride
    for head in range(kv_head * group, (kv_head + 1) * group):
        out = a.queries + (token * a.query_stride + head * a.head_dim)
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


@kernel(PagedLayer)
def _rope_and_cache(arguments: Any, task: int, scratch: Any) -> None:
    """Bound by scattered writes."""
    a = arguments[0]
    kv_head, nth = divmod(task, a.split_tokens[0] if a.is_fused else a.token_span[1])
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
        scratch_floats=2 * arguments.head_dim,
        operation=rope,
    )
