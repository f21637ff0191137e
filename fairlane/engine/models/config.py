"""The shapes that the engine needs of a model, from its config.json."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Final, Generic, NamedTuple, TypeVar

import msgspec

from fairlane.config import Settings
from fairlane.engine.distributed.shard import WHOLE_MODEL, Shard
from fairlane.engine.kv_cache.groups import CacheGroups
from fairlane.engine.kv_cache.spec import CacheSpec, PagedSpec, RecurrentSpec
from fairlane.engine.layers.attention import AttentionConfig
from fairlane.engine.layers.mixer import MixerConfig
from fairlane.engine.layers.mlp import MLPConfig
from fairlane.engine.models.features import NO_TAPS, Taps
from fairlane.engine.models.hf_config import HFConfig
from fairlane.engine.models.quantized.registry import read_scheme
from fairlane.engine.models.quantized.scheme import Scheme
from fairlane.errors import StartupError

_ONLY_VALUES: Final[dict[str, tuple[object, ...]]] = {"is_causal": (True,), "per_layer_config": ({},)}
_HEAD_SHARE: Final = 0.75  # of the LM head, that counts toward the first stage: decodes pay all of it, and prompts none

Attention = TypeVar("Attention", bound=MixerConfig, covariant=True)


class WeightSizes(NamedTuple):
    """The bytes that one weight takes."""

    linear: float
    expert: float
    router: float
    table: float


@dataclass(frozen=True)
class LayerConfig(Generic[Attention]):
    attention: Attention
    mlp: MLPConfig


@dataclass(frozen=True)
class ModelConfig:
    """All that the engine knows of a model before it loads the weights."""

    hf: HFConfig = field(compare=False)  # for the family's own file
    vocab_size: int
    hidden_size: int
    context_tokens: int
    tied_embeddings: bool
    layers: tuple[LayerConfig[Any], ...]
    short_context_tokens: int | None = None  # with LongRoPE, the longest context that takes its short factors
    scheme: Scheme | None = field(default=None, compare=False)  # of a quantized checkpoint
    keeps_all_blocks: bool = False  # even those that have left a sliding window
    taps: Taps = NO_TAPS  # the hidden states that a draft head reads

    @classmethod
    def parse(cls, raw: dict[str, Any], hf_class: type[HFConfig]) -> "ModelConfig":
        hf = msgspec.convert(raw, hf_class)
        _refuse_unsupported(raw, hf)
        ropes = [hf.rope(raw, index) for index in range(hf.num_hidden_layers)]
        layers = tuple(LayerConfig(hf.mixer(index, rope), hf.mlp(index)) for index, rope in enumerate(ropes))
        for mlp in (layer.mlp for layer in layers):
            if mlp.experts and mlp.experts_per_token > mlp.experts:
                raise StartupError(f"num_experts_per_tok {mlp.experts_per_token} exceeds the {mlp.experts} experts")
        if not any(layer.attention.pair_parameters for layer in layers):
            raise StartupError("layer_types must have at least one full_attention layer")
        return cls(
            hf,
            hf.vocab_size,
            hf.hidden_size,
            max([hf.max_position_embeddings, *(rope.scaled_context_tokens for rope in ropes if rope)]),
            hf.tie_word_embeddings,
            layers,
            next((rope.original_max_position_embeddings for rope in ropes if rope and rope.long_factor), None),
            read_scheme(raw),
        )

    def served_with(self, settings: Settings) -> "ModelConfig":
        """KV offload needs every layer's blocks. A draft model takes the page numbers of a layer that keeps them."""
        has_offload = bool(settings.kv_host_memory or settings.kv_disk_space)
        if has_offload and self.is_recurrent:
            raise StartupError("--kv-host-memory and --kv-disk-space do not work with linear attention layers")
        if settings.has_peers and self.is_recurrent:
            raise StartupError(f"{settings.peers_flag} does not work with linear attention layers, as in this model")
        if has_offload or settings.has_peers or (settings.draft_model and None not in self.cache_groups.windows):
            return replace(self, keeps_all_blocks=True)
        return self

    def as_draft(self) -> "ModelConfig":
        if self.is_recurrent:
            raise StartupError("--draft-model cannot have linear attention layers; --speculative ngram needs no model")
        return replace(self, keeps_all_blocks=True)

    def layers_of(self, shard: Shard) -> range:
        """Those of the shard's pipeline stage. The LM head is not split between tensor-parallel ranks."""
        count = len(self.layers)
        return shard.layers(count, _HEAD_SHARE * self.head_to_layers * count * shard.tensor_size)

    def cache_specs(self, shard: Shard = WHOLE_MODEL) -> list[CacheSpec]:
        """One for each of the shard's layers."""
        return [self.layers[index].attention.cache_spec(shard) for index in self.layers_of(shard)]

    @cached_property
    def cache_groups(self) -> CacheGroups:
        specs = self.cache_specs()
        slides = any(spec.window and spec.window < self.context_tokens for spec in specs if isinstance(spec, PagedSpec))
        if slides and not self.keeps_all_blocks:
            return CacheGroups.freeing_windows(specs)
        return CacheGroups.keeping_all(specs)

    def cache_owner(self, index: int) -> int:
        """The layer whose cache this one reads: itself, or else the last before it with the same window."""
        specs, attention = self.cache_specs(), self.layers[index].attention
        if specs[index]:
            return index
        return max(other for other in range(index) if specs[other] == attention.read_spec(WHOLE_MODEL))

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(spec, RecurrentSpec) for spec in self.cache_specs())

    @property
    def default_context_tokens(self) -> int:
        return min(self.context_tokens, self.short_context_tokens or self.context_tokens)

    @property
    def layer_parameters(self) -> int:
        """In the layers' projections."""
        return sum(layer.attention.parameters + layer.mlp.parameters for layer in self.layers)

    @cached_property
    def active_parameters(self) -> int:
        """Those of them that one token uses."""
        return sum(layer.attention.parameters + layer.mlp.active_parameters for layer in self.layers)

    @property
    def pair_parameters(self) -> int:
        """Multiply-adds for a token and one that it attends to."""
        return sum(layer.attention.pair_parameters for layer in self.layers)

    @property
    def attention_tokens(self) -> float:
        """The context length at which a token's attention takes as many FLOPs as its GEMMs."""
        return self.active_parameters / self.pair_parameters

    @property
    def head_to_layers(self) -> float:
        """The LM head's FLOPs for a token, over those of the layers' GEMMs."""
        return self.vocab_size * self.hidden_size / self.active_parameters

    def weight_bytes(self, sizes: WeightSizes, shard: Shard = WHOLE_MODEL) -> int:
        """Of the shard's matrices."""
        layers = [self.layers[index] for index in self.layers_of(shard)]
        experts = sum(layer.mlp.expert_parameters for layer in layers)
        routers = self.hidden_size * sum(layer.mlp.experts for layer in layers)
        linear = sum(layer.attention.parameters + layer.mlp.parameters for layer in layers) - experts
        linear += sum(layer.attention.replicated_parameters(shard) for layer in layers)
        layer_bytes = linear * sizes.linear + experts * sizes.expert + routers * sizes.router
        tables = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2) + self.hf.other_parameters
        return int(layer_bytes / shard.tensor_size + (tables * sizes.table if shard.rank == 0 else 0))


def require_even_split(settings: Settings, config: ModelConfig) -> None:
    """Refuses parallel sizes that do not divide the model."""
    if settings.ranks > 1 and (keys := config.hf.single_rank_keys):
        raise StartupError(f"a model with {' or '.join(keys)} cannot use tensor or pipeline parallelism")
    counts: dict[str, int] = {}
    for layer in config.layers:
        counts |= layer.attention.split_heads
    for layer in config.layers:
        counts |= layer.mlp.split_sizes
    common = math.gcd(*counts.values())
    kv_heads = sorted(
        {each.attention.kv_heads for each in config.layers if isinstance(each.attention, AttentionConfig)}
    )
    sizes = [
        size
        for size in range(1, common + 1)
        if common % size == 0 and all(max(size, heads) % min(size, heads) == 0 for heads in kv_heads)
    ]
    if settings.tensor_parallel_size not in sizes:
        kv_rule = "".join(f", and divide or be a multiple of its {heads} KV heads" for heads in kv_heads)
        raise StartupError(
            f"--tensor-parallel-size {settings.tensor_parallel_size} must divide this model's "
            f"{' and '.join(counts)}{kv_rule}; these do: {', '.join(map(str, sizes))}"
        )
    if (stages := settings.pipeline_parallel_size) > len(config.layers):
        raise StartupError(f"--pipeline-parallel-size {stages} exceeds this model's {len(config.layers)} layers")


def _refuse_unsupported(raw: dict[str, Any], hf: HFConfig) -> None:
    if hf.rms_norm_eps < 0:
        raise StartupError(f"rms_norm_eps {hf.rms_norm_eps} must not be negative")
    undeclared = {key: values for key, values in _ONLY_VALUES.items() if key not in hf.__struct_fields__}
    for key, values in (undeclared | hf.only_values).items():
        if raw.get(key) not in (None, *values):
            supported = " or ".join(map(json.dumps, values or [None]))
            raise StartupError(f"{key} {json.dumps(raw[key])[:80]} is not supported; only {supported} is")
