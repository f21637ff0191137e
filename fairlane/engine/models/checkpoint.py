"""Sources of weights: safetensors files, or random numbers of the right shapes."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from fairlane.engine.layers.context import NamedTensors
from fairlane.engine.layers.embedding import EMBEDDING, LM_HEAD
from fairlane.engine.models.hf_config import HFConfig
from fairlane.errors import StartupError
from fairlane.model_folder import WEIGHTS_FILE, weight_files

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

_TABLES = f"{EMBEDDING}.weight", f"{LM_HEAD}.weight"


class Checkpoint(NamedTensors, Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    def finish(self) -> None:
        """Called after the model has read all its tensors. Raises if some were left unread."""


class SafetensorsCheckpoint:
    """A file is mapped anew for each tensor, so loading never holds more than a tensor or two beside the result."""

    def __init__(self, folder: Path, is_wanted: Callable[[str], bool] = bool, *, quiet: bool = False) -> None:
        self._folder = folder
        self._quiet = quiet
        self._files: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name in there
        for path in weight_files(folder):
            with _open(path) as file:
                self._files |= {_full_name(stored): (path, stored) for stored in file.keys()}  # noqa: SIM118
        self._unread = {name for name in self._files if is_wanted(name) and not name.endswith("rotary_emb.inv_freq")}
        self._progress: tqdm[Any] | None = None

    @property
    def dtype(self) -> torch.dtype:
        path, stored = self._locate(next((name for name in _TABLES if name in self), _TABLES[0]))
        with _open(path) as file:
            return _dtype_of(file, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        path, stored = self._locate(name)
        with _open(path) as file:
            _dtype_of(file, stored)
            tensor: torch.Tensor = file.get_tensor(stored)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if self._progress is None:
            self._progress = tqdm(
                total=len(self._unread), desc="Loading weights", unit=" tensors", mininterval=0.5, disable=self._quiet
            )
        if name in self._unread:
            self._progress.update()
            self._unread.remove(name)
        return tensor

    def finish(self) -> None:
        if self._progress is not None:
            self._progress.close()
        if self._unread:
            raise StartupError(
                f"{self._folder} has tensors that its config.json does not account for, such as {min(self._unread)} "
                f"({len(self._unread)} in all)"
            )

    def _locate(self, name: str) -> tuple[Path, str]:
        if name not in self._files:
            raise StartupError(f"{self._folder} has no tensor {name}, which its config.json requires")
        return self._files[name]


def _full_name(stored: str) -> str:
    """A multimodal checkpoint nests its text model. One of the base model alone leaves out the prefix."""
    stored = stored.removeprefix("language_model.").replace("model.language_model.", "model.", 1)
    return f"model.{stored}" if stored.startswith(("embed_tokens.", "layers.", "norm.")) else stored


def _open(path: Path) -> Any:
    if not path.exists():
        hint = "; weights must be in safetensors format" if path.name == WEIGHTS_FILE else ""
        raise StartupError(f"{path} is missing{hint}")
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
            raise StartupError(f"{path} is only a Git LFS pointer; run `git lfs pull` in its folder") from error
        raise StartupError(f"{path} is damaged or incomplete: {error}") from error


def _dtype_of(file: Any, name: str) -> torch.dtype:
    stored = file.get_slice(name).get_dtype()
    if stored not in _DTYPES:
        raise StartupError(
            f"{name} is stored as {stored}, which is not supported; supported types: {', '.join(_DTYPES)}"
        )
    return _DTYPES[stored]


class DummyCheckpoint:
    """For timing a model without downloading its weights."""

    dtype = torch.bfloat16

    def __init__(self, hf: HFConfig, device: str = "cpu") -> None:
        self._hf = hf
        self._random = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if len(shape) == 1 and re.search(r"norm(_\d)?\.weight$|scal(e|ar)$", name):
            return torch.full(shape, self._hf.dummy_norm_weight(name, shape[0]))
        numbers = torch.empty(shape, dtype=self.dtype, device=self._random.device)
        return numbers.uniform_(-0.03, 0.03, generator=self._random)

    def finish(self) -> None:
        pass
