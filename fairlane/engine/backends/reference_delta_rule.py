"""The reference backend's linear attention: the gated delta rule, a token at a time."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends.base import DeltaRuleParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.step_plan import NO_STATE, StateSlots


def delta_rule(batch: BatchLayout, x: Tensor, layer: DeltaRuleParams) -> Tensor:
    outputs = [torch.empty(0, layer.spec.value_heads * layer.spec.value_dim)]
    for chunk, (first, end) in enumerate(pairwise(batch.chunk_starts[: batch.chunk_count + 1].tolist())):
        slots = StateSlots(*batch.states[chunk].tolist())
        outputs.append(_run_chunk(x[first:end], int(batch.context_lens[first]) - 1, slots, layer))
    return torch.cat(outputs)


def _run_chunk(x: Tensor, start: int, slots: StateSlots, layer: DeltaRuleParams) -> Tensor:
    stored = torch.zeros(layer.matrices.shape[1:]) if slots.source == NO_STATE else layer.matrices[slots.source].clone()
    matrix, begin, kept_tokens = stored[:, :-1], int(stored[0, -1, 0]), layer.inputs.shape[1]
    positions = torch.arange(begin + 1 - layer.spec.conv_taps, start + len(x))
    kept = layer.inputs[slots.source, positions[: -len(x)] % kept_tokens]
    inputs = torch.cat([kept, x]).where(positions[:, None] >= 0, 0)
    outputs = []
    for position, (query, key, value, strength, decay) in enumerate(zip(*_terms(inputs, layer), strict=True), begin):
        if position == max(begin, slots.position):
            layer.matrices[slots.target, :, :-1], layer.matrices[slots.target, :, -1] = matrix, position
        matrix = matrix * decay[:, None, None]
        change = (value - torch.einsum("hk,hkv->hv", key, matrix)) * strength[:, None]
        matrix = matrix + torch.einsum("hk,hv->hkv", key, change)
        outputs.append(torch.einsum("hk,hkv->hv", query, matrix).flatten())
    layer.inputs[slots.target, positions[-kept_tokens:] % kept_tokens] = inputs[-kept_tokens:]
    return torch.stack(outputs[-len(x) :])


def _terms(inputs: Tensor, layer: DeltaRuleParams) -> tuple[Tensor, ...]:
    """For each token that has all its taps, and each value head: the query, key, value, strength and decay."""
    spec = layer.spec
    mixed = functional.silu((inputs[:, : spec.channels].unfold(0, spec.conv_taps, 1) * layer.conv.T).sum(-1))
    pairs, values = mixed.tensor_split([2 * spec.key_heads * spec.key_dim], 1)
    pairs = torch.unflatten(pairs, 1, (2, -1, spec.key_dim)).repeat_interleave(spec.value_heads // spec.key_heads, 2)
    queries, keys = (pairs * torch.rsqrt(pairs.square().sum(-1, keepdim=True) + 1e-6)).unbind(1)
    strengths, raw = inputs[spec.conv_taps - 1 :, spec.channels :].chunk(2, 1)
    decays = torch.exp(-layer.decay_rates * functional.softplus(raw + layer.decay_biases))
    values = torch.unflatten(values, 1, (-1, spec.value_dim))
    return queries * spec.key_dim**-0.5, keys, values, strengths.sigmoid(), decays
