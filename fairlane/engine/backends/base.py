"""The operations that a backend provides, and the parameters that layers pass to them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.backends.grouped import GroupedWeight
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.backends.lora import Site, Slots
from fairlane.engine.backends.sampling_buffers import SamplingBuffers
from fairlane.engine.backends.scoring_buffers import ScoringBuffers
from fairlane.engine.kv_cache.spec import RecurrentSpec
from fairlane.engine.step_plan import Interrupt


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class GroupedProjection(NamedTuple):
    weight: GroupedWeight
    bias: Tensor | None = None


class WeightFormat(Protocol):
    """How a matrix is stored. The formats are in layers/quantization; a backend picks its GEMM by `dtype`."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """[outputs, inputs] in `dtype`, and each output's scale. Backends may call it on a few outputs at a time."""

    def dequantize(self, values: Tensor, scales: Tensor | None) -> Tensor:
        """The float32 weight that the stored numbers stand for, in memory of its own."""


class PackedWeights(Protocol):
    """A matrix in a backend's own layout."""

    @property
    def nbytes(self) -> int: ...


Activations = TypeVar("Activations")  # a backend's handle on [token, width] or [output, width]
Matrix = TypeVar("Matrix", bound=PackedWeights)
Output = TypeVar("Output", covariant=True)


@dataclass(frozen=True)
class NormParams:
    weight: Tensor  # float32. If it is shorter than a row, each run of that length is normed alone
    eps: float


@dataclass(frozen=True)
class AttentionParams:
    """One layer's attention, apart from its projections."""

    heads: int
    scale: float
    window: int | None  # a token sees at most this many keys: the last of its context
    cos_sin_cache: Tensor  # [position, 2 (cos, sin), pair], float32. The rest of a head is not rotated
    query_norm: NormParams | None
    key_norm: NormParams | None
    layout: KvLayout
    pages: Tensor  # the layer's KV pool
    cache_group: int = 0  # whose slots and page tables it uses
    first_rotated: int = 0  # the dimension at which the first pair begins
    pair_distance: int = 0  # from a pair's first dimension to its second. 0 stands for the number of pairs
    norms_values: bool = False  # with the keys' eps, and no weight
    writes_cache: bool = True  # if not, it is given only queries, and `pages` is another layer's
    sinks: Tensor | None = None  # [head], float32: a score that takes part in the softmax, and has no value

    @property
    def rotation(self) -> tuple[int, int, int]:
        """The first dimension, the number of pairs, and their distance."""
        pairs = self.cos_sin_cache.shape[2]
        return self.first_rotated, pairs, self.pair_distance or pairs


@dataclass(frozen=True)
class DeltaRuleParams:
    """One layer's linear attention, apart from its projections. state_layout.py describes the slots."""

    spec: RecurrentSpec
    conv: Tensor  # [tap, channel], float32
    decay_rates: Tensor  # [value head]: a token decays the state by exp(-rate * softplus(its input + bias))
    decay_biases: Tensor
    matrices: Tensor
    inputs: Tensor


class GroupedRouting(NamedTuple):
    """Experts' weights are sigmoids. They are chosen with a bias, from the groups whose best two add up to most."""

    bias: Tensor  # [expert], float32
    groups: int
    top_groups: int


@dataclass(frozen=True)
class MoEParams(Generic[Matrix]):
    gate_up: Matrix
    down: Matrix
    local_experts: range  # the experts that the matrices hold; other ranks add the rest
    per_token: int
    renormalize: bool  # scale the chosen experts' weights to sum to 1
    expert_scales: Tensor | None = None  # [expert], float32: and then by these
    grouped: GroupedRouting | None = None  # without it, weights are a softmax


class Captured(Protocol[Output]):
    """A recorded function of fixed buffers, which `run` replays on their current contents."""

    @property
    def output(self) -> Output: ...

    def run(self, interrupt: Interrupt | None = None) -> None:
        """Once `interrupt` is set it may return early, with no result."""


class Eager:
    """Records nothing, and calls the function on each run."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function = function
        self.output = torch.empty(0)

    def run(self, interrupt: Interrupt | None = None) -> None:
        self.output = self._function()


class Backend(Protocol[Activations, Matrix]):
    """Operations from `embed` on are called only inside `capture`, so callers must not branch on a batch's content."""

    @property
    def name(self) -> str: ...

    @property
    def weight_dtypes(self) -> Collection[torch.dtype]:
        """The `WeightFormat.dtype`s for which it has a GEMM."""

    @property
    def activation_dtype(self) -> torch.dtype: ...

    @property
    def head_costs(self) -> HeadCosts: ...

    def pack(
        self,
        experts: Iterable[tuple[Projection, ...]],
        weight_format: WeightFormat,
        *,
        count: int = 1,
        float32_output: bool = False,
        gate: Gate = SILU,
    ) -> Matrix:
        """Stores `count` experts of one shape; a plain linear layer is one expert.

        Each is a (projection,), or a (gate, up) that `gate` combines. Logits need `float32_output`.
        """

    def pack_grouped(self, experts: Iterable[GroupedProjection], *, count: int = 1, gate: Gate | None = None) -> Matrix:
        """Stores `count` experts of one form, still quantized. With a `gate`, outputs are the gates, then the ups."""

    def to_device(self, tensor: Tensor) -> Tensor: ...

    def allocate_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def allocate_adapters(self, sites: Sequence[Site], count: int, max_rank: int, dtype: torch.dtype) -> Slots:
        """`dtype` is the model's own. Adapters are kept at least as precisely."""

    def capture(self, batch: BatchLayout, function: Callable[[], Activations]) -> Captured[Activations]: ...

    def read(self, x: Activations) -> Tensor:
        """A float32 copy on the host."""

    def embed(self, batch: BatchLayout, table: Matrix, scale: float) -> Activations: ...

    def allocate_residual(self, batch: BatchLayout, width: int, *, outputs: bool) -> Activations:
        """A float32 buffer to receive a residual into: for each token, or for each output."""

    def store_rows(self, x: Activations, out: Tensor) -> None:
        """Copies `x` into the first rows of a float32 tensor that outlives the run."""

    def load_rows(self, batch: BatchLayout, source: Tensor, rows: Tensor) -> Activations:
        """For each token, its one of `rows` in such a tensor. The result may serve as a residual."""

    def communicate(self, x: Activations, collective: Callable[[Tensor], None]) -> None:
        """At this point of each run, calls `collective` with `x` as a tensor that it may change in place."""

    def add_norm(
        self,
        residual: Activations,
        update: Activations | None,
        update_scale: float,
        norm: NormParams | None,
        sum_scale: float = 1.0,
    ) -> Activations:
        """Adds the scaled update to `residual` and scales the sum, in place. Returns its RMS norm, or else a copy."""

    def linear(self, x: Activations, matrix: Matrix) -> Activations: ...

    def adapted_linear(self, batch: BatchLayout, x: Activations, matrix: Matrix, site: Site, slots: Any) -> Activations:
        """Adds each row's adapter's delta, before any gate. A step with no adapters pays only for `linear`."""

    def linear_by_head(self, x: Activations, matrix: Matrix) -> Activations:
        """Multiplies each head of a row by its own expert of an unquantized matrix."""

    def gate(self, x: Activations, gates: Activations, kind: Gate) -> Activations:
        """`gates` has a number for each of x's, or one for each row."""

    def join(self, parts: Sequence[tuple[Activations, range]]) -> Activations:
        """Those columns of each, side by side."""

    def save(self, x: Activations, out: Tensor) -> None:
        """Copies `x` to the first rows of `out`, which outlasts the run."""

    def soft_cap(self, logits: Activations, cap: float) -> Activations:
        """cap * tanh(logits / cap), which may overwrite them."""

    def rope_and_cache(self, batch: BatchLayout, qkv: Activations, attention: AttentionParams) -> Activations:
        """Applies QK norm, and RoPE at `batch.positions`; writes K and V to `batch.slots`; returns the queries."""

    def attend(self, batch: BatchLayout, queries: Activations, attention: AttentionParams) -> Activations:
        """Paged attention of each token over the first `batch.context_lens` keys of its row, less its tree mask's."""

    def delta_rule(self, batch: BatchLayout, x: Activations, layer: DeltaRuleParams) -> Activations:
        """Linear attention of each chunk, from and to the slots in `batch.states`. Running it again changes nothing."""

    def moe(self, x: Activations, router_logits: Activations, experts: MoEParams[Matrix]) -> Activations: ...

    def select_outputs(self, batch: BatchLayout, x: Activations) -> Activations:
        """Keeps the tokens whose hidden states the batch asks for."""

    def select_full(self, batch: BatchLayout, x: Activations) -> Activations:
        """Keeps the outputs that need the whole LM head."""

    def select_sampled(self, batch: BatchLayout, x: Activations) -> Activations:
        """Keeps the outputs that are being sampled."""

    def candidate_logits(self, x: Activations, head: Matrix, buffers: SamplingBuffers) -> Activations:
        """For each pruned output, the logits of its candidates, in their order. Other outputs are undefined."""

    def sample(self, logits: Activations, candidate_logits: Activations, buffers: SamplingBuffers) -> None:
        """Writes each output's token, and its logprobs if requested, into the buffers."""

    def score(self, batch: BatchLayout, logits: Activations, buffers: ScoringBuffers) -> None:
        """From the logits of `batch.full_outputs`, writes their targets' logprobs and ranks, and the top tokens."""
