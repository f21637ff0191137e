"""Scattered runs of memory, which loops prefetch a few lines at a time while they compute.

Memory is fastest when it is asked for many runs at once, and without a pause. So the runs, which have one length, take
turns. A **round** is the addresses of every run's first few lines, and it is repeated at a growing offset. The state is
int64s in the thread's scratch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from numba import types
from numba.core import cgutils

from fairlane.engine.backends.cpu import simd
from fairlane.engine.backends.cpu.compiler import LONGS, native, primitive
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.simd import I64, Builder, Value, advance

LINE_BYTES: Final = 64
MAX_RUNS: Final = 32

_MIN_STREAMS: Final = 8  # four are read a third slower, so fewer runs are cut into parts
_DEPTH: Final = 8 if LANES == 16 else 4  # lines of each run in a round, and the most that are prefetched together
_STEP_BYTES: Final = _DEPTH * LINE_BYTES

# The next place in the round, its length, the offset, the last offset that is needed, and then the round.
_PLACE, _LENGTH, _OFFSET, _LAST, ROUND = range(5)
STATE_SIZE: Final = ROUND + (MAX_RUNS + 1) * _DEPTH


class Prefetcher:
    """Emits prefetches into a loop, with the state in registers."""

    def __init__(self, builder: Builder, streams: Value) -> None:
        place, self._length, offset, self._last = (builder.load(advance(builder, streams, n)) for n in range(ROUND))
        self._builder = builder
        self._round = advance(builder, streams, ROUND)
        self.place = cgutils.alloca_once_value(builder, place)
        self.offset = cgutils.alloca_once_value(builder, offset)

    def emit(self, lines: int) -> None:
        builder, together = self._builder, min(lines, _DEPTH)
        for _ in range(lines // together):
            place, offset = builder.load(self.place), builder.load(self.offset)
            within = simd.call(builder, "llvm.smin.i64", I64, offset, self._last)
            for nth in range(together):
                line = builder.load(advance(builder, advance(builder, self._round, place), nth))
                simd.prefetch(builder, advance(builder, simd.bytes_at(builder, line), within))
            place = builder.add(place, I64(together))
            has_ended = builder.icmp_signed(">=", place, self._length)
            builder.store(builder.select(has_ended, I64(0), place), self.place)
            builder.store(builder.select(has_ended, builder.add(offset, I64(_STEP_BYTES)), offset), self.offset)


@contextmanager
def prefetching(builder: Builder, streams: Value) -> Iterator[Prefetcher]:
    prefetcher = Prefetcher(builder, streams)
    yield prefetcher
    for field, variable in ((_PLACE, prefetcher.place), (_OFFSET, prefetcher.offset)):
        builder.store(builder.load(variable), advance(builder, streams, field))


@primitive(types.void(LONGS))
def _prefetch_some(builder: Builder, streams: Value) -> None:
    with prefetching(builder, streams) as prefetcher:
        prefetcher.emit(_DEPTH)


@native
def begin(streams: Any, runs: int, run_bytes: int) -> None:
    """Once that many runs' addresses, at least one, have been written from ROUND on."""
    lines, parts = streams + ROUND, -(-_MIN_STREAMS // runs)
    part_bytes, count = -(-run_bytes // parts), runs * parts
    for i in range(runs, count):
        lines[i] = lines[i - runs] + part_bytes
    for i in range(count, (count + 1) * _DEPTH):  # a loop may read a little past the round
        lines[i] = lines[i - count] + LINE_BYTES
    streams[_PLACE] = streams[_OFFSET] = 0
    streams[_LENGTH] = count * _DEPTH
    streams[_LAST] = max(0, part_bytes - _STEP_BYTES)


@native
def finish(streams: Any) -> None:
    """Prefetches what the loops have not."""
    while streams[_OFFSET] < streams[_LAST] + _STEP_BYTES:
        _prefetch_some(streams)
