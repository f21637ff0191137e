"""RMS norm, and the residual stream whose additions are fused into it."""

from fairlane.engine.backends.base import NormParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.context import Activations, LayerContext


class Residual:
    """The float32 residual stream. An addition waits for the next norm, whose kernel does both in one pass."""

    def __init__(self, ctx: LayerContext, batch: BatchLayout, values: Activations) -> None:
        self.values = values
        self._backend = ctx.backend
        self._batch = batch
        self._pending: tuple[Activations | None, float] = None, 1.0
        self._sum_scale = 1.0
        self._narrowing = False

    def add(self, update: Activations, scale: float = 1.0) -> None:
        assert self._pending[0] is None, "a norm must come between two additions"
        if self._narrowing:
            self.values = self._backend.select_outputs(self._batch, self.values)
            self._narrowing = False
        self._pending = update, scale

    def scale(self, factor: float) -> None:
        """Multiplies the stream. It must follow an addition."""
        self._sum_scale = factor

    def narrow_to_outputs(self) -> None:
        """From the next addition on, updates and the stream hold only the batch's outputs."""
        self._narrowing = True

    def normalize(self, params: NormParams | None) -> Activations:
        """With None, gives the stream as it is."""
        update, scale = self._pending
        out = self._backend.add_norm(self.values, update, scale, params, self._sum_scale)
        self._pending = None, 1.0
        self._sum_scale = 1.0
        return out


class RMSNorm:
    def __init__(self, ctx: LayerContext, size: int, eps: float, *, output_scale: float = 1.0) -> None:
        self.params = NormParams((ctx.vector("weight", size) + ctx.norm_offset) * output_scale, eps)
        self._backend = ctx.backend

    def __call__(self, residual: Residual) -> Activations:
        return residual.normalize(self.params)

    def of(self, x: Activations) -> Activations:
        return self._backend.add_norm(x, None, 1.0, self.params)
