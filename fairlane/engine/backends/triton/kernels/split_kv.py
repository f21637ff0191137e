"""Split-KV scheduling. Each program finds its own work, as a captured launch cannot depend on the batch."""

import triton
import triton.language as tl

_SEARCH = tl.constexpr(256)


@triton.jit
def find_tile(
    nth: tl.tensor, starts: tl.tensor, chunks: tl.tensor, tile_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The nth tile's chunk, and its index there. Chunk c's first tile is number `starts[c] // tile_tokens + c`."""
    chunk = -1
    for first in range(0, chunks, _SEARCH):
        each = first + tl.arange(0, _SEARCH)
        begun = tl.load(starts + each, each < chunks, 0) // tile_tokens + each <= nth
        chunk += tl.sum((begun & (each < chunks)).to(tl.int32))
    return chunk, nth - tl.load(starts + chunk) // tile_tokens - chunk


@triton.jit
def _contexts(
    each: tl.tensor, starts: tl.tensor, context_lens: tl.tensor, chunks: tl.tensor, short_tokens: tl.tensor,
    window: tl.tensor, prefix_lens: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """How many keys these chunks' first tokens see, after a shared prefix. It is 0 for all but short chunks."""
    begin = tl.load(starts + each, each < chunks, 0)
    tokens = tl.load(starts + each + 1, each < chunks, 0) - begin
    contexts = tl.minimum(tl.load(context_lens + begin, (tokens > 0) & (tokens <= short_tokens), 0), window)
    if prefix_lens is not None:
        contexts -= tl.load(prefix_lens + each, each < chunks, 0)
    return contexts


@triton.jit
def find_split(
    nth: tl.tensor, starts: tl.tensor, context_lens: tl.tensor, chunks: tl.tensor, short_tokens: tl.tensor,
    window: tl.tensor, prefix_lens: tl.tensor, wanted: tl.tensor, min_span: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The nth split's chunk, its index there, and how many splits the chunk has, which is 0 past the last split.

    The short chunks' contexts are cut into about `wanted` splits of similar length, at most `wanted + chunks`. So one
    long context among many short ones does not finish alone.
    """
    total = 0
    for first in range(0, chunks, _SEARCH):
        each = first + tl.arange(0, _SEARCH)
        total += tl.sum(_contexts(each, starts, context_lens, chunks, short_tokens, window, prefix_lens))
    span = tl.maximum(tl.cdiv(total, wanted), min_span)
    chunk, split, splits, passed = 0, 0, 0, 0
    for first in range(0, chunks, _SEARCH):
        each = first + tl.arange(0, _SEARCH)
        contexts = _contexts(each, starts, context_lens, chunks, short_tokens, window, prefix_lens)
        counts = tl.where(contexts > 0, tl.maximum((contexts + span // 2) // span, 1), 0)
        index = nth - (passed + tl.cumsum(counts) - counts)
        mine = (index >= 0) & (index < counts)
        chunk += tl.sum(tl.where(mine, each, 0))
        split += tl.sum(tl.where(mine, index, 0))
        splits += tl.sum(tl.where(mine, counts, 0))
        passed += tl.sum(counts)
    return chunk, split, splits
