"""Tenants' files, batches, objects and adapters, into an archive and back. batches/folder.py has their layout."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import msgspec

from fairlane.backup.salvage import Rows
from fairlane.batches.adapters import ADAPTERS_FOLDER, FILE_PATTERN, DamagedAdapter, StoredAdapter, read_record
from fairlane.batches.folder import BatchFolder
from fairlane.batches.journal import billed_results
from fairlane.batches.object_usage import OBJECTS_FOLDER, USAGE_FILE
from fairlane.batches.objects import ID_PATTERN, TOMBSTONE_SUFFIX, DamagedObject, read_object
from fairlane.batches.records import BatchJob, File
from fairlane.disk import make_folder, private, replacing
from fairlane.tenancy.stores.sqlite.ledger import record_row

PREFIX = "files/"

_WORK_FILES = ("input", "journal", "job", "cancel")
_TENANT = "(?P<tenant>(?:[0-9a-f]{2})+)"
_BATCH = "(?P<batch>batch_[0-9a-f]{32})"
# The only names that are ever written from an archive, so none leads out of the folder.
_MEMBERS = [
    re.compile(PREFIX + pattern)
    for pattern in (
        "(format|id)",
        rf"tenants/{_TENANT}/(file-[0-9a-f]{{32}}(\.json)?|{_BATCH}\.json)",
        rf"tenants/{_TENANT}/{OBJECTS_FOLDER}/[a-z]+_[0-9]{{1,18}}/(?P<object>{ID_PATTERN})",
        rf"tenants/{_TENANT}/{ADAPTERS_FOLDER}/(?P<adapter>{FILE_PATTERN})",
        rf"work/{_TENANT}\.{_BATCH}/({'|'.join(_WORK_FILES)})",
    )
]
_MAX_PASSES = 8


def parse_member(name: str) -> dict[str, str | None] | None:
    """Its tenant, in hexadecimal, and its batch, object or adapter, if any. None for a name outside the layout."""
    return next((match.groupdict() for pattern in _MEMBERS if (match := pattern.fullmatch(name))), None)


class FilesBackup:
    """Copies a folder that a server may be changing. The ledger must be copied afterwards.

    Then every result in the copy has its record, and a line that was billed in between is run again for free.
    """

    def __init__(self, root: Path, archive: ZipFile) -> None:
        self._root = root
        self._archive = archive
        self._seen: set[Path] = set()
        self._unfinished: set[str] = set()  # ids of the batches that were copied with their work folders

    def run(self) -> None:
        """Each pass takes what was added during the last. A batch's results are published before it ends."""
        for _ in range(_MAX_PASSES):
            jobs = self._unseen("tenants/*/batch_*.json")
            for path in jobs:
                self._copy_job(path)
            files = self._unseen("tenants/*/file-*.json")
            for path in files:
                self._copy_file(path)
            adapters = self._unseen(f"tenants/*/{ADAPTERS_FOLDER}/*.json")
            for path in adapters:
                self._copy_adapter(path)
            if not (jobs or files or adapters):
                break
        for bucket in self._root.glob(f"tenants/*/{OBJECTS_FOLDER}/*_*"):
            for path in bucket.glob("*"):
                if parse_member(self._name(path)):
                    self._copy_all([path])
        for name in ("format", "id"):
            self._copy_all([self._root / name])

    def _unseen(self, pattern: str) -> list[Path]:
        paths = sorted(path for path in set(self._root.glob(pattern)) - self._seen if parse_member(self._name(path)))
        self._seen.update(paths)
        return paths

    def _copy_job(self, path: Path) -> None:
        work = self._root / "work" / f"{path.parent.name}.{path.stem}"
        job = _read(path)
        if not _has_ended(job) and self._copy_all([work / "input", work / "journal"]):
            self._unfinished.add(path.stem)
            for name in ("job", "cancel"):
                self._copy_all([work / name])
            self._archive.writestr(self._name(path), job)
        else:
            self._copy_all([path])

    def _copy_file(self, path: Path) -> None:
        """Leaves out the results of a batch that was copied unfinished, which will write them again."""
        with suppress(ValueError):
            file = msgspec.json.decode(_read(path), type=File)
            if file.purpose == "batch_output" and file.filename.rpartition("_")[0] in self._unfinished:
                return
        self._copy_all([path.with_suffix(""), path])

    def _copy_adapter(self, path: Path) -> None:
        """A record and the weights that it names, even if the tenant is replacing them."""
        tried = None
        while (adapter := _read_adapter(path)) and adapter != tried:
            if self._copy_all([path.with_name(adapter.weights_name)]):
                self._archive.writestr(self._name(path), msgspec.json.encode(adapter))
                return
            tried = adapter

    def _copy_all(self, paths: list[Path]) -> bool:
        """Or none, if one has been deleted. An open file can still be read after that."""
        with ExitStack() as resources:
            try:
                sources = [resources.enter_context(path.open("rb")) for path in paths]
            except FileNotFoundError:
                return False
            for path, source in zip(paths, sources, strict=True):
                add_member(self._archive, self._name(path), source)
        return True

    def _name(self, path: Path) -> str:
        return PREFIX + path.relative_to(self._root).as_posix()


def add_member(archive: ZipFile, name: str, source: IO[bytes]) -> None:
    with archive.open(name, "w", force_zip64=True) as member:
        shutil.copyfileobj(source, member)


def restore_files(archive: ZipFile, root: Path, deleted_tenants: Collection[str]) -> None:
    """Deletes nothing of a tenant's, and never sets a batch back. A batch's document comes after its work folder."""
    skipped = {tenant.encode().hex() for tenant in deleted_tenants}
    has_objects = False
    for member in archive.infolist():
        parts = parse_member(member.filename)
        if parts is None or parts.get("tenant") in skipped:
            continue
        target = root / member.filename.removeprefix(PREFIX)
        if parts.get("object"):
            has_objects = True
            _restore_object(archive, member.filename, target)
            continue
        if tenant := parts.get("tenant"):
            (root / "tenants" / tenant / "usage").unlink(missing_ok=True)  # a cache, which would be out of date
        if parts.get("adapter"):
            if target.suffix == ".json":
                _restore_adapter(archive, member.filename, target)
            continue
        if parts.get("batch") and (job := _parse_job(_read(root / f"tenants/{tenant}/{parts['batch']}.json"))):
            is_older_job = target.suffix == ".json" and not _has_ended(archive.read(member))
            if job.batch.ended_at or is_older_job:
                continue
        if target.name in ("id", "journal") and target.exists() and target.stat().st_size >= member.file_size:
            continue
        _extract(archive, member.filename, target)
    if has_objects:
        os.sync()  # they are too many for an fsync each


def _restore_object(archive: ZipFile, name: str, target: Path) -> None:
    """Leaves one that has been deleted, or is whole. So a write that was cut short is made again by the next run."""
    if target.with_suffix(TOMBSTONE_SUFFIX).exists():
        return
    try:
        read_object(target)
    except (FileNotFoundError, DamagedObject):
        make_folder(target.parent)
        (target.parent.parent / USAGE_FILE).unlink(missing_ok=True)
        with open(target, "wb", opener=private) as file:
            file.write(archive.read(name))


def _restore_adapter(archive: ZipFile, name: str, target: Path) -> None:
    """Leaves one that is whole, which may be a later upload. The weights come before the record that names them."""
    if (present := _read_adapter(target)) and _hash_of(target.with_name(present.weights_name)) == present.content_hash:
        return
    adapter = msgspec.json.decode(archive.read(name), type=StoredAdapter)
    _extract(archive, f"{name.rpartition('/')[0]}/{adapter.weights_name}", target.with_name(adapter.weights_name))
    _extract(archive, name, target)


def _extract(archive: ZipFile, name: str, target: Path) -> None:
    make_folder(target.parent)
    with archive.open(name) as source, replacing(target) as file:
        shutil.copyfileobj(source, file)


def check_adapters(archive: ZipFile) -> None:
    """Raises ValueError or KeyError unless every adapter's record can be read, and has its weights beside it."""
    for name in archive.namelist():
        if name.endswith(".json") and (parse_member(name) or {}).get("adapter"):
            adapter = msgspec.json.decode(archive.read(name), type=StoredAdapter)
            archive.getinfo(f"{name.rpartition('/')[0]}/{adapter.weights_name}")


def set_aside(root: Path, tenant: str, kept: Path) -> None:
    for path in _folders_of(root, tenant):
        make_folder((target := kept / path.relative_to(root)).parent)
        path.rename(target)


def has_files(root: Path, tenant: str) -> bool:
    return bool(_folders_of(root, tenant))


def journaled_bills(root: Path) -> Rows:
    """The records of the lines that unfinished batches have billed. A journal does not say when a line finished."""
    folder = BatchFolder(root)
    for tenant, batch_id in folder.open_batches():
        with suppress(FileNotFoundError):
            for result in billed_results(folder.work_dir(tenant, batch_id) / "journal"):
                assert result.lease
                yield None, *record_row(result.lease, "completed", result.usage, result.lease.started_ms)


def _folders_of(root: Path, tenant: str) -> list[Path]:
    name = tenant.encode().hex()
    return [*root.glob(f"tenants/{name}"), *root.glob(f"work/{name}.*")]


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _read_adapter(path: Path) -> StoredAdapter | None:
    with suppress(DamagedAdapter):
        return read_record(path)
    return None


def _hash_of(path: Path) -> str | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _parse_job(data: bytes) -> BatchJob | None:
    with suppress(ValueError):
        return msgspec.json.decode(data, type=BatchJob)
    return None


def _has_ended(data: bytes) -> bool:
    job = _parse_job(data)
    return bool(job and job.batch.ended_at)
