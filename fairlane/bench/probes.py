"""Fixed work that shows how fast this machine is at the moment. It uses none of the server's code.

A change to what a probe does makes saved readings useless, so it needs a new `baseline.VERSION`.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

SPEEDS = ("bandwidth", "arithmetic", "interpreter")  # in GB, GFLOP and millions of loop turns a second
CORE_SHARE = "core_share"  # of the cores' time, that the probes got. Other programs had the rest
PROBES = (*SPEEDS, CORE_SHARE)
Reading = dict[str, float]  # by probe

_SHARE_OF_A_ROUND = 0.05  # for each probe, so that longer rounds get steadier readings too
_MIN_PROBE_S = 0.12
_MAX_PROBE_S = 1.0
_SETTLE_S = 0.05  # for the server to finish with the last reply
_MAX_THREADS = 32
_BYTES_A_THREAD = 64 << 20
_MIN_BYTES = 256 << 20  # well past a last-level cache
# These products stay in cache. BLAS starts no threads for so small a one, which would still spin in the next round.
_ROWS = 32
_DEPTH = 192
_PRODUCTS = 64
_TURNS = 20_000


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Probes:
    def __init__(self) -> None:
        threads = min(usable_cores(), _MAX_THREADS)
        words = max(_BYTES_A_THREAD, _MIN_BYTES // threads) // 4
        self._buffers = [np.ones(words, np.int32) for _ in range(threads)]

    def read(self, round_s: float = 0) -> Reading:
        """It takes every core, so the server must be idle. `round_s` is how long the round before it took."""
        probe_s = min(max(_SHARE_OF_A_ROUND * round_s, _MIN_PROBE_S), _MAX_PROBE_S)
        time.sleep(_SETTLE_S)
        bandwidth = _run([partial(_scan, buffer) for buffer in self._buffers], probe_s)
        arithmetic = _run([_multiplier() for _ in self._buffers], probe_s)
        return {
            "bandwidth": bandwidth.rate / 1e9,
            "arithmetic": arithmetic.rate / 1e9,
            "interpreter": _run([_interpret], probe_s).rate / 1e6,
            CORE_SHARE: (bandwidth.core_share + arithmetic.core_share) / 2,
        }


class _Work(NamedTuple):
    rate: float
    core_share: float


def _run(jobs: Sequence[Callable[[], int]], probe_s: float) -> _Work:
    """Each job is repeated on a thread of its own, and returns how much work it did."""

    def repeat(job: Callable[[], int]) -> _Work:
        work = 0
        began_s = time.perf_counter()
        began_cpu_s = time.thread_time()
        while (elapsed_s := time.perf_counter() - began_s) < probe_s or not work:
            work += job()
        return _Work(work / elapsed_s, (time.thread_time() - began_cpu_s) / elapsed_s)

    with ThreadPoolExecutor(len(jobs)) as pool:
        rates, shares = zip(*pool.map(repeat, jobs), strict=True)
    return _Work(sum(rates), sum(shares) / len(shares))


def _scan(buffer: np.ndarray) -> int:
    buffer.max()
    return buffer.nbytes


def _multiplier() -> Callable[[], int]:
    """The products are stacked, so that one call holds the GIL for little of its time."""
    left = np.broadcast_to(np.full((_ROWS, _DEPTH), 0.5, np.float32), (_PRODUCTS, _ROWS, _DEPTH))
    right = np.full((_DEPTH, _ROWS), 0.5, np.float32)
    products = np.empty((_PRODUCTS, _ROWS, _ROWS), np.float32)

    def multiply() -> int:
        np.matmul(left, right, out=products)
        return 2 * products.size * _DEPTH

    return multiply


def _interpret() -> int:
    table = {}
    for number in range(_TURNS):
        table[number & 255] = (str(number), number + 1)
    return _TURNS
