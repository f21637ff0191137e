"""Paged attention, with a softmax that is updated a block of keys at a time, as in FlashAttention.

Blocks begin at fixed positions, and a masked key has a probability of exactly 0. So a row's sums do not depend on the
rows beside it. Keys are stored [head_dim][token], so one vector holds one dimension of many tokens and scores need no
sum across lanes. FP8 and int16 scales are applied to the scores and the probabilities, which are far fewer than the
codes. With int16 pages, a row's queries and each block of its probabilities are rounded to int16 too.
"""

import math
from typing import Any, Final

import numpy as np

from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu import attention_tree as tree
from fairlane.engine.backends.cpu import kv_prefetch
from fairlane.engine.backends.cpu.attention_scratch import (
    CONTEXTS,
    KEY_SCALES,
    PEAKS,
    PROB_SCALES,
    QUERY_SCALES,
    QUEUE,
    ROW_TOKENS,
    RUN_COLUMNS,
    RUN_STARTS,
    SCORES,
    SUMS,
    TOTALS,
    VALUE_SCALES,
    VALUE_STARTS,
)
from fairlane.engine.backends.cpu.attention_softmax import update_softmax
from fairlane.engine.backends.cpu.attention_tasks import (
    COMMON,
    COUNT,
    IS_SPLIT,
    TOKENS,
    AttentionTasks,
    group_at,
    task_at,
)
from fairlane.engine.backends.cpu.attention_tiles import (
    BLOCK_KEYS,
    COLUMNS,
    MAX_ROWS,
    STORED_KEYS,
    TILE_ROWS,
    VECTORS,
    key_tile,
    value_tile,
)
from fairlane.engine.backends.cpu.compiler import inlined, kernel, native
from fairlane.engine.backends.cpu.gemm_inputs import encode_int16, padded
from fairlane.engine.backends.cpu.paged_layer import PagedLayer, keys_at, paged_arguments, scales_at
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.rope import rope_and_cache_head
from fairlane.engine.backends.cpu.simd import (
    as_bytes,
    as_floats,
    as_ints,
    as_longs,
    as_shorts,
    lane_sum,
    load,
    load_ints,
    multiply_add,
    splat,
    store,
)
from fairlane.engine.backends.cpu.storage import CODE_UNIT

_LOG2_E: Final = math.log2(math.e)
_LOWEST: Final = float(np.finfo(np.float32).min)
_PIECE_KEYS: Final = 32  # values that a tile takes at a time while it prefetches, as a piece ends with its round


@native
def _spare(a: Any, scratch: Any) -> Any:
    return scratch + (SUMS + MAX_ROWS * (a.sum_stride + a.head_dim))


@native
def _latent_values(a: Any, scratch: Any) -> Any:
    return as_bytes(_spare(a, scratch))


@native
def _transpose(keys: Any, page_tokens: int, low: int, high: int, value_dim: int, values: Any) -> None:
    for offset in range(low, high):
        for i in range(value_dim):
            values[offset * value_dim + i] = keys[i * page_tokens + offset]


@native
def _copy_latents(a: Any, keys: int, low: int, high: int, values: int, scratch: Any) -> None:
    """Latents are stored only as keys. This lays a page's out as values, once for all of a task's rows."""
    source, target = a.pages + keys * a.element_bytes, _latent_values(a, scratch) + values * a.element_bytes
    if a.element_bytes == 1:
        _transpose(source, a.page_tokens, low, high, a.value_dim, target)
    elif a.element_bytes == 2:
        _transpose(as_shorts(source), a.page_tokens, low, high, a.value_dim, as_shorts(target))
    else:
        _transpose(as_floats(source), a.page_tokens, low, high, a.value_dim, as_floats(target))


@native
def _find_block(a: Any, row: int, kv_head: int, base: int, begin: int, end: int, scratch: Any) -> None:
    """Lists the runs of keys, the values and any scales from `begin` up to `end`, in the block at `base`."""
    run_starts, run_columns = as_longs(scratch + RUN_STARTS), as_longs(scratch + RUN_COLUMNS)
    runs = 0
    for page_index in range(begin // a.page_tokens, -(-end // a.page_tokens)):
        first = page_index * a.page_tokens
        keys, low, high = keys_at(a, row, page_index, kv_head), max(0, begin - first), min(a.page_tokens, end - first)
        for offset in range(low, high, LANES):
            run_starts[runs], run_columns[runs] = keys + (offset << a.is_paired), first + offset - base
            runs += 1
        starts, value_dim = as_longs(scratch + VALUE_STARTS) + (first - base), a.value_dim
        values = keys + a.page_tokens * a.head_dim
        if a.is_latent:
            values = (first - base) * value_dim
            _copy_latents(a, keys, low, high, values, scratch)
        for offset in range(low, high):
            starts[offset] = values + offset * value_dim
        if a.scaled:
            scales, own, unit = scales_at(a, keys), scratch + (first - base), splat(1 if a.is_paired else CODE_UNIT)
            for offset in range(low, high, LANES):  # the next page's overwrite any excess
                store(own + (KEY_SCALES + offset), load(scales + offset) * unit)
                store(own + (VALUE_SCALES + offset), load(scales + (a.value_scales_start + offset)) * unit)
    for run in range(runs, runs + VECTORS):  # these fill the last tile, and their scores are never read
        run_starts[run], run_columns[run] = run_starts[runs - 1], STORED_KEYS


@native
def _ahead(a: Any, depth: int, scratch: Any) -> Any:
    return kv_prefetch.take(a, as_longs(scratch + QUEUE), depth)


@native
def _add_integer_sums(integers: Any, scales: Any, rows: int, stride: int, sums: Any) -> None:
    """Leaves the integers 0."""
    for r in range(rows):
        for first in range(r * stride, (r + 1) * stride, COLUMNS):
            for i in range(first, first + COLUMNS, LANES):
                store(sums + i, multiply_add(load_ints(as_ints(integers + i)), splat(scales[r]), load(sums + i)))
                store(integers + i, splat(0.0))


@inlined
def _sum_values(a: Any, first: int, height: int, begin: int, end: int, scratch: Any) -> None:
    """Adds a block's values, times their probabilities, to a tile's sums. With pairs, `begin` is even."""
    piece, values = begin, _latent_values(a, scratch) if a.is_latent else a.pages
    sums = _spare(a, scratch) if a.is_paired else scratch + (SUMS + first * a.sum_stride)
    while piece < end:
        count = end - piece if kv_prefetch.is_empty(as_longs(scratch + QUEUE)) else min(_PIECE_KEYS, end - piece)
        depth = (count + a.is_paired) >> a.is_paired
        for column in range(0, a.value_dim, COLUMNS):
            value_tile(
                height, scratch + (SCORES + (piece >> a.is_paired)), depth, values, a.page_format,
                as_longs(scratch + VALUE_STARTS) + piece, column, sums + column, a.sum_stride,
                _ahead(a, depth, scratch),
            )  # fmt: skip
        piece += count
    if a.is_paired:
        _add_integer_sums(sums, scratch + PROB_SCALES, height, a.sum_stride, scratch + (SUMS + first * a.sum_stride))


@inlined
def _attend_block(a: Any, first: int, stop: int, base: int, begin: int, end: int, scratch: Any) -> None:
    """Rows `first` up to `stop`, in tiles."""
    run_starts, run_columns = as_longs(scratch + RUN_STARTS), as_longs(scratch + RUN_COLUMNS)
    contexts, queries = as_ints(scratch + CONTEXTS), scratch + (SUMS + MAX_ROWS * a.sum_stride)
    forks = tree.forks_before(end, scratch)
    for tiles_left in range(-(-(stop - first) // TILE_ROWS), 0, -1):
        height, longest = -(-(stop - first) // tiles_left), 0
        for r in range(first, first + height):
            longest = max(longest, contexts[r])
        count, run, depth = min(end, longest) - base, 0, a.head_dim >> a.is_paired
        if count > begin - base:
            stored = tree.stored_end(first, first + height, end, scratch) - base if forks else count
            while run_columns[run] < stored:
                key_tile(
                    height, queries + first, depth, a.pages, a.page_format, run_starts + run, run_columns + run,
                    a.page_tokens, scratch + KEY_SCALES, scratch + SCORES, _ahead(a, depth, scratch),
                )  # fmt: skip
                run += VECTORS
            update_softmax(first, height, base, count, stored, a.window, a.sum_stride, a.scaled, a.is_paired, scratch)
            _sum_values(a, first, height, begin - base, stored, scratch)
        first += height


@native
def _queue_start(a: Any, task: Any, token: int, begin: int, scratch: Any) -> None:
    """Queues the first block that a token reads from `begin` on."""
    end, queue = a.context_lens[token], as_longs(scratch + QUEUE)
    kv_prefetch.queue_block(a, queue, a.token_rows[token], task[1], task[2], max(begin, end - a.window), end)


@inlined
def _attend_keys(a: Any, task: Any, rows: int, first: int, stop: int, keys: Any, following: Any, scratch: Any) -> None:
    """Rows `first` up to `stop` of each KV head's `rows`, which have the same pages over the range of `keys`.

    `following` is the (task, token, key) at which the thread will go on.
    """
    row, queue = a.token_rows[as_ints(scratch + ROW_TOKENS)[first]], as_longs(scratch + QUEUE)
    begin, end = keys
    for base in range(begin - begin % BLOCK_KEYS, end, BLOCK_KEYS):
        low, high = max(begin, base) >> a.is_paired << a.is_paired, min(end, base + BLOCK_KEYS)
        if high < end:
            kv_prefetch.queue_block(a, queue, row, task[1], task[2], high, end)
        else:
            _queue_start(a, following[0], following[1], following[2], scratch)
        stored_high = tree.stored_end(first, stop, high, scratch) if tree.forks_before(high, scratch) else high
        for nth in range(task[2]):
            _find_block(a, row, task[1] + nth, base, low, stored_high, scratch)
            _attend_block(a, nth * rows + first, nth * rows + stop, base, low, high, scratch)
        kv_prefetch.prefetch_rest(a, queue)


@native
def _head_of(a: Any, task: Any, first: int, rows: int, r: int) -> int:
    """The query head of the task's row `r`."""
    heads_each = a.heads // a.kv_heads
    head: int = (task[1] + r // rows) * heads_each + (first + r % rows) % heads_each
    return head


@native
def _load_queries(a: Any, task: Any, first: int, rows: int, scratch: Any) -> None:
    group, queries = group_at(a.groups, task[0]), scratch + (SUMS + MAX_ROWS * a.sum_stride)
    scale = np.float32(a.scale * _LOG2_E)
    for r in range(task[2] * rows):
        token = group[TOKENS + (first + r % rows) // (a.heads // a.kv_heads)]
        as_ints(scratch + ROW_TOKENS)[r] = token
        tree.set_context(r, a.context_lens[token], a.tree_masks[token], scratch)
        scratch[PEAKS + r] = _LOWEST
        store(scratch + (TOTALS + r * LANES), splat(0.0))
        for i in range(0, a.sum_stride, LANES):
            store(scratch + (SUMS + r * a.sum_stride + i), splat(0.0))
        query = a.queries + (token * a.query_stride + _head_of(a, task, first, rows, r) * a.head_dim)
        words = _spare(a, scratch)
        for i in range(a.head_dim):
            words[i] = query[i] * scale
        scratch[QUERY_SCALES + r] = encode_int16(words, a.head_dim) if a.is_paired else 1
        for i in range(a.head_dim >> a.is_paired):
            as_ints(queries)[i * MAX_ROWS + r] = as_ints(words)[i]
    for i in range(0, TILE_ROWS * a.sum_stride * a.is_paired, LANES):
        store(_spare(a, scratch) + i, splat(0.0))


@native
def _store_results(a: Any, task: Any, first: int, rows: int, scratch: Any) -> None:
    for r in range(task[2] * rows):
        head, total = _head_of(a, task, first, rows, r), lane_sum(load(scratch + (TOTALS + r * LANES)))
        if a.has_sinks:
            total += np.exp2(a.sinks[head] * np.float32(_LOG2_E) - scratch[PEAKS + r])
        out = a.out + (as_ints(scratch + ROW_TOKENS)[r] * a.out_stride + head * a.value_dim)
        sums, scale = scratch + (SUMS + r * a.sum_stride), 1 / total
        for i in range(a.value_dim):
            out[i] = sums[i] * np.float32(scale)


@inlined
def _attend_rows(a: Any, task: Any, first: int, rows: int, following: Any, scratch: Any) -> None:
    """For each of the task's KV heads, query rows `first` up to `first + rows`, counted over (token, query head).

    All take the common prefix together. Each sequence's rows then go on over its own keys.
    """
    _load_queries(a, task, first, rows, scratch)
    tokens, contexts = as_ints(scratch + ROW_TOKENS), as_ints(scratch + CONTEXTS)
    common = int(group_at(a.groups, task[0])[COMMON])
    for r in range(rows):
        if contexts[r] > a.window:
            common = 0
    r = -1 if common else 0  # -1 stands for the common prefix
    while r < rows:
        start, stop, begin, end = 0, rows, 0, common
        if r >= 0:
            start, stop, shortest, end = r, r + 1, contexts[r], contexts[r]
            while stop < rows and a.token_rows[tokens[stop]] == a.token_rows[tokens[r]]:
                shortest, end = min(shortest, contexts[stop]), max(end, contexts[stop])
                stop += 1
            begin = max(common, shortest - a.window)
        r = stop if r >= 0 else 0
        after: Any = (task, np.int64(tokens[r]), np.int64(common)) if r < rows else following
        _attend_keys(a, task, rows, start, stop, (begin, end), after, scratch)
    _store_results(a, task, first, rows, scratch)


@kernel(PagedLayer)
def _attend(arguments: Any, index: int, scratch: Any) -> None:
    """Some KV heads for a group of tokens: consecutive ones of a sequence, or decodes that share a prefix.

    Pages are read in place, once for all of a KV head's queries. Memory bounds decoding, multiply-adds bound prefill.
    """
    a = arguments[0]
    task, next_task = task_at(a.tasks, index), task_at(a.tasks, min(index + 1, a.tasks[0] - 1))
    group, following = group_at(a.groups, task[0]), (next_task, np.int64(group_at(a.groups, next_task[0])[TOKENS]), 0)
    if a.is_fused and not group[IS_SPLIT]:
        for nth in range(group[COUNT]):
            for kv_head in range(task[1], task[1] + task[2]):
                rope_and_cache_head(a, group[TOKENS + nth], kv_head, scratch + SUMS)
    rows = group[COUNT] * (a.heads // a.kv_heads)
    for first in range(0, rows, MAX_ROWS):
        _attend_rows(a, task, first, min(MAX_ROWS, rows - first), following, scratch)


def attend(
    program: Program,
    batch: BatchLayout,
    queries: Activations,
    layer: AttentionParams,
    tasks: AttentionTasks,
    qkv: Activations | None = None,
) -> Activations:
    """Given `qkv`, it first does RoPE and the cache write for all but the split tokens."""
    out = program.buffer(layer.heads * layer.layout.value_dim, Extent.TOKENS)
    arguments = paged_arguments(program, batch, qkv, queries, layer)
    spare_floats = max(
        STORED_KEYS * layer.layout.latent_dim + COLUMNS, TILE_ROWS * arguments.sum_stride, padded(arguments.head_dim)
    )
    program.launch(
        _attend,
        arguments._replace(out=out.data, out_stride=out.stride, is_fused=qkv is not None, **tasks._asdict()),
        Extent.TOKENS,
        count=tasks.tasks,
        scratch_floats=SUMS + MAX_ROWS * (arguments.sum_stride + arguments.head_dim) + spare_floats,
    )
    return out
