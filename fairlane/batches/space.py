"""Counts what a tenant has on disk, and refuses a write that would pass its limits or take the store's reserve.

The counts are kept in the tenant's `usage` file, so that a write costs the same however many files the tenant has.
Replicas take turns through a lock on that file. It is only a cache: the files are counted again if it is missing or
damaged, if a change was left half done, or if anything else has changed the tenant's folder. Stored objects are too
many for that, so object_usage.py counts them, under the same lock and against the same limit.
"""

import fcntl
import os
import secrets
import shutil
import stat
import struct
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from fairlane import disk
from fairlane.batches import object_usage
from fairlane.batches.object_usage import OBJECTS_FOLDER
from fairlane.batches.records import BATCH_PREFIX, FILE_PREFIX
from fairlane.disk import reserve_bytes, spare_bytes

MAX_STORED = 10_000  # of a tenant's files, and of its batches
MAX_OPEN_BATCHES = 64

_OBJECTS_REMEDY = (
    "stored responses, which DELETE /v1/responses?all=true erases, or replies to requests with an Idempotency-Key, "
    "which are erased after about a day."
)
_LOCK_TIMEOUT_S = 5.0  # a frozen replica may hold the lock
_LOCK_POLL_S = 0.001
_USAGE_FILE = "usage"
_USAGE = struct.Struct("<6q")  # the fields of Tally, a version of the list of ids, and the folder's ctime


class NoRoom(Exception):
    """The message is for the tenant."""

    code = "file_space_exceeded"


class TooManyOpenBatches(NoRoom):
    code = "rate_limit_exceeded"


class DiskFull(NoRoom):
    code = "insufficient_storage"


class Tally(NamedTuple):
    bytes: int = 0
    files: int = 0
    batches: int = 0
    open_batches: int = 0


NOTHING = Tally()


class SharedDisk:
    """Keeps the writes that this process has under way, together, out of the store's reserve."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._promised_bytes = 0

    def reserve_bytes(self) -> int:
        return reserve_bytes(shutil.disk_usage(self._root).total)

    @contextmanager
    def promise(self, size_bytes: int) -> Iterator[None]:
        with self._lock:
            if size_bytes and self._promised_bytes + size_bytes > spare_bytes(self._root):
                raise DiskFull("The server's disk is too full to store more. Delete some files, or tell its operator.")
            self._promised_bytes += size_bytes
        try:
            yield
        finally:
            with self._lock:
                self._promised_bytes -= size_bytes


class TenantSpace:
    """Its methods do blocking I/O, and may be called from several threads and replicas."""

    def __init__(self, folder: Path, shared_folders: Iterable[Path], shared_disk: SharedDisk, max_bytes: int) -> None:
        """The tenant owns all of `folder`, and whatever in `shared_folders` has that folder's name and a dot first."""
        self.disk = shared_disk
        self._folder = folder
        self._shared_folders = shared_folders
        self._max_bytes = max_bytes

    @contextmanager
    def changing(self, *paths: Path, needs: Tally = NOTHING, is_written: bool = False) -> Iterator[None]:
        """Counts what a block does to these files or folders. First raises NoRoom, unless what it `needs` fits.

        `is_written` if those bytes are on the disk already, and only become the tenant's.
        """
        with self._locked() as usage_file:
            tally, version = self._load(usage_file)
            self._require(tally, needs)
            with self.disk.promise(0 if is_written else needs.bytes):
                before = _count(paths, with_linked=False)
                _store(usage_file, b"")
                yield
            after = _count(paths, with_linked=False)
            if (before.files, before.batches) != (after.files, after.batches):
                version = _new_version()
            changed = (total + new - old for total, new, old in zip(tally, after, before, strict=True))
            self._save(usage_file, Tally(*changed), version)

    @contextmanager
    def counting_objects(self, needs_bytes: int = 0, overdraft_bytes: float = 0) -> Iterator[Counter[str]]:
        """Yields the stored objects' bytes by bucket, for a block to change. First raises NoRoom, unless these fit."""
        with self._locked() as usage_file:
            if needs_bytes:
                self._require_bytes(self._load(usage_file)[0], needs_bytes, overdraft_bytes)
            counts = object_usage.load(self._folder / OBJECTS_FOLDER)
            yield counts
            object_usage.save(self._folder / OBJECTS_FOLDER, counts)

    def require(self, needs: Tally) -> None:
        with self._locked() as usage_file:
            self._require(self._load(usage_file)[0], needs)
        with self.disk.promise(needs.bytes):
            pass

    def current(self) -> tuple[Tally, int]:
        """The tally, and a number that changes whenever a file or a batch is added or deleted."""
        with self._locked() as usage_file:
            return self._load(usage_file)

    def recount(self) -> None:
        with self._locked() as usage_file:
            self._recount(usage_file)

    @contextmanager
    def closing(self) -> Iterator[list[Path]]:
        """Keeps out other changes while a block takes away these paths, which hold all that the tenant has."""
        exists = self._folder.exists()
        with self._locked() if exists else nullcontext():
            yield [*self._shared_paths(), self._folder] if exists else self._shared_paths()

    def _shared_paths(self) -> list[Path]:
        prefix = f"{self._folder.name}."
        folders = self._shared_folders
        return [folder / name for folder in folders for name in disk.names_in(folder) if name.startswith(prefix)]

    def _require(self, tally: Tally, needs: Tally) -> None:
        if needs.open_batches and tally.open_batches >= MAX_OPEN_BATCHES:
            raise TooManyOpenBatches(
                f"Too many unfinished batches: the limit is {MAX_OPEN_BATCHES}. Wait for one, or cancel it."
            )
        if needs.bytes:
            self._require_bytes(tally, needs.bytes)
        if needs.files and tally.files >= MAX_STORED:
            raise NoRoom(f"The limit of {MAX_STORED:,} files has been reached. Delete some files.")
        if needs.batches and tally.batches >= MAX_STORED:
            raise NoRoom(f"The limit of {MAX_STORED:,} batches has been reached. Wait for old ones to expire.")

    def _require_bytes(self, tally: Tally, needs_bytes: int, overdraft_bytes: float = 0) -> None:
        object_bytes = object_usage.load(self._folder / OBJECTS_FOLDER).total()
        used_bytes = tally.bytes + object_bytes
        if used_bytes + needs_bytes > self._max_bytes + overdraft_bytes:
            remedy = f" {object_bytes:,} of the bytes in use are {_OBJECTS_REMEDY}" if object_bytes else ""
            raise NoRoom(
                f"Not enough file storage: {used_bytes:,} of {self._max_bytes:,} bytes are in use, "
                f"and {needs_bytes:,} more are needed. Delete some files.{remedy}"
            )

    @contextmanager
    def _locked(self) -> Iterator[int]:
        usage_file = disk.private(self._folder / _USAGE_FILE, os.O_RDWR | os.O_CREAT)
        try:
            _lock(usage_file)
            yield usage_file
        finally:
            os.close(usage_file)

    def _load(self, usage_file: int) -> tuple[Tally, int]:
        stored = os.pread(usage_file, 2 * _USAGE.size, 0)
        if stored == _with_checksum(stored[: _USAGE.size]):
            *counts, version, ctime_ns = _USAGE.unpack_from(stored)
            if ctime_ns == self._folder.stat().st_ctime_ns:
                return Tally(*counts), version
        return self._recount(usage_file)

    def _recount(self, usage_file: int) -> tuple[Tally, int]:
        names = set(disk.names_in(self._folder)) - {_USAGE_FILE, OBJECTS_FOLDER}
        paths = [f"{self._folder}/{name}" for name in names]
        counted = _count([*paths, *self._shared_paths()], with_linked=True), _new_version()
        self._save(usage_file, *counted)
        return counted

    def _save(self, usage_file: int, tally: Tally, version: int) -> None:
        _store(usage_file, _with_checksum(_USAGE.pack(*tally, version, self._folder.stat().st_ctime_ns)))


def _count(paths: Iterable[Path | str], *, with_linked: bool) -> Tally:
    """A job's input is a hard link to its file. Their content counts once, and adding or removing one link is free."""
    sizes = {}
    files = batches = open_batches = 0
    pending = [os.fspath(path) for path in paths]
    while pending:
        try:
            status = os.stat(path := pending.pop())
        except FileNotFoundError:
            continue
        name = os.path.basename(path)
        if stat.S_ISDIR(status.st_mode):
            pending += [f"{path}/{inner}" for inner in disk.names_in(Path(path))]
            if f".{BATCH_PREFIX}" in name:
                open_batches += 1
        elif with_linked or status.st_nlink == 1:
            sizes[status.st_ino] = status.st_size
        if name.endswith(".json") and name.startswith(FILE_PREFIX):
            files += 1
        elif name.endswith(".json") and name.startswith(BATCH_PREFIX):
            batches += 1
    return Tally(sum(sizes.values()), files, batches, open_batches)


def _lock(descriptor: int) -> None:
    deadline_s = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline_s:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_LOCK_POLL_S)
            continue
        except OSError:  # the file system has no locks; the periodic recount corrects what a race miscounts
            pass
        return
    raise TimeoutError(f"a tenant's usage file has been locked for {_LOCK_TIMEOUT_S:g} s")


def _store(usage_file: int, data: bytes) -> None:
    """A full disk must not stop a deletion. What is left in the file then fails its checksum, or is out of date."""
    with suppress(OSError):
        os.pwrite(usage_file, data.ljust(_USAGE.size, b"\0"), 0)


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4)


def _new_version() -> int:
    return secrets.randbits(63)
