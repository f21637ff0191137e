"""The threads that run a program's stages, with the GIL released from the first stage to the last.

A stage ends when its tasks are done, not when every thread has arrived. So a thread that wakes late, or loses its
core to the event loop, delays at most the few tasks that it has claimed.
"""

import ctypes
import os
import threading
import weakref
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Final, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from fairlane.engine.backends.cpu.compiler import FLOATS, INTS, LONGS, entry_point, native, primitive
from fairlane.engine.backends.cpu.encodings import PLANES
from fairlane.engine.backends.cpu.processor import IS_X86
from fairlane.engine.backends.cpu.simd import F32, I32, I64, Builder, Value, call, prefetch
from fairlane.engine.profiling.recording import BEGAN, CLOCK, ENDED, STAGE_TIME_SIZE, TASKS, current_recording

# A stage's fields. It has TASKS_ACROSS tasks for every ROWS_PER_TASK of the run's rows[EXTENT]; or, unless COUNT is 0,
# for each of the int32 at that address. NEXT_PLANES are the weights that a later stage will read first.
STAGE_SIZE: Final = 9
KERNEL, TAKES_RANGE, ARGUMENTS, EXTENT, ROWS_PER_TASK, TASKS_ACROSS, COUNT, NEXT_PLANES, NEXT_PLANE_BYTES = range(
    STAGE_SIZE
)

_MAX_AHEAD_BYTES: Final = 48 << 10  # of each plane, that a waiting thread prefetches
# A claim waits for the thread's stores, so it takes several tasks while many are left.
_MAX_CLAIM: Final = 16
_CLAIM_DIVISOR: Final = 4
_RANGE_CLAIM_DIVISOR: Final = 2  # for tasks of equal cost
_LINE: Final = 8  # int64 values in a cache line; each counter has a line to itself
_SPINS: Final = 2000  # then a waiting thread sleeps, so that the thread it waits for can have its core
_SLEEP_US: Final = 20

_INT = types.int64
_current_core: Final = getattr(ctypes.PyDLL(None), "sched_getcpu", None)  # Linux only; PyDLL keeps the GIL


@primitive(_INT(_INT, _INT))
def _fetch_add(builder: Builder, address: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@primitive(_INT(_INT))
def _peek(builder: Builder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(types.void())
def _relax(builder: Builder) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void())
def _sleep(builder: Builder) -> None:
    call(builder, "usleep", I32, I32(_SLEEP_US))


@primitive(_INT())
def _now_ns(builder: Builder) -> Value:
    timespec = cgutils.alloca_once(builder, I64, size=2)
    call(builder, "clock_gettime", I32, I32(CLOCK), timespec)
    seconds = builder.load(timespec)
    return builder.add(builder.mul(seconds, I64(10**9)), builder.load(builder.gep(timespec, [I32(1)])))


def _emit_call(builder: Builder, address: Value, *arguments: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


@primitive(types.void(_INT, _INT, _INT, _INT))
def _call_kernel(builder: Builder, *arguments: Value) -> None:
    _emit_call(builder, *arguments)


@primitive(types.void(_INT, _INT, _INT, _INT, _INT))
def _call_range_kernel(builder: Builder, *arguments: Value) -> None:
    _emit_call(builder, *arguments)


@primitive(_INT(_INT, _INT))
def _set_once(builder: Builder, address: Value, value: Value) -> Value:
    """Stores the value if 0 is there. Returns what was there."""
    result = builder.cmpxchg(builder.inttoptr(address, I64.as_pointer()), I64(0), value, "acq_rel", "acquire")
    return builder.extract_value(result, 0)


@primitive(INTS(_INT))
def _ints_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I32.as_pointer())


@primitive(LONGS(_INT))
def _longs_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(FLOATS(_INT))
def _floats_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, F32.as_pointer())


@native
def _prefetch_planes(address: int, plane_bytes: int) -> None:
    for plane in range(PLANES):
        prefetch(_floats_at(address + plane * plane_bytes))


@native
def _await_count(address: int, count: int, ahead: int, ahead_end: int, plane_bytes: int) -> int:
    """While it waits, it prefetches weights from `ahead` on. Returns how far it has come."""
    spins = 0
    while _peek(address) < count:
        spins += 1
        if ahead < ahead_end:
            _prefetch_planes(ahead, plane_bytes)
            ahead += 64
        elif spins < _SPINS:
            _relax()
        else:
            _sleep()
    return ahead


@native
def _run_tasks(fields: Any, first: int, stop: int, interrupt: int, scratch: int) -> None:
    if not fields[TAKES_RANGE]:
        for task in range(first, stop):
            if not (interrupt and _ints_at(interrupt)[0]):
                _call_kernel(fields[KERNEL], fields[ARGUMENTS], task, scratch)
    elif not (interrupt and _ints_at(interrupt)[0]):
        _call_range_kernel(fields[KERNEL], fields[ARGUMENTS], first, stop, scratch)


@entry_point(types.void(_INT[:, ::1], types.UniTuple(_INT, 5), _INT[:, :, ::1], _INT, _INT, _INT, _INT))
def _run_stages(stages: Any, rows: Any, counters: Any, interrupt: int, times: int, thread: int, scratch: int) -> None:
    """Each thread starts on its own consecutive tasks, which suits prefetching, then steals from the others.

    It writes to `times` only while it holds up a stage, so one that wakes after the run never touches that memory.
    """
    size = counters.shape[1] - 1
    planes = ahead = ahead_end = 0
    for stage in range(len(stages)):
        count, done = -(-rows[stages[stage, EXTENT]] // stages[stage, ROWS_PER_TASK]), 0
        lines = np.int64(counters.ctypes.data) + stage * counters.strides[0]
        finished = lines + size * counters.strides[1]
        if stages[stage, COUNT]:  # the first thread here notes it, as one that comes late may find the next run's
            count = _ints_at(stages[stage, COUNT])[0]
            count = (_set_once(finished + 8, count + 1) or count + 1) - 1
        tasks = count * stages[stage, TASKS_ACROSS]
        fields = _longs_at(np.int64(stages.ctypes.data) + stage * stages.strides[0])
        divisor = _RANGE_CLAIM_DIVISOR if stages[stage, TAKES_RANGE] else _CLAIM_DIVISOR
        began_ns = _now_ns() if times else 0
        for turn in range(size):
            owner = (thread + turn) % size
            first, end = -(-tasks * owner // size), -(-tasks * (owner + 1) // size)
            claimed = lines + owner * counters.strides[1]
            while first + _peek(claimed) < end:
                claim = min(_MAX_CLAIM, 1 + max(0, end - first - _peek(claimed)) // divisor)
                start = first + _fetch_add(claimed, claim)
                stop = min(start + claim, end)
                if start < stop:
                    if not done:
                        _ints_at(scratch)[0] = 0
                    _run_tasks(fields, start, stop, interrupt, scratch)
                    done += stop - start
        if done:
            if times:
                noted = _longs_at(times) + (thread * len(stages) + stage) * STAGE_TIME_SIZE
                noted[BEGAN] = began_ns
                noted[ENDED] = _now_ns()
                noted[TASKS] = done
            _fetch_add(finished, done)
        plane_bytes = stages[stage, NEXT_PLANE_BYTES]
        if stages[stage, NEXT_PLANES] != planes:
            planes = stages[stage, NEXT_PLANES]
            ahead = planes + plane_bytes * thread // size
            ahead_end = ahead + min(_MAX_AHEAD_BYTES, plane_bytes // size)
        ahead = _await_count(finished, tasks, ahead, ahead_end, plane_bytes)


class Work(NamedTuple):
    stages: NDArray[np.int64]
    scratch: list[int]  # each thread's address
    counts: object = None  # holds the memory that COUNT points at, for a thread that wakes after its program has gone
    kernels: tuple[str, ...] = ()  # the stages' names in a profile


def _run_as(
    work: Work, rows: tuple[int, ...], counters: NDArray[np.int64], interrupt: int, times: int, thread: int
) -> None:
    _run_stages(work.stages, rows, counters, interrupt, times, thread, work.scratch[thread])


def _serve(runs: SimpleQueue[Any]) -> None:
    while run := runs.get():
        _run_as(*run)


class ThreadPool:
    """The calling thread and `size - 1` more, which sleep between runs."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._queues: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(size - 1)]
        self._thread_ids: list[int] = []
        self._avoided_core = -1
        for queue in self._queues:
            thread = threading.Thread(target=_serve, args=(queue,), name="fairlane-kernels", daemon=True)
            thread.start()
            self._thread_ids.append(thread.native_id or 0)
            weakref.finalize(self, queue.put, None)

    def run(self, work: Work, rows: tuple[int, ...], *, alone: bool = False, interrupt: int = 0) -> None:
        """Runs the stages in order, `alone` on this thread. Tasks are skipped once the int32 at `interrupt` is set."""
        # New counters for each run: a thread that only wakes after the run finds every task claimed.
        counters = np.zeros((len(work.stages), self.size + 1, _LINE), dtype=np.int64)
        times = 0
        if (recording := current_recording.get()) and len(work.kernels) == len(work.stages):
            times = recording.add_run(work.kernels, 1 if alone else self.size)
        if not alone:
            if _current_core and (core := _current_core()) != self._avoided_core:
                self._avoid_core(core)
            for thread, queue in enumerate(self._queues, 1):
                queue.put((work, rows, counters, interrupt, times, thread))
        _run_as(work, rows, counters, interrupt, times, 0)

    def _avoid_core(self, core: int) -> None:
        """Keeps the other threads off the caller's core.

        If no core is idle, Linux wakes a thread on its waker's core, even when another runs only low-priority work.
        """
        self._avoided_core = core
        if len(other_cores := os.sched_getaffinity(0) - {core}) >= len(self._thread_ids):
            with suppress(OSError):  # a sandbox may forbid it
                for thread_id in self._thread_ids:
                    os.sched_setaffinity(thread_id, other_cores)
