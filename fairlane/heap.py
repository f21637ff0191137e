"""Gives freed memory back to the system. glibc would keep what each thread's largest request once took."""

import asyncio
import ctypes
import mmap
from typing import Final

TRIM_AFTER_BYTES: Final = 8 << 20

_TRIM_EVERY_S: Final = 5.0
_LIBC: Final = ctypes.CDLL(None)
_IS_GLIBC: Final = hasattr(_LIBC, "malloc_trim")
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3


def trim_heap() -> None:
    """Blocks, without the GIL."""
    if _IS_GLIBC:
        # malloc_trim leaves the top of each thread's arena, which these bound. By default they rise to 64 MiB.
        _LIBC.mallopt(_M_TRIM_THRESHOLD, TRIM_AFTER_BYTES)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, TRIM_AFTER_BYTES)
        _LIBC.malloc_trim(0)


def discard_memory(address: int, size_bytes: int) -> None:
    """Gives back the whole pages within private memory whose contents are not needed. It stays usable."""
    first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (address + size_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        _LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), mmap.MADV_DONTNEED)


async def keep_heap_trimmed() -> None:
    while True:
        await asyncio.sleep(_TRIM_EVERY_S)
        await asyncio.to_thread(trim_heap)
