"""Rotary position embeddings: plain, partial, and with linear, llama3, YaRN or LongRoPE scaling."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import torch

from fairlane.errors import StartupError

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_INERT_KEYS = (
    "type",
    "finetuned",
    "mrope_section",
    "mrope_interleaved",
)  # text has one position on all of M-RoPE's axes

Positive = Annotated[float, msgspec.Meta(gt=0)]


class RopeConfig(msgspec.Struct, frozen=True):
    """Fields are named as in config.json."""

    rope_type: str
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=1)]
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    factor: Positive = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    @property
    def scaled_context_tokens(self) -> int:
        """The context that YaRN reaches. Configs often leave max_position_embeddings at the unscaled length."""
        return int(self.original_max_position_embeddings * self.factor) if self.rope_type == "yarn" else 0

    @property
    def all_dims_scale(self) -> float:
        """By which latent attention multiplies its queries and its keys."""
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * self.mscale_all_dim * math.log(max(self.factor, 1))

    def pairs(self, head_dim: int) -> int:
        return int(head_dim * self.partial_rotary_factor) // 2

    def pair_distance(self, head_dim: int) -> int:
        """Proportional RoPE turns the first pairs of a whole head's. The others turn a head's first dimensions."""
        return head_dim // 2 if self.rope_type == "proportional" else self.pairs(head_dim)

    def require_fit(self, head_dim: int) -> None:
        if self.rope_type != "proportional" and int(head_dim * self.partial_rotary_factor) % 2:
            raise StartupError(
                f"partial_rotary_factor {self.partial_rotary_factor} must give an even share of {head_dim}"
            )
        if self.long_factor and {len(self.short_factor), len(self.long_factor)} != {self.pairs(head_dim)}:
            raise StartupError(f"short_factor and long_factor must have {self.pairs(head_dim)} numbers each")


def rope_of_layer_type(config: dict[str, Any], layer_type: str, older_key: str | None = None) -> dict[str, Any]:
    """For a family whose `rope_parameters` has an object for each type of layer. Those of `older_key` override it."""
    by_type, older = config.get("rope_parameters") or {}, config.get(older_key or "") or {}
    if not isinstance(older, dict):
        raise StartupError(f"{older_key} must be an object")
    if not isinstance(by_type, dict) or not all(isinstance(own, dict | None) for own in by_type.values()):
        raise StartupError("rope_parameters must have an object for each of layer_types")
    return {**(by_type.get(layer_type) or {}), **older}


def read_rope(
    config: dict[str, Any],
    context_tokens: int,
    *,
    rotates_partly: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> RopeConfig:
    """Reads both spellings: `rope_parameters`, and the older `rope_theta` with `rope_scaling`, which replaces it."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    scaling = config.get(key) or {}
    if not isinstance(scaling, dict) or any(isinstance(value, dict) for value in scaling.values()):
        raise StartupError(f"{key} must be one flat object; settings by layer type are not supported")
    values: dict[str, Any] = {"original_max_position_embeddings": context_tokens}
    values |= _given(config, "rope_theta", "partial_rotary_factor") | _given(scaling, *scaling)
    values |= _given(config, "original_max_position_embeddings")  # the one key for which the top level wins
    name = str(scaling.get("rope_type") or scaling.get("type") or "default")
    values["rope_type"] = (aliases or {}).get(name, name)
    if values["rope_type"] not in _ROPE_TYPES:
        raise StartupError(
            f"{key} type {values['rope_type']!r} is not supported; supported types: {', '.join(_ROPE_TYPES)}"
        )
    if unknown := sorted(values.keys() - {*RopeConfig.__struct_fields__, *_INERT_KEYS}):
        raise StartupError(f"{key} has {', '.join(unknown)}, which this server does not apply")
    rope = msgspec.convert(values, RopeConfig)
    if rope.partial_rotary_factor != 1 and not rotates_partly and rope.rope_type != "proportional":
        raise StartupError(f"partial_rotary_factor {rope.partial_rotary_factor} is not supported; only 1 is")
    if rope.rope_type != "longrope":
        rope = msgspec.structs.replace(rope, short_factor=(), long_factor=())
    elif not (rope.short_factor and rope.long_factor):
        raise StartupError(f"{key} type 'longrope' needs a short_factor and a long_factor")
    if "factor" not in values and rope.rope_type not in ("default", "proportional"):
        if rope.rope_type != "longrope" and (rope.rope_type != "yarn" or "factor" not in scaling):
            raise StartupError(f"{key} type {rope.rope_type!r} needs a factor")
        rope = msgspec.structs.replace(rope, factor=context_tokens / rope.original_max_position_embeddings)
    replaced = config.get("rope_parameters")
    theta = replaced.get("rope_theta") if isinstance(replaced, dict) and "rope_theta" not in scaling else None
    if theta not in (None, rope.rope_theta):
        raise StartupError(
            f"rope_scaling replaces rope_parameters, whose rope_theta {theta} would be lost; "
            "move the keys of rope_scaling into rope_parameters"
        )
    return rope


def _given(config: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: config[name] for name in names if config.get(name) is not None}


def cos_sin_cache(rope: RopeConfig, head_dim: int, positions: int) -> torch.Tensor:
    """[position, 2 (cos, sin), pair]. Angles are float32, as they were in training.

    LongRoPE takes one set of factors for all positions, as cached keys cannot change when a sequence grows long.
    """
    exponents = torch.arange(rope.pairs(head_dim), dtype=torch.float32) / max(1, rope.pair_distance(head_dim))
    frequencies = 1 / rope.rope_theta**exponents
    if rope.long_factor:
        is_long = positions > rope.original_max_position_embeddings
        frequencies /= torch.tensor(rope.long_factor if is_long else rope.short_factor)
    frequencies = torch.lerp(frequencies, frequencies / rope.factor, _interpolation_weights(rope, frequencies))
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], 1) * _attention_factor(rope)


def _interpolation_weights(rope: RopeConfig, frequencies: torch.Tensor) -> torch.Tensor:
    """For each frequency, 1 if it is divided by the whole factor and 0 if it is not scaled."""
    if rope.rope_type == "llama3":
        turns = frequencies * rope.original_max_position_embeddings / math.tau
        return ((rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        # The indexes of the frequencies that turn beta_fast and beta_slow times over the original context.
        first, last = (
            pairs * math.log(rope.original_max_position_embeddings / (turns * math.tau), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, rope.rope_type in ("linear", "proportional"))


def _attention_factor(rope: RopeConfig) -> float:
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1), max(2, rope.original_max_position_embeddings)))
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
