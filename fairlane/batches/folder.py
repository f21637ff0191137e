"""The folder of tenants' files, batch jobs and objects. Replicas may share it, as every change is an atomic rename.

    format                                  the layout's version; it and `doubted` also hold expiry_clock.py's times
    id                                      random; replicas compare it to tell whether they share the folder
    incoming/*                              temporary files, still being written
    tenants/TENANT/FILE, FILE.json          a file's content and metadata; it exists once the metadata does
    tenants/TENANT/BATCH.json               a `BatchJob`
    tenants/TENANT/usage                    a cache of what the tenant has here; see space.py
    tenants/TENANT/objects/                 stored responses and replies; see objects.py
    tenants/TENANT/adapters/                LoRA adapters; see adapters.py
    work/TENANT.BATCH/input, journal        of a job that has not ended; a file `cancel` beside them cancels it
    work/TENANT.BATCH/job                   the `BatchJob` as it was created, in case BATCH.json is damaged
    work/TENANT.BATCH/room, result.*        see workspace.py

TENANT is the id in hexadecimal, because ids may differ only in case and some file systems ignore case.
"""

import errno
import logging
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import msgspec

from fairlane import disk
from fairlane.batches import expiry_clock
from fairlane.batches.adapters import ADAPTERS_FOLDER, StoredAdapter, TenantAdapters
from fairlane.batches.object_usage import OBJECTS_FOLDER
from fairlane.batches.objects import TenantObjects
from fairlane.batches.records import BATCH_PREFIX, FILE_PREFIX, BatchJob, File, is_id
from fairlane.batches.space import NOTHING, SharedDisk, Tally, TenantSpace
from fairlane.batches.steps import Steps
from fairlane.batches.workspace import Workspace
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)

FORMAT = 1

_ORPHAN_AGE_S = 3600  # after which an unfinished file is taken to have been left by a crash
_TRASH_PREFIX = "deleted-"  # in `incoming`: a deleted tenant's files, which wait for no age
_COPY_BYTES = 1 << 20
_SYNC_BYTES = 4 << 20

Document = TypeVar("Document", File, BatchJob)


def check_format(root: Path) -> None:
    try:
        version = int((root / "format").read_text())
    except FileNotFoundError:
        return
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot use {root}: {error}; check --files-dir") from error
    if version > FORMAT:
        raise StartupError(
            f"{root} has format {version}, and this version of Fairlane reads up to {FORMAT}; upgrade Fairlane"
        )


def check_usable(root: Path) -> None:
    """Refuses a folder that no upload could be written to, without creating anything in it."""
    check_format(root)
    nearest = next(path for path in (root, *root.absolute().parents) if os.path.lexists(path))
    inner = [root / name for name in ("incoming", "tenants", "work")]
    for folder in (nearest, *filter(os.path.lexists, inner)):
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk must not stop the server starting
                raise StartupError(
                    f"user {os.geteuid()} cannot write in {folder}: {error.strerror}; tenants' files are kept in "
                    f"{root}, so give that folder to this user, or choose another --files-dir"
                ) from error


class BatchFolder:
    """Its methods do blocking I/O, and those that add anything may raise NoRoom. The first write creates it."""

    def __init__(self, root: Path, max_tenant_bytes: int = sys.maxsize, lifetime_s: int = 30 * 86_400) -> None:
        check_format(root)
        self._root = root
        self._max_tenant_bytes = max_tenant_bytes
        self._lifetime_s = lifetime_s
        self._disk = SharedDisk(root)

    def identity(self) -> str | None:
        with suppress(FileNotFoundError):
            return (self._root / "id").read_text(errors="replace").strip()
        return None

    def space(self, tenant: str) -> TenantSpace:
        shared_folders = (self._root / "incoming", self._root / "work")
        return TenantSpace(self._tenant_dir(tenant), shared_folders, self._disk, self._max_tenant_bytes)

    def objects(self, tenant: str) -> TenantObjects:
        return TenantObjects(self._tenant_dir(tenant) / OBJECTS_FOLDER, self.space(tenant))

    def adapters(self, tenant: str) -> TenantAdapters:
        return TenantAdapters(self._tenant_dir(tenant) / ADAPTERS_FOLDER, self.space(tenant))

    def ids(self, tenant: str, prefix: str) -> Sequence[str]:
        """The ids of a tenant's files or batch jobs, as `prefix` says, oldest first. Some may have expired."""
        folder = self._tenant_dir(tenant)
        try:
            _, version = self.space(tenant).current()
        except OSError:  # the tenant has no folder, or the disk cannot be written
            return _list_ids(folder, prefix)
        return _cached_ids(folder, prefix, version)

    def create(self, tenant: str) -> None:
        """Makes whatever is missing of this folder and the tenant's."""
        self.create_root()
        disk.make_folder(self._tenant_dir(tenant))

    def create_root(self) -> None:
        incoming = self._root / "incoming"
        disk.make_folder(incoming)
        for name, text in (("format", FORMAT), ("id", secrets.token_hex(16))):
            if not (self._root / name).exists():
                disk.append(marker := incoming / secrets.token_hex(16), f"{text}\n".encode())
                disk.publish(marker, self._root / name)

    def temp_path(self, tenant: str) -> Path:
        """An unused path that counts as the tenant's, from which a file can be renamed into place."""
        self.create(tenant)
        return self._root / "incoming" / f"{_to_hex(tenant)}.{secrets.token_hex(16)}"

    def scratch_path(self) -> Path:
        """Like `temp_path`, but its name is no tenant's, so it counts only once it is renamed into place."""
        return self._root / "incoming" / secrets.token_hex(16)

    def append_scratch(self, path: Path, data: bytes) -> None:
        """It syncs as it goes, as one large sync would hold up the store's commits on the same disk."""
        with self._disk.promise(len(data)):
            disk.append(path, data)
        if disk.size_of(path) % _SYNC_BYTES < len(data):
            disk.fsync(path)

    def append(self, tenant: str, path: Path, data: bytes) -> None:
        with self.space(tenant).changing(path, needs=Tally(len(data))):
            disk.append(path, data)

    def remove(self, tenant: str, *paths: Path) -> None:
        if any(path.exists() for path in paths):
            with self.space(tenant).changing(*paths) if self._tenant_dir(tenant).exists() else nullcontext():
                for path in paths:
                    disk.remove(path)

    def file(self, tenant: str, file_id: str) -> File | None:
        file = self._read_file(tenant, file_id) if is_id(file_id, FILE_PREFIX) else None
        return file if file and file.expires_at > time.time() else None

    def content_path(self, tenant: str, file: File) -> Path:
        return self._tenant_dir(tenant) / file.id

    def add_file(self, tenant: str, file: File, source: Path) -> None:
        """`source` is counted as the tenant's already. A job's results are never refused."""
        content = self.content_path(tenant, file)
        metadata = self._metadata_path(tenant, file.id)
        needs = Tally(len(msgspec.json.encode(file)), files=1) if file.purpose == "batch" else NOTHING
        disk.fsync(source)  # may take long, so it comes before the lock
        with self._staged(tenant, file) as staged, self.space(tenant).changing(source, content, metadata, needs=needs):
            disk.publish(source, content)
            disk.publish(staged, metadata)

    def delete_file(self, tenant: str, file: File) -> None:
        self.remove(tenant, self._metadata_path(tenant, file.id), self.content_path(tenant, file))

    def add_adapter(
        self,
        tenant: str,
        adapter: StoredAdapter,
        weights: Path,
        max_count: int,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`weights` is a scratch path. `check` runs under the tenant's lock, and may raise to refuse the change."""
        disk.fsync(weights)  # may take long, so it comes before the lock
        with self._staged(tenant, adapter) as staged:
            self.adapters(tenant).add(adapter, weights, staged, max_count, check)

    def job(self, tenant: str, batch_id: str) -> BatchJob | None:
        if not is_id(batch_id, BATCH_PREFIX):
            return None
        path = self._metadata_path(tenant, batch_id)
        job = _read(path, BatchJob, batch_id)
        if job is None and path.exists():
            job = _read(self.work_dir(tenant, batch_id) / "job", BatchJob, batch_id)
        if job and not job.batch.ended_at and (cancelled_at := self.cancelled_at(tenant, batch_id)):
            job.batch.status = "cancelling"
            job.batch.cancelling_at = cancelled_at
        return job

    def add_job(self, tenant: str, job: BatchJob, file: File) -> None:
        """The job gets a hard link to its input, so the tenant may delete the file while the job runs."""
        space = self.space(tenant)
        encoded = msgspec.json.encode(job)
        needs = Tally(2 * len(encoded), files=1, batches=1, open_batches=1)
        work = self.work_dir(tenant, job.batch.id)
        metadata = self._metadata_path(tenant, job.batch.id)
        space.require(needs)
        (new := self.temp_path(tenant)).mkdir(0o700)
        try:
            self._link_or_copy(tenant, self.content_path(tenant, file), new / "input")
            with self._staged(tenant, job) as staged, space.changing(new, work, metadata, needs=needs):
                disk.append(new / "job", encoded)
                disk.append(new / "journal", b"")
                disk.publish(new, work)
                disk.publish(staged, metadata)
        finally:
            self.remove(tenant, new)

    def save_job(self, tenant: str, job: BatchJob) -> None:
        metadata = self._metadata_path(tenant, job.batch.id)
        with self._staged(tenant, job) as staged, self.space(tenant).changing(metadata):
            disk.publish(staged, metadata)

    def work_dir(self, tenant: str, batch_id: str) -> Path:
        return self._root / "work" / f"{_to_hex(tenant)}.{batch_id}"

    def workspace(self, tenant: str, batch_id: str) -> Workspace:
        return Workspace(self.work_dir(tenant, batch_id), self.space(tenant))

    def open_batches(self) -> list[tuple[str, str]]:
        """(tenant, batch id) for each job that has a work directory, and each tenant's oldest first."""
        names = (name.partition(".") for name in sorted(disk.names_in(self._root / "work")))
        return [
            (tenant, batch_id)
            for name, _, batch_id in names
            if batch_id.startswith(BATCH_PREFIX) and (tenant := _from_hex(name))
        ]

    def cancel(self, tenant: str, batch_id: str) -> None:
        with suppress(FileNotFoundError, FileExistsError):  # the job has just ended, or is cancelled already
            (self.work_dir(tenant, batch_id) / "cancel").touch(0o600, exist_ok=False)

    def cancelled_at(self, tenant: str, batch_id: str) -> int | None:
        with suppress(FileNotFoundError):
            return int((self.work_dir(tenant, batch_id) / "cancel").stat().st_mtime)
        return None

    def tenants(self) -> list[str]:
        return [tenant for name in disk.names_in(self._root / "tenants") if (tenant := _from_hex(name))]

    def delete_tenant(self, tenant: str) -> None:
        """Its jobs may still be writing, so everything is first moved out of their reach."""
        trash = self._root / "incoming" / f"{_TRASH_PREFIX}{secrets.token_hex(16)}"
        with self.space(tenant).closing() as paths:
            for number, path in enumerate(paths):
                disk.make_folder(trash)
                with suppress(FileNotFoundError):
                    path.rename(trash / str(number))
        disk.remove(trash)

    def believed_time(self) -> float:
        return expiry_clock.believed_time(self._root)

    def delete_expired(self, tenant: str, now: float) -> Steps[None]:
        """Deletes expired files and objects, jobs that ended a lifetime ago, and content that has no metadata."""
        yield from self.objects(tenant).delete_expired(now)
        yield from self.adapters(tenant).sweep()
        folder = self._tenant_dir(tenant)
        for name in disk.names_in(folder):
            yield
            path = folder / name
            if is_id(name, FILE_PREFIX):
                if not path.with_suffix(".json").exists() and _is_older(path, _ORPHAN_AGE_S, now):
                    self.remove(tenant, path)
            elif is_id(path.stem, FILE_PREFIX):
                if not (file := self._read_file(tenant, path.stem)) or file.expires_at <= now:
                    self.remove(tenant, path, path.with_suffix(""))
            elif is_id(path.stem, BATCH_PREFIX) and self._has_expired(tenant, path.stem, now):
                self.remove(tenant, path, self.work_dir(tenant, path.stem))
        self.space(tenant).recount()

    def delete_orphans(self, now: float) -> Steps[None]:
        """Deletes the temporary files and work directories that a crash left. `delete_expired` then recounts."""
        for name in disk.names_in(self._root / "incoming"):
            yield
            path = self._root / "incoming" / name
            if name.startswith(_TRASH_PREFIX) or _is_older(path, _ORPHAN_AGE_S, now):
                disk.remove(path)
        for tenant, batch_id in self.open_batches():
            yield
            work = self.work_dir(tenant, batch_id)
            if not self._metadata_path(tenant, batch_id).exists() and _is_older(work, _ORPHAN_AGE_S, now):
                logger.warning("Deleting %s, which belongs to no batch", work)
                disk.remove(work)

    def _has_expired(self, tenant: str, batch_id: str, now: float) -> bool:
        if job := self.job(tenant, batch_id):
            return job.batch.ended_at is not None and job.batch.ended_at + self._lifetime_s < now
        return _is_older(self._metadata_path(tenant, batch_id), self._lifetime_s, now)

    def _tenant_dir(self, tenant: str) -> Path:
        return self._root / "tenants" / _to_hex(tenant)

    def _metadata_path(self, tenant: str, name: str) -> Path:
        return self._root / f"tenants/{_to_hex(tenant)}/{name}.json"

    def _read_file(self, tenant: str, file_id: str) -> File | None:
        """If the metadata is damaged, the content is still served, under its id as its name."""
        path = self._metadata_path(tenant, file_id)
        if (file := _read(path, File, file_id)) or not path.exists():
            return file
        with suppress(FileNotFoundError):
            status = path.with_suffix("").stat()
            created_at = int(status.st_mtime)
            return File(file_id, status.st_size, created_at, created_at + self._lifetime_s, file_id, "batch")
        return None

    @contextmanager
    def _staged(self, tenant: str, document: File | BatchJob | StoredAdapter) -> Iterator[Path]:
        """A scratch file with the document."""
        path = self.scratch_path()
        disk.make_folder(path.parent)
        try:
            disk.append(path, msgspec.json.encode(document))
            disk.fsync(path)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _link_or_copy(self, tenant: str, source: Path, target: Path) -> None:
        with suppress(OSError):  # some shared file systems have no hard links
            os.link(source, target)
            return
        with source.open("rb") as file:
            while data := file.read(_COPY_BYTES):
                self.append(tenant, target, data)
        disk.fsync(target)


def _to_hex(tenant: str) -> str:
    return tenant.encode().hex()


def _from_hex(name: str) -> str | None:
    with suppress(ValueError):
        return bytes.fromhex(name).decode()
    return None


def _list_ids(folder: Path, prefix: str) -> Sequence[str]:
    names = disk.names_in(folder)
    return sorted(name.removesuffix(".json") for name in names if name.endswith(".json") and name.startswith(prefix))


@lru_cache(maxsize=16)
def _cached_ids(folder: Path, prefix: str, version: int) -> Sequence[str]:
    return _list_ids(folder, prefix)


def _read(path: Path, shape: type[Document], expected_id: str) -> Document | None:
    """None if the document is missing or damaged."""
    try:
        document = msgspec.json.decode(path.read_bytes(), type=shape)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        _log_damage(path, str(error))
        return None
    if (document.batch.id if isinstance(document, BatchJob) else document.id) == expected_id:
        return document
    _log_damage(path, "it has the wrong id")
    return None


@lru_cache(maxsize=1024)
def _log_damage(path: Path, problem: str) -> None:
    """Once, and not at every listing."""
    logger.error("%s is damaged, and is ignored: %r", path, problem)


def _is_older(path: Path, age_s: float, now: float) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime < now - age_s
    return False
