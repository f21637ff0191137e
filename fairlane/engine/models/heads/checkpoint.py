"""The weights of an EAGLE-3 or Medusa head, which are often published as a pickle."""

import re
from pathlib import Path
from typing import Final

import torch

from fairlane.engine.backends.grouped import GroupedWeight
from fairlane.errors import StartupError
from fairlane.files import reading_tensors
from fairlane.model_folder import HEAD_FILES

# The inverse of d2t; d2t where it changes nothing; speculators' copies for training; Medusa's heads beyond those used.
_UNUSED: Final = re.compile(r"t2d$|d2t$|verifier_|rotary_emb|(blocks\.|lm_heads\.)?\d+\.")


class HeadCheckpoint:
    dtype = torch.bfloat16

    def __init__(self, folder: Path) -> None:
        path = next((folder / name for name in HEAD_FILES if (folder / name).exists()), None)
        if not path:
            raise StartupError(f"{folder} has no weights; a draft head's are in one of {', '.join(HEAD_FILES)}")
        self._path = path
        with reading_tensors(path, "it may be an unfinished download, or hold something other than named tensors"):
            stored = dict(torch.load(path, map_location="cpu", weights_only=True))
            self._unread = {re.sub(r"^(model|medusa_heads?)\.", "", name): tensor for name, tensor in stored.items()}
        self._names = set(self._unread)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._unread.pop(name, None)
        if not isinstance(tensor, torch.Tensor):
            raise StartupError(f"{self._path} has no tensor {name}, which its config.json requires")
        if tensor.shape != shape:
            raise StartupError(f"{name} in {self._path} has shape {list(tensor.shape)}; this model needs {list(shape)}")
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise StartupError(f"{name} in {self._path} holds NaN or infinity; train or download the head again")
        return tensor.detach()

    def quantized(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> GroupedWeight | None:
        return None

    def finish(self) -> None:
        unread = [name for name in self._unread if not _UNUSED.match(name)]
        self._unread.clear()
        if unread:
            raise StartupError(f"{self._path} has tensors that Fairlane does not apply, such as {min(unread)}")
