"""The kernel arguments that the KV cache write and attention share, and their addressing of KV pages."""

from typing import Any, NamedTuple

import torch

from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.attention_tiles import COLUMNS
from fairlane.engine.backends.cpu.compiler import Bytes, Floats, Ints, native
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.simd import as_floats
from fairlane.engine.backends.cpu.storage import KV_FORMATS


class PagedLayer(NamedTuple):
    positions: Ints
    slots: Ints
    context_lens: Ints
    tree_masks: Ints
    token_rows: Ints
    token_span: Ints
    page_tables: Ints
    table_stride: int
    pages: Bytes
    page_format: int
    element_bytes: int
    page_tokens: int
    entry_size: int
    page_stride: int
    scales_start: int  # in an entry
    value_scales_start: int  # after the keys' first
    scaled: int
    is_paired: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    is_latent: int
    scale: float
    window: int
    cos_sin_cache: Floats
    first_rotated: int
    pairs: int
    pair_distance: int
    writes_cache: int
    has_sinks: int
    sinks: Floats
    normed: int
    norms_values: int
    value_weight: Floats
    query_weight: Floats
    key_weight: Floats
    eps: float
    qkv: Floats  # [token][queries, keys, values], before RoPE
    qkv_stride: int
    queries: Floats
    query_stride: int
    sum_stride: int
    out: Floats = None
    out_stride: int = 0
    groups: Ints = None  # as in attention_tasks.py
    tasks: Ints = None
    split_tokens: Ints = None
    is_fused: int = 0  # then attention does RoPE and the cache write for all tokens but those


@native
def entry_at(a: Any, page: int, kv_head: int) -> int:
    """Index in `a.pages` of a head's keys in a page. Its values follow them."""
    index: int = page * a.page_stride + kv_head * a.entry_size
    return index


@native
def keys_at(a: Any, row: int, page_index: int, kv_head: int) -> int:
    """`entry_at` for the nth page in a row's page table."""
    return entry_at(a, a.page_tables[row * a.table_stride + page_index], kv_head)


@native
def scales_at(a: Any, keys: int) -> Any:
    """In FP8 or int16: the scales of an entry's keys."""
    return as_floats(a.pages + (keys + a.scales_start) * a.element_bytes)


def paged_arguments(
    program: Program, batch: BatchLayout, qkv: Activations | None, queries: Activations, layer: AttentionParams
) -> PagedLayer:
    layout = layer.layout
    page_tables, (first_rotated, pairs, pair_distance) = batch.page_tables[layer.cache_group], layer.rotation
    context_tokens = page_tables.shape[1] * layout.page_tokens
    return PagedLayer(
        positions=batch.positions,
        slots=batch.slots[layer.cache_group],
        context_lens=batch.context_lens,
        tree_masks=batch.tree_masks,
        token_rows=batch.token_rows,
        token_span=program.span(Extent.TOKENS),
        page_tables=page_tables,
        table_stride=page_tables.stride(0),
        pages=layer.pages,
        page_format=KV_FORMATS.index(layout.dtype),
        element_bytes=layout.dtype.itemsize,
        page_tokens=layout.page_tokens,
        entry_size=layout.entry_size,
        page_stride=layer.pages.stride(0),
        scales_start=layout.parts * layout.head_dim * layout.page_tokens,
        value_scales_start=(layout.parts - 1) * layout.page_tokens,
        scaled=layout.scaled,
        is_paired=layout.is_paired,
        heads=layer.heads,
        kv_heads=layout.kv_heads,
        head_dim=layout.head_dim,
        value_dim=layout.value_dim,
        is_latent=layout.latent_dim > 0,
        scale=layer.scale,
        window=layer.window or context_tokens,
        cos_sin_cache=layer.cos_sin_cache,
        first_rotated=first_rotated,
        pairs=pairs,
        pair_distance=pair_distance,
        writes_cache=layer.writes_cache,
        has_sinks=layer.sinks is not None,
        sinks=layer.sinks,
        norms_values=layer.norms_values,
        value_weight=torch.ones(layout.head_dim),
        normed=layer.query_norm is not None,
        query_weight=layer.query_norm and layer.query_norm.weight,
        key_weight=layer.key_norm and layer.key_norm.weight,
        eps=layer.query_norm.eps if layer.query_norm else 0.0,
        qkv=qkv and qkv.data,
        qkv_stride=qkv.stride if qkv else 0,
        queries=queries.data,
        query_stride=queries.stride,
        sum_stride=-(-layout.value_dim // COLUMNS) * COLUMNS,
    )
