"""Finds a model's files, by folder or hub name."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from fairlane.errors import StartupError
from fairlane.files import read_json

WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
]
_WEIGHT_FILES = [WEIGHTS_INDEX, "model*.safetensors"]


def find_model(model: str, *, weights: bool) -> Path:
    """The model's folder. A hub model is downloaded once; after that, no start needs the network."""

    def needed(cached: Path) -> list[Path]:
        small = [cached / "config.json", cached / "tokenizer.json", cached / "tokenizer_config.json"]
        return small + (weight_files(cached) if weights else [])

    return _find(model, _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES, needed)


def _find(model: str, patterns: list[str], needed: Callable[[Path], list[Path]]) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or model.startswith((".", "/", "~")):
        raise StartupError(f"{model} is not a folder; give a model's folder, or a hub name such as org/model")
    try:
        with suppress(LocalEntryNotFoundError):
            cached = Path(snapshot_download(model, allow_patterns=patterns, local_files_only=True))
            if all(path.exists() for path in needed(cached)):
                return cached
        return Path(snapshot_download(model, allow_patterns=patterns))
    except StartupError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise StartupError(f"{model} is not a folder, and could not be downloaded from the hub: {error}") from error


def find_config(model: str) -> Path:
    """A folder that has the model's config.json. Nothing else is downloaded."""
    return _find(model, ["config.json"], lambda cached: [cached / "config.json"])


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists() or not (folder / WEIGHTS_INDEX).exists():
        return [folder / WEIGHTS_FILE]
    shards = read_json(folder / WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict):
        raise StartupError(f"{folder / WEIGHTS_INDEX} has no weight_map")
    return [folder / name for name in sorted(set(shards.values()))]
