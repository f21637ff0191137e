"""Attention's inner loop: one tile of queries against a range of one KV head's keys."""

import triton
import triton.language as tl

from fairlane.engine.backends.triton.kernels.fp8_codec import widen
from fairlane.engine.backends.triton.kernels.pages import scales_of

TREE_KEYS = tl.constexpr(16)  # the most nodes in a draft tree, and so the bits in a tree mask


@triton.jit
def load_tails(
    queries: tl.tensor, heads: tl.tensor, is_live: tl.tensor, HEAD: tl.constexpr, TAIL: tl.constexpr
) -> tl.tensor:
    """`heads` is each row's index among the queries' heads."""
    dim = tl.arange(0, max(16, triton.next_power_of_2(TAIL)))[None, :]
    return tl.load(queries + heads[:, None] * (HEAD + TAIL) + HEAD + dim, is_live[:, None] & (dim < TAIL), 0.0)


@triton.jit
def tree_windows(tree_masks: tl.tensor, window: tl.tensor) -> tl.tensor:
    """How far back each row's window reaches, as it does not count the keys that the row's mask hides."""
    windows = tl.zeros_like(tree_masks) + window
    for back in tl.static_range(1, TREE_KEYS):
        windows += tl.where(back < windows, (tree_masks >> back) & 1, 0)
    return windows


@triton.jit
def online_softmax(
    queries: tl.tensor, tails: tl.tensor, last_keys: tl.tensor, tree_masks: tl.tensor, pool: tl.tensor,
    table: tl.tensor, begin: tl.tensor, end: tl.tensor, window: tl.tensor, scale: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, STRIDE: tl.constexpr,
    NATIVE: tl.constexpr, SLIDES: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Attention over keys `begin`, a multiple of KEYS, up to `end`; and the log2 of each row's softmax total.

    `pool` is the KV head's entry in page 0, and STRIDE leads to the next page's. With a latent, `tails` is
    the queries' last TAIL numbers.
    """
    dim, within = tl.arange(0, queries.shape[1]), tl.arange(0, KEYS)
    peaks = tl.full([queries.shape[0]], -1e30, tl.float32)
    totals = tl.zeros([queries.shape[0]], tl.float32)
    acc = tl.zeros(queries.shape, tl.float32)
    unit = 1e-30 if pool.dtype.element_ty == tl.uint8 else 1.0  # of `acc`: in FP8, the largest value scale so far
    seen_from, seen_to = tl.max(last_keys) + 1 - window, tl.min(last_keys) + 1  # by every row
    first_seen, windows = seen_to - window, window  # by any row
    if tree_masks is not None:
        if SLIDES:
            windows = tree_windows(tree_masks, window)[:, None]
            first_seen = tl.min(last_keys[:, None] + 1 - windows)
        seen_to -= TREE_KEYS
    # A loop that names its stages has all its loads fetched ahead, the scales too, and not just the dots' operands.
    for first in tl.range(begin, end, KEYS, num_stages=STAGES):
        at = tl.multiple_of(first, KEYS) + within
        # Written so, the compiler can see which loads are contiguous.
        if KEYS % PAGE == 0:
            nth_page, offset = first // PAGE + within // PAGE, within % PAGE
        else:
            nth_page, offset = at // PAGE, at % PAGE
        page = tl.load(table + tl.minimum(nth_page, (end - 1) // PAGE)).to(tl.int64)
        page = tl.max_constancy(page, min(PAGE & -PAGE, KEYS))  # pipelining the load would hide this
        entries = pool + page * STRIDE
        # Keys are loaded a whole page wide, with no mask by token. What unused slots give is dropped from the scores.
        keys = tl.load((entries + offset)[None, :] + dim[:, None] * PAGE, dim[:, None] < HEAD, 0)
        is_written = at < end
        if SLIDES:  # a page before the window may be another sequence's by now
            is_written &= at >= first_seen
        if pool.dtype.element_ty == tl.uint8:
            keys = widen(keys, NATIVE)
        if TAIL > 0:
            keys = tl.where(is_written[None, :], keys, 0.0)
        scores = tl.dot(queries, keys, input_precision="tf32x3")
        if TAIL > 0:
            tail_dim = tl.arange(0, tails.shape[1])[:, None]
            key_tails = tl.load((entries + offset)[None, :] + (HEAD + tail_dim) * PAGE, tail_dim < TAIL, 0)
            if pool.dtype.element_ty == tl.uint8:
                key_tails = widen(key_tails, NATIVE)
            scores = tl.dot(tails, key_tails, scores, input_precision="tf32x3")
        if pool.dtype.element_ty == tl.uint8:
            scales = scales_of(entries, PAGE, HEAD, TAIL) + offset
            scores *= tl.load(scales)[None, :]
        if (first < seen_from) | (first + KEYS > seen_to):
            back = last_keys[:, None] - at[None, :]
            is_seen = (back >= 0) & (back < windows)
            if tree_masks is not None:
                is_seen &= (tree_masks[:, None] >> tl.minimum(tl.maximum(back, 0), TREE_KEYS)) & 1 == 0
            scores = tl.where(is_seen, scores, float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1) * scale)
        probs, rescale = tl.exp2(scores * scale - new_peaks[:, None]), tl.exp2(peaks - new_peaks)
        peaks, totals = new_peaks, totals * rescale + tl.sum(probs, 1)
        if TAIL > 0:
            values = tl.trans(keys)
        else:
            values = (entries + (PAGE + offset) * HEAD)[:, None] + dim[None, :]
            values = tl.load(values, is_written[:, None] & (dim[None, :] < HEAD), 0)
        if pool.dtype.element_ty == tl.uint8:
            # A probability times its scale could be too small for float16, so scales are taken relative to the largest.
            value_scales = tl.load(scales + (0 if TAIL > 0 else PAGE), is_written, 0.0)
            new_unit = tl.maximum(unit, tl.max(value_scales))
            probs *= (value_scales * (1 / new_unit))[None, :]
            rescale *= unit / new_unit
            unit = new_unit
            acc = tl.dot(probs.to(tl.float16), values if TAIL > 0 else widen(values, NATIVE), acc * rescale[:, None])
        else:
            acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None], input_precision="tf32x3")
    totals = tl.maximum(totals, 1e-30)  # a row may see nothing in this range
    return acc * (unit / totals)[:, None], peaks + tl.log2(totals)
