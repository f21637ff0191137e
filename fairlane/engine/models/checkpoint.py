"""Sources of weights: safetensors files, or random numbers of the right shapes."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups
from fairlane.engine.layers.context import NamedTensors
from fairlane.engine.layers.embedding import EMBEDDING, LM_HEAD
from fairlane.engine.models.hf_config import HFConfig
from fairlane.engine.models.quantized.scheme import FLOATS, Scheme, StoredWeight, part_name
from fairlane.errors import StartupError
from fairlane.model_folder import WEIGHTS_FILE, weight_files

# Activations and KV are never rounded with a checkpoint's own scales, and the rest repeats what config.json says.
_UNUSED = re.compile(
    r"rotary_emb\.inv_freq$|[._](input|output|activation|k|v|q|kv|prob)_(scale|scale_ub|zero_point)$|\.weight_shape$"
)

_TABLES = f"{EMBEDDING}.weight", f"{LM_HEAD}.weight"


class Checkpoint(NamedTensors, Protocol):
    @property
    def dtype(self) -> torch.dtype: ...

    def finish(self) -> None:
        """Called after the model has read all its tensors. Raises if some were left unread."""


class SafetensorsCheckpoint:
    """A file is mapped anew for each tensor, so loading never holds more than a tensor or two beside the result."""

    def __init__(
        self,
        folder: Path,
        scheme: Scheme | None = None,
        is_wanted: Callable[[str], bool] = bool,
        *,
        quiet: bool = False,
    ) -> None:
        self._scheme = scheme
        self._folder = folder
        self._quiet = quiet
        self._files: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name in there
        for path in weight_files(folder):
            with _open(path) as file:
                self._files |= {_full_name(stored): (path, stored) for stored in file.keys()}  # noqa: SIM118
        self._unread = {name for name in self._files if is_wanted(name) and not _UNUSED.search(name)}
        self._progress: tqdm[Any] | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self._map(next((name for name in _TABLES if name in self._files), _TABLES[0]), FLOATS).dtype

    def __contains__(self, name: str) -> bool:
        parts = ["", "_packed", "_blocks", *([".qweight"] if name.endswith(".weight") else [])]
        return any(part_name(name, part) in self._files for part in parts)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._read(name, FLOATS)
        if tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def quantized(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> GroupedWeight | None:
        if not self._scheme:
            return None
        return self._scheme.read(StoredWeight(name, outputs, inputs, self._files, self._read, expert))

    def finish(self) -> None:
        if self._progress is not None:
            self._progress.close()
        if unread := [name for name in self._unread if not self._is_placeholder(name)]:
            raise StartupError(
                f"{self._folder} has tensors that its config.json does not account for, such as {min(unread)} "
                f"({len(unread)} in all)"
            )

    def _is_placeholder(self, name: str) -> bool:
        """Some quantizers save a bias or a zero point of 0 for each layer that has none."""
        if not self._scheme or not name.endswith((".bias", "_zero_point")):
            return False
        return not self._map(name).float().any()

    def _read(self, name: str, dtypes: Collection[torch.dtype]) -> torch.Tensor:
        tensor = self._map(name, dtypes)
        if self._progress is None:
            self._progress = tqdm(
                total=len(self._unread), desc="Loading weights", unit=" tensors", mininterval=0.5, disable=self._quiet
            )
        if name in self._unread:
            self._progress.update()
            self._unread.remove(name)
        return tensor

    def _map(self, name: str, dtypes: Collection[torch.dtype] = ()) -> torch.Tensor:
        path, stored = self._locate(name)
        with _open(path) as file:
            tensor: torch.Tensor = file.get_tensor(stored)
        if dtypes and tensor.dtype not in dtypes:
            found, *wanted = (str(dtype).removeprefix("torch.") for dtype in (tensor.dtype, *dtypes))
            raise StartupError(f"{name} is stored as {found}, but config.json implies {' or '.join(wanted)}")
        return tensor

    def _locate(self, name: str) -> tuple[Path, str]:
        if name in self and name not in self._files:
            raise StartupError(
                f"{self._folder} has a quantized {name}, but no quantization_config that describes it; if there is a "
                "quantize_config.json or quant_config.json, copy it to that key of config.json, with a quant_method"
            )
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


class DummyCheckpoint:
    """For timing a model without downloading its weights."""

    dtype = torch.bfloat16

    def __init__(self, hf: HFConfig, scheme: Scheme | None = None, device: str = "cpu") -> None:
        self._hf = hf
        self._typical = scheme.typical if scheme else None
        self._host_random = torch.Generator().manual_seed(0)
        self._random = torch.Generator(device).manual_seed(0)

    def __contains__(self, name: str) -> bool:
        return False

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        if len(shape) == 1 and re.search(r"norm(_\d)?\.weight$|scal(e|ar)$", name):
            return torch.full(shape, self._hf.dummy_norm_weight(name, shape[0]))
        numbers = torch.empty(shape, dtype=self.dtype, device=self._random.device)
        return numbers.uniform_(-0.03, 0.03, generator=self._random)

    def quantized(self, name: str, outputs: int, inputs: int, expert: int | None = None) -> GroupedWeight | None:
        typical = self._typical
        if not typical or (".experts." if typical.only_experts else ".layers.") not in name:
            return None
        code, groups = typical.code, even_groups(inputs, typical.group_size)
        codes = torch.randint(1 << code.bits, (outputs, inputs), dtype=torch.uint8, generator=self._host_random)
        if code == Code.FP8:
            codes &= 0xCF  # at most 7.5, and never NaN
        elif code.zero:
            codes.clamp_(min=1)  # so that their mean is 0
        scales = torch.empty(outputs, int(groups[-1]) + 1).uniform_(0.02, 0.04, generator=self._host_random)
        if code == Code.FP8:  # in blocks
            scales = scales[even_groups(outputs, 128)]
        elif code == Code.FP4:
            scales = scales.log2().round().exp2()
        zeros = torch.full(scales.shape, code.zero, dtype=torch.uint8) if typical.has_zeros else None
        groups = groups.flip(0) if typical.has_act_order else groups
        return GroupedWeight(code, codes, (scales / (code.zero or 4)).to(self.dtype), groups, zeros)

    def finish(self) -> None:
        pass
