"""Mixture of experts with top-k routing. Tensor parallelism gives each rank whole experts."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from fairlane.engine.backends.base import GroupedRouting, MoEParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import Linear, StoredProjection, read_projection
from fairlane.engine.layers.mlp import MLPConfig

_Weights = tuple[
    Iterator[tuple[StoredProjection, ...]], Iterator[tuple[StoredProjection, ...]]
]  # (gate, up)s and (down,)s


class SeparateExperts(NamedTuple):
    """A checkpoint with three projections for each expert. In their names, {} is the expert's number."""

    gate: str
    up: str
    down: str

    def is_in(self, ctx: LayerContext) -> bool:
        return ctx.has(f"{self.gate.format(0)}.weight")

    def read(self, ctx: LayerContext, config: MLPConfig, local: range) -> _Weights:
        """Lazily, so that only one expert is in memory beside the packed weights."""

        def each(names: tuple[str, ...], outputs: int, inputs: int) -> Iterator[tuple[StoredProjection, ...]]:
            for expert in local:
                yield tuple(read_projection(ctx.at(name.format(expert)), outputs, inputs) for name in names)

        hidden, intermediate = config.hidden_size, config.intermediate_size
        return each((self.gate, self.up), intermediate, hidden), each((self.down,), hidden, intermediate)


class StackedExperts(NamedTuple):
    """A checkpoint with two tensors for all experts."""

    gate_up: str  # [expert, gates then ups, hidden]
    down: str  # [expert, hidden, intermediate]

    def is_in(self, ctx: LayerContext) -> bool:
        return ctx.has(self.gate_up)

    def read(self, ctx: LayerContext, config: MLPConfig, local: range) -> _Weights:
        def each(name: str, inputs: int, outputs: int, parts: int) -> Iterator[tuple[StoredProjection, ...]]:
            for expert in local:
                shape = parts * outputs, inputs
                weight = ctx.quantized(name, *shape, expert) or ctx.tensor(name, config.experts, *shape)[expert]
                yield tuple(StoredProjection(weight[n * outputs : (n + 1) * outputs]) for n in range(parts))

        hidden, intermediate = config.hidden_size, config.intermediate_size
        return each(self.gate_up, hidden, intermediate, 2), each(self.down, intermediate, hidden, 1)


class InterleavedExperts(NamedTuple):
    """Like `StackedExperts`, but with biases, with gates and ups in turn, and transposed unless quantized."""

    gate_up: str  # [expert, hidden, 2 * intermediate]
    down: str  # [expert, intermediate, hidden]

    def is_in(self, ctx: LayerContext) -> bool:
        return ctx.has(self.gate_up)

    def read(self, ctx: LayerContext, config: MLPConfig, local: range) -> _Weights:
        def each(name: str, inputs: int, outputs: int, parts: int) -> Iterator[tuple[StoredProjection, ...]]:
            biases = ctx.tensor(f"{name}_bias", config.experts, parts * outputs).clone()
            for expert in local:
                weight = (
                    ctx.quantized(name, parts * outputs, inputs, expert)
                    or ctx.tensor(name, config.experts, inputs, parts * outputs)[expert].T.contiguous()
                )
                whole = StoredProjection(weight, biases[expert])
                yield tuple(whole.outputs(slice(n, None, parts)) for n in range(parts))

        hidden, intermediate = config.hidden_size, config.intermediate_size
        return each(self.gate_up, hidden, intermediate, 2), each(self.down, intermediate, hidden, 1)


COMMON_EXPERTS = (
    SeparateExperts("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj", "mlp.experts.{}.down_proj"),
    StackedExperts("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
)


def read_router(ctx: LayerContext, config: MLPConfig, *names: str, bias: bool = False) -> Linear:
    """`names` are those under `ctx` that checkpoints use. The first one present is read."""
    router = ctx.at(next((name for name in names if ctx.has(f"{name}.weight")), names[0]))
    weight = router.dense("weight", config.experts, config.hidden_size)
    projection = StoredProjection(weight, router.tensor("bias", config.experts).clone() if bias else None)
    return Linear(router, [(projection,)], ctx.formats.unquantized, float32_output=True)


class MoE:
    def __init__(
        self,
        ctx: LayerContext,
        config: MLPConfig,
        router: Linear,
        experts: Sequence[SeparateExperts | StackedExperts | InterleavedExperts],
        *,
        renormalize: bool = True,
        expert_scales: Tensor | None = None,
        grouped: GroupedRouting | None = None,
        shared: Callable[[BatchLayout, Activations], Activations] | None = None,
    ) -> None:
        """Of `experts`, the first form that the checkpoint has is read. `shared` gives this rank's partial sum."""
        self.router = router
        local, weight_format = ctx.shard.part(config.experts), ctx.formats.linear
        stored = next((names for names in experts if names.is_in(ctx)), experts[0])
        gate_ups, downs = stored.read(ctx, config, local)
        self.gate_up_proj = Linear(
            ctx.at("experts.gate_up_proj"), gate_ups, weight_format, count=len(local), gate=config.gate
        )
        self.down_proj = Linear(ctx.at("experts.down_proj"), downs, weight_format, count=len(local))
        matrices = self.gate_up_proj.matrix, self.down_proj.matrix
        self._params = MoEParams(*matrices, local, config.experts_per_token, renormalize, expert_scales, grouped)
        self._shared = shared
        self._ctx = ctx

    def __call__(self, batch: BatchLayout, x: Activations, router_input: Activations = None) -> Activations:
        backend = self._ctx.backend
        partial_sum = backend.moe(x, self.router(batch, x if router_input is None else router_input), self._params)
        if self._shared:
            partial_sum = backend.add_norm(partial_sum, self._shared(batch, x), 1.0, None)
        return self._ctx.communicate(partial_sum, self._ctx.communicator.all_reduce)
