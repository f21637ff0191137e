"""config.json as a family reads it."""

from typing import Annotated, Any, ClassVar, Final, NamedTuple

import msgspec

from fairlane.engine.backends.gate import GELU_TANH, SILU, Gate
from fairlane.engine.layers.attention import AttentionConfig
from fairlane.engine.layers.mixer import MixerConfig
from fairlane.engine.layers.mlp import MLPConfig
from fairlane.engine.layers.rope import RopeConfig, read_rope
from fairlane.errors import StartupError

Positive = Annotated[int, msgspec.Meta(ge=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]

FULL: Final = "full_attention"
SLIDING: Final = "sliding_attention"

_GATES: Final = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


class MtpNames(NamedTuple):
    """Of the parts of a checkpoint's first multi-token prediction layer."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class HFConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The keys of config.json that every family has. A subclass adds its family's keys, with transformers' defaults.

    Keys that a family neither declares nor lists in `only_values` are ignored, as transformers ignores them.
    """

    default_rope: ClassVar[dict[str, Any]] = {}  # in config.json's older spelling
    rotates_partly: ClassVar[bool] = False  # it follows partial_rotary_factor
    norm_offset: ClassVar[float] = 0.0  # added to the RMS norms' weights
    # Keys that would change the result, with the values that are supported beside null.
    only_values: ClassVar[dict[str, tuple[object, ...]]] = {}

    model_type: str
    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    max_position_embeddings: Positive = 2048
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False

    @property
    def gate(self) -> Gate:
        return gate_named("hidden_act", self.hidden_act)

    @property
    def other_parameters(self) -> int:
        """Those outside the layers' attention and MLPs, the embedding and the LM head."""
        return 0

    @property
    def single_rank_keys(self) -> list[str]:
        """Those that rule out tensor and pipeline parallelism."""
        return []

    @property
    def mtp_names(self) -> MtpNames | None:
        """None if the config names no such layer. A fine-tuned checkpoint often names one and lacks it."""
        return None

    def is_unused(self, tensor_name: str) -> bool:
        """For a checkpoint's tensor that text generation has no need of."""
        return False

    def dummy_norm_weight(self, tensor_name: str, size: int) -> float:
        """For random weights. Sharper attention than a trained model's would magnify rounding in the self-check."""
        return 1 - self.norm_offset

    def window(self, index: int) -> int | None:
        """A layer's sliding window, or None for full attention."""
        return None

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig | None:
        return read_rope(self.default_rope | raw, self.max_position_embeddings, rotates_partly=self.rotates_partly)

    def mixer(self, index: int, rope: RopeConfig | None) -> MixerConfig:
        return self.attention(index, rope)

    def attention(self, index: int, rope: RopeConfig | None) -> AttentionConfig:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or self.hidden_size // heads
        if heads % kv_heads:
            raise StartupError(f"num_key_value_heads {kv_heads} must divide num_attention_heads {heads}")
        if head_dim % 2 or not head_dim:
            raise StartupError(f"head_dim {head_dim} must be a positive, even number")
        if rope:
            rope.require_fit(head_dim)
        return AttentionConfig(self.hidden_size, heads, kv_heads, head_dim, rope, self.window(index))

    def mlp(self, index: int) -> MLPConfig:
        return MLPConfig(self.hidden_size, self.intermediate_size, gate=self.gate)

    def is_sliding(self, layer_types: list[str], index: int) -> bool:
        return self.layer_type(layer_types, index, FULL, SLIDING) == SLIDING

    def layer_type(self, layer_types: list[str], index: int, *supported: str) -> str:
        """For a family that has the key `layer_types`."""
        if len(layer_types) != self.num_hidden_layers:
            raise StartupError(f"layer_types must have {self.num_hidden_layers} entries, one for each layer")
        if layer_types[index] not in supported:
            raise StartupError(f"layer_types has {layer_types[index]!r}; supported types: {', '.join(supported)}")
        return layer_types[index]


def gate_named(key: str, name: str) -> Gate:
    if name not in _GATES:
        raise StartupError(f"{key} {name!r} is not supported; supported activations: {', '.join(_GATES)}")
    return _GATES[name]
