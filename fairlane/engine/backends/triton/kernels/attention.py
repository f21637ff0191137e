"""Paged attention over a ragged batch.

A tile's rows are (token, head in the group) of one chunk and one kv head, so a group shares each load of keys and
values. A short chunk (a decode, or a check of a few draft tokens) is one low tile, whose context is split between
programs; memory bandwidth bounds it. A long chunk is several tall tiles, which the tensor cores bound.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.backends.triton.kernels.codec import widen
from fairlane.engine.backends.triton.kernels.pages import Pages, scales_of

_MOST_SPLITS = 32
_LEAST_SPLITS = 4  # so that one long context among many short ones does not finish alone
_SPAN_TOKENS = (128, 2048)  # the least that a split takes: when the chip would be idle, and when it is full
_PROGRAMS_EACH = 4  # that keep one multiprocessor's loads in flight
_SEARCH = tl.constexpr(256)


class Chunks(NamedTuple):
    starts: Tensor  # [chunk + 1]: its first token. A chunk with no tokens is padding
    token_rows: Tensor
    positions: Tensor
    longest: int  # no chunk has more tokens


@triton.jit
def _find_tile(starts: tl.tensor, chunks: tl.tensor, tile_tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's chunk, and its tile in that. Chunk c's first tile is program `starts[c] // tile_tokens + c`."""
    chunk = -1
    for first in range(0, chunks, _SEARCH):
        each = first + tl.arange(0, _SEARCH)
        begun = tl.load(starts + each, each < chunks, 0) // tile_tokens + each <= tl.program_id(0)
        chunk += tl.sum((begun & (each < chunks)).to(tl.int32))
    return chunk, tl.program_id(0) - tl.load(starts + chunk) // tile_tokens - chunk


@triton.jit
def _online_softmax(
    queries: tl.tensor, positions: tl.tensor, pool: tl.tensor, table: tl.tensor, kv_heads: tl.tensor,
    begin: tl.tensor, end: tl.tensor, window: tl.tensor, scale: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, ENTRY: tl.constexpr, KEYS: tl.constexpr, NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Attention over positions `begin`, a multiple of KEYS, up to `end`; and the log2 of each row's softmax total."""
    dim, within = tl.arange(0, queries.shape[1]), tl.arange(0, KEYS)
    peaks = tl.full([queries.shape[0]], -1e30, tl.float32)
    totals = tl.zeros([queries.shape[0]], tl.float32)
    mixed = tl.zeros(queries.shape, tl.float32)
    unit = 1e-30 if pool.dtype.element_ty == tl.uint8 else 1.0  # of `mixed`: in FP8, the largest value scale so far
    for first in range(begin, end, KEYS):
        at = tl.multiple_of(first, KEYS) + within
        # Written so, the compiler can see which loads are contiguous.
        if KEYS % PAGE == 0:
            nth_page, slot = first // PAGE + within // PAGE, within % PAGE
        else:
            nth_page, slot = at // PAGE, at % PAGE
        page = tl.load(table + tl.minimum(nth_page, (end - 1) // PAGE)).to(tl.int64)
        page = tl.max_constancy(page, min(PAGE & -PAGE, KEYS))  # pipelining the load would hide this
        entries = pool + (page * kv_heads + tl.program_id(1)) * ENTRY
        # Keys are loaded a whole page wide, with no mask by token. What unused slots give is dropped from the scores.
        keys = tl.load((entries + slot)[None, :] + dim[:, None] * PAGE, dim[:, None] < HEAD, 0)
        values = (entries + (PAGE + slot) * HEAD)[:, None] + dim[None, :]
        values = tl.load(values, (at < end)[:, None] & (dim[None, :] < HEAD), 0)
        if pool.dtype.element_ty == tl.uint8:
            scales = scales_of(entries, PAGE, HEAD) + slot
            scores = tl.dot(queries, widen(keys, NATIVE)) * (tl.load(scales) * scale)[None, :]
        else:
            scores = tl.dot(queries, keys, input_precision="tf32x3") * scale
        back = positions[:, None] - at[None, :]
        scores = tl.where((back >= 0) & (back < window), scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        shares, fading = tl.exp2(scores - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        peaks, totals = new_peaks, totals * fading + tl.sum(shares, 1)
        if pool.dtype.element_ty == tl.uint8:
            # A share times its scale could be too small for float16, so scales are taken relative to the largest.
            value_scales = tl.load(scales + PAGE, at < end, 0.0)
            new_unit = tl.maximum(unit, tl.max(value_scales))
            shares *= (value_scales / new_unit)[None, :]
            fading *= unit / new_unit
            unit = new_unit
            mixed = tl.dot(shares.to(tl.float16), widen(values, NATIVE), mixed * fading[:, None])
        else:
            mixed = tl.dot(shares.to(values.dtype), values, mixed * fading[:, None], input_precision="tf32x3")
    totals = tl.maximum(totals, 1e-30)  # a row may see nothing in a split
    return mixed * (unit / totals)[:, None], peaks + tl.log2(totals)


@triton.jit(do_not_specialize=["chunks", "group", "table_stride", "short_tokens", "least_span", "window"])
def _attend(
    queries: tl.tensor, out: tl.tensor, pool: tl.tensor, tables: tl.tensor,
    starts: tl.tensor, token_rows: tl.tensor, positions: tl.tensor,
    parts: tl.tensor, part_totals: tl.tensor, part_counts: tl.tensor,
    chunks: tl.tensor, group: tl.tensor, table_stride: tl.tensor, short_tokens: tl.tensor, least_span: tl.tensor,
    window: tl.tensor, scale: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, ENTRY: tl.constexpr, NATIVE: tl.constexpr,
    ROWS: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [tile, kv head, split]. With `parts` it does the short chunks, and without them the long ones."""
    kv_head, kv_heads, split, splits = tl.program_id(1), tl.num_programs(1), tl.program_id(2), tl.num_programs(2)
    if parts is None:
        chunk, tile = _find_tile(starts, chunks, ROWS // group)
    else:
        chunk, tile = tl.program_id(0), 0
    chunk_begin, chunk_end = tl.load(starts + chunk), tl.load(starts + chunk + 1)
    first_token = chunk_begin + tile * (ROWS // group)
    tokens = tl.minimum(chunk_end - first_token, ROWS // group)
    if (tokens <= 0) | ((chunk_end - chunk_begin > short_tokens) != (parts is None)):
        return

    position = tl.load(positions + first_token)
    begin, end = tl.maximum(position + 1 - window, 0) // KEYS * KEYS, position + tokens
    span = (tl.maximum((end - begin + splits - 1) // splits, least_span) + KEYS - 1) // KEYS * KEYS
    used_splits = (end - begin + span - 1) // span
    if split >= used_splits:
        return

    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    inside = (row < tokens * group)[:, None] & (dim < HEAD)
    heads = ((first_token + row // group).to(tl.int64) * kv_heads + kv_head) * group + row % group
    table = tables + tl.load(token_rows + first_token).to(tl.int64) * table_stride
    mixed, totals = _online_softmax(
        tl.load(queries + heads[:, None] * HEAD + dim, inside, 0.0), position + row // group, pool, table, kv_heads,
        begin + split * span, tl.minimum(begin + (split + 1) * span, end), window, scale,
        PAGE, HEAD, ENTRY, KEYS, NATIVE,
    )  # fmt: skip
    if parts is not None:
        tl.store(part_counts + chunk, used_splits, (kv_head == 0) & (split == 0))
        if used_splits > 1:
            part = ((chunk.to(tl.int64) * kv_heads + kv_head) * ROWS + row) * splits + split
            tl.store(parts + part[:, None] * HEAD + dim, mixed, inside)
            tl.store(part_totals + part, totals, row < tokens * group)
            return
    tl.store(out + heads[:, None] * HEAD + dim, mixed, inside)


@triton.jit(do_not_specialize=["group", "splits", "rows"])
def _merge(
    out: tl.tensor, starts: tl.tensor, parts: tl.tensor, part_totals: tl.tensor, part_counts: tl.tensor,
    group: tl.tensor, splits: tl.tensor, rows: tl.tensor, HEAD: tl.constexpr, DIMS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Weighs the splits of one head of one short chunk by their softmax totals."""
    chunk, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first_token = tl.load(starts + chunk)
    tokens = tl.load(starts + chunk + 1) - first_token
    used_splits = tl.load(part_counts + chunk, (tokens > 0) & (tokens * group <= rows), 0)
    if used_splits > 1:
        split, dim = tl.arange(0, SPLITS)[:, None], tl.arange(0, DIMS)[None, :]
        for token in range(tokens):
            part = ((chunk * (heads // group) + head // group) * rows + token * group + head % group) * splits + split
            totals = tl.load(part_totals + part, split < used_splits, float("-inf"))
            weights = tl.exp2(totals - tl.max(totals))
            mixed = tl.load(parts + part * HEAD + dim, (split < used_splits) & (dim < HEAD), 0.0)
            target = out + ((first_token + token).to(tl.int64) * heads + head) * HEAD + dim
            tl.store(target, tl.sum(mixed * weights, 0, keep_dims=True) / tl.sum(weights), dim < HEAD)


def attend(queries: Tensor, pages: Pages, chunks: Chunks, scale: float, window: int | None, chip: Chip) -> Tensor:
    """Rows of tokens that are in no chunk are left unwritten."""
    out, count, context_tokens = (
        torch.empty_like(queries),
        len(chunks.starts) - 1,
        pages.tables.shape[1] * pages.page_tokens,
    )
    heads, dims = queries.shape[1] // pages.head_dim, max(16, triton.next_power_of_2(pages.head_dim))
    group, window = heads // pages.kv_heads, min(window or context_tokens, context_tokens)
    low_rows = max(16, triton.next_power_of_2(group))
    wide = dims * queries.itemsize > 256  # full-sized tiles would not fit in shared memory

    def launch(grid: tuple[int, int, int], parts: tuple[Tensor | None, ...], least_span: int, **tile: int) -> None:
        _attend[grid](
            queries, out, pages.pool, pages.tables, chunks.starts, chunks.token_rows, chunks.positions, *parts,
            count, group, pages.tables.stride(0), low_rows // group, least_span, window, scale * math.log2(math.e),
            **pages.constants, NATIVE=chip.native_fp8 and pages.pool.dtype == torch.uint8, DIMS=dims, **tile,
        )  # fmt: skip

    wanted = triton.cdiv(_PROGRAMS_EACH * chip.multiprocessors, count * pages.kv_heads)
    least_span = _SPAN_TOKENS[wanted == 1]
    splits = min(max(wanted, _LEAST_SPLITS), _MOST_SPLITS, triton.cdiv(window, least_span))
    totals = out.new_empty(count, pages.kv_heads, low_rows, splits, dtype=torch.float32)
    parts = totals.new_empty(*totals.shape, pages.head_dim), totals, chunks.starts.new_empty(count)
    launch((count, pages.kv_heads, splits), parts, least_span, ROWS=low_rows, KEYS=32 if wide else 64, num_stages=3)
    if splits > 1:
        _merge[count, heads](
            out, chunks.starts, *parts, group, splits, low_rows, HEAD=pages.head_dim, DIMS=dims, SPLITS=_MOST_SPLITS
        )
    if chunks.longest * group > low_rows:
        rows = max(low_rows, 32 if wide or queries.itemsize == 4 else 128)
        grid = (len(queries) // (rows // group) + count, pages.kv_heads, 1)
        launch(grid, (None, None, None), 1, ROWS=rows, KEYS=32 if wide else 64, num_warps=8, num_stages=3)
    return out
