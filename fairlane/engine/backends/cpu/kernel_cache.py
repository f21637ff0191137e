"""Where compiled kernels are kept between starts.

numba checks only the file that a kernel is defined in, and would miss a change to what the kernel calls. So each
version of the sources has a folder of its own, and numba may use no other: it would fall back to `__pycache__`.
"""

import hashlib
import logging
import os
import pickle
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core.caching import UserProvidedCacheLocator

from fairlane.engine.backends.cpu.processor import FEATURES

logger = logging.getLogger(__name__)

# Files outside this folder whose constants are compiled into kernels.
_CONSTANTS = (
    "backends/sampling_buffers.py",
    "backends/scoring_buffers.py",
    "backends/fp8.py",
    "backends/grouped.py",
    "backends/kv_layout.py",
    "backends/lora.py",
    "profiling/recording.py",
)
_DIGEST = "[0-9a-f]" * 16
_UNUSED_FOR_S = 7 * 86_400  # a running server has its kernels in memory, so only a start uses a folder


def _digest() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *(here.parents[1] / name for name in _CONSTANTS)]
    target = repr((numba.__version__, numba.config.CPU_NAME, sorted(FEATURES)))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + target.encode()).hexdigest()[:16]


_ROOT = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("fairlane") / "kernels")
FOLDER = _ROOT / f"fairlane-{_digest()}"


class Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Unlike numba's own locator, accepts a read-only folder."""

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(FOLDER)

    def get_source_stamp(self) -> str:
        return FOLDER.name


@contextmanager
def _own_locator() -> Iterator[None]:
    before = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{Locator.__name__}"
    try:
        yield
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = before


class Cache:
    def __init__(self) -> None:
        self._works = True
        with suppress(OSError):  # the folder does not exist yet, or is read-only
            os.utime(FOLDER)
        remove_unused(_ROOT)

    def compile(self, decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
        """`decorator` is numba's, and still takes `cache`."""
        if self._works:
            try:
                with _own_locator():
                    return decorator(cache=True)(function)
            except OSError as error:
                logger.warning(
                    "Each start compiles the CPU kernels, as they cannot be kept in %s: %s; "
                    "set NUMBA_CACHE_DIR to a folder that can be written",
                    FOLDER,
                    error.strerror,
                )
            except (EOFError, pickle.UnpicklingError):
                logger.warning("The compiled kernels in %s are damaged, and are compiled again", FOLDER)
                shutil.rmtree(FOLDER, ignore_errors=True)
            self._works = False
        return decorator(cache=False)(function)


def remove_unused(root: Path) -> None:
    """Other programs may keep files in `root` too. Ours have the prefix; 0.1.0's have `team._work` inside."""
    with suppress(OSError):
        unprefixed = {index.parents[1] for index in root.glob(f"{_DIGEST}/cpu_*/team._work-*.nbi")}
        for folder in {*root.glob(f"fairlane-{_DIGEST}"), *unprefixed} - {FOLDER}:
            with suppress(OSError):  # another start is removing it too
                if time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) > _UNUSED_FOR_S:
                    shutil.rmtree(folder)
