"""SmolLM3: Llama with no position embedding in every fourth layer."""

from typing import Any, ClassVar

from fairlane.engine.layers.rope import RopeConfig
from fairlane.engine.models.hf_config import Positive
from fairlane.engine.models.llama import LlamaConfig, LlamaForCausalLM
from fairlane.errors import StartupError


class SmolLM3Config(LlamaConfig, frozen=True):
    default_rope: ClassVar = {"rope_theta": 2e6}

    num_key_value_heads: Positive | None = 4
    max_position_embeddings: Positive = 32768
    tie_word_embeddings: bool = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 for a layer that has RoPE
    no_rope_layer_interval: Positive = 4
    use_sliding_window: bool = False
    sliding_window: Positive | None = None
    layer_types: list[str] | None = None

    def has_rope(self, index: int) -> bool:
        if self.no_rope_layers is None:
            return bool((index + 1) % self.no_rope_layer_interval)
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise StartupError(f"no_rope_layers must have {self.num_hidden_layers} entries, one for each layer")
        return bool(self.no_rope_layers[index])

    def rope(self, raw: dict[str, Any], index: int) -> RopeConfig | None:
        return super().rope(raw, index) if self.has_rope(index) else None

    def window(self, index: int) -> int | None:
        if self.layer_types is None:
            return self.sliding_window if self.use_sliding_window and not self.has_rope(index) else None
        return self.sliding_window if self.is_sliding(self.layer_types, index) else None


class SmolLM3ForCausalLM(LlamaForCausalLM):
    hf_class = SmolLM3Config
