"""Mixture of experts: route, sort the (token, expert) pairs by expert, run a grouped GEMM, and combine."""

from typing import Any, NamedTuple

import numpy as np
import torch

from fairlane.engine.backends.base import MoEParams
from fairlane.engine.backends.cpu.compiler import Floats, Ints, kernel, native
from fairlane.engine.backends.cpu.embedding import gather
from fairlane.engine.backends.cpu.gemm import GROUP_SIZE, Product, multiply
from fairlane.engine.backends.cpu.gemm_panels import GROUP_ROWS
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import as_ints, copy


class _Routing(NamedTuple):
    span: Ints
    experts: int
    per_token: int
    renormalize: int
    has_scales: int
    expert_scales: Floats
    expert_groups: int  # 0 for softmax routing
    top_groups: int
    bias: Floats
    logits: Floats
    logit_stride: int
    chosen: Ints  # [token][nth]: an expert
    expert_weights: Floats  # [token][nth]
    sorted_rows: Ints  # [token][nth]: the pair's row once sorted
    sources: Ints  # [sorted row]: its token
    expert_rows: Ints  # [expert + 1]: its first sorted row
    first_local_expert: int
    local_experts: int
    groups: Ints  # of the local experts' rows, for the GEMM


@native
def _take_best(scores: Any, count: int) -> int:
    best = 0
    for index in range(1, count):
        if scores[index] > scores[best]:
            best = index
    scores[best] = -np.inf
    return best


@native
def _keep_top_groups(a: Any, scores: Any) -> None:
    size, totals = a.experts // a.expert_groups, scores + a.experts
    for group in range(a.expert_groups):
        first = second = -np.inf
        for expert in range(group * size, (group + 1) * size):
            first, second = max(first, scores[expert]), max(second, min(first, scores[expert]))
        totals[group] = first + second
    for _ in range(a.top_groups):
        _take_best(totals, a.expert_groups)
    for expert in range(a.experts):
        if totals[expert // size] > -np.inf:
            scores[expert] = -1e30


@native
def _weight(a: Any, logit: Any, peak: Any) -> Any:
    return np.float32(1 / (1 + np.exp(-logit)) if a.expert_groups else np.exp(logit - peak))


@kernel(_Routing)
def _route(a: Any, token: int, scratch: Any) -> None:
    """One token's top-k experts and their weights. Scalar code, and small beside the GEMMs."""
    logits, chosen, expert_weights = (
        a.logits + token * a.logit_stride,
        a.chosen + token * a.per_token,
        a.expert_weights + token * a.per_token,
    )
    for expert in range(a.experts):
        score = _weight(a, logits[expert], 0) + a.bias[expert] if a.expert_groups else logits[expert]
        # Even a row of NaN must choose distinct experts, or it would corrupt the sorting of the other rows.
        scratch[expert] = score if score > -1e30 else -1e30
    if a.top_groups < a.expert_groups:
        _keep_top_groups(a, scratch)
    for nth in range(a.per_token):
        chosen[nth] = _take_best(scratch, a.experts)
    peak, total = logits[chosen[0]], np.float32(1e-20)
    if a.renormalize:
        for nth in range(a.per_token):
            total += _weight(a, logits[chosen[nth]], peak)
    elif a.expert_groups:
        total = np.float32(1)
    else:
        for expert in range(a.experts):
            total += _weight(a, logits[expert], peak)
    for nth in range(a.per_token):
        expert_weights[nth] = _weight(a, logits[chosen[nth]], peak) / total
        if a.has_scales:
            expert_weights[nth] *= a.expert_scales[chosen[nth]]


@kernel(_Routing)
def _sort_pairs(a: Any, task: int, scratch: Any) -> None:
    """A counting sort of all pairs by expert. An expert that none chose is in no group. Serial, and small."""
    pairs, cursors = a.span[1] * a.per_token, as_ints(scratch)
    for expert in range(a.experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[a.chosen[pair]] += 1
    for expert in range(a.experts):
        a.expert_rows[expert + 1] = a.expert_rows[expert] + cursors[expert]
    copy(a.expert_rows, cursors, a.experts)
    for pair in range(pairs):
        row = cursors[a.chosen[pair]]
        cursors[a.chosen[pair]] += 1
        a.sorted_rows[pair], a.sources[row] = row, pair // a.per_token
    a.groups[0] = 0
    for expert in range(a.local_experts):
        first, end = a.expert_rows[a.first_local_expert + expert], a.expert_rows[a.first_local_expert + expert + 1]
        for row in range(first, end, GROUP_ROWS):
            entry = a.groups + (1 + a.groups[0] * GROUP_SIZE)
            entry[0], entry[1], entry[2] = expert, row, min(GROUP_ROWS, end - row)
            a.groups[0] += 1


class _Combine(NamedTuple):
    expert_outputs: Floats
    local_rows: Ints  # [0] is the first sorted row of a local expert, and [local_experts] the end of the last
    local_experts: int
    sorted_rows: Ints
    expert_weights: Floats
    per_token: int
    out: Floats
    width: int
    stride: int


@kernel(_Combine)
def _combine(a: Any, token: int, scratch: Any) -> None:
    """Sums one token's expert outputs in top-k order, which no batch changes. Bound by cache bandwidth."""
    out = a.out + token * a.stride
    for i in range(a.width):
        out[i] = 0
    for pair in range(token * a.per_token, (token + 1) * a.per_token):
        if a.local_rows[0] <= a.sorted_rows[pair] < a.local_rows[a.local_experts]:
            expert_output, expert_weight = a.expert_outputs + a.sorted_rows[pair] * a.stride, a.expert_weights[pair]
            for i in range(a.width):
                out[i] += expert_output[i] * expert_weight


def moe(program: Program, x: Activations, router_logits: Activations, experts: MoEParams[Packed]) -> Activations:
    count, per_token, capacity = router_logits.width, experts.per_token, len(x.data)
    chosen, sorted_rows, sources = torch.empty(3, capacity * per_token, dtype=torch.int32)
    grouped = experts.grouped
    routing = _Routing(
        span=program.span(x.extent),
        experts=count,
        per_token=per_token,
        renormalize=experts.renormalize,
        has_scales=experts.expert_scales is not None,
        expert_scales=experts.expert_scales,
        expert_groups=grouped.groups if grouped else 0,
        top_groups=grouped.top_groups if grouped else 0,
        bias=grouped and grouped.bias,
        logits=router_logits.data,
        logit_stride=router_logits.stride,
        chosen=chosen,
        expert_weights=torch.empty(capacity * per_token, dtype=torch.float32),
        sorted_rows=sorted_rows,
        sources=sources,
        expert_rows=torch.zeros(count + 1, dtype=torch.int32),
        first_local_expert=experts.local_experts.start,
        local_experts=len(experts.local_experts),
        groups=torch.zeros(1 + (count + capacity * per_token // GROUP_ROWS) * GROUP_SIZE, dtype=torch.int32),
    )
    program.launch(_route, routing, x.extent, scratch_floats=2 * count)
    program.launch(_sort_pairs, routing, x.extent, rows_per_task=capacity, scratch_floats=count)
    pairs, local_rows = (
        gather(program, x, sources, x.extent, per_token),
        routing.expert_rows[experts.local_experts.start :],
    )
    hidden, expert_outputs = (program.buffer(m.outputs, x.extent, per_token) for m in (experts.gate_up, experts.down))
    multiply(program, Product(pairs, experts.gate_up, hidden), routing.groups)
    multiply(program, Product(hidden, experts.down, expert_outputs), routing.groups)
    out = program.buffer(x.width, x.extent)
    combining = _Combine(
        expert_outputs.data,
        local_rows,
        len(experts.local_experts),
        sorted_rows,
        routing.expert_weights,
        per_token,
        out.data,
        out.width,
        out.stride,
    )
    program.launch(_combine, combining, x.extent)
    return out
