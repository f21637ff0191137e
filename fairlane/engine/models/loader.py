"""Reads a model's config.json, and loads this rank's shard of its weights."""

import re
from pathlib import Path
from typing import Any

import msgspec
import torch

from fairlane.engine.backends.base import Backend
from fairlane.engine.distributed.communicator import Communicator
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.layers.context import LayerContext
from fairlane.engine.layers.quantization.registry import WeightFormats
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.checkpoint import Checkpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.registry import FAMILIES
from fairlane.errors import StartupError
from fairlane.files import read_json
from fairlane.model_folder import text_config

_LAYER_AND_EXPERT = re.compile(r"model\.layers\.(\d+)\.(?:.*\.experts\.(\d+)\.)?")
_OTHER_MEDIA = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio)\."
)


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = read_json(path)
    try:
        return ModelConfig.parse(text_config(raw), _find_family(raw).hf_class)
    except (msgspec.ValidationError, StartupError) as error:
        raise StartupError(f"{path}: {error}") from error


def load_model(
    config: ModelConfig,
    checkpoint: Checkpoint,
    communicator: Communicator,
    backend: Backend[Any, Any],
    *,
    formats: WeightFormats,
    kv_dtype: torch.dtype,
    page_tokens: int,
    max_positions: int,
) -> CausalLM:
    """The model has no KV pool until `cache.allocate`."""
    ctx = LayerContext(
        backend, communicator, checkpoint, formats, kv_dtype, page_tokens, max_positions, config.hf.norm_offset
    )
    model = FAMILIES[config.hf.model_type](ctx, config)
    checkpoint.finish()
    return model


def is_local_tensor(config: ModelConfig, shard: Shard, name: str) -> bool:
    """Whether the shard loads any part of a tensor. One that fits nowhere counts too, so that a rank reports it."""
    if _OTHER_MEDIA.match(name) or config.hf.is_unused(name):
        return False
    found = _LAYER_AND_EXPERT.match(name)
    if not found or (layer := int(found[1])) >= len(config.layers):
        return shard.rank == 0
    experts = config.layers[layer].mlp.experts
    is_local_expert = found[2] is None or int(found[2]) in shard.part(experts) or int(found[2]) >= experts
    return layer in config.layers_of(shard) and is_local_expert


def _find_family(raw: dict[str, Any]) -> type[CausalLM]:
    """`model_type` decides, as in transformers: trainers rename the architecture, as in FSDPLlamaForCausalLM."""
    family = FAMILIES.get(str(text_config(raw).get("model_type")))
    named = msgspec.convert(raw.get("architectures") or [], list[str])
    if family is None or any(re.search("For(?!(CausalLM|ConditionalGeneration)$)[A-Z]", name) for name in named):
        raise StartupError(
            f"model_type {raw.get('model_type')!r}{f' with architecture {named}' if named else ''} is not supported; "
            f"supported are causal language models of model_type {', '.join(FAMILIES)}"
        )
    if named and family.__name__ not in named and "AutoModel" in str(raw.get("auto_map")):
        raise StartupError(f"architecture {named} is the model's own code, in auto_map, which this server does not run")
    return family
