"""The steps around MoE's grouped GEMM: route, list each expert's pairs, and combine. Launch latency bounds them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.gemm import Groups
from fairlane.engine.backends.triton.kernels.norm_activation import tile, tiling


@triton.jit
def _first_best(scores: tl.tensor, expert: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(scores == tl.max(scores, 1, keep_dims=True), expert, WIDTH), 1, keep_dims=True)


@triton.jit
def _in_top_groups(
    scores: tl.tensor, expert: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Whether each expert is in one of the groups whose best two scores add up to most."""
    group, totals = expert // (WIDTH // GROUPS), tl.full(scores.shape, float("-inf"), tl.float32)
    for each in range(GROUPS):
        own = tl.where(group == each, scores, float("-inf"))
        second = tl.max(tl.where(expert == _first_best(own, expert, WIDTH), float("-inf"), own), 1, keep_dims=True)
        totals = tl.where(group == each, tl.max(own, 1, keep_dims=True) + second, totals)
    for _ in range(TOP_GROUPS):
        totals = tl.where(group == _first_best(totals, expert, WIDTH) // (WIDTH // GROUPS), float("-inf"), totals)
    return totals == float("-inf")


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor, chosen: tl.tensor, expert_weights: tl.tensor, rows: tl.tensor,
    expert_scales: tl.tensor, bias: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    PER_TOKEN: tl.constexpr, PICKS: tl.constexpr, RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Each token's top-k experts and their weights, as [token, nth]: sigmoids with a bias, or else a softmax."""
    row, expert, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    given = tl.load(logits + row * WIDTH + expert, inside, float("-inf"))
    if bias is None:
        weights = tl.exp(given - tl.max(given, 1, keep_dims=True))
        weights /= tl.sum(weights, 1, keep_dims=True)
    else:
        weights = 1 / (1 + tl.exp(-given))
        given = weights + tl.load(bias + expert, expert < WIDTH, 0.0)
    # Even a row of NaN must choose distinct experts, or it would overrun their lists.
    left = tl.where(expert < WIDTH, tl.where(given > -1e30, given, -1e30), float("-inf"))
    if TOP_GROUPS < GROUPS:
        left = tl.where(_in_top_groups(left, expert, GROUPS, TOP_GROUPS, WIDTH), left, -1e30)
    nth = tl.arange(0, PICKS)[None, :]
    picks, picked = tl.zeros([ROWS, PICKS], tl.int32), tl.zeros([ROWS, PICKS], tl.float32)
    for turn in range(PER_TOKEN):
        best = _first_best(left, expert, WIDTH)
        picks = tl.where(nth == turn, best, picks)
        picked = tl.where(nth == turn, tl.sum(tl.where(expert == best, weights, 0.0), 1, keep_dims=True), picked)
        left = tl.where(expert == best, float("-inf"), left)
    if RENORMALIZE:
        picked /= tl.sum(picked, 1, keep_dims=True) + 1e-20
    if expert_scales is not None:
        picked *= tl.load(expert_scales + picks)
    tl.store(chosen + row * PER_TOKEN + nth, picks, (row < rows) & (nth < PER_TOKEN))
    tl.store(expert_weights + row * PER_TOKEN + nth, picked, (row < rows) & (nth < PER_TOKEN))


@triton.jit(do_not_specialize=["pair_count", "pair_stride"])
def _list_pairs(
    chosen: tl.tensor, pairs: tl.tensor, counts: tl.tensor, pair_count: tl.tensor, pair_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One expert's pairs, in order."""
    expert, count = tl.program_id(0), 0
    for first in range(0, pair_count, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(chosen + pair, pair < pair_count, -1) == expert).to(tl.int32)
        tl.store(pairs + expert * pair_stride + count + tl.cumsum(mine) - 1, pair, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


def route(
    logits: Tensor,
    local_experts: range,
    per_token: int,
    *,
    renormalize: bool,
    expert_scales: Tensor | None,
    grouped: tuple[Tensor, int, int] | None,
) -> tuple[Groups, Tensor]:
    """Returns the local experts' pairs, and each pair's weight, which is 0 for another rank's expert."""
    tokens, experts = logits.shape
    chosen, expert_weights = logits.new_empty(tokens, per_token, dtype=torch.int32), logits.new_empty(tokens, per_token)
    grid, constants = tiling(tokens, experts, whole_rows=True)
    picks = triton.next_power_of_2(per_token)
    _route[grid](
        logits,
        chosen,
        expert_weights,
        tokens,
        expert_scales,
        *grouped or (None, 1, 1),
        PER_TOKEN=per_token,
        PICKS=picks,
        RENORMALIZE=renormalize,
        **constants,
    )
    if len(local_experts) < experts:
        chosen -= local_experts.start
        expert_weights.masked_fill_((chosen < 0) | (chosen >= len(local_experts)), 0)
    groups = Groups(chosen.new_empty(len(local_experts), tokens), chosen.new_empty(len(local_experts)), per_token)
    _list_pairs[(len(local_experts),)](chosen, groups.pairs, groups.counts, chosen.numel(), tokens, BLOCK=1024)
    return groups, expert_weights


@triton.jit(do_not_specialize=["rows"])
def _combine(
    expert_outputs: tl.tensor, expert_weights: tl.tensor, out: tl.tensor, rows: tl.tensor,
    PER_TOKEN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, WIDTH, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for nth in range(PER_TOKEN):
        pair = row * PER_TOKEN + nth
        weight = tl.load(expert_weights + pair, row < rows)
        total += tl.load(expert_outputs + pair * WIDTH + column, inside & (weight != 0), 0.0).to(tl.float32) * weight
    tl.store(out + row * WIDTH + column, total, inside)


def combine(expert_outputs: Tensor, expert_weights: Tensor) -> Tensor:
    """Sums each token's expert outputs in top-k order. A pair of weight 0 is not read."""
    out = expert_outputs.new_empty(len(expert_weights), expert_outputs.shape[1])
    grid, constants = tiling(*out.shape, whole_rows=False)
    _combine[grid](expert_outputs, expert_weights, out, len(out), PER_TOKEN=expert_weights.shape[1], **constants)
    return out
