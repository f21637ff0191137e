"""Sampling with no sort and no host sync: one program for each output, bound by its passes over a row.

The first pass notes the best score in each run of a few tokens. That rules out most runs, and the rest are gathered.
Top-k and top-p each search these for a floor under the weights. Positive floats are ordered as their bits are, so the
search is over integers, eight ways a pass.
"""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_WARPS = 16
_RUN = tl.constexpr(32)  # tokens, as in a word of a mask
_WAYS = tl.constexpr(8)
_ABOVE_ONE = tl.constexpr(0x3F800001)  # the largest unnormalised probability is 1
_NO_INDEX = tl.constexpr(2**30)
_MARGIN = tl.constexpr(0.999)  # so that rounding rules out no run that holds a kept token


class Buffers(Protocol):
    """The engine's sampling buffers. An output whose row is -1 is padding."""

    # [row]: temperature, top-k, top-p, min-p, the three penalties, adjusted, logprob columns, final min-p
    settings: Tensor
    bias: Tensor
    seen: Tensor
    output_rows: Tensor
    uniforms: Tensor
    full_rows: Tensor
    masked: Tensor
    masks: Tensor
    candidate_counts: Tensor
    candidates: Tensor
    paths: Tensor | None  # [output]: a number of draft tokens that `seen` lacks, and then those
    tokens: Tensor
    logprobs: Tensor


@triton.jit
def _scores(source: tl.tuple, path: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[run, token] after the mask, the bias and the penalties; and the logits that they come from."""
    own, count, pruned_count, candidates, is_masked, mask, settings, bias, seen = source
    within = tl.arange(0, _RUN)[None, :]
    index = run[:, None] * _RUN + within
    legal = index < count
    logits = tl.load(own + index, legal, 0.0)
    scores = logits
    if tl.load(settings + 7) != 0:
        repetition, frequency, presence = tl.load(settings + 4), tl.load(settings + 5), tl.load(settings + 6)
        token = tl.where(pruned_count > 0, tl.load(candidates + index, index < pruned_count, 0), index)
        times = tl.load(seen + token, legal, 0)
        if path is not None:
            for nth in range(tl.load(path)):
                times += tl.where(token == tl.load(path + 1 + nth), 2, 0)
        scores += tl.load(bias + token, legal, 0.0)
        scores = tl.where(times > 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores = scores - (times >> 1).to(tl.float32) * frequency - tl.where(times > 1, presence, 0.0)
    if is_masked:
        legal &= tl.load(mask + run, run * _RUN < count, 0)[:, None] >> within & 1 != 0
    return tl.where(legal, scores, float("-inf")), logits


@triton.jit
def _summarize_runs(
    source: tl.tuple, path: tl.tensor, count: tl.tensor, tops: tl.tensor, masses: tl.tensor, temperature: tl.tensor,
    weighs: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes each run's top score and, if it `weighs`, its mass relative to that. Returns 0 if all is finite."""
    faults = tl.zeros([BLOCK // _RUN, _RUN], tl.int32)
    for first in range(0, count, BLOCK):
        run = first // _RUN + tl.arange(0, BLOCK // _RUN)
        scores, logits = _scores(source, path, run)
        faults |= tl.where(tl.abs(logits) < float("inf"), 0, 1)
        top = tl.max(scores, 1)
        tl.store(tops + run, top)
        if weighs:
            weights = tl.where(scores > float("-inf"), tl.exp((scores - top[:, None]) / temperature), 0.0)
            tl.store(masses + run, tl.sum(weights, 1))
    tl.debug_barrier()  # other threads read what these wrote
    return tl.max(faults)


@triton.jit
def _bound(heights: tl.tensor, masses: tl.tensor, top_k: tl.tensor, spare_mass: tl.tensor) -> tl.tensor:
    """Roughly the highest weight that the floor surely reaches, from each run's top weight and mass.

    With top-k, that many runs reach it. Otherwise the tokens under it cannot weigh more than `spare_mass`.
    """
    bits = tl.zeros([], tl.int32)
    for bit in range(29, 19, -1):  # the exponent, and three bits of the fraction
        tried = (bits | 1 << bit).to(tl.float32, bitcast=True)
        total = tl.sum(tl.where(top_k > 0, tl.where(heights >= tried, 1.0, 0.0), tl.minimum(masses, tried * _RUN)))
        bits |= tl.where(tl.where(top_k > 0, total >= top_k, total < spare_mass), 1 << bit, 0)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _next_best(
    scores: tl.tensor, count: tl.tensor, last: tl.tensor, last_index: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The score and index that follow the last ones, in order of falling score and then of index."""
    best, indices = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], _NO_INDEX, tl.int32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        score = tl.load(scores + index, index < count, float("-inf"))
        better = (score > best) & ((score < last) | (score == last) & (index > last_index))
        best, indices = tl.where(better, score, best), tl.where(better, index, indices)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, indices, _NO_INDEX))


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
    beyond = tl.min(tl.where((kept > 0) & (before + tl.cumsum(kept) > target), index, _NO_INDEX))
    return tl.minimum(beyond, tl.max(tl.where(kept > 0, index, 0)))  # rounding may put the target past the last


@triton.jit
def _choose(
    source: tl.tuple, path: tl.tensor, heights: tl.tensor, masses: tl.tensor, peak: tl.tensor, settings: tl.tensor,
    uniform: tl.tensor, runs: tl.tensor, weights: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Lists in `runs` those that may hold a kept token, gathers their `weights`, and draws one."""
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    floor = tl.maximum(tl.load(settings + 3), 1e-36)
    bound = floor
    if (top_k > 0) | (top_p < 1):
        bound = tl.maximum(floor, _bound(heights, masses, top_k, (1 - top_p) * _MARGIN * tl.sum(masses)))
    listed = heights >= bound * _MARGIN
    tl.store(runs + tl.cumsum(listed.to(tl.int32)) - 1, tl.arange(0, heights.shape[0]), listed)
    count, unlisted_mass = tl.sum(listed.to(tl.int32)) * _RUN, tl.sum(tl.where(listed, 0.0, masses))
    tl.debug_barrier()
    for first in range(0, count, BLOCK):
        nth = first // _RUN + tl.arange(0, BLOCK // _RUN)
        scores, _ = _scores(source, path, tl.load(runs + nth, nth * _RUN < count, _NO_INDEX // _RUN))
        tl.store(weights + nth[:, None] * _RUN + tl.arange(0, _RUN)[None, :], tl.exp((scores - peak) / temperature))
    tl.debug_barrier()
    if top_k > 0:
        floor = _raise_floor(weights, count, floor, top_k, False, BLOCK // 2)
    if top_p < 1:
        goal = tl.maximum(top_p * (_mass(weights, count, floor, BLOCK) + unlisted_mass), 1)
        floor = _raise_floor(weights, count, floor, goal, True, BLOCK // 2)
    drawn = _draw(weights, count, tl.maximum(floor, tl.load(settings + 9)), uniform, BLOCK // 2)
    return tl.load(runs + drawn // _RUN) * _RUN + drawn % _RUN


@triton.jit
def _write_logprobs(
    logits: tl.tensor, count: tl.tensor, chosen: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The chosen token's logprob in column 0, and the top tokens with theirs from column 1 on."""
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
    logits: tl.tensor, candidate_logits: tl.tensor, summaries: tl.tensor, runs: tl.tensor, weights: tl.tensor,
    settings: tl.tensor, bias: tl.tensor, seen: tl.tensor, output_rows: tl.tensor, uniforms: tl.tensor,
    full_rows: tl.tensor, masked: tl.tensor, masks: tl.tensor, candidate_counts: tl.tensor, candidates: tl.tensor,
    paths: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor,
    VOCAB: tl.constexpr, SETTINGS: tl.constexpr, MAX_CANDIDATES: tl.constexpr, COLUMNS: tl.constexpr,
    PATH: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    output = tl.program_id(0).to(tl.int64)
    row = tl.load(output_rows + output).to(tl.int64)
    if row < 0:
        return
    pruned_count, is_masked = tl.load(candidate_counts + output), tl.load(masked + output) != 0
    count = tl.where(pruned_count > 0, pruned_count, VOCAB)
    own = (
        candidate_logits + output * MAX_CANDIDATES
        if pruned_count > 0
        else logits + tl.load(full_rows + output).to(tl.int64) * VOCAB
    )
    settings, candidates = settings + row * SETTINGS, candidates + output * MAX_CANDIDATES
    mask = masks + output * ((VOCAB + 31) // 32)
    source = own, count, pruned_count, candidates, is_masked, mask, settings, bias + row * VOCAB, seen + row * VOCAB
    path = None
    if paths is not None:
        path = paths + output * PATH
    tops, masses, temperature = summaries + 2 * output * RUNS, summaries + (2 * output + 1) * RUNS, tl.load(settings)
    # After top-k or min-p, top-p needs no mass but that of the listed runs.
    weighs = (
        (temperature > 0) & (tl.load(settings + 2) < 1) & (tl.load(settings + 1) == 0) & (tl.load(settings + 3) == 0)
    )
    faults = _summarize_runs(source, path, count, tops, masses, temperature, weighs, BLOCK)

    run = tl.arange(0, RUNS)
    top = tl.load(tops + run, run * _RUN < count, float("-inf"))
    peak = tl.max(top)
    if (faults != 0) | (tl.abs(peak) == float("inf")):
        tl.store(tokens + output * COLUMNS, -1)
        return
    if temperature > 0:
        heights = tl.exp((top - peak) / temperature)
        mass = heights * tl.load(masses + run, run * _RUN < tl.where(weighs, count, 0), 0.0)
        chosen = _choose(
            source, path, heights, mass, peak, settings,
            tl.load(uniforms + output), runs + output * RUNS, weights + output * RUNS * _RUN, BLOCK,
        )  # fmt: skip
    else:
        best = tl.min(tl.where(top == peak, run, RUNS))
        scores, _ = _scores(source, path, best + tl.arange(0, 1))
        chosen = best * _RUN + tl.min(tl.where(scores == tl.max(scores), tl.arange(0, _RUN)[None, :], _RUN))
    tl.store(
        tokens + output * COLUMNS, tl.where(pruned_count > 0, tl.load(candidates + chosen, pruned_count > 0, 0), chosen)
    )
    columns = tl.load(settings + 8).to(tl.int32)
    if columns > 0:  # such an output is never pruned
        _write_logprobs(own, count, chosen, tokens + output * COLUMNS, logprobs + output * COLUMNS, columns, BLOCK)


def sample(logits: Tensor, candidate_logits: Tensor, buffers: Buffers) -> None:
    """Writes each output's token into the buffers: -1 if its logits are not finite, or if nothing is allowed."""
    outputs, vocab_size = len(candidate_logits), logits.shape[1]
    room = max(_BLOCK, triton.next_power_of_2(vocab_size))
    runs = room // _RUN.value
    _sample[(outputs,)](
        logits, candidate_logits,
        logits.new_empty(outputs, 2, runs), buffers.tokens.new_empty(outputs, runs), logits.new_empty(outputs, room),
        buffers.settings, buffers.bias, buffers.seen, buffers.output_rows, buffers.uniforms,
        buffers.full_rows, buffers.masked, buffers.masks, buffers.candidate_counts, buffers.candidates,
        buffers.paths, buffers.tokens, buffers.logprobs,
        VOCAB=vocab_size, SETTINGS=buffers.settings.shape[1], MAX_CANDIDATES=buffers.candidates.shape[1],
        COLUMNS=buffers.tokens.shape[1], PATH=0 if buffers.paths is None else buffers.paths.shape[1],
        RUNS=runs, BLOCK=_BLOCK, num_warps=_WARPS,
    )  # fmt: skip


@triton.jit
def _score(
    logits: tl.tensor, outputs: tl.tensor, columns: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, ranks: tl.tensor,
    VOCAB: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One row of logits, [VOCAB]. Bound by its passes over that: three, and one for each top token."""
    own = logits + tl.program_id(0).to(tl.int64) * VOCAB
    output = tl.load(outputs + tl.program_id(0))
    tokens, logprobs = tokens + output * COLUMNS, logprobs + output * COLUMNS
    target = tl.load(tokens)
    floor = tl.load(own + target)
    reached, faults = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        index = first + tl.arange(0, BLOCK)
        logit = tl.load(own + index, index < VOCAB, 0.0)
        reached += tl.where((index < VOCAB) & (logit >= floor), 1, 0)
        faults |= tl.where(tl.abs(logit) < float("inf"), 0, 1)
    tl.store(ranks + output, tl.where(tl.max(faults) == 0, tl.sum(reached), 0))
    _write_logprobs(own, VOCAB, target, tokens, logprobs, tl.load(columns + output), BLOCK)


def score(logits: Tensor, outputs: Tensor, columns: Tensor, tokens: Tensor, logprobs: Tensor, ranks: Tensor) -> None:
    """Row r scores `tokens[outputs[r], 0]`, into that output's entries. Its rank is 0 if the row is not finite."""
    _score[(len(logits),)](
        logits, outputs, columns, tokens, logprobs, ranks,
        VOCAB=logits.shape[1], COLUMNS=tokens.shape[1], BLOCK=_BLOCK, num_warps=_WARPS,
    )  # fmt: skip
