"""A layer's KV pool as kernels see it, and the fused QK norm, RoPE and KV cache write.

The pool is [page][KV head][entry]: keys as [head_dim][token], values as [token][head_dim], and in FP8 the keys' and
then the values' float32 scales. A latent entry has only the keys and their scales.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.fp8_codec import encode, scaling
from fairlane.engine.backends.triton.kernels.norm_activation import saturate

_MAX_TOKENS = 16
_TILE_NUMBERS = 1024


class Pages(NamedTuple):
    pool: Tensor
    tables: Tensor  # [row, nth page]
    page_tokens: int
    head_dim: int
    latent_dim: int = 0  # if not 0, a token's value is this many of its key's first numbers

    @property
    def kv_heads(self) -> int:
        return self.pool.shape[1]

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def dtype(self) -> torch.dtype:
        """Of the operands of attention's dots."""
        return torch.float16 if self.pool.dtype == torch.uint8 else self.pool.dtype

    @property
    def constants(self) -> dict[str, int]:
        """A key has HEAD + TAIL numbers, and a value HEAD. Only a latent has a TAIL."""
        sizes = {"PAGE": self.page_tokens, "HEAD": self.value_dim, "TAIL": self.head_dim - self.value_dim}
        return sizes | {"ENTRY": self.pool.stride(1), "STRIDE": self.pool.stride(0)}


class Rotary(NamedTuple):
    cos_sin_cache: Tensor
    first: int
    pairs: int
    distance: int


class HeadNorms(NamedTuple):
    queries: Tensor | None = None
    keys: Tensor | None = None
    eps: float = 0.0
    has_values: bool = False


@triton.jit
def scales_of(entries: tl.tensor, PAGE: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr) -> tl.tensor:
    return (entries + PAGE * (HEAD + TAIL if TAIL > 0 else 2 * HEAD)).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["tokens", "heads", "kv_heads"])
def _rope_and_cache(
    qkv: tl.tensor, queries: tl.tensor, pool: tl.tensor, slots: tl.tensor,
    positions: tl.tensor, cos_sin_cache: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, kv_heads: tl.tensor, eps: tl.tensor, largest: tl.tensor,
    FIRST: tl.constexpr, PAIRS: tl.constexpr, DISTANCE: tl.constexpr, NORMS_VALUES: tl.constexpr,
    PAGE: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, ENTRY: tl.constexpr, STRIDE: tl.constexpr,
    TOKENS: tl.constexpr, DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """One query, key or value head of a few tokens. Bound by the scattered writes of keys."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    head, dim = tl.program_id(1), tl.arange(0, DIMS)[None, :]
    slot = tl.load(slots + token, token < tokens, -1)
    inside = (slot >= 0) & (dim < HEAD + TAIL)
    source = qkv + (token * tl.num_programs(1) + head) * (HEAD + TAIL)
    x = tl.load(source + dim, inside, 0.0).to(tl.float32)
    is_value = head >= heads + kv_heads

    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / (HEAD + TAIL) + eps)
        weight = query_norm if head < heads else key_norm
        if not is_value:
            x *= inverse * tl.load(weight + dim, dim < HEAD + TAIL, 0.0)
        elif NORMS_VALUES:
            x *= inverse
    if PAIRS > 0:
        is_low = dim < FIRST + DISTANCE
        pair, partner = dim - tl.where(is_low, FIRST, FIRST + DISTANCE), dim + tl.where(is_low, DISTANCE, -DISTANCE)
        is_paired = (pair >= 0) & (pair < PAIRS)
        rotates = inside & is_paired & (head < heads + kv_heads)
        other = tl.load(source + partner, rotates, 0.0).to(tl.float32)
        if query_norm is not None:
            other *= inverse * tl.load(weight + partner, is_paired, 0.0)
        angles = cos_sin_cache + tl.load(positions + token, slot >= 0, 0).to(tl.int64) * (2 * PAIRS) + pair
        rotated = x * tl.load(angles, rotates, 1.0) + tl.where(is_low, -other, other) * tl.load(
            angles + PAIRS, rotates, 0.0
        )
        x = tl.where(rotates, rotated, x)

    if head < heads:
        tl.store(queries + (token * heads + head) * (HEAD + TAIL) + dim, saturate(x, largest), inside)
    else:
        entry, offset = pool + (slot // PAGE).to(tl.int64) * STRIDE + (head - heads) % kv_heads * ENTRY, slot % PAGE
        target = entry + tl.where(is_value, (PAGE + offset) * HEAD, offset) + dim * tl.where(is_value, 1, PAGE)
        if pool.dtype.element_ty == tl.uint8:
            factor, scale = scaling(tl.max(tl.abs(x), 1, keep_dims=True))
            tl.store(scales_of(entry, PAGE, HEAD, TAIL) + tl.where(is_value, PAGE + offset, offset), scale, slot >= 0)
            tl.store(target, encode(x * factor), inside)
        else:
            tl.store(target, saturate(x, largest), inside)


def rope_and_cache(
    qkv: Tensor, heads: int, pages: Pages, slots: Tensor, positions: Tensor, rotary: Rotary, norms: HeadNorms
) -> Tensor:
    """Returns the queries, and writes whichever heads follow them. A token whose slot is -1 is padding."""
    queries = qkv.new_empty(len(qkv), heads * pages.head_dim, dtype=pages.dtype)
    dims = triton.next_power_of_2(pages.head_dim)
    tokens = max(1, min(_MAX_TOKENS, _TILE_NUMBERS // dims))
    _rope_and_cache[triton.cdiv(len(qkv), tokens), qkv.shape[1] // pages.head_dim](
        qkv, queries, pages.pool, slots, positions, rotary.cos_sin_cache if rotary.pairs else None,
        norms.queries, norms.keys, len(qkv), heads, pages.kv_heads, float(norms.eps), torch.finfo(pages.dtype).max,
        *rotary[1:], norms.has_values, **pages.constants, TOKENS=tokens, DIMS=dims,
        maxnreg=128,  # or ptxas spills masks to stay at 64
    )  # fmt: skip
    return queries
