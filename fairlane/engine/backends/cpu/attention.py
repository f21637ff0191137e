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
from fairlane.engine.backends.cpu import prefetch_streams
from fairlane.engine.backends.cpu.attention_blocks import copy_value_scales, list_block, prefetch_ahead
from fairlane.engine.backends.cpu.attention_scratch import (
    CONTEXTS,
    PEAKS,
    PREFETCHES,
    PROB_SCALES,
    QUERY_SCALES,
    ROW_TOKENS,
    RUN_COLUMNS,
    RUN_SCALES,
    RUN_STARTS,
    SCORES,
    SUMS,
    TOTALS,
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
    UNROLLED_PAIRS,
    add_values,
    score_keys,
)
from fairlane.engine.backends.cpu.compiler import inlined, kernel, native
from fairlane.engine.backends.cpu.gemm_inputs import encode_int16, padded
from fairlane.engine.backends.cpu.paged_layer import PagedLayer, paged_arguments
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.rope import rope_and_cache_head
from fairlane.engine.backends.cpu.simd import as_bytes, as_ints, as_longs, lane_sum, load, prefetch_floats, splat, store

_LOG2_E: Final = math.log2(math.e)
_LOWEST: Final = float(np.finfo(np.float32).min)


@native
def _spare(a: Any, scratch: Any) -> Any:
    return scratch + (SUMS + MAX_ROWS * (a.sum_stride + a.head_dim + UNROLLED_PAIRS))


@inlined
def _attend_tile(a: Any, head: Any, first: int, height: int, keys: Any, scratch: Any) -> None:
    """`keys` has the block's position, and from there: the first key, the end of those seen and of those stored."""
    base, begin, count, stored = keys
    columns, streams, runs = as_longs(scratch + RUN_COLUMNS), as_longs(scratch + PREFETCHES), (stored - begin) // LANES
    while columns[runs] < stored:
        runs += 1
    score_keys(
        height, scratch + (SUMS + MAX_ROWS * a.sum_stride + first), a.head_dim >> a.is_paired, head, a.page_format,
        a.page_tokens, runs, as_longs(scratch + RUN_STARTS), as_longs(scratch + RUN_SCALES), columns, scratch + SCORES,
        streams,
    )  # fmt: skip
    update_softmax(first, height, base, count, stored, a.window, a.sum_stride, a.scaled, a.is_paired, scratch)
    if a.is_paired:
        begin, stored = begin // (2 * UNROLLED_PAIRS) * UNROLLED_PAIRS, (stored + 1) >> 1
    add_values(
        height, scratch + (SCORES + begin), scratch + PROB_SCALES, stored - begin,
        as_bytes(_spare(a, scratch)) if a.is_latent else head, a.page_format, as_longs(scratch + VALUE_STARTS) + begin,
        a.value_dim, scratch + (SUMS + first * a.sum_stride), a.sum_stride, streams,
    )  # fmt: skip


@inlined
def _attend_block(a: Any, head: Any, first: int, stop: int, base: int, begin: int, end: int, scratch: Any) -> None:
    """Rows `first` up to `stop`, in tiles."""
    contexts, forks = as_ints(scratch + CONTEXTS), tree.forks_before(end, scratch)
    for tiles_left in range(-(-(stop - first) // TILE_ROWS), 0, -1):
        height, longest = -(-(stop - first) // tiles_left), 0
        for r in range(first, first + height):
            longest = max(longest, contexts[r])
        count = min(end, longest) - base
        if count > begin - base:
            stored = tree.stored_end(first, first + height, end, scratch) - base if forks else count
            _attend_tile(a, head, first, height, (base, begin - base, count, stored), scratch)
        first += height


@inlined
def _attend_keys(a: Any, task: Any, rows: int, first: int, stop: int, keys: Any, following: Any, scratch: Any) -> None:
    """Rows `first` up to `stop` of each KV head's `rows`, which have the same pages over the range of `keys`.

    `following` is the (task, token, key) at which the thread will go on.
    """
    row, (begin, end) = a.token_rows[as_ints(scratch + ROW_TOKENS)[first]], keys
    next_task, next_token, next_key = following
    next_end = a.context_lens[next_token]
    next_keys = next_task, a.token_rows[next_token], max(next_key, next_end - a.window), next_end
    for base in range(begin - begin % BLOCK_KEYS, end, BLOCK_KEYS):
        low, high = max(begin, base) >> a.is_paired << a.is_paired, min(end, base + BLOCK_KEYS)
        prefetch_ahead(a, (task, row, begin, end), next_keys, low, high, scratch)
        stored_high = tree.stored_end(first, stop, high, scratch) if tree.forks_before(high, scratch) else high
        runs = list_block(a, row, base, low, stored_high, as_bytes(_spare(a, scratch)), scratch)
        for nth in range(task[2]):
            head = a.pages + (task[1] + nth) * a.entry_size * a.element_bytes
            if a.scaled:
                copy_value_scales(a, head, runs, scratch)
            _attend_block(a, head, nth * rows + first, nth * rows + stop, base, low, high, scratch)
        prefetch_streams.finish(as_longs(scratch + PREFETCHES))


@native
def _head_of(a: Any, task: Any, first: int, rows: int, r: int) -> int:
    """The query head of the task's row `r`."""
    heads_each = a.heads // a.kv_heads
    head: int = (task[1] + r // rows) * heads_each + (first + r % rows) % heads_each
    return head


@native
def _prefetch_queries(a: Any, task: Any) -> None:
    """And where their results go. Tokens' rows lie too far apart for the processor to foresee them."""
    group, heads_each = group_at(a.groups, task[0]), a.heads // a.kv_heads
    first, heads = task[1] * heads_each, task[2] * heads_each
    for nth in range(group[COUNT]):
        token = group[TOKENS + nth]
        prefetch_floats(a.queries + (token * a.query_stride + first * a.head_dim), heads * a.head_dim)
        prefetch_floats(a.out + (token * a.out_stride + first * a.value_dim), heads * a.value_dim)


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
        for i in range(-(-a.head_dim // (2 * UNROLLED_PAIRS)) * UNROLLED_PAIRS if a.is_paired else a.head_dim):
            as_ints(queries)[i * MAX_ROWS + r] = as_ints(words)[i]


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
def _attend(a: Any, index: int, scratch: Any) -> None:
    """Some KV heads for a group of tokens: consecutive ones of a sequence, or decodes that share a prefix.

    Pages are read in place, once for all of a KV head's queries. Memory bounds decoding, multiply-adds bound prefill.
    """
    task, next_task = task_at(a.tasks, index), task_at(a.tasks, min(index + 1, a.tasks[0] - 1))
    group, following = group_at(a.groups, task[0]), (next_task, np.int64(group_at(a.groups, next_task[0])[TOKENS]), 0)
    if a.is_fused and not group[IS_SPLIT]:
        for nth in range(group[COUNT]):
            for kv_head in range(task[1], task[1] + task[2]):
                rope_and_cache_head(a, group[TOKENS + nth], kv_head, scratch + SUMS)
    elif group[IS_SPLIT]:
        _prefetch_queries(a, task)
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
    spare_floats = max(STORED_KEYS * layer.layout.latent_dim + COLUMNS, padded(arguments.head_dim))
    program.launch(
        _attend,
        arguments._replace(out=out.data, out_stride=out.stride, is_fused=qkv is not None, **tasks._asdict()),
        Extent.TOKENS,
        count=tasks.tasks,
        scratch_floats=SUMS + MAX_ROWS * (arguments.sum_stride + arguments.head_dim + UNROLLED_PAIRS) + spare_floats,
    )
    return out
