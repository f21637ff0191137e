"""The layout of a layer's KV pages, which every backend shares.

A pool is [page][kv head][entry]. An entry is keys as [head_dim][token], then values as [token][head_dim]. In FP8 a
float32 scale for each token's key follows, and then one for each token's value. A latent entry has only the keys
and their scales.

int16 has scales too, and keeps the pairs that one instruction multiplies side by side: keys are
[pair of dimensions][token][2], and values [pair of tokens][head_dim][2].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fairlane.engine.backends import fp8
from fairlane.engine.kv_cache.spec import LatentSpec, PagedSpec

LAYOUT = 1  # increment with any change to a page's bytes, so that stale KV files on disk are not read

# Of int16 pages. The CPU's attention scales queries and probabilities so that its sums then fit an int32.
MAX_KEY_NORM = 32_766
MAX_VALUE_SIZE = 16_383

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by size in bytes


@dataclass(frozen=True)
class KvLayout:
    page_tokens: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype
    latent_dim: int = 0  # if not 0, a token's value is this many of its key's first numbers

    @classmethod
    def of(cls, spec: PagedSpec, page_tokens: int, dtype: torch.dtype) -> "KvLayout":
        if isinstance(spec, LatentSpec):
            return cls(page_tokens, 1, spec.numbers, dtype, spec.latent_dim)
        return cls(page_tokens, spec.kv_heads, spec.head_dim, dtype)

    @property
    def scaled(self) -> bool:
        return self.dtype == fp8.CODES or self.is_paired

    @property
    def is_paired(self) -> bool:
        return self.dtype == torch.int16

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def parts(self) -> int:
        """Keys and values, or keys alone."""
        return 1 if self.latent_dim else 2

    @property
    def entry_size(self) -> int:
        """In elements of `dtype`."""
        return self.parts * self.page_tokens * (self.head_dim + 4 // self.dtype.itemsize * self.scaled)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * self.entry_size * self.dtype.itemsize

    def shape(self, page_count: int) -> tuple[int, int, int]:
        return page_count, self.kv_heads, self.entry_size

    def write(self, pool: Tensor, pages: Tensor, offsets: Tensor, *parts: Tensor) -> None:
        """Stores each part, as float32 [token, kv head, head_dim]. A number that is too large saturates."""
        if self.is_paired:
            self._write_pairs(pool, pages, offsets, *parts)
            return
        for (numbers, scales), given in zip(self._parts(pool), parts, strict=True):
            if scales is None:
                largest = torch.finfo(self.dtype).max
                numbers[pages, offsets] = given.clamp(-largest, largest).to(self.dtype)
            else:
                numbers[pages, offsets], scales[pages, offsets] = fp8.quantize(given)

    def read(self, pool: Tensor, pages: Tensor, offsets: Tensor) -> list[Tensor]:
        """Keys and values, as [token, kv head, dimension]."""
        if self.is_paired:
            return self._read_pairs(pool, pages, offsets)
        keys, *values = (
            numbers[pages, offsets].float()
            if scales is None
            else fp8.dequantize(numbers[pages, offsets], scales[pages, offsets])
            for numbers, scales in self._parts(pool)
        )
        return [keys, *values] if values else [keys, keys[..., : self.latent_dim]]

    def token_views(self, pool: Tensor) -> list[Tensor]:
        """All that a token has in a page, as views of integers: [page, token // 2, token % 2, ...] with pairs, and
        otherwise [page, token, 0, ...]."""
        if self.is_paired:
            keys, values = self._pairs(pool)
            halves = keys.view(torch.int32), *(scales.view(torch.int32) for scales in self._scales(pool))
            return [values, *(torch.unflatten(each, 1, (-1, 2)) for each in halves)]
        views = (each for part in self._parts(pool) for each in part if each is not None)
        return [each.view(_INTEGERS[each.itemsize]).unsqueeze(2) for each in views]

    def _parts(self, pool: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """Views of keys and of values as [page, token, kv head, head_dim], each with its scales."""
        size = self.page_tokens * self.head_dim
        keys = torch.unflatten(pool[..., :size], 2, (self.head_dim, -1)).permute(0, 3, 1, 2)
        parts = [keys]
        if not self.latent_dim:
            parts.append(torch.unflatten(pool[..., size : 2 * size], 2, (-1, self.head_dim)).transpose(1, 2))
        if not self.scaled:
            return [(part, None) for part in parts]
        return list(zip(parts, self._scales(pool), strict=True))

    def read_keys(self, pages: Tensor) -> Tensor:
        """Of all the slots of these pages, in order, as float32 [kv head, token, head_dim]."""
        if self.is_paired:
            keys, scales = self._pairs(pages)[0].movedim(2, 0), self._scales(pages)[0].movedim(2, 0)
            floats = keys.to(torch.float32, memory_format=torch.contiguous_format).flatten(-2).mul_(scales[..., None])
        else:
            keys, fp8_scales = self._parts(pages)[0]
            floats = (keys.float() if fp8_scales is None else fp8.dequantize(keys, fp8_scales)).movedim(2, 0)
        return floats.flatten(1, 2)

    def _scales(self, pool: Tensor) -> tuple[Tensor, ...]:
        """Each part's, as [page, token, kv head]."""
        scales = pool[..., self.parts * self.page_tokens * self.head_dim :].view(torch.float32)
        return scales.transpose(1, 2).chunk(self.parts, 1)

    def _pairs(self, pool: Tensor) -> tuple[Tensor, Tensor]:
        """Keys as [page, token, kv head, pair, 2], and values as [page, pair, 2, kv head, head_dim]."""
        size = self.page_tokens * self.head_dim
        keys = torch.unflatten(pool[..., :size], 2, (-1, self.page_tokens, 2)).permute(0, 3, 1, 2, 4)
        return keys, torch.unflatten(pool[..., size : 2 * size], 2, (-1, self.head_dim, 2)).permute(0, 2, 4, 1, 3)

    def _write_pairs(self, pool: Tensor, pages: Tensor, offsets: Tensor, *parts: Tensor) -> None:
        sizes = parts[0].norm(dim=-1) / MAX_KEY_NORM, parts[1].abs().amax(-1) / MAX_VALUE_SIZE
        integers = []
        for given, size, scales in zip(parts, sizes, self._scales(pool), strict=True):
            scales[pages, offsets] = scale = size.clamp(min=torch.finfo(torch.float32).tiny)
            integers.append((given / scale[..., None]).round().to(torch.int16))
        keys, values = self._pairs(pool)
        keys[pages, offsets] = torch.unflatten(integers[0], -1, (-1, 2))
        values[pages, offsets // 2, offsets % 2] = integers[1]

    def _read_pairs(self, pool: Tensor, pages: Tensor, offsets: Tensor) -> list[Tensor]:
        keys, values = self._pairs(pool)
        integers = keys[pages, offsets].flatten(-2), values[pages, offsets // 2, offsets % 2]
        return [
            each * scales[pages, offsets, :, None] for each, scales in zip(integers, self._scales(pool), strict=True)
        ]
