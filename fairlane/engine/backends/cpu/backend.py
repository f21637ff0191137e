"""The CPU backend's operations. Each one records stages in the program being captured.

Threads wait for each other after every stage, so a GEMM absorbs the norm before it and the residual add after it, and
attention absorbs RoPE. The results are the same to the bit.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from fairlane.engine.backends.base import (
    AttentionParams,
    DeltaRuleParams,
    GroupedProjection,
    MoEParams,
    NormParams,
    Projection,
    WeightFormat,
)
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu import attention as paged
from fairlane.engine.backends.cpu import candidates, delta_rule, elementwise, embedding, moe, rope, sampler
from fairlane.engine.backends.cpu.attention_tasks import AttentionTasks, group_tokens
from fairlane.engine.backends.cpu.encodings import PANEL, choose_encoding
from fairlane.engine.backends.cpu.gemm import Product, multiply
from fairlane.engine.backends.cpu.grouped_packing import pack_grouped
from fairlane.engine.backends.cpu.lora_expand import Expansion
from fairlane.engine.backends.cpu.lora_shrink import shrink
from fairlane.engine.backends.cpu.lora_slots import CpuSlots
from fairlane.engine.backends.cpu.norm import Addition, Norm, add_norm
from fairlane.engine.backends.cpu.packing import Packed, pack
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS
from fairlane.engine.backends.cpu.program import Activations, Extent, Program
from fairlane.engine.backends.cpu.storage import KV_FORMATS, WEIGHT_FORMATS, Slabs, allocate
from fairlane.engine.backends.cpu.thread_pool import ThreadPool
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.lora import Site
from fairlane.engine.backends.sampling_buffers import SamplingBuffers
from fairlane.engine.backends.scoring_buffers import ScoringBuffers
from fairlane.errors import StartupError


class CpuBackend:
    """Activations are float32. A GEMM first rounds them to `activations`, if its weights are no more precise."""

    name = "cpu"
    activation_dtype = torch.float32
    weight_dtypes = WEIGHT_FORMATS
    head_costs = HeadCosts(candidate=1.5 * PANEL, free_rows=PANEL / 2, sampler=0.03)

    _program: Program

    def __init__(self, threads: int, activations: torch.dtype = torch.float32) -> None:
        self._pool = ThreadPool(threads)
        self._activations = activations
        self._slabs = Slabs()

    def pack(
        self,
        experts: Iterable[tuple[Projection, ...]],
        weight_format: WeightFormat,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
    ) -> Packed:
        encoding = choose_encoding(weight_format.dtype, self._activations)
        return replace(pack(experts, count, weight_format, encoding, self._slabs.allocate), gate=gate)

    def pack_grouped(self, experts: Iterable[GroupedProjection], *, count: int = 1, gate: Gate | None = None) -> Packed:
        packed = pack_grouped(experts, count, self._activations, self._slabs.allocate, gated=gate is not None)
        return replace(packed, gate=gate or SILU)

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous()

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if dtype not in KV_FORMATS:
            raise StartupError(
                "this processor cannot convert float16 or fp8; pass --kv-cache-dtype bfloat16 or float32"
            )
        return allocate(shape, dtype)

    def allocate_adapters(self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype) -> CpuSlots:
        may_round = HAS_INT16_PAIRS and torch.float32 not in (dtype, self._activations)
        return CpuSlots(sites, count, max_rank, is_compressed=may_round)

    def capture(self, batch: BatchLayout, function: Callable[[], Activations]) -> Program:
        program = self._program = Program(batch, self._pool)
        self._attention_tasks: dict[tuple[int, ...], AttentionTasks] = {}
        program.seal(function())
        del self._program
        return program

    def read(self, x: Activations) -> torch.Tensor:
        return x.read()

    def embed(self, batch: BatchLayout, table: Packed, scale: float) -> Activations:
        return embedding.embed(self._program, batch, table, scale)

    def allocate_residual(self, batch: BatchLayout, width: int, *, outputs: bool) -> Activations:
        return self._program.buffer(width, Extent.OUTPUTS if outputs else Extent.TOKENS)

    def store_rows(self, x: Activations, out: torch.Tensor) -> None:
        elementwise.store_rows(self._program, x, out)

    def load_rows(self, batch: BatchLayout, source: torch.Tensor, rows: torch.Tensor) -> Activations:
        return embedding.load_rows(self._program, source, rows)

    def communicate(self, x: Activations, collective: Callable[[torch.Tensor], None]) -> None:
        self._program.pause(x, collective)

    def add_norm(
        self,
        residual: Activations,
        update: Activations | None,
        update_scale: float,
        norm: NormParams | None,
        sum_scale: float = 1.0,
    ) -> Activations:
        program, latest = self._program, self._program.latest_operation
        addition = Addition(residual, update, update_scale, sum_scale) if update else None
        if isinstance(latest, Product) and latest.out is update and latest.source is not residual:
            program.withdraw()
            multiply(program, latest._replace(addition=addition))
            addition = None
        out = program.buffer(residual.width, residual.extent)
        add_norm(program, addition, Norm(residual, norm, out))
        return out

    def linear(self, x: Activations, matrix: Packed) -> Activations:
        multiply(self._program, product := self._product(x, matrix))
        return product.out

    def adapted_linear(
        self, batch: BatchLayout, x: Activations, matrix: Packed, site: Site, slots: CpuSlots
    ) -> Activations:
        assert site.of_outputs == (x.extent == Extent.OUTPUTS)
        product = self._product(x, matrix)
        segments = batch.segments_of(site)
        products = shrink(self._program, product.source, product.norm, site, slots, segments)
        multiply(self._program, product._replace(expansion=Expansion(products, site, slots, segments)))
        return product.out

    def _product(self, x: Activations, matrix: Packed) -> Product:
        program, latest = self._program, self._program.latest_operation
        product = Product(x, matrix, program.buffer(matrix.outputs, x.extent))
        if isinstance(latest, Norm) and latest.out is x and latest.params:
            program.withdraw()
            product = product._replace(norm=latest)
        return product

    def linear_by_head(self, x: Activations, matrix: Packed) -> Activations:
        out = self._program.buffer(matrix.experts * matrix.outputs, x.extent)
        multiply(self._program, Product(x, matrix, out), heads=matrix.experts)
        return out

    def gate(self, x: Activations, gates: Activations, kind: Gate) -> Activations:
        return elementwise.gate(self._program, x, gates, kind)

    def join(self, parts: Sequence[tuple[Activations, range]]) -> Activations:
        return elementwise.join(self._program, parts)

    def save(self, x: Activations, out: torch.Tensor) -> None:
        elementwise.save(self._program, x, out)

    def soft_cap(self, logits: Activations, cap: float) -> Activations:
        return elementwise.soft_cap(self._program, logits, cap)

    def rope_and_cache(self, batch: BatchLayout, qkv: Activations, attention: AttentionParams) -> Activations:
        queries = self._program.buffer(attention.heads * attention.layout.head_dim, Extent.TOKENS)
        rope.rope_and_cache(self._program, batch, rope.Rope(qkv, attention, queries))
        return queries

    def attend(self, batch: BatchLayout, queries: Activations, attention: AttentionParams) -> Activations:
        program, latest = self._program, self._program.latest_operation
        if not (isinstance(latest, rope.Rope) and latest.queries is queries and latest.layer is attention):
            return paged.attend(program, batch, queries, attention, self._tasks_of(batch, attention))
        program.withdraw()
        tasks = self._tasks_of(batch, attention)
        rope.rope_and_cache(program, batch, latest, tasks.split_tokens)  # with none, there is nothing to wait for
        return paged.attend(program, batch, queries, attention, tasks, latest.qkv)

    def _tasks_of(self, batch: BatchLayout, attention: AttentionParams) -> AttentionTasks:
        kind = attention.cache_group, attention.heads, attention.layout.kv_heads
        if kind not in self._attention_tasks:
            self._attention_tasks[kind] = group_tokens(self._program, batch, attention, self._pool.size)
        return self._attention_tasks[kind]

    def delta_rule(self, batch: BatchLayout, x: Activations, layer: DeltaRuleParams) -> Activations:
        return delta_rule.delta_rule(self._program, batch, x, layer)

    def moe(self, x: Activations, router_logits: Activations, experts: MoEParams[Packed]) -> Activations:
        return moe.moe(self._program, x, router_logits, experts)

    def select_outputs(self, batch: BatchLayout, x: Activations) -> Activations:
        return embedding.gather(self._program, x, batch.output_indices, Extent.OUTPUTS)

    def select_full(self, batch: BatchLayout, x: Activations) -> Activations:
        return embedding.gather(self._program, x, batch.full_outputs, Extent.FULL_OUTPUTS)

    def select_sampled(self, batch: BatchLayout, x: Activations) -> Activations:
        return embedding.gather(self._program, x, batch.sampled_outputs, Extent.SAMPLED_OUTPUTS)

    def candidate_logits(self, x: Activations, head: Packed, buffers: SamplingBuffers) -> Activations:
        return candidates.candidate_logits(self._program, x, head, buffers)

    def sample(self, logits: Activations, candidate_logits: Activations, buffers: SamplingBuffers) -> None:
        sampler.sample(self._program, logits, candidate_logits, buffers)

    def score(self, batch: BatchLayout, logits: Activations, buffers: ScoringBuffers) -> None:
        sampler.score(self._program, logits, batch.full_outputs, buffers)
