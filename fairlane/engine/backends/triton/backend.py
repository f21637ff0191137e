"""The Triton backend's operations.

Some are torch's by design: plain and per-head GEMMs with unquantized weights (cuBLAS), and selecting rows or columns.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.backends import fp8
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
from fairlane.engine.backends.sampling_buffers import SamplingBuffers
from fairlane.engine.backends.scoring_buffers import ScoringBuffers
from fairlane.engine.backends.triton.kernels import attention as paged
from fairlane.engine.backends.triton.kernels import gemm, norm_activation, pages, sampler
from fairlane.engine.backends.triton.kernels import moe as routing
from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.backends.triton.kernels.delta_rule import Recurrence, delta_rule
from fairlane.engine.backends.triton.kernels.grouped_gemm import (
    GroupedWeights,
    compact_scales,
    grouped_gemm,
    pack_units,
)
from fairlane.engine.backends.triton.kernels.norm_activation import Quantized
from fairlane.engine.backends.triton.kernels.shared_prefix import Prefixes
from fairlane.engine.backends.triton.lora_slots import TritonSlots


@dataclass(frozen=True)
class Matrix:
    weights: gemm.Weights | GroupedWeights
    gate: Gate | None = None  # with one, its outputs are the gates, then the ups
    float32_output: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weights if isinstance(tensor, Tensor))

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.weights, gemm.Weights) and self.weights.scales is not None

    @property
    def numbers(self) -> Tensor:
        """Of a matrix that is not grouped."""
        assert isinstance(self.weights, gemm.Weights)
        return self.weights.numbers


class TritonBackend:
    """Activations are `dtype`, or FP8 inside a GEMM with FP8 weights. The residual and sums are float32."""

    name = "triton"
    head_costs = HeadCosts(candidate=2, sampler=0.002)  # a CUDA graph multiplies every row or none

    def __init__(self, dtype: torch.dtype, where: torch.device, chip: Chip) -> None:
        self.weight_dtypes = dtype, fp8.CODES
        self.activation_dtype = dtype
        self._where = where
        self._chip = chip
        self._has_fp8_weights = False
        # The latest norm's or gate's result, with the codes that its kernel also wrote for the next GEMM.
        self._quantized: tuple[Tensor, Quantized] | None = None

    def pack(
        self,
        experts: Iterable[tuple[Projection, ...]],
        weight_format: WeightFormat,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
    ) -> Matrix:
        """Each expert is quantized on the device before the next is read, which bounds the memory taken."""
        self._has_fp8_weights |= weight_format.dtype == fp8.CODES
        stored, gated = [], False
        for parts in experts:
            weight = torch.cat([part.weight.to(self._where, self.activation_dtype) for part in parts])
            biases = [part.bias.to(self._where, self.activation_dtype) for part in parts if part.bias is not None]
            stored.append((*weight_format.quantize(weight), torch.cat(biases) if biases else None))
            gated = len(parts) == 2
        return Matrix(gemm.Weights._make(_stack(stored)), gate if gated else None, float32_output)

    def pack_grouped(self, experts: Iterable[GroupedProjection], *, count: int = 1, gate: Gate | None = None) -> Matrix:
        stored, all_scales, is_sorted = [], [], True
        for weight, bias in experts:
            units = weight.in_units()
            tensors = (
                pack_units(units.codes.to(self._where), units.code.bits),
                None if units.zeros is None else units.zeros.T,
                units.sources,
                units.input_scales,
                None if bias is None else bias.to(self.activation_dtype),
            )
            stored.append([None if each is None else self.to_device(each) for each in tensors])
            all_scales.append(units.scales.T)
            is_sorted &= units.is_sorted
        (codes, *rest), (scales, scale_outputs) = _stack(stored), compact_scales(torch.stack(all_scales))
        code = units.code
        weights = GroupedWeights._make([codes, self.to_device(scales), *rest, code.bits, not code.zero, scale_outputs])
        return Matrix(weights._replace(sources=None) if is_sorted else weights, gate)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._where).contiguous()

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._where)

    def allocate_adapters(self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype) -> TritonSlots:
        return TritonSlots(sites, count, max_rank, self.activation_dtype, self._where)

    def capture(self, batch: BatchLayout, function: Callable[[], Tensor]) -> Eager:
        return Eager(function)

    def read(self, x: Tensor) -> Tensor:
        return x.to("cpu", torch.float32, copy=True)

    def embed(self, batch: BatchLayout, table: Matrix, scale: float) -> Tensor:
        return norm_activation.embed(batch.tokens[: batch.token_count], table.numbers[0], scale)

    def allocate_residual(self, batch: BatchLayout, width: int, *, outputs: bool) -> Tensor:
        return torch.zeros(batch.output_count if outputs else batch.token_count, width, device=self._where)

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
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0)
        runs = residual if weight is None else residual.view(-1, len(weight))
        codes = Quantized.like(runs) if self._has_fp8_weights and runs.shape == residual.shape else None
        out = norm_activation.add_norm(
            runs, update, (update_scale, sum_scale), weight, eps, self.activation_dtype, codes
        )
        out = out.view(residual.shape)
        self._quantized = codes and (out, codes)
        return out

    def linear(self, x: Tensor, matrix: Matrix, groups: gemm.Groups | None = None) -> Tensor:
        return self._gated(self._multiply(x, matrix, groups), matrix)

    def adapted_linear(self, batch: BatchLayout, x: Tensor, matrix: Matrix, site: Site, slots: TritonSlots) -> Tensor:
        y = self._multiply(x, matrix, None)
        if batch.has_adapters:
            slots.add_deltas(batch, y, x, site)
        return self._gated(y, matrix)

    def _multiply(self, x: Tensor, matrix: Matrix, groups: gemm.Groups | None) -> Tensor:
        weights = matrix.weights
        if isinstance(weights, GroupedWeights):
            return grouped_gemm(x, weights, self._chip, groups)
        if matrix.float32_output or groups or matrix.is_fp8:
            left = self._take_codes(x) if matrix.is_fp8 else x
            return gemm.gemm(left, weights, torch.float32 if matrix.float32_output else x.dtype, self._chip, groups)
        return functional.linear(x, weights.numbers[0], None if weights.bias is None else weights.bias[0])

    def _gated(self, y: Tensor, matrix: Matrix) -> Tensor:
        if not matrix.gate:
            return y
        gates, ups = y.chunk(2, 1)
        codes = Quantized.like(ups) if matrix.is_fp8 else None
        out = norm_activation.gate(ups, gates, matrix.gate, codes)
        self._quantized = codes and (out, codes)
        return out

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        weights = matrix.numbers
        heads = torch.unflatten(x, 1, (len(weights), -1)).transpose(0, 1)
        return torch.bmm(heads, weights.transpose(1, 2)).transpose(0, 1).contiguous().flatten(1)

    def gate(self, x: Tensor, gates: Tensor, kind: Gate) -> Tensor:
        return norm_activation.gate(x, gates, kind)

    def join(self, parts: Sequence[tuple[Tensor, range]]) -> Tensor:
        return torch.cat([x[:, columns.start : columns.stop] for x, columns in parts], 1)

    def save(self, x: Tensor, out: Tensor) -> None:
        out[: len(x)].copy_(x)

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        return norm_activation.soft_cap(logits, cap)

    def _take_codes(self, x: Tensor) -> Quantized:
        (source, codes), self._quantized = self._quantized or (None, None), None
        return codes if codes and source is x else norm_activation.quantize(x)

    def rope_and_cache(self, batch: BatchLayout, qkv: Tensor, attention: AttentionParams) -> Tensor:
        queries, norms = attention.query_norm, pages.HeadNorms()
        if queries:
            keys = attention.key_norm or queries  # without one, there are no keys
            norms = pages.HeadNorms(queries.weight, keys.weight, queries.eps, attention.norms_values)
        rotary, slots = pages.Rotary(attention.cos_sin_cache, *attention.rotation), batch.slots[attention.cache_group]
        return pages.rope_and_cache(
            qkv, attention.heads, _pages(batch, attention), slots, batch.positions, rotary, norms
        )

    def attend(self, batch: BatchLayout, queries: Tensor, attention: AttentionParams) -> Tensor:
        starts = batch.chunk_starts[: batch.chunk_count + 1]
        groups = batch.prefix_groups[: batch.prefix_group_count]
        prefixes = Prefixes(groups, batch.prefix_lens) if len(groups) else None
        tree_masks = batch.tree_masks if batch.has_trees else None
        chunks = paged.Chunks(starts, batch.token_rows, batch.context_lens, batch.longest_chunk, prefixes, tree_masks)
        out = paged.attend(
            queries, _pages(batch, attention), chunks, attention.scale, attention.window, self._chip, attention.sinks
        )
        return out.to(self.activation_dtype)

    def delta_rule(self, batch: BatchLayout, x: Tensor, layer: DeltaRuleParams) -> Tensor:
        recurrence = Recurrence(layer.matrices, layer.inputs, layer.conv, layer.decay_rates, layer.decay_biases)
        return delta_rule(x, batch.chunk_starts[: batch.chunk_count + 1], batch.context_lens, batch.states, recurrence)

    def moe(self, x: Tensor, router_logits: Tensor, experts: MoEParams[Matrix]) -> Tensor:
        groups, expert_weights = routing.route(
            router_logits,
            experts.local_experts,
            experts.per_token,
            renormalize=experts.renormalize,
            expert_scales=experts.expert_scales,
            grouped=experts.grouped,
        )
        return routing.combine(
            self.linear(self.linear(x, experts.gate_up, groups), experts.down, groups), expert_weights
        )

    def select_outputs(self, batch: BatchLayout, x: Tensor) -> Tensor:
        return x.index_select(0, batch.output_indices[: batch.output_count])

    def select_full(self, batch: BatchLayout, x: Tensor) -> Tensor:
        return x.index_select(0, batch.full_outputs[: batch.full_count])

    def select_sampled(self, batch: BatchLayout, x: Tensor) -> Tensor:
        return x.index_select(0, batch.sampled_outputs[: batch.sampled_count])

    def candidate_logits(self, x: Tensor, head: Matrix, buffers: SamplingBuffers) -> Tensor:
        return gemm.candidate_logits(x, head.numbers, buffers.candidate_counts, buffers.candidates)

    def sample(self, logits: Tensor, candidate_logits: Tensor, buffers: SamplingBuffers) -> None:
        sampler.sample(logits, candidate_logits, buffers)

    def score(self, batch: BatchLayout, logits: Tensor, buffers: ScoringBuffers) -> None:
        sampler.score(logits, batch.full_outputs, buffers.columns, buffers.tokens, buffers.logprobs, buffers.ranks)


def _stack(experts: Iterable[Sequence[Any]]) -> list[Tensor | None]:
    return [None if each[0] is None else torch.stack(each) for each in zip(*experts, strict=True)]


def _pages(batch: BatchLayout, attention: AttentionParams) -> pages.Pages:
    layout, tables = attention.layout, batch.page_tables[attention.cache_group]
    return pages.Pages(attention.pages, tables, layout.page_tokens, layout.head_dim, layout.latent_dim)
