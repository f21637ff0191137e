"""What a layer is built from: the checkpoint's tensors under its name, the backend, and this rank's shard."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from fairlane.engine.backends.base import Backend, PackedWeights
from fairlane.engine.backends.grouped import GroupedWeight
from fairlane.engine.distributed.communicator import Collective, Communicator
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.layers.quantization.registry import WeightFormats
from fairlane.engine.layers.rope import RopeConfig, cos_sin_cache
from fairlane.engine.lora.sites import AdapterSites, Source

Activations = Any  # the backend's own handle, which layers only pass along


class NamedTensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """May return a view of a mapped file, which stays mapped for as long as the tensor lives."""

    def quantized(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> GroupedWeight | None:
        """The matrix, or one expert's part of it, if it is stored quantized."""


@dataclass(frozen=True)
class _SplitLayer:
    """Shows one of a checkpoint's linear layers as several, each with some of its outputs."""

    checkpoint: NamedTensors
    whole: str
    parts: Mapping[str, int]
    turns: int

    def __contains__(self, name: str) -> bool:
        return name in self.checkpoint

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        layer, _, kind = name.rpartition(".")
        if layer not in self.parts:
            return self.checkpoint.tensor(name, *shape)
        whole = self.checkpoint.tensor(f"{self.whole}.{kind}", sum(self.parts.values()), *shape[1:])
        return whole[self._outputs(layer)]

    def quantized(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> GroupedWeight | None:
        layer, _, kind = name.rpartition(".")
        if layer not in self.parts:
            return self.checkpoint.quantized(name, outputs, inputs, expert)
        whole = self.checkpoint.quantized(f"{self.whole}.{kind}", sum(self.parts.values()), inputs)
        return whole and whole[self._outputs(layer)]

    def source(self, layer: str, outputs: int, inputs: int) -> Source:
        if layer not in self.parts:
            return _source(self.checkpoint, layer, outputs, inputs)
        return _source(self.checkpoint, self.whole, sum(self.parts.values()), inputs).select(self._outputs(layer))

    def _outputs(self, layer: str) -> torch.Tensor:
        sizes = [size // self.turns for size in self.parts.values()]
        parts = torch.arange(sum(self.parts.values())).view(self.turns, -1).split_with_sizes(sizes, 1)
        return parts[list(self.parts).index(layer)].flatten()


def _source(checkpoint: NamedTensors, layer: str, outputs: int, inputs: int) -> Source:
    if isinstance(checkpoint, _SplitLayer):
        return checkpoint.source(layer, outputs, inputs)
    return Source(layer, (outputs, inputs))


@dataclass(frozen=True)
class LayerContext:
    backend: Backend[Activations, Any]
    communicator: Communicator
    checkpoint: NamedTensors
    formats: WeightFormats
    kv_dtype: torch.dtype
    page_tokens: int
    max_positions: int
    norm_offset: float = 0.0  # added to the RMS norms' weights
    name: str = ""  # as in the checkpoint, such as model.layers.0.mlp
    # Shared by all of a model's contexts.
    matrices: dict[str, PackedWeights] = field(default_factory=dict)  # by layer name
    cos_sin_caches: dict[tuple[RopeConfig | None, int], torch.Tensor] = field(default_factory=dict)
    adapters: AdapterSites = field(default_factory=AdapterSites)

    @property
    def shard(self) -> Shard:
        return self.communicator.shard

    def at(self, name: str) -> "LayerContext":
        """The context of a sublayer."""
        return replace(self, name=self._full_name(name))

    def has(self, name: str) -> bool:
        return self._full_name(name) in self.checkpoint

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.tensor(self._full_name(name), *shape)

    def quantized(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> GroupedWeight | None:
        return self.checkpoint.quantized(self._full_name(name), outputs, inputs, expert)

    def dense(self, name: str, outputs: int, inputs: int) -> torch.Tensor:
        """A matrix for which there is no quantized kernel."""
        weight = self.quantized(name, outputs, inputs)
        return weight.dequantize().to(self.formats.unquantized.dtype) if weight else self.tensor(name, outputs, inputs)

    def source(self, outputs: int, inputs: int) -> Source:
        """Of this linear layer."""
        return _source(self.checkpoint, self.name, outputs, inputs)

    def vector(self, name: str, *shape: int) -> torch.Tensor:
        """A small tensor, as a float32 copy on the device."""
        return self.backend.to_device(self.tensor(name, *shape).to(torch.float32, copy=True))

    def scalar(self, name: str) -> float:
        return float(self.tensor(name, 1))

    def split(self, whole: str, parts: Mapping[str, int], turns: int = 1) -> "LayerContext":
        """A context in which a fused layer's outputs have these names and sizes. They alternate `turns` times."""
        named = {self._full_name(name): size for name, size in parts.items()}
        return replace(self, checkpoint=_SplitLayer(self.checkpoint, self._full_name(whole), named, turns))

    def cos_sin_cache(self, rope: RopeConfig | None, head_dim: int) -> torch.Tensor:
        if (rope, head_dim) not in self.cos_sin_caches:
            angles = (
                cos_sin_cache(rope, head_dim, self.max_positions) if rope else torch.empty(self.max_positions, 2, 0)
            )
            self.cos_sin_caches[rope, head_dim] = self.backend.to_device(angles)
        return self.cos_sin_caches[rope, head_dim]

    def communicate(self, x: Activations, collective: Collective | None) -> Activations:
        """Applies a collective to `x` in place, if this rank takes part in it."""
        if collective:
            self.backend.communicate(x, collective)
        return x

    def _full_name(self, name: str) -> str:
        return f"{self.name}.{name}" if self.name else name
