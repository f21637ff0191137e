"""Sampling with no sort and no word to the host: one program for each output, bound by its passes over a row in L2.

Top-k and top-p each search for a floor under the weights. Positive floats are ordered as their bits are, so the search
is over integers, eight ways a pass.
"""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_WAYS = tl.constexpr(8)
_ABOVE_ONE = tl.constexpr(0x3F800001)  # the heaviest weight is 1
_NOWHERE = tl.constexpr(2**30)


class Table(Protocol):
    """The engine's sampling buffers. An output whose row is -1 is padding."""

    settings: Tensor  # [row]: temperature, top-k, top-p, min-p, the three penalties, adjusted, logprob columns
    bias: Tensor
    seen: Tensor
    output_rows: Tensor
    uniforms: Tensor
    full_rows: Tensor
    masked: Tensor
    masks: Tensor
    candidate_counts: Tensor
    candidates: Tensor
    tokens: Tensor
    logprobs: Tensor


@triton.jit
def _adjusted(scores: tl.tensor, bias: tl.tensor, seen: tl.tensor, penalties: tl.tensor) -> tl.tensor:
    repetition, frequency, presence = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    scores += bias
    scores = tl.where(seen > 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
    return scores - (seen >> 1).to(tl.float32) * frequency - tl.where(seen > 1, presence, 0.0)


@triton.jit
def _next_best(
    scores: tl.tensor, count: tl.tensor, last: tl.tensor, last_index: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The score and index that follow the last ones, in order of falling score and then of index."""
    best, places = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], _NOWHERE, tl.int32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        score = tl.load(scores + index, index < count, float("-inf"))
        better = (score > best) & ((score < last) | (score == last) & (index > last_index))
        best, places = tl.where(better, score, best), tl.where(better, index, places)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, places, _NOWHERE))


@triton.jit
def _raise_floor(
    weights: tl.tensor, count: tl.tensor, floor: tl.tensor, goal: tl.tensor, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest floor at which the mass, or the number, of the weights that reach it is still `goal`."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full([], _ABOVE_ONE, tl.int32)
    while low + 1 < high:
        step = (high - low + _WAYS - 1) // _WAYS
        floors = low + step * tl.arange(0, _WAYS)[:, None]
        sums = tl.zeros([_WAYS, BLOCK // 2], tl.float32)
        least, most = tl.full([1, BLOCK // 2], high, tl.int32), tl.full([1, BLOCK // 2], low, tl.int32)
        for first in range(0, count, BLOCK):
            for half in tl.static_range(2):
                weight = tl.load(weights + first + half * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :])
                bits = weight.to(tl.int32, bitcast=True)
                sums += tl.where(bits >= floors, weight if BY_MASS else 1.0, 0.0)
                least = tl.minimum(least, tl.where(bits >= low, bits, high))
                most = tl.maximum(most, tl.where(bits < high, bits, low))
        low = tl.max(tl.where(tl.sum(sums, 1, keep_dims=True) >= goal, floors, low))
        # Closing in on the weights that were in range ends the search as soon as only one is.
        low, high = tl.maximum(low, tl.min(least)), tl.minimum(low + step, tl.max(most) + 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _kept(weights: tl.tensor, first: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    weight = tl.load(weights + first + tl.arange(0, BLOCK))
    return tl.where(weight >= floor, weight, 0.0)


@triton.jit
def _mass(weights: tl.tensor, count: tl.tensor, floor: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        sums += _kept(weights, first, floor, BLOCK)
    return tl.sum(sums)


@triton.jit
def _draw(weights: tl.tensor, count: tl.tensor, floor: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The index at which the running sum of the kept weights passes `uniform` of their total."""
    target = uniform * _mass(weights, count, floor, BLOCK).to(tl.float64)
    passed, before, block = tl.zeros([], tl.float64), tl.zeros([], tl.float64), 0
    for first in range(0, count, BLOCK):
        mass = tl.sum(_kept(weights, first, floor, BLOCK)).to(tl.float64)
        reached = (mass > 0) & (passed <= target)
        before, block = tl.where(reached, passed, before), tl.where(reached, first, block)
        passed += mass
    kept = _kept(weights, tl.multiple_of(block, BLOCK), floor, BLOCK).to(tl.float64)
    index = block + tl.arange(0, BLOCK)
    beyond = tl.min(tl.where((kept > 0) & (before + tl.cumsum(kept) > target), index, _NOWHERE))
    return tl.minimum(beyond, tl.max(tl.where(kept > 0, index, 0)))  # rounding may put the target past the last


@triton.jit
def _choose(
    scores: tl.tensor, count: tl.tensor, peak: tl.tensor, settings: tl.tensor, uniform: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Turns the scores into weights in place, and draws one."""
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    for first in range(0, count, BLOCK):
        at = scores + first + tl.arange(0, BLOCK)
        tl.store(at, tl.exp((tl.load(at) - peak) / temperature))
    tl.debug_barrier()  # other threads read what these wrote
    floor = tl.maximum(tl.load(settings + 3), 1e-36)
    if top_k > 0:
        floor = _raise_floor(scores, count, floor, top_k, False, BLOCK)
    if top_p < 1:
        floor = _raise_floor(
            scores, count, floor, tl.maximum(top_p * _mass(scores, count, floor, BLOCK), 1), True, BLOCK
        )
    return _draw(scores, count, floor, uniform, BLOCK)


@triton.jit
def _report(
    logits: tl.tensor, count: tl.tensor, chosen: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The chosen token's logprob in column 0, and the likeliest tokens with theirs from column 1 on."""
    best, token = _next_best(logits, count, float("inf"), 0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        sums += tl.exp(tl.load(logits + index, index < count, float("-inf")) - best)
    log_total = best + tl.log(tl.sum(sums))
    tl.store(logprobs, tl.load(logits + chosen) - log_total)
    for column in range(1, columns):
        tl.store(tokens + column, token)
        tl.store(logprobs + column, best - log_total)
        best, token = _next_best(logits, count, best, token, BLOCK)


@triton.jit
def _sample(
    logits: tl.tensor, candidate_logits: tl.tensor, scratch: tl.tensor,
    settings: tl.tensor, bias: tl.tensor, seen: tl.tensor, output_rows: tl.tensor, uniforms: tl.tensor,
    full_rows: tl.tensor, masked: tl.tensor, masks: tl.tensor, candidate_counts: tl.tensor, candidates: tl.tensor,
    tokens: tl.tensor, logprobs: tl.tensor,
    VOCAB: tl.constexpr, SETTINGS: tl.constexpr, MOST: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    output = tl.program_id(0).to(tl.int64)
    row = tl.load(output_rows + output).to(tl.int64)
    if row < 0:
        return
    few, is_masked = tl.load(candidate_counts + output), tl.load(masked + output) != 0
    count = tl.where(few > 0, few, VOCAB)
    own = candidate_logits + output * MOST if few > 0 else logits + tl.load(full_rows + output).to(tl.int64) * VOCAB
    scores = scratch + output * ((VOCAB + BLOCK - 1) // BLOCK * BLOCK)
    settings, candidates = settings + row * SETTINGS, candidates + output * MOST
    is_adjusted = tl.load(settings + 7) != 0

    faults = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        score, legal = tl.load(own + index, index < count, 0.0), index < count
        faults |= tl.where(tl.abs(score) < float("inf"), 0, 1)
        if is_adjusted:
            at = row * VOCAB + tl.where(few > 0, tl.load(candidates + index, index < few, 0), index)
            score = _adjusted(score, tl.load(bias + at, legal, 0.0), tl.load(seen + at, legal, 0), settings + 4)
        if is_masked:
            legal &= tl.load(masks + output * ((VOCAB + 31) // 32) + index // 32, legal, 0) >> index % 32 & 1 != 0
        tl.store(scores + index, tl.where(legal, score, float("-inf")))
    tl.debug_barrier()

    peak, chosen = _next_best(scores, count, float("inf"), -1, BLOCK)
    if (tl.max(faults) != 0) | (tl.abs(peak) == float("inf")):
        tl.store(tokens + output * COLUMNS, -1)
        return
    if tl.load(settings) > 0:
        chosen = _choose(scores, count, peak, settings, tl.load(uniforms + output), BLOCK)
    tl.store(tokens + output * COLUMNS, tl.where(few > 0, tl.load(candidates + chosen, few > 0, 0), chosen))
    columns = tl.load(settings + 8).to(tl.int32)
    if columns > 0:  # such an output is never pruned
        _report(own, count, chosen, tokens + output * COLUMNS, logprobs + output * COLUMNS, columns, BLOCK)


def sample(logits: Tensor, candidate_logits: Tensor, table: Table) -> None:
    """Writes each output's token into the table: -1 if its logits are not finite, or if nothing is allowed."""
    outputs, vocab_size = len(candidate_logits), logits.shape[1]
    _sample[(outputs,)](
        logits, candidate_logits, logits.new_empty(outputs, triton.cdiv(vocab_size, _BLOCK) * _BLOCK),
        table.settings, table.bias, table.seen, table.output_rows, table.uniforms,
        table.full_rows, table.masked, table.masks, table.candidate_counts, table.candidates,
        table.tokens, table.logprobs,
        VOCAB=vocab_size, SETTINGS=table.settings.shape[1], MOST=table.candidates.shape[1],
        COLUMNS=table.tokens.shape[1], BLOCK=_BLOCK, num_warps=16,
    )  # fmt: skip
