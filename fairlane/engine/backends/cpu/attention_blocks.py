"""Finds a block of keys in the KV pages: where the tiles read it, and what they prefetch for it.

A **run** is up to a vector of keys in one page. Places are in bytes from the start of the pool, for KV head 0, so one
listing serves all of a task's heads.
"""

from typing import Any

from fairlane.engine.backends.cpu import prefetch_streams
from fairlane.engine.backends.cpu.attention_scratch import (
    PREFETCHES,
    RUN_COLUMNS,
    RUN_SCALES,
    RUN_STARTS,
    VALUE_SCALES,
    VALUE_STARTS,
)
from fairlane.engine.backends.cpu.attention_tiles import BLOCK_KEYS, STORED_KEYS, UNROLLED_PAIRS, VECTORS
from fairlane.engine.backends.cpu.compiler import inlined, native
from fairlane.engine.backends.cpu.paged_layer import keys_at
from fairlane.engine.backends.cpu.prefetch_streams import MAX_RUNS, ROUND
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import address_of, as_bytes, as_floats, as_longs, as_shorts, load, splat, store
from fairlane.engine.backends.cpu.storage import CODE_UNIT


@native
def _transpose(keys: Any, page_tokens: int, low: int, high: int, value_dim: int, values: Any) -> None:
    for offset in range(low, high):
        for i in range(value_dim):
            values[offset * value_dim + i] = keys[i * page_tokens + offset]


@native
def _copy_latents(a: Any, keys: Any, low: int, high: int, values: Any) -> None:
    """Latents are stored only as keys. This lays a page's out as values, once for all of a task's rows."""
    if a.element_bytes == 1:
        _transpose(keys, a.page_tokens, low, high, a.value_dim, values)
    elif a.element_bytes == 2:
        _transpose(as_shorts(keys), a.page_tokens, low, high, a.value_dim, as_shorts(values))
    else:
        _transpose(as_floats(keys), a.page_tokens, low, high, a.value_dim, as_floats(values))


@native
def list_block(a: Any, row: int, base: int, begin: int, end: int, latent_values: Any, scratch: Any) -> int:
    """Lists the runs and the values from `begin` up to `end`, in the block at `base`. Returns the number of runs.

    With int16 pages `begin` is even, and a value's place is that of a pair. A latent's is in `latent_values`.
    """
    starts, scales = as_longs(scratch + RUN_STARTS), as_longs(scratch + RUN_SCALES)
    columns, value_starts = as_longs(scratch + RUN_COLUMNS), as_longs(scratch + VALUE_STARTS)
    value_bytes, runs = a.value_dim * a.element_bytes, 0
    for page_index in range(begin // a.page_tokens, -(-end // a.page_tokens)):
        first, keys = page_index * a.page_tokens, keys_at(a, row, page_index, 0) * a.element_bytes
        low, high = max(0, begin - first), min(a.page_tokens, end - first)
        for offset in range(low, high, LANES):
            starts[runs] = keys + (offset * a.element_bytes << a.is_paired)
            scales[runs] = keys + a.scales_start * a.element_bytes + 4 * offset
            columns[runs] = first + offset - base
            runs += 1
        values = keys + a.page_tokens * a.head_dim * a.element_bytes
        if a.is_latent:
            values = (first - base) * value_bytes
            _copy_latents(a, a.pages + keys, low, high, latent_values + values)
        own, values = value_starts + ((first + low - base) >> a.is_paired), values + low * value_bytes
        for nth in range((high - low + a.is_paired) >> a.is_paired):
            own[nth] = values
            values += value_bytes << a.is_paired
    for run in range(runs, runs + VECTORS):  # these fill the last tile, and their scores are never read
        starts[run], scales[run], columns[run] = starts[0], scales[0], STORED_KEYS
    if a.is_paired:  # these fill the loop's first and last iteration, with probabilities of 0
        first, stop = (begin - base) >> 1, (end - base + 1) >> 1
        for pair in range(1, UNROLLED_PAIRS):
            value_starts[stop - 1 + pair] = value_starts[max(first - pair, 0)] = value_starts[first]
    return runs


@inlined
def copy_value_scales(a: Any, head: Any, runs: int, scratch: Any) -> None:
    scales, columns = as_longs(scratch + RUN_SCALES), as_longs(scratch + RUN_COLUMNS)
    unit = splat(1 if a.is_paired else CODE_UNIT)
    for run in range(runs):  # the next page's overwrite any excess
        own = load(as_floats(head + scales[run]) + a.value_scales_start)
        store(scratch + (VALUE_SCALES + columns[run]), own * unit)


@inlined
def _list_pages(a: Any, reader: Any, first: int, stop: int, count: int, out: Any) -> int:
    """Adds the addresses of pages `first` up to `stop` to the `count` in `out`. Returns the new count."""
    task, row, _, end = reader
    pages = max(0, min(stop - first, -(-end // a.page_tokens) - first, MAX_RUNS - count))
    for page in range(pages):
        out[count + page] = address_of(a.pages) + keys_at(a, row, first + page, task[1]) * a.element_bytes
    total: int = count + pages
    return total


@native
def prefetch_ahead(a: Any, own: Any, following: Any, begin: int, end: int, scratch: Any) -> None:
    """Has the pages prefetched that lie a block's length beyond the keys from `begin` up to `end`.

    `own` and `following` are the (task, row, first key, end) that the thread reads now and next. One goes on into the
    other, so that a short last block has as little to prefetch as to compute.
    """
    streams, lead = as_longs(scratch + PREFETCHES), -(-BLOCK_KEYS // a.page_tokens)
    own_pages = -(-own[3] // a.page_tokens)
    first, stop = begin // a.page_tokens + lead, (end // a.page_tokens if end < own[3] else own_pages) + lead
    runs = _list_pages(a, own, first, stop, 0, streams + ROUND)
    next_page = following[2] // a.page_tokens
    shift = next_page - own_pages
    first = max(next_page, first + shift) if begin > own[2] else next_page
    runs = _list_pages(a, following, first, stop + shift, runs, streams + ROUND)
    if runs:
        prefetch_streams.begin(streams, runs, max(own[0][2], following[0][2]) * a.entry_size * a.element_bytes)
    else:
        streams[ROUND] = address_of(as_bytes(scratch))
        prefetch_streams.begin(streams, 1, 0)
