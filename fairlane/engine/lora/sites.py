"""The matrices of a model that adapters may change, and the checkpoint's modules that they are made of."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Final, NamedTuple

import torch
from torch import Tensor

from fairlane.engine.backends.lora import Part, Site, Slots
from fairlane.engine_api import AdapterTargets

_ATTENTION_INPUT: Final = re.compile(r"(self_attn|linear_attn)\.(?!o_proj|out_proj)")


class Source(NamedTuple):
    """Where a part's numbers are in one of transformers' modules."""

    module: str
    shape: tuple[int, int]  # the module's outputs and inputs
    outputs: Tensor | None = None  # the part's, as indices. None stands for all
    inputs: range | None = None  # likewise

    @property
    def size(self) -> int:
        return self.shape[0] if self.outputs is None else len(self.outputs)

    @property
    def indices(self) -> Tensor:
        return torch.arange(self.shape[0]) if self.outputs is None else self.outputs

    def select(self, chosen: Tensor | range) -> "Source":
        if isinstance(chosen, range):
            return self if len(chosen) == self.size else self.select(torch.arange(chosen.start, chosen.stop))
        return self._replace(outputs=self.indices[chosen])


class AdapterSites:
    """Layers add their sites as they are built. Until it has `slots`, a model takes no adapters."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.sources: list[Source] = []  # of each part
        self.slots: Slots | None = None
        self.slot_count = 0
        self.max_rank = 0

    @property
    def targets(self) -> AdapterTargets:
        return {source.module: source.shape for source in self.sources} if self.slots else {}

    def add(self, sources: Sequence[Source], *, is_gated: bool) -> Site:
        """Neighbours from one module become one part, as they have the same first factor."""
        merged: list[Source] = []
        for source in sources:
            if merged and merged[-1].module == source.module:
                merged[-1] = source._replace(outputs=torch.cat([merged[-1].indices, source.indices]))
            else:
                merged.append(source)
        sizes = [source.size for source in merged]
        inputs = len(merged[0].inputs or range(merged[0].shape[1]))
        site = Site(inputs, list(map(Part, accumulate(sizes, initial=0), sizes)), len(self.sources), is_gated)
        self.sites.append(site)
        self.sources += merged
        return site

    def narrow_to_outputs(self, last_layer: str) -> None:
        """From its attention's output projection on, the last layer computes only the batch's outputs."""
        for site in self.sites:
            _, found, name = self.sources[site.first_part].module.partition(f"{last_layer}.")
            site.of_outputs = bool(found) and not _ATTENTION_INPUT.match(name)
