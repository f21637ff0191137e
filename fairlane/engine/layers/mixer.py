"""What the model needs of a layer's attention, whichever kind it is."""

from typing import NamedTuple, Protocol

from torch import Tensor

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.spec import CacheSpec
from fairlane.engine.layers.context import Activations


class LayerCache(NamedTuple):
    """A layer's pool of pages, or its state slots' matrices and inputs."""

    tensors: tuple[Tensor, ...]
    group: int = 0


class MixerConfig(Protocol):
    """Hashable, and known from config.json alone."""

    @property
    def parameters(self) -> int: ...

    @property
    def pair_parameters(self) -> int:
        """Multiply-adds for a token and one that it attends to."""

    @property
    def split_heads(self) -> dict[str, int]:
        """What tensor parallelism divides, by its name for an operator."""

    def replicated_parameters(self, shard: Shard) -> int:
        """What the copies of KV heads add to `parameters`, over all the ranks of a stage."""

    def cache_spec(self, shard: Shard) -> CacheSpec: ...


class Mixer(Protocol):
    outputs_only: bool  # set on the model's last layer, after which nothing reads the other tokens

    def use_cache(self, cache: LayerCache) -> None: ...

    def __call__(self, batch: BatchLayout, x: Activations) -> Activations: ...
