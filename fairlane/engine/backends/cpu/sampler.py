"""Sampling without a sort, as top-k and top-p each search for a threshold weight; and the scoring of given tokens."""

from typing import Any, Final, NamedTuple

import numpy as np
import torch

from fairlane.engine.backends import sampling_buffers as sampling
from fairlane.engine.backends.cpu.compiler import Doubles, Floats, Ints, kernel, native
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import (
    any_at_least,
    as_ints,
    copy,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where_at_least,
)
from fairlane.engine.backends.scoring_buffers import NO_RANK, ScoringBuffers

_MIN_WEIGHT: Final = 1e-36  # under every weight but 0, as `exp` gives 0 below e^-80
_SUM_BLOCK: Final = 64 * LANES  # summed as float32, then carried in float64

# Arrays here are followed by one vector of neutral padding: -inf for scores, 0 for weights.


@native
def _copy_if_finite(logits: Any, scores: Any, count: int) -> bool:
    """Makes padded scores of the logits. False if any is not finite."""
    copy(logits, scores, count)
    store(scores + count, splat(0.0))
    zeros = splat(0.0)
    for i in range(0, count, LANES):
        zeros = zeros + load(scores + i) * splat(0.0)  # NaN if any logit is not finite
    store(scores + count, splat(-np.inf))
    is_finite: bool = lane_sum(zeros) == 0
    return is_finite


@native
def _peak(scores: Any, count: int) -> Any:
    peaks = splat(-np.inf)
    for i in range(0, count, LANES):
        peaks = maximum(peaks, load(scores + i))
    return lane_max(peaks)


@native
def _measure(weights: Any, count: int, floor: Any, by_mass: bool) -> float:
    """The mass, or the number, of the weights that reach `floor`."""
    total = 0.0
    for block in range(0, count, _SUM_BLOCK):
        sums = splat(0.0)
        for i in range(block, min(block + _SUM_BLOCK, count), LANES):
            vector = load(weights + i)
            sums = sums + where_at_least(vector, splat(floor), vector if by_mass else splat(1.0))
        total += lane_sum(sums)
    return total


@native
def _keep(weights: Any, tokens: Any, count: int, floor: Any) -> int:
    """Moves the weights that reach `floor` to the front, in order, with their tokens. Returns how many."""
    kept = 0
    for block in range(0, count, LANES):
        if any_at_least(load(weights + block), splat(floor)):
            for i in range(block, min(block + LANES, count)):
                weight = weights[i]
                weights[kept], tokens[kept] = weight, tokens[i]
                kept += weight >= floor
    store(weights + kept, splat(0.0))
    return kept


@native
def _keep_largest(weights: Any, tokens: Any, count: int, goal: float, by_mass: bool) -> int:
    """Keeps the fewest of the largest unnormalised probabilities, at most 1, whose sum or count reaches `goal`."""
    # A few passes over the whole row find a threshold that is low enough; the search then reads only what is left.
    low, high = np.float32(1 / 16), np.float32(2)
    while _measure(weights, count, low, by_mass) < goal:
        low, high = low / np.float32(16), low
        if low < _MIN_WEIGHT:
            return count
    count = _keep(weights, tokens, count, low)
    while True:
        middle = (low + high) / np.float32(2)
        if middle in (low, high):
            return _keep(weights, tokens, count, low)
        if _measure(weights, count, middle, by_mass) >= goal:
            low = middle
        else:
            high = middle


@native
def _draw(weights: Any, count: int, uniform: float) -> int:
    """The index at which the running sum passes `uniform` of the total."""
    total = 0.0
    for i in range(0, count, LANES):
        total += lane_sum(load(weights + i))
    left, block = uniform * total, 0
    for i in range(0, count, LANES):
        mass = lane_sum(load(weights + i))
        if mass > 0:
            block = i
            if left < mass:
                break
            left -= mass
    chosen = block
    for i in range(block, min(block + LANES, count)):
        if weights[i] > 0:
            chosen = i
            left -= weights[i]
            if left < 0:
                break
    return chosen


@native
def _exponentiate(scores: Any, count: int, peak: Any, temperature: Any) -> None:
    for i in range(0, count, LANES):
        store(scores + i, exp((load(scores + i) - splat(peak)) * splat(1 / temperature)))


@native
def _choose(scores: Any, tokens: Any, count: int, settings: Any, uniform: float) -> int:
    peak = _peak(scores, count)
    if not np.isfinite(peak):
        return sampling.NO_TOKEN
    if settings[sampling.TEMPERATURE] == 0:
        best = 0
        while not any_at_least(load(scores + best), splat(peak)):
            best += LANES
        while scores[best] < peak:
            best += 1
        return best
    _exponentiate(scores, count, peak, settings[sampling.TEMPERATURE])
    for i in range(count):
        tokens[i] = i
    if settings[sampling.MIN_P] > 0:
        count = _keep(scores, tokens, count, settings[sampling.MIN_P])
    if settings[sampling.TOP_K] > 0:
        count = _keep_largest(scores, tokens, count, np.float64(settings[sampling.TOP_K]), False)
    if settings[sampling.TOP_P] < 1:
        mass = _measure(scores, count, np.float32(0), True)
        count = _keep_largest(scores, tokens, count, max(1.0, settings[sampling.TOP_P] * mass), True)
    if settings[sampling.FINAL_MIN_P] > 0:
        count = _keep(scores, tokens, count, settings[sampling.FINAL_MIN_P])
    return int(tokens[_draw(scores, count, uniform)])


@native
def _adjusted(score: Any, bias: Any, seen: Any, settings: Any) -> Any:
    score = score + bias
    if seen:
        repetition = settings[sampling.REPETITION]
        score = score / repetition if score > 0 else score * repetition
        if seen > 1:
            score = score - np.float32(seen >> 1) * settings[sampling.FREQUENCY] - settings[sampling.PRESENCE]
    return score


@native
def _mask(scores: Any, count: int, words: Any) -> None:
    for first in range(0, count, 32):
        word = words[first // 32]
        if word == 0 and first + 32 <= count:
            for i in range(first, first + 32, LANES):
                store(scores + i, splat(-np.inf))
        elif word != -1:
            for bit in range(min(32, count - first)):
                scores[first + bit] = scores[first + bit] if word >> bit & 1 else np.float32(-np.inf)


@native
def _write_logprobs(logits: Any, count: int, scratch: Any, tokens: Any, logprobs: Any, columns: int) -> None:
    """Fills columns 1 on with the top tokens, and every column with its token's logprob."""
    for column in range(1, columns):
        logprobs[column] = -np.inf
    for token in range(count if columns > 1 else 0):
        column = columns - 1
        if logits[token] > logprobs[column]:
            while column > 1 and logits[token] > logprobs[column - 1]:
                tokens[column], logprobs[column] = tokens[column - 1], logprobs[column - 1]
                column -= 1
            tokens[column], logprobs[column] = token, logits[token]
    copy(logits, scratch, count)
    store(scratch + count, splat(-np.inf))
    peak = _peak(scratch, count)
    _exponentiate(scratch, count, peak, np.float32(1))
    log_total = peak + np.log(_measure(scratch, count, np.float32(0), True))
    for column in range(columns):
        logprobs[column] = logits[tokens[column]] - log_total


class _Sample(NamedTuple):
    logits: Floats
    stride: int
    vocab_size: int
    full_rows: Ints
    masked: Ints
    masks: Ints
    candidate_logits: Floats
    candidate_stride: int
    candidate_counts: Ints
    candidates: Ints
    output_rows: Ints
    uniforms: Doubles
    settings: Floats
    bias: Floats
    seen: Ints
    tokens: Ints
    logprobs: Floats


@kernel(_Sample)
def _sample(a: Any, output: int, scratch: Any) -> None:
    """One output. Scratch holds its scores, then its candidates' tokens. Bound by a few passes over them in L2."""
    row, pruned_count = a.output_rows[output], a.candidate_counts[output]
    count, candidates = pruned_count if pruned_count else a.vocab_size, a.candidates + output * sampling.MAX_CANDIDATES
    logits = (
        a.candidate_logits + output * a.candidate_stride if pruned_count else a.logits + a.full_rows[output] * a.stride
    )
    settings, tokens = a.settings + row * sampling.SETTING_COUNT, a.tokens + output * sampling.LOGPROB_COLUMNS
    if not _copy_if_finite(logits, scratch, count):
        tokens[0] = sampling.NO_TOKEN
        return
    if settings[sampling.ADJUSTED]:
        bias, seen = a.bias + row * a.vocab_size, a.seen + row * a.vocab_size
        if pruned_count:
            for i in range(count):
                scratch[i] = _adjusted(scratch[i], bias[candidates[i]], seen[candidates[i]], settings)
        else:
            for i in range(count):
                scratch[i] = _adjusted(scratch[i], bias[i], seen[i], settings)
    if a.masked[output]:
        _mask(scratch, count, a.masks + output * ((count + 31) // 32))
    chosen = _choose(scratch, as_ints(scratch + (count + LANES)), count, settings, a.uniforms[output])
    tokens[0] = candidates[chosen] if pruned_count and chosen != sampling.NO_TOKEN else chosen
    if settings[sampling.LOGPROB_COUNT] and tokens[0] != sampling.NO_TOKEN:
        logprobs = a.logprobs + output * sampling.LOGPROB_COLUMNS
        _write_logprobs(logits, count, scratch, tokens, logprobs, int(settings[sampling.LOGPROB_COUNT]))


def sample(
    program: Program, logits: Activations, candidate_logits: Activations, buffers: sampling.SamplingBuffers
) -> None:
    arguments = _Sample(
        logits=logits.data,
        stride=logits.stride,
        vocab_size=logits.width,
        full_rows=buffers.full_rows,
        masked=buffers.masked,
        masks=buffers.masks,
        candidate_logits=candidate_logits.data,
        candidate_stride=candidate_logits.stride,
        candidate_counts=buffers.candidate_counts,
        candidates=buffers.candidates,
        output_rows=buffers.output_rows,
        uniforms=buffers.uniforms,
        settings=buffers.settings,
        bias=buffers.bias,
        seen=buffers.seen,
        tokens=buffers.tokens,
        logprobs=buffers.logprobs,
    )
    program.launch(_sample, arguments, candidate_logits.extent, scratch_floats=2 * (logits.width + LANES))


class _Score(NamedTuple):
    logits: Floats
    stride: int
    vocab_size: int
    outputs: Ints  # of each row of the logits
    columns: Ints
    tokens: Ints
    logprobs: Floats
    ranks: Ints


@kernel(_Score)
def _score(a: Any, row: int, scratch: Any) -> None:
    """One row of logits, which scratch holds a copy of. Bound by a few passes over it in L2."""
    logits, output = a.logits + row * a.stride, a.outputs[row]
    tokens, logprobs = a.tokens + output * sampling.LOGPROB_COLUMNS, a.logprobs + output * sampling.LOGPROB_COLUMNS
    if not _copy_if_finite(logits, scratch, a.vocab_size):
        a.ranks[output] = NO_RANK
        return
    a.ranks[output] = int(_measure(scratch, a.vocab_size, logits[tokens[0]], False))
    _write_logprobs(logits, a.vocab_size, scratch, tokens, logprobs, int(a.columns[output]))


def score(program: Program, logits: Activations, outputs: torch.Tensor, buffers: ScoringBuffers) -> None:
    arguments = _Score(
        logits=logits.data,
        stride=logits.stride,
        vocab_size=logits.width,
        outputs=outputs,
        columns=buffers.columns,
        tokens=buffers.tokens,
        logprobs=buffers.logprobs,
        ranks=buffers.ranks,
    )
    program.launch(_score, arguments, logits.extent, scratch_floats=logits.width + LANES)
