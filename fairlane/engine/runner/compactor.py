"""KV compression's arithmetic, in torch, over the page layout that every backend shares.

Each KV head of each layer chooses its own tokens, and all keep as many. Keys are stored after RoPE, so attention does
not depend on the order of a cache's tokens. An eviction therefore moves only the kept tokens that lie beyond the
cache's new end, into the slots of evicted ones. They are moved bit for bit, and never quantized again.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Final

import torch
from torch import Tensor
from torch.nn import functional

from fairlane.engine.kv_cache.compressing_manager import Compaction
from fairlane.engine.kv_cache.compression import CompressedSpec
from fairlane.engine.models.cache import ModelCache
from fairlane.engine.runner.query_recorder import query_view

# Of one temporary tensor: on a CPU what a cache holds, and on a GPU what its spare memory does.
_TILE_NUMBERS: Final = {"cpu": 1 << 19, "cuda": 1 << 24}


class TorchCompactor:
    """On a CPU, heads go to threads of our own, as torch's would spin on the kernels' cores afterwards."""

    def __init__(
        self,
        spec: CompressedSpec,
        cache: ModelCache,
        scales: Sequence[float],
        synchronize: Callable[[], None],
        threads: int,
    ) -> None:
        """`scales` is each layer's factor on a query's product with a key."""
        self.spec = spec
        self._layout, self._pool = cache.all_heads()
        self.heads = self._layout.kv_heads
        self.parallel_heads = threads if self._pool.is_cpu else 1
        self._device = self._pool.device
        self._scales = torch.tensor(scales, device=self._device).repeat_interleave(self.heads // len(scales))
        self._synchronize = synchronize
        self._tile_numbers = _TILE_NUMBERS[self._device.type]
        self._threads = ThreadPoolExecutor(self.parallel_heads, "fairlane-compactor", torch.set_num_threads, (1,))

    def close(self) -> None:
        self._threads.shutdown()

    def run(self, compaction: Compaction, heads: range) -> float:
        self._synchronize()
        began_s = time.perf_counter()
        head_numbers = compaction.tokens * max(compaction.queries * self.spec.group_heads, self.spec.head_dim)
        size = max(1, min(self._tile_numbers // head_numbers, len(heads) // self.parallel_heads))
        parts = [slice(first, min(first + size, heads.stop)) for first in heads[::size]]
        if self._pool.is_cpu:
            for done in wait([self._threads.submit(self._compact, compaction, part) for part in parts]).done:
                done.result()
        else:
            for part in parts:
                self._compact(compaction, part)
            self._synchronize()
        return time.perf_counter() - began_s

    def _compact(self, compaction: Compaction, heads: slice) -> None:
        pool, tokens, queries = self._pool[:, heads], compaction.tokens, compaction.queries
        pages = self._index(compaction.pages)
        scores = self._attention(compaction, pool, pages, self._scales[heads])
        positions = torch.arange(compaction.end - tokens, compaction.end, device=self._device).float()
        records = torch.stack([scores, positions.expand_as(scores)], 2)  # [head, token, score or position]
        if earlier := tokens - queries if compaction.score_pages else 0:
            saved = self._load_records(compaction, pool, earlier)
            records[:, :earlier, 0] += saved[..., 0]
            records[:, :earlier, 1] = saved[..., 1]
        if compaction.targets:
            records = self._evict(compaction, pool, pages, records)
        if compaction.score_pages:
            self._save_records(compaction, pool, records)

    def _attention(self, compaction: Compaction, pool: Tensor, pages: Tensor, scales: Tensor) -> Tensor:
        """[head, token]: the probabilities that each token gets from the recorded queries, summed."""
        spec, tokens, count = self.spec, compaction.tokens, compaction.queries
        keys = self._layout.read_keys(pool[pages])[:, :tokens].transpose(1, 2)
        recorded = query_view(pool.view(torch.float32), spec.head_dim)[self._index(compaction.query_pages)]
        queries = recorded.transpose(0, 1).flatten(1, 2)[:, : count * spec.group_heads] * scales[:, None, None]
        latest = torch.arange(count, device=self._device)
        is_future = (latest > latest[:, None]).repeat_interleave(spec.group_heads, 0)
        total = queries.new_zeros(len(queries), tokens)
        rows = max(1, self._tile_numbers // tokens)
        for first in range(0, len(is_future), rows):
            logits = torch.bmm(queries[:, first : first + rows], keys)
            logits[..., tokens - count :].masked_fill_(is_future[first : first + rows], -torch.inf)
            total += logits.softmax(2).sum(1)
        return total

    def _evict(self, compaction: Compaction, pool: Tensor, pages: Tensor, records: Tensor) -> Tensor:
        """Returns the kept tokens' records, in their new order."""
        kept_tokens, targets = self.spec.kept_tokens, self._index(compaction.targets)
        is_kept = self._choose(records, compaction.end)
        heads, holes = (~is_kept[:, :kept_tokens]).nonzero().unbind(1)
        moved = is_kept[:, kept_tokens:].nonzero()[:, 1] + kept_tokens  # each head has as many as it has holes
        is_new = targets != pages[: len(targets)]
        pool[targets[is_new]] = pool[pages[: len(targets)][is_new]]
        source, target = self._slots(pages, moved, heads), self._slots(targets, holes, heads)
        for view in replace(self._layout, kv_heads=pool.shape[1]).token_views(pool):
            view[target] = view[source]
        records[heads, holes] = records[heads, moved]
        return records[:, :kept_tokens]

    def _choose(self, records: Tensor, end: int) -> Tensor:
        """[head, token]: whether it is recent, or among the others with the highest scores."""
        spec, (scores, positions) = self.spec, records.unbind(2)
        is_recent = positions >= end - spec.recent_tokens
        if (width := spec.smoothing_tokens) > 1:  # only at a first eviction, when the tokens are in order
            scores = functional.avg_pool1d(scores.masked_fill(is_recent, 0), width, 1, width // 2)
        best = scores.masked_fill(is_recent, torch.inf).topk(spec.kept_tokens, sorted=False).indices
        return torch.zeros_like(is_recent).scatter_(1, best, True)

    def _slots(self, pages: Tensor, tokens: Tensor, heads: Tensor) -> tuple[Tensor, ...]:
        """Indices into `KvLayout.token_views`."""
        offsets, side_by_side = tokens % self._layout.page_tokens, 2 if self._layout.is_paired else 1
        return pages[tokens // self._layout.page_tokens], offsets // side_by_side, offsets % side_by_side, heads

    def _load_records(self, compaction: Compaction, pool: Tensor, tokens: int) -> Tensor:
        pages = self._index(compaction.score_pages[: self.spec.score_pages(tokens)])
        return self._record_view(pool)[pages].transpose(0, 1).flatten(1, 2)[:, :tokens]

    def _save_records(self, compaction: Compaction, pool: Tensor, records: Tensor) -> None:
        pages = self._index(compaction.score_pages[: self.spec.score_pages(records.shape[1])])
        padded = functional.pad(records, (0, 0, 0, -records.shape[1] % self.spec.scores_per_page))
        self._record_view(pool)[pages] = torch.unflatten(padded, 1, (len(pages), -1)).transpose(0, 1)

    def _record_view(self, pool: Tensor) -> Tensor:
        """[page, head, token, score or position]."""
        return torch.unflatten(pool.view(torch.float32)[..., : 2 * self.spec.scores_per_page], 2, (-1, 2))

    def _index(self, pages: Sequence[int]) -> Tensor:
        return torch.tensor(pages, dtype=torch.int64, device=self._device)
