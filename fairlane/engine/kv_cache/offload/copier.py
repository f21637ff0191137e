"""Copies pages out of the model's KV tensors as bytes, and back in."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch

from fairlane.engine.kv_cache.offload.store import Page


class PoolCopier:
    """A page's bytes are each layer's in turn. On a GPU, a copy first waits for the launched step."""

    def __init__(self, pools: Sequence[torch.Tensor], synchronize: Callable[[], None]) -> None:
        self._pools = [pool.flatten(1).view(torch.uint8) for pool in pools]
        # On the CPU numpy copies, as torch's own threads would fight the kernels' for the cores.
        self._arrays = [pool.numpy() for pool in self._pools if pool.is_cpu]
        self._synchronize = synchronize
        offsets = accumulate((pool.shape[1] for pool in self._pools), initial=0)
        self._spans = [slice(*ends) for ends in pairwise(offsets)]  # of each layer, in a page's bytes
        self.page_bytes = sum(pool.shape[1] for pool in self._pools)

    def export(self, pages: Sequence[int]) -> list[bytes]:
        if not pages:
            return []
        self._synchronize()
        if self._arrays:
            return [b"".join([array[page].data for array in self._arrays]) for page in pages]
        index = torch.tensor(pages, device=self._pools[0].device)
        return [row.tobytes() for row in torch.cat([pool[index] for pool in self._pools], 1).cpu().numpy()]

    def load(self, pages: Sequence[int], contents: Sequence[Page]) -> None:
        self._synchronize()
        rows = [np.frombuffer(content, np.uint8) for content in contents]
        if self._arrays:
            for page, row in zip(pages, rows, strict=True):
                for array, span in zip(self._arrays, self._spans, strict=True):
                    array[page] = row[span]
        else:
            index = torch.as_tensor(list(pages), device=self._pools[0].device)
            stacked = torch.as_tensor(np.stack(rows), device=self._pools[0].device)
            for pool, span in zip(self._pools, self._spans, strict=True):
                pool[index] = stacked[:, span]
