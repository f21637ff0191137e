"""Tells a draft head from a draft model by its config.json, and loads one."""

from dataclasses import replace
from pathlib import Path
from typing import Final

import msgspec

from fairlane.engine.layers.quantization.registry import WeightFormats
from fairlane.engine.models.base import CausalLM
from fairlane.engine.models.checkpoint import Checkpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.heads.base import Head, HeadConfig, HeadKind
from fairlane.engine.models.heads.eagle import EagleHead, is_eagle, read_eagle
from fairlane.engine.models.heads.medusa import MedusaHead, is_medusa, read_medusa
from fairlane.engine.models.heads.mtp import MtpHead
from fairlane.errors import StartupError
from fairlane.files import read_json

_HEADS: Final[dict[HeadKind, type[Head]]] = {"eagle": EagleHead, "medusa": MedusaHead, "mtp": MtpHead}


def read_head(folder: Path, target: ModelConfig) -> HeadConfig | None:
    raw = read_json(path := folder / "config.json")
    try:
        if is_medusa(raw):
            return read_medusa(raw, target)
        return read_eagle(raw, target) if is_eagle(raw) else None
    except (msgspec.ValidationError, StartupError) as error:
        raise StartupError(f"{path}: {error}") from error


def load_head(config: HeadConfig, checkpoint: Checkpoint, target: CausalLM, formats: WeightFormats) -> Head:
    """It has no KV pool until `cache.allocate`."""
    ctx = replace(target.head_context(checkpoint, config.hf.norm_offset), formats=formats)
    head = _HEADS[config.kind](ctx, config, target)
    checkpoint.finish()
    return head
