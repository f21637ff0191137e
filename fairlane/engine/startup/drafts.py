"""Finds what the settings say to draft with: a draft model, a draft head, or the checkpoint's own MTP layer."""

from dataclasses import replace
from pathlib import Path

from fairlane.config import Settings
from fairlane.engine.models.checkpoint import SafetensorsCheckpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.features import NO_TAPS, Taps
from fairlane.engine.models.heads.base import HeadConfig
from fairlane.engine.models.heads.checkpoint import HeadCheckpoint
from fairlane.engine.models.heads.mtp import read_mtp
from fairlane.engine.models.heads.registry import read_head
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.runners import ModelSource, open_model
from fairlane.errors import StartupError
from fairlane.model_folder import find_config, find_head, find_model, read_vocabulary, weight_files

_NAMES = {"draft": "a draft model", "eagle": "an EAGLE-3 head", "medusa": "a Medusa head"}


def read_drafts(settings: Settings, folder: Path, config: ModelConfig) -> list[ModelConfig]:
    """None or one. No weights are downloaded, so `auto` finds an MTP layer only if the model's are there."""
    draft: ModelConfig
    if settings.draft_model:
        draft = _read_named(settings, settings.draft_model, config)
    elif settings.speculative == "mtp":
        if not config.hf.mtp_names:
            raise StartupError("--speculative mtp needs a DeepSeek-V3, GLM or Qwen3.5 checkpoint with an MTP layer")
        draft = read_mtp(config)
    elif settings.speculative == "auto" and _may_use_mtp(settings) and _has_mtp_weights(folder, config):
        draft = read_mtp(config)
    else:
        return []
    if isinstance(draft, HeadConfig) and settings.pipeline_parallel_size > 1:
        raise StartupError("draft heads do not work with pipeline parallelism; a draft model does")
    return [draft]


def taps_of(drafts: list[ModelConfig]) -> Taps:
    return next((draft.reads for draft in drafts if isinstance(draft, HeadConfig)), NO_TAPS)


def tapped(config: ModelConfig, taps: Taps) -> ModelConfig:
    """A head takes the page numbers of a layer that keeps all its blocks, as a draft model does."""
    if not taps.layers:
        return config
    keeps_all_blocks = config.keeps_all_blocks or None not in config.cache_groups.windows
    return replace(config, taps=taps, keeps_all_blocks=keeps_all_blocks)


def open_draft(settings: Settings, folder: Path, config: ModelConfig, draft: ModelConfig) -> ModelSource:
    """`folder` and `config` are the main model's."""
    name = settings.draft_model or ""
    if not isinstance(draft, HeadConfig):
        _require_same_tokens(name, draft, folder, config)
        return open_model(settings, find_model(name, weights=settings.load_format != "dummy"), draft)
    if draft.kind != "mtp":
        return ModelSource(draft, HeadCheckpoint(find_head(name)))
    if settings.load_format == "dummy":
        return open_model(settings, folder, draft)
    if not _has_mtp_weights(folder, config):
        raise StartupError(f"{folder} lacks the MTP layer that --speculative mtp needs, as fine-tuned models often do")
    return ModelSource(draft, SafetensorsCheckpoint(folder, config.scheme, lambda name: False, quiet=True))


def _read_named(settings: Settings, name: str, config: ModelConfig) -> ModelConfig:
    folder = find_config(name)
    head = read_head(folder, config)
    kind = head.kind if head else "draft"
    if settings.speculative not in ("auto", kind):
        raise StartupError(
            f"--draft-model {name} is {_NAMES[kind]}, and not {_NAMES[settings.speculative]}; "
            f"pass --speculative auto or {kind}"
        )
    return head or read_config(folder).as_draft()


def _may_use_mtp(settings: Settings) -> bool:
    """With several ranks it has to be asked for: rank 0 holds all of it, which shrinks every rank's KV pool."""
    return settings.ranks == 1 and settings.load_format != "dummy"


def _has_mtp_weights(folder: Path, config: ModelConfig) -> bool:
    names = config.hf.mtp_names
    if not (names and all(path.exists() for path in weight_files(folder))):
        return False
    return f"{names.projection}.weight" in SafetensorsCheckpoint(folder)


def _require_same_tokens(name: str, draft: ModelConfig, main_folder: Path, main_config: ModelConfig) -> None:
    if read_vocabulary(find_model(name, weights=False)) != read_vocabulary(main_folder):
        raise StartupError(f"--draft-model {name} has another tokenizer than the main model; choose one of its family")
    if draft.vocab_size != main_config.vocab_size:
        raise StartupError(
            f"--draft-model {name} has vocab_size {draft.vocab_size}, "
            f"and needs the main model's {main_config.vocab_size}"
        )
