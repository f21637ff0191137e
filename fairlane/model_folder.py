"""Finds a model's files, by folder or hub name."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fairlane.errors import StartupError
from fairlane.files import read_json
from fairlane.hub import CONFIG_FILE, CommitGone, Snapshot, describe_failure
from fairlane.pooling_config import MODULES_FILE, module_files

logger = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
HEAD_FILES = (WEIGHTS_FILE, "medusa_lm_head.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")
TRAINING_MARK = Path("training/model.sha256")  # what `fairlane train-draft` writes first in its output folder

_OPTIONAL_FILES = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
_PARALLEL_DOWNLOADS = 8
# Multimodal model types whose text model is served, and whether they tie its embeddings unless they say otherwise.
_MULTIMODAL = {"gemma3": True, "gemma4": True, "qwen3_5": False, "qwen3_5_moe": False}


def find_model(model: str, revision: str | None = None, *, weights: bool) -> Path:
    """The model's folder. A hub model's files all come from one commit, and once cached they work offline."""

    def fetch(snapshot: Snapshot) -> None:
        snapshot.fetch("tokenizer.json")
        if weights:
            _fetch_weights(snapshot)
        for name in _OPTIONAL_FILES:
            snapshot.fetch(name, optional=True)
        _fetch_modules(snapshot, weights=weights)
        if weights and snapshot.unchecked:
            logger.info("Using the cached %s; could not check the hub for %s", model, ", ".join(snapshot.unchecked))

    return _find(model, revision, fetch)


def find_config(model: str, revision: str | None = None) -> Path:
    """A folder that has the model's config.json. Nothing else is downloaded."""
    return _find(model, revision, lambda snapshot: None)


def find_head(name: str) -> Path:
    """The folder of a draft head, with its weights."""

    def fetch(snapshot: Snapshot) -> None:
        any(snapshot.fetch(file, optional=True) for file in HEAD_FILES)

    return _find(name, None, fetch)


def find_pooling_config(model: str, revision: str | None = None) -> Path:
    """As `find_config`, with the small files that say whether and how the model makes embeddings."""

    def fetch(snapshot: Snapshot) -> None:
        snapshot.fetch("tokenizer_config.json", optional=True)
        _fetch_modules(snapshot, weights=False)

    return _find(model, revision, fetch)


def commit_of(model: str, folder: Path) -> str | None:
    """The hub commit that `find_model` gave for this model, or None if the model is a folder."""
    return None if Path(model).expanduser().is_dir() else folder.name


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """config.json's keys for the text model. A multimodal checkpoint keeps most of them in `text_config`."""
    model_type, text = str(config.get("model_type")), config.get("text_config")
    if model_type not in _MULTIMODAL:
        return config
    if not isinstance(text, dict):
        raise StartupError(f"model_type {model_type!r} needs the object text_config")
    outer = {
        key: config[key] for key in ("dtype", "torch_dtype", "eos_token_id", "quantization_config") if config.get(key)
    }
    is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", _MULTIMODAL[model_type]))
    return text | outer | {"model_type": f"{model_type}_text", "tie_word_embeddings": is_tied}


def read_vocabulary(folder: Path) -> object:
    """Equal for two models whose token ids mean the same."""
    path = folder / "tokenizer.json"
    return read_json(path).get("model", {}).get("vocab") if path.exists() else None


def weight_files(folder: Path) -> list[Path]:
    entry = _named_weights(folder)
    if entry is None:
        is_sharded = (folder / WEIGHTS_INDEX).exists() and not (folder / WEIGHTS_FILE).exists()
        entry = WEIGHTS_INDEX if is_sharded else WEIGHTS_FILE
    if not entry.endswith(".json"):
        return [folder / entry]
    shards = read_json(folder / entry).get("weight_map")
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise StartupError(f"{folder / entry} needs a weight_map, which maps each tensor's name to its file")
    return [folder / name for name in sorted(set(shards.values()))]


def _named_weights(folder: Path) -> str | None:
    """The weights' file or index, if config.json names one."""
    name = read_json(folder / CONFIG_FILE).get("transformers_weights")
    return None if name is None else str(name)


def _fetch_weights(snapshot: Snapshot) -> None:
    if name := _named_weights(snapshot.folder):
        snapshot.fetch(name)
    elif not (snapshot.folder / WEIGHTS_INDEX).exists() and not snapshot.fetch(WEIGHTS_FILE):
        snapshot.fetch(WEIGHTS_INDEX)
    names = [str(path.relative_to(snapshot.folder)) for path in weight_files(snapshot.folder)]
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        list(pool.map(snapshot.fetch, names))


def _fetch_modules(snapshot: Snapshot, *, weights: bool) -> None:
    """sentence-transformers' files."""
    if snapshot.fetch(MODULES_FILE, optional=True):
        for name in module_files(snapshot.folder, weights=weights):
            snapshot.fetch(name, optional=True)


def _find(model: str, revision: str | None, fetch: Callable[[Snapshot], None]) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"--revision is for a hub name, and {model} is a folder; leave it out")
        _check_folder(folder)
        return folder
    if folder.exists() or model.startswith((".", "/", "~")):
        raise StartupError(f"{model} is not a folder; give a model's folder, or a hub name such as org/model")
    try:
        try:
            fetch(snapshot := Snapshot(model, revision))
        except CommitGone:
            fetch(snapshot := Snapshot(model, revision, refresh=True))
    except StartupError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        at = f" at --revision {revision}" if revision else ""
        message = f"{model} is not a folder, and could not be downloaded from the hub{at}: {describe_failure(error)}"
        raise StartupError(message) from error
    return snapshot.folder


def _check_folder(folder: Path) -> None:
    if (folder / "adapter_config.json").exists() and any(folder.glob("adapter_model.*")):
        raise StartupError(
            f"{folder} holds a PEFT adapter, not a model; serve its base model and upload it with POST /v1/adapters, "
            "or merge it into its base model with merge_and_unload and save that to a folder of its own"
        )
    if not (folder / CONFIG_FILE).exists():
        if (folder / TRAINING_MARK).exists():
            raise StartupError(f"{folder} has no head yet; run the same `fairlane train-draft` again to finish it")
        inner = sorted([*folder.glob(f"*/{CONFIG_FILE}"), *folder.glob(f"snapshots/*/{CONFIG_FILE}")])
        hint = f"did you mean {inner[-1].parent}?" if inner else "give a folder as transformers' save_pretrained writes"
        raise StartupError(f"{folder} has no {CONFIG_FILE}; {hint}")
