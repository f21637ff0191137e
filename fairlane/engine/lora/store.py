"""Reads adapters' files, and puts them in a backend's slots."""

import hashlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Final

import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fairlane.engine.backends.lora import Factors
from fairlane.engine.lora.sites import AdapterSites, Source
from fairlane.engine.step_plan import AdapterUnusable, LoadedAdapter
from fairlane.engine_api import Adapter

UPLOAD_BYTES = 4 << 20  # of one adapter in one step
_DTYPES: Final = ("F32", "F16", "BF16")
_KINDS: Final = ("lora_A", "lora_B", "scale")

Upload = Callable[[Tensor, NDArray[Any]], None]


class SlotStore:
    """A runner's `AdapterStore`. One whose slots are on a device gives `upload`."""

    def __init__(self, sites: AdapterSites, weight_bytes: int, upload: Upload | None = None) -> None:
        assert sites.slots
        self.slot_count = sites.slot_count
        self._slots = sites.slots
        self._sources = sites.sources
        self.targets = dict(sites.targets)
        self._max_rank = sites.max_rank
        self._weight_bytes = weight_bytes
        self._upload = upload

    def read(self, adapter: Adapter) -> LoadedAdapter:
        try:
            with adapter.path.open("rb") as stream:
                if hashlib.file_digest(stream, "sha256").hexdigest() != adapter.content_hash:
                    raise AdapterUnusable("its file is damaged: the content does not match its hash")
            with _open(adapter) as file:
                by_module = self._ranks(file)
                ranks = [by_module.get(source.module, 0) for source in self._sources]
                used = [source for source in self._sources if source.module in by_module]
                packed = self._slots.pack(ranks, (_read_factors(file, source) for source in used))
        except (OSError, SafetensorError) as error:
            raise AdapterUnusable(f"its file cannot be read: {error}") from error
        return LoadedAdapter(packed, packed.nbytes / self._weight_bytes)

    def install(self, slot: int, loaded: LoadedAdapter) -> Iterator[None]:
        sent_bytes = 0
        for target, source in self._slots.assign(slot, loaded.packed):
            assert self._upload
            data = source.view(-1).view(torch.uint8).numpy()
            for first in range(0, len(data), UPLOAD_BYTES):
                if sent_bytes >= UPLOAD_BYTES:
                    sent_bytes = 0
                    yield
                piece = data[first : first + UPLOAD_BYTES]
                self._upload(target.view(-1).view(torch.uint8)[first:], piece)
                sent_bytes += len(piece)

    def clear(self, slot: int) -> None:
        self._slots.clear(slot)

    def close(self) -> None:
        for slot in range(self.slot_count):
            self.clear(slot)

    def _ranks(self, file: Any) -> dict[str, int]:
        """By module. The model may have been replaced by another since the gateway checked the file."""
        names = set(file.keys())
        ranks = {}
        for module in sorted({name.rpartition(".")[0] for name in names}):
            if module not in self.targets:
                raise AdapterUnusable(f"it changes {module}, which this model cannot adapt")
            if not all(f"{module}.{kind}" in names for kind in _KINDS):
                raise AdapterUnusable(f"{module} needs all of {', '.join(_KINDS)}")
            a, b, scale = tensors = [file.get_slice(f"{module}.{kind}") for kind in _KINDS]
            outputs, inputs = self.targets[module]
            rank = next(iter(a.get_shape()), 0)
            if (a.get_shape(), b.get_shape(), math.prod(scale.get_shape())) != ([rank, inputs], [outputs, rank], 1):
                raise AdapterUnusable(f"its {module} does not have this model's {outputs} outputs and {inputs} inputs")
            if not 0 < rank <= self._max_rank:
                raise AdapterUnusable(f"its {module} has rank {rank}, and --max-lora-rank is {self._max_rank}")
            if any(tensor.get_dtype() not in _DTYPES for tensor in tensors):
                raise AdapterUnusable(f"its {module} is not float32, float16 or bfloat16")
            ranks[module] = rank
        if len(names) != len(_KINDS) * len(ranks) or not ranks:
            raise AdapterUnusable(f"its tensors must be the {', '.join(_KINDS)} of one module or more")
        return ranks


def _open(adapter: Adapter) -> Any:
    return safe_open(adapter.path, "pt", backend="pread")  # with mmap, each tensor that is read leaks 64 bytes


def _read_factors(file: Any, source: Source) -> Factors:
    a, b, scale = (file.get_tensor(f"{source.module}.{kind}") for kind in _KINDS)
    a, a_scale = _normalized(a if source.inputs is None else a[:, source.inputs.start : source.inputs.stop])
    b, b_scale = _normalized(b if source.outputs is None else b[source.outputs])
    total = float(scale) * a_scale * b_scale
    if not abs(total) <= torch.finfo(torch.float32).max:
        raise AdapterUnusable(f"its {source.module} has numbers that are too large, or not finite")
    return Factors(a, b, total)


def _normalized(matrix: Tensor) -> tuple[Tensor, float]:
    """As float32 numbers within 1, and their scale: a power of two, so that nothing is rounded."""
    matrix = matrix.to(torch.float32, copy=True)
    peak = max(abs(float(bound)) for bound in torch.aminmax(matrix))
    scale = 2.0 ** max(-100, math.frexp(peak)[1]) if math.isfinite(peak) else math.nan
    return matrix.mul_(1 / scale), scale
