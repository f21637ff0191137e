"""Turns a tile's scores for one block of keys into unnormalised probabilities, as the value tile takes them.

Each pass goes over all the rows before the next begins, so that one row's reduction overlaps the next row's work.
"""

from typing import Any, Final

import numpy as np

from fairlane.engine.backends.cpu import attention_tree as tree
from fairlane.engine.backends.cpu.attention_scratch import (
    BLOCK_PEAKS,
    CONTEXTS,
    PATH_SCALES,
    PEAKS,
    PROB_FACTORS,
    PROB_SCALES,
    QUERY_SCALES,
    SCORES,
    SUMS,
    TOTALS,
    VALUE_SCALES,
)
from fairlane.engine.backends.cpu.attention_tiles import BLOCK_KEYS, SCORE_STRIDE
from fairlane.engine.backends.cpu.compiler import native
from fairlane.engine.backends.cpu.encodings import MAX_INT16
from fairlane.engine.backends.cpu.gemm_inputs import store_int16
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import (
    as_ints,
    copy,
    exp2,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from fairlane.engine.backends.kv_layout import MAX_VALUE_SIZE

_MAX_PROBS_SUM: Final = 2**31 // MAX_VALUE_SIZE - BLOCK_KEYS  # of a block's, as int16, before they are rounded
_TINY: Final = 1e-36  # under every probability but 0


@native
def _masked_peak(scores: Any, begin: int, end: int, count: int) -> Any:
    """Of `count` scores, the row sees those from `begin` up to `end`."""
    for i in range(min(begin, count)):
        scores[i] = -np.inf
    for i in range(max(end, 0), count + LANES - 1 if count % LANES or end < count else 0, LANES):
        store(scores + i, splat(-np.inf))
    peaks = splat(-np.inf)
    for i in range(0, count, LANES):
        peaks = maximum(load(scores + i), peaks)
    return lane_max(peaks)


@native
def _raise_peak(r: int, peak: Any, sum_stride: int, scratch: Any) -> None:
    decay, sums = exp2(splat(scratch[PEAKS + r] - peak)), scratch + (SUMS + r * sum_stride)
    scratch[PEAKS + r], totals = peak, scratch + (TOTALS + r * LANES)
    store(totals, load(totals) * decay)
    for i in range(0, sum_stride, LANES):
        store(sums + i, load(sums + i) * decay)


@native
def _exponentiate(r: int, scores: Any, count: int, scratch: Any) -> None:
    """The sums are left to another pass: at the end of so long a chain, they would fill the core's scheduler."""
    peak, query_scale = splat(scratch[PEAKS + r]), splat(scratch[QUERY_SCALES + r])
    for i in range(0, count, LANES):
        store(scores + i, exp2(load(scores + i) * query_scale - peak))


@native
def _add_to_total(r: int, probs: Any, count: int, scratch: Any) -> None:
    totals = load(scratch + (TOTALS + r * LANES))
    for i in range(0, count, LANES):
        totals = totals + load(probs + i)
    store(scratch + (TOTALS + r * LANES), totals)


@native
def _add_and_scale(r: int, probs: Any, value_scales: Any, count: int, scratch: Any) -> Any:
    """Multiplies by the values' scales, of which a masked one may be anything. Returns the products' int16 scale."""
    totals = load(scratch + (TOTALS + r * LANES))
    sums = peaks = splat(0.0)
    for i in range(0, count, LANES):
        own = load(probs + i)
        scaled = where_at_least(own, splat(_TINY), own * load(value_scales + i))
        store(probs + i, scaled)
        totals, sums, peaks = totals + own, sums + scaled, maximum(scaled, peaks)
    store(scratch + (TOTALS + r * LANES), totals)
    by_sum = lane_sum(sums) * np.float32(1 / _MAX_PROBS_SUM)
    by_peak = lane_max(peaks) * np.float32(1 / (MAX_INT16 - 1))
    return (by_peak if by_peak > by_sum else by_sum) + np.float32(_TINY)  # NaN if the sum is


@native
def _path_scales(r: int, base: int, count: int, stored: int, scratch: Any) -> Any:
    copy(scratch + VALUE_SCALES, scratch + PATH_SCALES, stored)
    tree.gather(r, base, count, scratch + PATH_SCALES, scratch)
    return scratch + PATH_SCALES


@native
def _gather_scores(first: int, height: int, base: int, count: int, scratch: Any) -> None:
    for nth in range(height):
        tree.gather(first + nth, base, count, scratch + (SCORES + nth * SCORE_STRIDE), scratch)


@native
def _scatter_probs(first: int, height: int, base: int, count: int, stored: int, scratch: Any) -> None:
    for nth in range(height):
        probs = scratch + (SCORES + nth * SCORE_STRIDE)
        for i in range(-(-count // LANES) * LANES, stored, LANES):
            store(probs + i, splat(0.0))
        tree.scatter(first + nth, base, count, probs, scratch)


@native
def update_softmax(
    first: int, height: int, base: int, count: int, stored: int, window: int, sum_stride: int, scaled: int,
    is_paired: int, scratch: Any,
) -> None:  # fmt: skip
    """For the task's rows from `first`, and `count` keys from the position `base`, which are among `stored` keys."""
    forks = tree.forks_before(base + count, scratch)
    if forks:
        _gather_scores(first, height, base, count, scratch)
    for nth in range(height):
        end = as_ints(scratch + CONTEXTS)[first + nth] - base
        peak = _masked_peak(scratch + (SCORES + nth * SCORE_STRIDE), end - window, min(end, count), count)
        scratch[BLOCK_PEAKS + nth] = peak * scratch[QUERY_SCALES + first + nth]
    for nth in range(height):
        if scratch[BLOCK_PEAKS + nth] > scratch[PEAKS + first + nth]:
            _raise_peak(first + nth, scratch[BLOCK_PEAKS + nth], sum_stride, scratch)
    for nth in range(height):
        _exponentiate(first + nth, scratch + (SCORES + nth * SCORE_STRIDE), count, scratch)
    for nth in range(height):
        probs = scratch + (SCORES + nth * SCORE_STRIDE)
        if scaled:
            value_scales = _path_scales(first + nth, base, count, stored, scratch) if forks else scratch + VALUE_SCALES
            scale = scratch[PROB_SCALES + nth] = _add_and_scale(first + nth, probs, value_scales, count, scratch)
            scratch[PROB_FACTORS + nth] = np.float32(1) / scale
        else:
            _add_to_total(first + nth, probs, count, scratch)
    if forks:
        _scatter_probs(first, height, base, count, stored, scratch)
    for nth in range(height if is_paired else 0):
        probs, factor = scratch + (SCORES + nth * SCORE_STRIDE), splat(scratch[PROB_FACTORS + nth])
        for i in range(0, stored, LANES):
            store_int16(probs + (i >> 1), load(probs + i) * factor)
