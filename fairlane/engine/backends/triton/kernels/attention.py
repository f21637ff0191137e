"""Paged attention over a ragged batch.

A tile's rows are (token, head in the group) of one chunk and one KV head, so a group shares each load of keys and
values. A short chunk (a decode, or the verification of a few draft tokens) is one decode tile, whose context is split
among several programs (split-KV); memory bandwidth bounds it. A long chunk is several prefill tiles, which the tensor
cores bound. Decodes that share a prefix split only their own keys; shared_prefix.py takes the rest.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.backends.triton.kernels.pages import Pages
from fairlane.engine.backends.triton.kernels.shared_prefix import Prefixes, attend_prefix
from fairlane.engine.backends.triton.kernels.softmax import load_tails, online_softmax, tree_windows
from fairlane.engine.backends.triton.kernels.split_kv import find_split, find_tile

_MIN_SPAN_TOKENS = 128  # a shorter split costs more to merge than it saves
_SPLITS_PER_SM = 16
_MAX_PREFIX_SPLITS = 8
_MAX_LATENT_GROUP = 16  # heads in one tile, whose sums are as wide as the latent
_LOG2_E = tl.constexpr(math.log2(math.e))


class Chunks(NamedTuple):
    starts: Tensor  # [chunk + 1]: its first token. A chunk with no tokens is padding
    token_rows: Tensor
    context_lens: Tensor
    longest: int  # no chunk has more tokens
    prefixes: Prefixes | None = None
    tree_masks: Tensor | None = None  # by token: bit n hides the key that is n before its own


@triton.jit(do_not_specialize=["chunks", "table_stride", "short_tokens", "wanted", "min_span", "window"])
def _attend(
    queries: tl.tensor, out: tl.tensor, pool: tl.tensor, tables: tl.tensor, sinks: tl.tensor,
    starts: tl.tensor, token_rows: tl.tensor, context_lens: tl.tensor, tree_masks: tl.tensor,
    parts: tl.tensor, part_totals: tl.tensor, part_ranges: tl.tensor, prefix_lens: tl.tensor,
    chunks: tl.tensor, table_stride: tl.tensor, short_tokens: tl.tensor, wanted: tl.tensor, min_span: tl.tensor,
    window: tl.tensor, scale: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, ENTRY: tl.constexpr, STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SLIDES: tl.constexpr,
    NATIVE: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """With `parts` the grid is [KV head, split] of the short chunks, and without them [KV head, tile] of the long."""
    kv_head, nth = tl.program_id(0), tl.program_id(1)
    if parts is None:  # last to first, so that the tiles with the most keys do not finish alone
        chunk, tile = find_tile(tl.num_programs(1) - 1 - nth, starts, chunks, ROWS // GROUP)
        split, splits = 0, (tl.load(starts + chunk + 1) - tl.load(starts + chunk) > short_tokens).to(tl.int32)
    else:
        chunk, split, splits = find_split(
            nth, starts, context_lens, chunks, short_tokens, window, prefix_lens, wanted, min_span
        )
        tile = 0
    first_token = tl.load(starts + chunk) + tile * (ROWS // GROUP)
    tokens = tl.minimum(tl.load(starts + chunk + 1) - first_token, ROWS // GROUP)
    if (tokens <= 0) | (splits == 0):
        return
    splits = tl.maximum(splits, 1)  # Triton 3.7 and 3.8 fail to compile a division by what may fold to a constant 0

    last_key = tl.load(context_lens + first_token) - 1  # of the tile's first token; each later token sees one more
    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    first_key, masks = last_key + 1 - window, None
    if tree_masks is not None:
        masks = tl.load(tree_masks + first_token + row // GROUP, row < tokens * GROUP, 0)
        if SLIDES:
            first_key = tl.min(last_key + row // GROUP + 1 - tree_windows(masks, window))
    first_block, end = tl.maximum(first_key, 0) // KEYS, last_key + tokens
    if prefix_lens is not None:
        first_block = tl.load(prefix_lens + chunk) // KEYS
    blocks = tl.cdiv(end, KEYS) - first_block
    inside = (row < tokens * GROUP)[:, None] & (dim < HEAD)
    first_head = (first_token.to(tl.int64) * KV_HEADS + kv_head) * GROUP
    head = row // GROUP * (KV_HEADS * GROUP) + row % GROUP  # after the first
    queries += first_head * (HEAD + TAIL)
    acc, totals = online_softmax(
        tl.load(queries + (head[:, None] * (HEAD + TAIL) + dim), inside, 0.0),
        load_tails(queries, head, row < tokens * GROUP, HEAD, TAIL) if TAIL > 0 else None, last_key + row // GROUP,
        masks, pool + kv_head * ENTRY, tables + tl.load(token_rows + first_token).to(tl.int64) * table_stride,
        (first_block + blocks * split // splits) * KEYS,
        tl.minimum((first_block + blocks * (split + 1) // splits) * KEYS, end),
        window, scale, PAGE, HEAD, TAIL, STRIDE, NATIVE, SLIDES, KEYS, STAGES,
    )  # fmt: skip
    if parts is not None:
        if (kv_head == 0) & (split == 0):
            tl.store(part_ranges + 2 * chunk, nth)
            tl.store(part_ranges + 2 * chunk + 1, nth + splits)
        if splits > 1 if prefix_lens is None else (splits > 1) | (first_block > 0):
            part = (nth * KV_HEADS + kv_head).to(tl.int64) * ROWS
            tl.store(parts + part * HEAD + (row[:, None] * HEAD + dim), acc, inside)
            tl.store(part_totals + part + row, totals, row < tokens * GROUP)
            return
    if sinks is not None:
        acc *= (1 / (1 + tl.exp2(tl.load(sinks + kv_head * GROUP + row % GROUP) * _LOG2_E - totals)))[:, None]
    tl.store(out + first_head * HEAD + (head[:, None] * HEAD + dim), acc, inside)


@triton.jit(do_not_specialize=["heads", "group", "rows", "first_prefix_part", "prefix_splits"])
def _merge(
    out: tl.tensor, sinks: tl.tensor, starts: tl.tensor,
    parts: tl.tensor, part_totals: tl.tensor, part_ranges: tl.tensor,
    prefix_lens: tl.tensor, first_prefix_part: tl.tensor, prefix_splits: tl.tensor,
    heads: tl.tensor, group: tl.tensor, rows: tl.tensor, HEAD: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Merges the splits of some heads of one short chunk by their log-sum-exp. Bound by launch latency."""
    chunk = tl.program_id(0)
    first_token = tl.load(starts + chunk)
    tokens = tl.load(starts + chunk + 1) - first_token
    begin, end = tl.load(part_ranges + 2 * chunk), tl.load(part_ranges + 2 * chunk + 1)  # written only if it is short
    own_end = end
    if prefix_lens is not None:
        end += tl.where(tl.load(prefix_lens + chunk) > 0, prefix_splits, 0)
    if (tokens * group > rows) | (end - begin == 1):
        return
    dim = tl.arange(0, DIMS)
    for each in range(tl.program_id(1), tokens * heads, tl.num_programs(1)):
        token, head = each // heads, each % heads
        peak, total, acc = -1e37, 0.0, tl.zeros([DIMS], tl.float32)
        if sinks is not None:
            peak, total = tl.load(sinks + head) * _LOG2_E, 1.0
        for first in range(begin, end, SPLITS):
            nth = first + tl.arange(0, SPLITS)
            split = nth
            if prefix_lens is not None:
                split = tl.where(nth < own_end, nth, first_prefix_part + chunk * prefix_splits + (nth - own_end))
            part = (split * (heads // group) + head // group) * rows + token * group + head % group
            totals = tl.load(part_totals + part, nth < end, float("-inf"))
            splits = tl.load(parts + part.to(tl.int64)[:, None] * HEAD + dim, (nth < end)[:, None] & (dim < HEAD), 0.0)
            new_peak = tl.maximum(peak, tl.max(totals))
            weights, rescale = tl.exp2(totals - new_peak), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * rescale + tl.sum(weights)
            acc = acc * rescale + tl.sum(splits * weights[:, None], 0)
        tl.store(out + (first_token.to(tl.int64) * heads + each) * HEAD + dim, acc / total, dim < HEAD)


def _decode_tile(rows: int, dims: int, pages: Pages, *, skips_keys: bool, has_trees: bool) -> dict[str, int]:
    """One warp where its registers hold the tile, as warps that share a softmax spend their time synchronising."""
    if dims * pages.dtype.itemsize > 512:
        return _wide_tile(rows, pages)
    if dims * pages.dtype.itemsize > 256 or pages.dtype.itemsize == 4 or rows > 16:
        limit = {"maxnreg": 255} if _needs_more_registers() else {}  # or ptxas spills to stay at 168
        return {"ROWS": rows, "KEYS": 32, "STAGES": 3, "num_warps": 4, **limit}
    # Left to itself, Triton 3.6's ptxas spills narrow heads to save registers that one warp has to spare.
    limit = {"maxnreg": 255} if dims <= 64 and triton.__version__.startswith("3.6.") else {}
    if (skips_keys or (has_trees and dims <= 64)) and pages.pool.itemsize == 1:
        limit = {"maxnreg": 168 if skips_keys else 255}  # with no limit, ptxas spills these
    return {"ROWS": rows, "KEYS": 32, "STAGES": 5 if pages.pool.itemsize == 1 else 3, "num_warps": 1, **limit}


def _prefill_tile(rows: int, dims: int, pages: Pages, *, has_trees: bool) -> dict[str, int]:
    # A full-sized one would not fit in shared memory. Narrow heads must keep under 64 rows, and so off Hopper's
    # wgmma: there ptxas 12.8 loses the address of values that are staged where the keys were.
    itemsize = pages.dtype.itemsize
    if dims * itemsize > 512:
        return _wide_tile(rows, pages)
    if dims * itemsize > 256 or itemsize == 4 or dims < 64:
        min_rows = 16 if itemsize == 4 and dims > 64 else 32  # wide float32 heads spill with more
        return {"ROWS": max(rows, min_rows), "KEYS": 32, "STAGES": 3, "num_warps": 8}
    # Heads of 128 fill every register of four warps, so FP8's scales and tree masks need eight.
    spills = dims > 64 and (pages.pool.itemsize == 1 or has_trees or _needs_more_registers())
    return {"ROWS": max(rows, 128), "KEYS": 32, "STAGES": 5, "num_warps": 8 if spills else 4}


def _wide_tile(rows: int, pages: Pages) -> dict[str, int]:
    """For heads whose keys and values would not otherwise fit in shared memory."""
    return {"ROWS": rows, "KEYS": 16, "STAGES": 1 if pages.dtype.itemsize == 4 else 3, "num_warps": 8, "maxnreg": 255}


def _needs_more_registers() -> bool:
    """Triton 3.8 takes a few more registers for attention than the versions before and after it."""
    return bool(triton.__version__.startswith("3.8."))


def _merge_tile(count: int, heads: int, dims: int) -> tuple[int, dict[str, int]]:
    """Programs for each chunk, and their constants. The more chunks there are, the fewer splits each has."""
    limit = {"maxnreg": 128} if dims == 256 else {}  # or ptxas spills to stay at 40
    return (
        (heads, {"SPLITS": 32, "num_warps": 4, **limit})
        if count <= 16
        else (triton.cdiv(heads, 2), {"SPLITS": 8, "num_warps": 1})
    )


def _prefix_splits(count: int, heads: int, tile_rows: int, chip: Chip) -> int:
    """Enough to occupy every SM, if all the chunks are in groups."""
    return min(_MAX_PREFIX_SPLITS, triton.cdiv(chip.multiprocessors * tile_rows, count * heads))


def attend(
    queries: Tensor,
    pages: Pages,
    chunks: Chunks,
    scale: float,
    window: int | None,
    chip: Chip,
    sinks: Tensor | None = None,
) -> Tensor:
    """Rows of tokens that are in no chunk are left unwritten. A layer with a window shares no prefix."""
    heads, dims = queries.shape[1] // pages.head_dim, max(16, triton.next_power_of_2(pages.value_dim))
    out, count = queries.new_empty(len(queries), heads * pages.value_dim), len(chunks.starts) - 1
    if pages.latent_dim:  # as several KV heads that are all the same memory
        pages = pages._replace(pool=pages.pool.expand(-1, heads // math.gcd(heads, _MAX_LATENT_GROUP), -1))
    groups, prefix_lens = chunks.prefixes if chunks.prefixes and window is None else (None, None)
    context_tokens = pages.tables.shape[1] * pages.page_tokens
    group, window = heads // pages.kv_heads, min(window or context_tokens, context_tokens)
    decode_rows, scale = max(16, triton.next_power_of_2(group)), scale * math.log2(math.e)
    has_trees, slides = chunks.tree_masks is not None, window < context_tokens
    prefill_tile = _prefill_tile(decode_rows, dims, pages, has_trees=has_trees)
    wanted = triton.cdiv(_SPLITS_PER_SM * chip.multiprocessors, pages.kv_heads)
    native = chip.native_fp8 and pages.pool.dtype == torch.uint8
    constants = pages.constants | {"KV_HEADS": pages.kv_heads, "GROUP": group, "NATIVE": native, "DIMS": dims}

    def launch(programs: int, parts: tuple[Tensor | None, ...], tile: dict[str, int]) -> None:
        _attend[pages.kv_heads, programs](
            queries, out, pages.pool, pages.tables, sinks, chunks.starts, chunks.token_rows, chunks.context_lens,
            chunks.tree_masks, *parts, count, pages.tables.stride(0), decode_rows // group, wanted, _MIN_SPAN_TOKENS,
            window, scale, **constants, SLIDES=slides, **tile,
        )  # fmt: skip

    max_splits = min(wanted + count, count * triton.cdiv(window, _MIN_SPAN_TOKENS))
    prefix_splits = 0 if groups is None else _prefix_splits(count, heads, prefill_tile["ROWS"], chip)
    totals = out.new_empty(max_splits + count * prefix_splits, pages.kv_heads, decode_rows, dtype=torch.float32)
    parts = totals.new_empty(*totals.shape, pages.value_dim), totals, chunks.starts.new_empty(count, 2), prefix_lens
    skips_keys = slides or groups is not None
    launch(max_splits, parts, _decode_tile(decode_rows, dims, pages, skips_keys=skips_keys, has_trees=has_trees))
    if groups is not None:
        tiles = triton.cdiv(groups.shape[1] * group, prefill_tile["ROWS"])
        attend_prefix[pages.kv_heads, tiles * prefix_splits, len(groups)](
            queries, pages.pool, pages.tables, chunks.starts, chunks.token_rows, groups, prefix_lens, *parts[:2],
            pages.tables.stride(0), max_splits, prefix_splits, decode_rows, scale,
            **constants, MEMBERS=groups.shape[1], **prefill_tile,
        )  # fmt: skip
    if len(totals) > count:
        programs, tile = _merge_tile(count, heads, dims)
        _merge[count, programs](
            out, sinks, chunks.starts, *parts, max_splits, prefix_splits, heads, group, decode_rows,
            HEAD=pages.value_dim, DIMS=dims, **tile,
        )  # fmt: skip
    if chunks.longest * group > decode_rows:
        launch(len(queries) // (prefill_tile["ROWS"] // group) + count, (None,) * len(parts), prefill_tile)
    return out
