"""The supported model families, by the `model_type` in config.json.

A new family is a file like qwen3.py and a line here. The file has an `HFConfig` subclass, which declares the family's
keys and each layer's shape, and a `CausalLM` subclass, whose `build_layer` composes the classes in layers/.
"""

from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.deepseek_v3 import DeepseekV3ForCausalLM
from fairlane.engine.models.gemma3 import Gemma3ForCausalLM
from fairlane.engine.models.gemma4 import Gemma4ForCausalLM
from fairlane.engine.models.glm4_moe import Glm4MoeForCausalLM
from fairlane.engine.models.gpt_oss import GptOssForCausalLM
from fairlane.engine.models.granite import GraniteForCausalLM
from fairlane.engine.models.granite_moe import GraniteMoeForCausalLM
from fairlane.engine.models.granite_moe_hybrid import GraniteMoeHybridForCausalLM
from fairlane.engine.models.llama import LlamaForCausalLM
from fairlane.engine.models.mistral import MistralForCausalLM
from fairlane.engine.models.mixtral import MixtralForCausalLM
from fairlane.engine.models.olmo2 import Olmo2ForCausalLM
from fairlane.engine.models.phi3 import Phi3ForCausalLM
from fairlane.engine.models.qwen2 import Qwen2ForCausalLM
from fairlane.engine.models.qwen3 import Qwen3ForCausalLM
from fairlane.engine.models.qwen3_5 import Qwen3_5ForCausalLM
from fairlane.engine.models.qwen3_5_moe import Qwen3_5MoeForCausalLM
from fairlane.engine.models.qwen3_moe import Qwen3MoeForCausalLM
from fairlane.engine.models.smollm3 import SmolLM3ForCausalLM

FAMILIES: dict[str, type[CausalLM]] = {
    "deepseek_v3": DeepseekV3ForCausalLM,
    "gemma3_text": Gemma3ForCausalLM,
    "gemma4_text": Gemma4ForCausalLM,
    "glm4_moe": Glm4MoeForCausalLM,
    "gpt_oss": GptOssForCausalLM,
    "granite": GraniteForCausalLM,
    "granitemoe": GraniteMoeForCausalLM,
    "granitemoehybrid": GraniteMoeHybridForCausalLM,
    "llama": LlamaForCausalLM,
    "mistral": MistralForCausalLM,
    "mixtral": MixtralForCausalLM,
    "olmo2": Olmo2ForCausalLM,
    "phi3": Phi3ForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
    "qwen3_5_moe_text": Qwen3_5MoeForCausalLM,
    "qwen3_5_text": Qwen3_5ForCausalLM,
    "qwen3_moe": Qwen3MoeForCausalLM,
    "smollm3": SmolLM3ForCausalLM,
}
