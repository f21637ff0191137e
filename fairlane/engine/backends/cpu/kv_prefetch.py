"""The KV entries that attention will read next, handed out in pieces for its tiles to prefetch as they compute.

Memory is fastest when it is asked for several long runs at once. A run is a page's entries for a task's KV heads, and
a round is STREAMS runs, or the parts of one. The queue of rounds is int64s in the thread's scratch.
"""

from typing import Any, Final

from fairlane.engine.backends.cpu.attention_tiles import BLOCK_KEYS, STEP_BYTES, STREAMS
from fairlane.engine.backends.cpu.compiler import native
from fairlane.engine.backends.cpu.paged_layer import keys_at
from fairlane.engine.backends.cpu.simd import as_floats, prefetch

_NEXT, _END, _OFFSET, _ROUNDS = range(4)  # _OFFSET bytes of each of the next round's streams have been handed out
_ROUND_SIZE: Final = STREAMS + 1  # where each stream starts in the pool, and then their length, in bytes
QUEUE_SIZE: Final = _ROUNDS + _ROUND_SIZE * (BLOCK_KEYS // STREAMS + STREAMS)

_LINE_BYTES: Final = 64


@native
def queue_block(a: Any, queue: Any, row: int, kv_head: int, heads: int, begin: int, end: int) -> None:
    page, stop = begin // a.page_tokens, -(-min(end, begin + BLOCK_KEYS) // a.page_tokens)
    run_bytes, at = heads * a.entry_size * a.element_bytes, _ROUNDS
    while page < stop:
        is_whole = stop - page >= STREAMS
        queue[at + STREAMS] = stream_bytes = run_bytes if is_whole else -(-run_bytes // STREAMS)
        for stream in range(STREAMS):
            own_page, skipped = (page + stream, 0) if is_whole else (page, stream * stream_bytes)
            queue[at + stream] = keys_at(a, row, own_page, kv_head) * a.element_bytes + skipped
        page += STREAMS if is_whole else 1
        at += _ROUND_SIZE
    queue[_NEXT], queue[_END], queue[_OFFSET] = _ROUNDS, at, 0


@native
def is_empty(queue: Any) -> bool:
    empty: bool = queue[_NEXT] >= queue[_END]
    return empty


@native
def take(a: Any, queue: Any, depth: int) -> tuple[Any, Any, int]:
    """For a tile of that depth: an address, each stream's distance from it, and the bytes to add for each k."""
    if is_empty(queue):
        return a.pages, queue + _ROUNDS, 0
    streams, offset = queue + queue[_NEXT], queue[_OFFSET]
    left_bytes, step_bytes = streams[STREAMS] - offset, STEP_BYTES << a.is_paired
    if left_bytes > depth * step_bytes:
        queue[_OFFSET] += depth * step_bytes
        return a.pages + offset, streams, step_bytes
    queue[_NEXT] += _ROUND_SIZE
    queue[_OFFSET] = 0
    return a.pages + offset, streams, -(-left_bytes // depth)


@native
def prefetch_rest(a: Any, queue: Any) -> None:
    while not is_empty(queue):
        streams = queue + queue[_NEXT]
        for offset in range(queue[_OFFSET], streams[STREAMS], _LINE_BYTES):
            for stream in range(STREAMS):
                prefetch(as_floats(a.pages + (streams[stream] + offset)))
        queue[_NEXT] += _ROUND_SIZE
        queue[_OFFSET] = 0
