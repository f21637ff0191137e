"""How many LoRA adapters a model holds. On a CPU an empty slot is free; on a GPU each is set aside at start."""

from typing import Final

from fairlane.config import Settings
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.models.config import ModelConfig

_DEFAULT_SLOTS: Final = 32
_DEFAULT_GPU_SHARE: Final = 0.03
_RANK_STEP: Final = 16


def on_cpu(settings: Settings) -> int:
    return _DEFAULT_SLOTS if settings.max_loras is None else settings.max_loras


def on_gpu(settings: Settings, config: ModelConfig, total_bytes: int) -> int:
    if settings.max_loras is not None:
        return settings.max_loras
    return max(1, min(_DEFAULT_SLOTS, int(_DEFAULT_GPU_SHARE * total_bytes / slot_bytes(settings, config))))


def slot_bytes(settings: Settings, config: ModelConfig) -> int:
    """On the GPU of the largest stage, from config.json alone. It is exact for Llama's shape, and close for others."""
    numbers = max(_numbers(config, shard) for shard in Shard.stages_of(settings))
    rank = -(-settings.max_lora_rank // _RANK_STEP) * _RANK_STEP
    return numbers * rank * (4 if settings.dtype == "float32" else 2)


def _numbers(config: ModelConfig, shard: Shard) -> int:
    """For a LoRA rank of 1: the inputs and outputs of every projection."""
    hidden, numbers = config.hidden_size, 0
    for layer in (config.layers[index] for index in config.layers_of(shard)):
        dense_size = layer.mlp.shared_size if layer.mlp.experts else layer.mlp.intermediate_size
        attention = layer.attention.parameters + layer.attention.replicated_parameters(shard)
        numbers += (7 if dense_size else 4) * hidden
        numbers += (attention // hidden + 3 * dense_size) // shard.tensor_size
    return numbers
