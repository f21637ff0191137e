"""The gated feed-forward network. Tensor parallelism splits its intermediate size."""

from dataclasses import dataclass

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.gate import SILU, Gate
from fairlane.engine.layers.context import Activations, LayerContext
from fairlane.engine.layers.linear import ColumnParallelLinear, RowParallelLinear


@dataclass(frozen=True)
class MLPConfig:
    """An MLP, or with `experts` a mixture of that many."""

    hidden_size: int
    intermediate_size: int
    experts: int = 0
    experts_per_token: int = 1
    shared_size: int = 0  # the intermediate size of an MLP beside the experts, which every token takes
    gate: Gate = SILU

    def with_experts(self, experts: int, per_token: int, size: int, shared_size: int = 0) -> "MLPConfig":
        return MLPConfig(self.hidden_size, size, experts, per_token, shared_size, self.gate)

    @property
    def shared(self) -> "MLPConfig":
        return MLPConfig(self.hidden_size, self.shared_size, gate=self.gate)

    @property
    def gate_up_sizes(self) -> dict[str, int]:
        return dict.fromkeys(("gate_proj", "up_proj"), self.intermediate_size)

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden_size * self.intermediate_size * self.experts

    @property
    def parameters(self) -> int:
        """Without the router's."""
        return 3 * self.hidden_size * (self.intermediate_size * (self.experts or 1) + self.shared_size)

    @property
    def active_parameters(self) -> int:
        """Those that one token is multiplied by."""
        return 3 * self.hidden_size * (self.intermediate_size * self.experts_per_token + self.shared_size)

    @property
    def split_sizes(self) -> dict[str, int]:
        """What tensor parallelism divides, by its name for an operator."""
        if not self.experts:
            return {f"intermediate size of {self.intermediate_size}": self.intermediate_size}
        return {f"{self.experts} experts": self.experts} | (self.shared.split_sizes if self.shared_size else {})


class MLP:
    def __init__(self, ctx: LayerContext, config: MLPConfig, *, bias: bool = False) -> None:
        hidden, sizes = config.hidden_size, config.gate_up_sizes
        self.gate_up_proj = ColumnParallelLinear(ctx, "gate_up_proj", hidden, sizes, bias=bias, gate=config.gate)
        self.down_proj = RowParallelLinear(ctx.at("down_proj"), config.intermediate_size, hidden, bias=bias)

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations:
        return self.down_proj(batch, self.gate_up_proj(batch, x))

    def partial_sum(self, batch: BatchLayout, x: Activations) -> Activations:
        """This rank's, before the all-reduce."""
        return self.down_proj.partial_sum(batch, self.gate_up_proj(batch, x))
