"""Backs up, restores and repairs a data folder.

The new database is built in a staging folder, and nothing changes until it is complete and accepted. From then until
the end, the file `unfinished` keeps servers out. Renaming the staging folder commits the new database: if the command
is killed after that, running it again first finishes moving the database into place.
"""

import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from zipfile import ZipFile

from fairlane.backup import tenant_files
from fairlane.backup.archive import open_backup, write_archive
from fairlane.backup.directory_merge import parse_entries
from fairlane.backup.rebuild import Rebuilt, rebuild
from fairlane.backup.report import Report
from fairlane.backup.salvage import salvage
from fairlane.batches.folder import check_usable
from fairlane.disk import fsync, make_folder, publish, replacing
from fairlane.errors import StartupError
from fairlane.tenancy.documents import audit_entry
from fairlane.tenancy.stores.sqlite import data_folder
from fairlane.tenancy.stores.sqlite.change_log import CHANGE_LOG_NAME, DirectoryCopy, write_change_log
from fairlane.tenancy.stores.sqlite.data_folder import MOVED_NAME, UNFINISHED_NAME
from fairlane.tenancy.stores.sqlite.file_system import require_shared_locks
from fairlane.tenancy.stores.sqlite.integrity import has_store, reading
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.witness import WITNESS_NAME, Witness, committed_in

_STAGING = "fairlane.staging"
_REPLACEMENT = "fairlane.replacement"
_LOG_NAMES = tuple(FILE_NAME + suffix for suffix in ("-wal", "-shm", "-journal"))
_STORE_NAMES = (CHANGE_LOG_NAME, WITNESS_NAME, FILE_NAME)


def backup(folder: Path, files_root: Path, target: Path) -> None:
    """A server may be running."""
    require_shared_locks(folder / FILE_NAME)
    data_folder.require_not_moved(folder)
    write_archive(target, files_root, lambda copy: data_folder.require_intact(folder, copy=copy))


def restore(source: Path, folder: Path, files_root: Path, accept: Callable[[Report], None]) -> Path | None:
    """`accept` raises to leave everything as it is. Returns the path under which the old database is kept."""
    with _staging(folder, files_root) as staging, open_backup(source, staging / FILE_NAME) as archive:
        known = salvage(folder, staging)
        rebuilt = rebuild(staging / FILE_NAME, known, files_root, audit_entry("restore", None, {"file": source.name}))
        if not has_store(folder):
            rebuilt.report.notes.append("Nothing here is newer than the backup, so repeat any revocation made since")
        if (folder / MOVED_NAME).exists() and _moves_in(rebuilt.directory) == _moves_in(known.directory):
            rebuilt.report.losses.append("All that has happened in Redis since the move, revocations included")
        accept(rebuilt.report)
        return _install(folder, files_root, rebuilt, archive, "restore", str(source.absolute()))


def repair(folder: Path, files_root: Path) -> tuple[Report, Path | None] | None:
    """None if the folder is intact."""
    data_folder.require_not_moved(folder)
    if not has_store(folder):
        raise StartupError(f"{folder / FILE_NAME} does not exist; check --data-dir")
    with _staging(folder, files_root) as staging:
        unfinished = folder / UNFINISHED_NAME
        if unfinished.exists() and unfinished.read_text().startswith("fairlane restore"):
            data_folder.require_finished(folder)
        known = salvage(folder, staging)
        if known.damage is None:
            unfinished.unlink(missing_ok=True)
            return None
        data_folder.create_database(staging / FILE_NAME)
        entry = audit_entry("repair", None, {"damage": str(known.damage)})
        rebuilt = rebuild(staging / FILE_NAME, known, files_root, entry, fail_safe=True)
        return rebuilt.report, _install(folder, files_root, rebuilt, None, "repair")


@contextmanager
def _staging(folder: Path, files_root: Path) -> Iterator[Path]:
    require_shared_locks(folder / FILE_NAME)
    with data_folder.locked(folder), data_folder.opening(folder):
        check_usable(files_root)
        _move_into_place(folder)
        shutil.rmtree(staging := folder / _STAGING, ignore_errors=True)
        make_folder(staging)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _moves_in(directory: DirectoryCopy) -> int:
    """Only Redis logs a move, so a backup that has one more was made of Redis."""
    return sum(1 for entry in parse_entries(directory.audit.values()) if entry.action == "move_to_redis")


def _install(folder: Path, files_root: Path, rebuilt: Rebuilt, archive: ZipFile | None, *command: str) -> Path | None:
    staging = folder / _STAGING
    write_change_log(staging, rebuilt.directory)
    with reading(staging / FILE_NAME) as connection, closing(Witness(staging, committed_in(connection))) as witness:
        witness.write()
    for name in _STORE_NAMES:
        fsync(staging / name)
    fsync(staging)
    stem = f"before-{command[0]}-{time.time_ns()}"
    kept = _keep_old_files(folder, stem)
    with replacing(folder / UNFINISHED_NAME) as file:
        paths = ("--data-dir", str(folder.absolute()), "--files-dir", str(files_root.absolute()))
        file.write(os.fsencode(shlex.join(("fairlane", *command, *paths))))
    for tenant in rebuilt.displaced:
        tenant_files.set_aside(files_root, tenant, files_root / stem)
    if archive:
        tenant_files.restore_files(archive, files_root, rebuilt.deleted)
    publish(staging, folder / _REPLACEMENT)
    _move_into_place(folder)
    for name in (MOVED_NAME, UNFINISHED_NAME):
        (folder / name).unlink(missing_ok=True)
    fsync(folder)
    data_folder.make_private(folder)
    return kept


def _keep_old_files(folder: Path, stem: str) -> Path | None:
    for name in (*_STORE_NAMES, *_LOG_NAMES):
        if (old := folder / name).exists():
            with old.open("rb") as source, replacing(folder / name.replace("fairlane", stem)) as kept:
                shutil.copyfileobj(source, kept)
    return folder / f"{stem}.db" if (folder / FILE_NAME).exists() else None


def _move_into_place(folder: Path) -> None:
    """Safe to repeat: the old logs go only while the new database, which moves last, is still waiting."""
    replacement = folder / _REPLACEMENT
    if (replacement / FILE_NAME).exists():
        for name in _LOG_NAMES:
            (folder / name).unlink(missing_ok=True)
        for name in _STORE_NAMES:
            if (replacement / name).exists():
                publish(replacement / name, folder / name)
    shutil.rmtree(replacement, ignore_errors=True)
