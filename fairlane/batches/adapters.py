"""A tenant's LoRA adapters on disk.

    adapters/NAME.json                a `StoredAdapter`; the adapter exists once this does
    adapters/NAME.HASH.safetensors    its weights, as the engine reads them. HASH is the start of their SHA-256

NAME is in hexadecimal, as some file systems ignore case. The engine may read the weights at any time in a request, so
the request **holds** them with a shared lock. Weights that are held outlive their adapter, until the next sweep.
"""

import fcntl
import logging
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from fairlane import disk
from fairlane.batches.space import NoRoom, Tally, TenantSpace
from fairlane.batches.steps import Steps

logger = logging.getLogger(__name__)

ADAPTERS_FOLDER = "adapters"  # in a tenant's folder
MAX_NAME_CHARS = 96
NAME_PATTERN = f"[A-Za-z0-9][A-Za-z0-9._:-]{{0,{MAX_NAME_CHARS - 1}}}"
FILE_PATTERN = rf"(?:[0-9a-f]{{2}}){{1,{MAX_NAME_CHARS}}}\.(?:json|[0-9a-f]{{32}}\.safetensors)"


class TooManyAdapters(NoRoom):
    code = "adapter_limit_exceeded"


class DamagedAdapter(Exception):
    """Its record or its weights are not as they were written. The message is the file's path."""


class StoredAdapter(Struct, frozen=True):
    name: str
    model: str  # the base model's name
    created_at: int
    rank: int
    size_bytes: int
    content_hash: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    targets_hash: str  # of the base model's modules and shapes at the upload

    @property
    def weights_name(self) -> str:
        return f"{_to_hex(self.name)}.{self.content_hash[:32]}.safetensors"


class Hold:
    """Keeps an adapter's weights on disk until it is released or dropped."""

    def __init__(self, adapter: StoredAdapter, path: Path, file: BinaryIO) -> None:
        self.adapter = adapter
        self.path = path
        self.release = weakref.finalize(self, file.close)


def is_adapter_name(text: str) -> bool:
    """A client's text must pass this check before it becomes part of a path."""
    return bool(re.fullmatch(NAME_PATTERN, text))


class TenantAdapters:
    """Its methods do blocking I/O, and may be called from several threads and replicas."""

    def __init__(self, folder: Path, space: TenantSpace) -> None:
        self._folder = folder
        self._space = space

    def names(self) -> list[str]:
        """In alphabetical order."""
        records = (name.removesuffix(".json") for name in disk.names_in(self._folder) if name.endswith(".json"))
        return sorted(name for record in records if (name := _from_hex(record)))

    def has(self, name: str) -> bool:
        """It may be a damaged one."""
        return is_adapter_name(name) and self._record_path(name).exists()

    def weights_path(self, adapter: StoredAdapter) -> Path:
        return self._folder / adapter.weights_name

    def get(self, name: str) -> StoredAdapter | None:
        """Raises DamagedAdapter."""
        return read_record(self._record_path(name)) if is_adapter_name(name) else None

    def get_if_whole(self, name: str) -> StoredAdapter | None:
        try:
            return self.get(name)
        except DamagedAdapter as path:
            log_damage(str(path))
            return None

    def hold(self, name: str) -> Hold | None:
        """Raises DamagedAdapter, also if the weights are missing."""
        adapter = self.get(name)
        while adapter:
            path = self.weights_path(adapter)
            if hold := _take_hold(adapter, path):
                return hold
            if (latest := self.get(name)) == adapter:
                raise DamagedAdapter(path)
            adapter = latest  # it was replaced or deleted meanwhile
        return None

    def require_place(self, name: str, max_count: int) -> None:
        if self.has(name):
            return
        if sum(each.endswith(".json") for each in disk.names_in(self._folder)) >= max_count:
            raise TooManyAdapters(f"The limit of {max_count:,} adapters has been reached. Delete some adapters.")

    def add(
        self, adapter: StoredAdapter, weights: Path, record: Path, max_count: int, check: Callable[[], None]
    ) -> None:
        """Moves in two synced files that do not count as the tenant's yet. It replaces an adapter of the same name."""
        record_path = self._record_path(adapter.name)
        weights_path = self.weights_path(adapter)
        needs = Tally(adapter.size_bytes + record.stat().st_size)
        with self._space.changing(record_path, weights_path, needs=needs, is_written=True):
            check()
            self.require_place(adapter.name, max_count)
            old = self.get_if_whole(adapter.name)
            disk.publish(weights, weights_path)
            disk.publish(record, record_path)
        if old:
            self._remove_if_unused(old.weights_name)

    def delete(self, name: str) -> bool:
        """Whether there was such an adapter, which may be a damaged one."""
        if not self.has(name):
            return False
        path = self._record_path(name)
        with self._space.changing(path):
            old = self.get_if_whole(name)
            existed = path.exists()
            path.unlink(missing_ok=True)
        disk.fsync(self._folder)
        if old:
            self._remove_if_unused(old.weights_name)
        return existed

    def sweep(self) -> Steps[None]:
        """Removes the weights that a request held, or a crash left, after their adapter was deleted or replaced."""
        names = set(disk.names_in(self._folder))
        weights = {name: name.partition(".")[0] for name in names if name.endswith(".safetensors")}
        versions = Counter(weights.values())
        for name, stem in weights.items():
            if versions[stem] > 1 or f"{stem}.json" not in names:
                yield
                self._remove_if_unused(name)

    def _remove_if_unused(self, weights_name: str) -> None:
        """Under the tenant's lock, so that an `add` is either done or not begun."""
        path = self._folder / weights_name
        with suppress(FileNotFoundError, DamagedAdapter), self._space.changing(path):
            current = read_record(self._folder / f"{weights_name.partition('.')[0]}.json")
            if not (current and current.weights_name == weights_name):
                with path.open("r+b") as file:  # NFS gives an exclusive lock only to a writer
                    if _try_lock(file, fcntl.LOCK_EX):
                        path.unlink()

    def _record_path(self, name: str) -> Path:
        return self._folder / f"{_to_hex(name)}.json"


def read_record(path: Path) -> StoredAdapter | None:
    """Raises DamagedAdapter."""
    try:
        adapter = msgspec.json.decode(path.read_bytes(), type=StoredAdapter)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise DamagedAdapter(path) from error
    if _to_hex(adapter.name) != path.stem:
        raise DamagedAdapter(path)
    return adapter


def _take_hold(adapter: StoredAdapter, path: Path) -> Hold | None:
    with suppress(FileNotFoundError):
        file = path.open("rb", buffering=0)
        hold = Hold(adapter, path, file)
        if _try_lock(file, fcntl.LOCK_SH) and os.stat(path).st_size == adapter.size_bytes:
            return hold
    return None


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # the file system has no locks, so a request may lose the weights of a deleted adapter
        pass
    return True


def _to_hex(name: str) -> str:
    return name.encode().hex()


def _from_hex(text: str) -> str | None:
    with suppress(ValueError):
        return bytes.fromhex(text).decode()
    return None


@lru_cache(maxsize=1024)
def log_damage(path: str) -> None:
    """Once, and not at every listing."""
    logger.error("%s is damaged, so its adapter cannot be used", path)
