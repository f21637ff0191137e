"""The plain torch backend: slow, short, and the oracle that the others are tested against."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends import fp8
from fairlane.engine.backends import sampling_buffers as sampling
from fairlane.engine.backends.base import (
    AttentionParams,
    DeltaRuleParams,
    Eager,
    GroupedProjection,
    MoEParams,
    NormParams,
    Projection,
    WeightFormat,
)
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.lora import Site
from fairlane.engine.backends.reference_delta_rule import delta_rule
from fairlane.engine.backends.reference_lora import ReferenceSlots
from fairlane.engine.backends.scoring_buffers import NO_RANK, ScoringBuffers


@dataclass(frozen=True)
class Matrix:
    experts: list[list[Projection]]  # each a [projection] or a [gate, up]
    fp8_inputs: bool
    gate: Gate

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for parts in self.experts for part in parts for tensor in part if tensor is not None)

    def apply(self, x: Tensor, expert: int = 0, deltas: Tensor | None = None) -> Tensor:
        x = fp8.dequantize(*fp8.quantize(x)) if self.fp8_inputs else x
        parts = [functional.linear(x, *part) for part in self.experts[expert]]
        if deltas is not None:
            parts = list(map(torch.add, parts, deltas.chunk(len(parts), 1)))
        *gates, y = parts
        return _gate(y, gates[0], self.gate) if gates else y


class ReferenceBackend:
    """Weights are rounded by their format, then kept and multiplied as float32."""

    name = "reference"
    activation_dtype = torch.float32
    head_costs = HeadCosts()  # it prunes whatever it can
    weight_dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.int8, fp8.CODES)

    def pack(
        self,
        experts: Iterable[tuple[Projection, ...]],
        weight_format: WeightFormat,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
    ) -> Matrix:
        rounded = [[_rounded(part, weight_format) for part in parts] for parts in experts]
        return Matrix(rounded, fp8_inputs=weight_format.dtype == fp8.CODES, gate=gate)

    def pack_grouped(self, experts: Iterable[GroupedProjection], *, count: int = 1, gate: Gate | None = None) -> Matrix:
        dense = []
        for weight, bias in experts:
            weights = weight.dequantize().chunk(2 if gate else 1)
            biases = [None] * len(weights) if bias is None else bias.float().chunk(len(weights))
            dense.append(list(map(Projection, weights, biases)))
        return Matrix(dense, fp8_inputs=False, gate=gate or SILU)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    def allocate_adapters(self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype) -> ReferenceSlots:
        return ReferenceSlots()

    def capture(self, batch: BatchLayout, function: Callable[[], Tensor]) -> Eager:
        return Eager(function)

    def read(self, x: Tensor) -> Tensor:
        return x.clone()

    def embed(self, batch: BatchLayout, table: Matrix, scale: float) -> Tensor:
        return table.experts[0][0].weight[batch.tokens[: batch.token_count]] * scale

    def allocate_residual(self, batch: BatchLayout, width: int, *, outputs: bool) -> Tensor:
        return torch.zeros(batch.output_count if outputs else batch.token_count, width)

    def store_rows(self, x: Tensor, out: Tensor) -> None:
        out[: len(x)].copy_(x)

    def load_rows(self, batch: BatchLayout, source: Tensor, rows: Tensor) -> Tensor:
        return source.index_select(0, rows[: batch.token_count])

    def communicate(self, x: Tensor, collective: Callable[[Tensor], None]) -> None:
        collective(x)

    def add_norm(
        self,
        residual: Tensor,
        update: Tensor | None,
        update_scale: float,
        norm: NormParams | None,
        sum_scale: float = 1.0,
    ) -> Tensor:
        if update is not None:
            residual += update * update_scale
            residual *= sum_scale
        return _rms_norm(residual.clone(), norm)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return matrix.apply(x)

    def adapted_linear(
        self, batch: BatchLayout, x: Tensor, matrix: Matrix, site: Site, slots: ReferenceSlots
    ) -> Tensor:
        return matrix.apply(x, deltas=slots.deltas(x, site, batch.segments_of(site)) if batch.has_adapters else None)

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        return torch.cat([matrix.apply(own, head) for head, own in enumerate(x.chunk(len(matrix.experts), 1))], 1)

    def gate(self, x: Tensor, gates: Tensor, kind: Gate) -> Tensor:
        return _gate(x, gates, kind)

    def join(self, parts: Sequence[tuple[Tensor, range]]) -> Tensor:
        return torch.cat([x[:, columns.start : columns.stop] for x, columns in parts], 1)

    def save(self, x: Tensor, out: Tensor) -> None:
        out[: len(x)].copy_(x)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return (logits / cap).tanh() * cap

    def rope_and_cache(self, batch: BatchLayout, qkv: Tensor, attention: AttentionParams) -> Tensor:
        layout, positions = attention.layout, batch.positions[: len(qkv)]
        heads = torch.unflatten(qkv, 1, (-1, layout.head_dim))
        if attention.writes_cache:
            keys, *values = heads[:, attention.heads :].chunk(layout.parts, 1)
            keys = _rotate(_rms_norm(keys, attention.key_norm), positions, attention)
            if attention.norms_values and attention.key_norm:
                values = [_rms_norm(values[0], NormParams(torch.ones(layout.head_dim), attention.key_norm.eps))]
            slots = batch.slots[attention.cache_group, : len(qkv)]
            layout.write(attention.pages, slots // layout.page_tokens, slots % layout.page_tokens, keys, *values)
        return _rotate(_rms_norm(heads[:, : attention.heads], attention.query_norm), positions, attention).flatten(1)

    def attend(self, batch: BatchLayout, queries: Tensor, attention: AttentionParams) -> Tensor:
        layout = attention.layout
        out = torch.empty(len(queries), attention.heads * layout.value_dim)
        token_rows = batch.token_rows[: len(queries)]
        for row in torch.unique(token_rows):
            tokens = (token_rows == row).nonzero()[:, 0]
            ends = batch.context_lens[tokens, None]
            window = attention.window or int(ends.max())
            tree_masks = batch.tree_masks[tokens, None]
            seen_keys = ends - (tree_masks >> torch.arange(32) & 1).sum(1, keepdim=True)
            context = torch.arange(max(0, int(seen_keys.min()) - window), int(ends.max()))
            pages = batch.page_tables[attention.cache_group, row, context // layout.page_tokens]
            keys, values = layout.read(attention.pages, pages, context % layout.page_tokens)
            grouped = torch.unflatten(queries[tokens], 1, (layout.kv_heads, -1, layout.head_dim))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * attention.scale
            masked = (context >= ends) | (tree_masks >> (ends - 1 - context).clamp(0, 31) & 1).bool()
            masked |= (~masked).flip(1).cumsum(1).flip(1) > window
            scores = scores.masked_fill(masked, -torch.inf)
            if attention.sinks is not None:
                sinks = attention.sinks.view(layout.kv_heads, -1, 1, 1).expand(-1, -1, len(tokens), 1)
                scores = torch.cat([scores, sinks], -1)
            probs = scores.softmax(-1)[..., : len(context)]
            out[tokens] = torch.einsum("hgqk,khd->qhgd", probs, values).flatten(1)
        return out

    def delta_rule(self, batch: BatchLayout, x: Tensor, layer: DeltaRuleParams) -> Tensor:
        return delta_rule(batch, x, layer)

    def moe(self, x: Tensor, router_logits: Tensor, experts: MoEParams[Matrix]) -> Tensor:
        weights, chosen = _route(router_logits, experts)
        out = torch.zeros_like(x)
        for local, expert in enumerate(experts.local_experts):
            rows, picks = torch.where(chosen == expert)
            if len(rows):
                out[rows] += (
                    experts.down.apply(experts.gate_up.apply(x[rows], local), local) * weights[rows, picks, None]
                )
        return out

    def select_outputs(self, batch: BatchLayout, x: Tensor) -> Tensor:
        return x[batch.output_indices[: batch.output_count]]

    def select_full(self, batch: BatchLayout, x: Tensor) -> Tensor:
        return x[batch.full_outputs[: batch.full_count]]

    def select_sampled(self, batch: BatchLayout, x: Tensor) -> Tensor:
        return x[batch.sampled_outputs[: batch.sampled_count]]

    def candidate_logits(self, x: Tensor, head: Matrix, buffers: sampling.SamplingBuffers) -> Tensor:
        (weight, bias), out = head.experts[0][0], torch.zeros(len(x), sampling.MAX_CANDIDATES)
        for output, count in enumerate(buffers.candidate_counts[: len(x)].tolist()):
            tokens = buffers.candidates[output, :count]
            out[output, :count] = functional.linear(x[output], weight[tokens], None if bias is None else bias[tokens])
        return out

    def sample(self, logits: Tensor, candidate_logits: Tensor, buffers: sampling.SamplingBuffers) -> None:
        for output, pruned_logits in enumerate(candidate_logits):
            row = int(buffers.output_rows[output])
            settings = buffers.settings[row].tolist()
            raw, legal = _legal_logits(logits, pruned_logits, buffers, output)
            scores = raw
            if settings[sampling.ADJUSTED]:
                scores = _adjust(raw, buffers.bias[row], _seen(buffers, row, output), settings)
            scores = scores.masked_fill(~legal, -torch.inf)
            if not (raw.isfinite().all() and scores.max().isfinite()):
                buffers.tokens[output, 0] = sampling.NO_TOKEN
                continue
            buffers.tokens[output, 0] = _choose(scores, settings, float(buffers.uniforms[output]))
            if count := int(settings[sampling.LOGPROB_COUNT]):
                _write_logprobs(raw, buffers.tokens[output, :count], buffers.logprobs[output, :count])

    def score(self, batch: BatchLayout, logits: Tensor, buffers: ScoringBuffers) -> None:
        for output, raw in zip(batch.full_outputs.tolist(), logits, strict=False):
            count = int(buffers.columns[output])
            _write_logprobs(raw, buffers.tokens[output, :count], buffers.logprobs[output, :count])
            rank = (raw >= raw[buffers.tokens[output, 0]]).sum()
            buffers.ranks[output] = rank if raw.isfinite().all() else NO_RANK


def _write_logprobs(logits: Tensor, tokens: Tensor, logprobs: Tensor) -> None:
    tokens[1:] = logits.sort(descending=True, stable=True).indices[: len(tokens) - 1]
    logprobs[:] = logits.log_softmax(0)[tokens]


def _rounded(projection: Projection, weight_format: WeightFormat) -> Projection:
    weight, bias = projection
    return Projection(weight_format.dequantize(*weight_format.quantize(weight)), None if bias is None else bias.float())


def _rms_norm(x: Tensor, norm: NormParams | None) -> Tensor:
    if norm is None:
        return x
    runs = torch.unflatten(x, -1, (-1, len(norm.weight)))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps) * norm.weight).flatten(-2)


def _gate(up: Tensor, gate: Tensor, kind: Gate) -> Tensor:
    gate, up = gate.clamp(max=kind.limit), up.clamp(-kind.limit, kind.limit) + kind.up_offset
    return up * (gate if kind.is_linear_unit else 1) * torch.sigmoid(kind.slope * gate + kind.cubic * gate**3)


def _rotate(heads: Tensor, positions: Tensor, attention: AttentionParams) -> Tensor:
    (first, pairs, distance), out = attention.rotation, heads.clone()
    cos, sin = attention.cos_sin_cache[positions, None].unbind(2)
    lows, highs = slice(first, first + pairs), slice(first + distance, first + distance + pairs)
    out[..., lows] = heads[..., lows] * cos - heads[..., highs] * sin
    out[..., highs] = heads[..., highs] * cos + heads[..., lows] * sin
    return out


def _route(logits: Tensor, experts: MoEParams[Matrix]) -> tuple[Tensor, Tensor]:
    """Each token's weights, and its experts."""
    weights = scores = logits.softmax(-1)
    if grouped := experts.grouped:
        weights = logits.sigmoid()
        groups = torch.unflatten(weights + grouped.bias, 1, (grouped.groups, -1))
        worst = groups.topk(2).values.sum(-1).topk(grouped.groups - grouped.top_groups, largest=False).indices
        scores = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = scores.topk(experts.per_token).indices
    weights = weights.gather(1, chosen)
    if experts.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights if experts.expert_scales is None else weights * experts.expert_scales[chosen], chosen


def _legal_logits(
    logits: Tensor, pruned_logits: Tensor, buffers: sampling.SamplingBuffers, output: int
) -> tuple[Tensor, Tensor]:
    """An output's logits over the whole vocabulary, and which tokens it may sample."""
    tokens = torch.arange(buffers.vocab_size)
    if count := int(buffers.candidate_counts[output]):
        candidates = buffers.candidates[output, :count].long()
        return torch.zeros(buffers.vocab_size).index_copy(0, candidates, pruned_logits[:count]), torch.isin(
            tokens, candidates
        )
    bits = buffers.masks[output, tokens // 32] >> tokens % 32 & 1
    return logits[int(buffers.full_rows[output])], bits.bool() | (buffers.masked[output] == 0)


def _seen(buffers: sampling.SamplingBuffers, row: int, output: int) -> Tensor:
    if buffers.paths is None:
        return buffers.seen[row]
    path = buffers.paths[output]
    return buffers.seen[row] + 2 * path[1 : 1 + int(path[0])].bincount(minlength=buffers.vocab_size)


def _adjust(logits: Tensor, bias: Tensor, seen: Tensor, settings: list[float]) -> Tensor:
    scores, repetition, repeats = logits + bias, settings[sampling.REPETITION], seen // 2
    scores = torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    return scores - repeats * settings[sampling.FREQUENCY] - (repeats > 0) * settings[sampling.PRESENCE]


def _choose(scores: Tensor, settings: list[float], uniform: float) -> int:
    if not settings[sampling.TEMPERATURE]:
        return int(scores.argmax())
    weights = ((scores - scores.max()) / settings[sampling.TEMPERATURE]).exp().double()
    weights[weights < settings[sampling.MIN_P]] = 0
    if top_k := int(settings[sampling.TOP_K]):
        weights[weights < weights.topk(top_k).values[-1]] = 0
    if settings[sampling.TOP_P] < 1:
        ranked = weights.sort(descending=True).values
        weights[weights < ranked[torch.searchsorted(ranked.cumsum(0), settings[sampling.TOP_P] * ranked.sum())]] = 0
    weights[weights < settings[sampling.FINAL_MIN_P]] = 0
    cumulative = weights.cumsum(0)
    return int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))
