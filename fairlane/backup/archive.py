"""The backup file: a zip archive, which has a checksum for each member.

    format         the archive's version
    files/...      what --files-dir holds
    fairlane.db    the store as a SQLite database, whichever kind of store it came from

A bare SQLite database is a backup too, with no files.
"""

import shutil
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from fairlane.backup.tenant_files import PREFIX, FilesBackup, add_member, check_adapters, parse_member
from fairlane.batches import folder as batch_folder
from fairlane.disk import FILE_MODE, replacing
from fairlane.errors import StartupError
from fairlane.tenancy.stores.sqlite.change_log import DirectoryCopy
from fairlane.tenancy.stores.sqlite.integrity import Damage, check_database, is_well_formed, reading
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, migrate, sibling

FORMAT = 1

_SQLITE_MAGIC = b"SQLite format 3\0"
_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, RuntimeError)


def write_archive(target: Path, files_root: Path, copy_store: Callable[[Path], object]) -> None:
    """`copy_store` writes a SQLite database at the path that it is given."""
    if target.exists():
        raise StartupError(f"{target} exists already; choose another name")
    batch_folder.check_format(files_root)
    try:
        with (
            TemporaryDirectory(prefix=f"{target.name}.", dir=target.parent) as scratch,
            replacing(target) as file,
            ZipFile(file, "w") as archive,
        ):
            archive.writestr("format", f"{FORMAT}\n")
            FilesBackup(files_root, archive).run()
            copy_store(database := Path(scratch, FILE_NAME))
            with database.open("rb") as source:
                add_member(archive, FILE_NAME, source)
    except (OSError, sqlite3.Error) as error:
        raise StartupError(f"cannot write the backup {target}: {error}") from error


@contextmanager
def open_backup(source: Path, database: Path) -> Iterator[ZipFile | None]:
    """Verifies all of it, and copies its store to `database`, in today's format. It only reads `source`."""
    if not source.is_file():
        raise StartupError(f"{source} does not exist or is not a file")
    with ExitStack() as resources:
        try:
            database.touch(FILE_MODE)
            archive = _unpack(source, database, resources)
            with reading(database) as connection:
                check_database(connection, source, thorough=True)
                if not all(is_well_formed(*key, body) for key, body in DirectoryCopy.of(connection).documents.items()):
                    raise Damage("has a damaged tenant or key")
            migrate(database)
        except Damage as damage:
            raise StartupError(f"cannot copy {source}, which {damage}. Nothing was changed") from damage
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot copy {source}: {error}. Nothing was changed") from error
        yield archive


def _unpack(source: Path, database: Path, resources: ExitStack) -> ZipFile | None:
    with source.open("rb") as file:
        if file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:
            shutil.copyfile(source, database)
            with suppress(FileNotFoundError):  # a database that an earlier restore kept may have a log
                shutil.copyfile(sibling(source, "-wal"), sibling(database, "-wal"))
            return None
    try:
        archive = resources.enter_context(ZipFile(source))
        _verify(archive, source)
        with archive.open(FILE_NAME) as member, database.open("wb") as file:
            shutil.copyfileobj(member, file)
    except _ZIP_ERRORS as error:
        raise Damage(f"is damaged, or is not a backup ({error})") from error
    return archive


def _verify(archive: ZipFile, source: Path) -> None:
    names = archive.namelist()
    files_format = int(archive.read(PREFIX + "format")) if PREFIX + "format" in names else 0
    if int(archive.read("format")) > FORMAT or files_format > batch_folder.FORMAT:
        raise StartupError(f"{source} has a newer format than this version of Fairlane reads; upgrade Fairlane")
    for name in names:
        if name not in ("format", FILE_NAME) and parse_member(name) is None:
            raise Damage(f"holds {name!r}, and no backup does")
    if name_of_bad := archive.testzip():
        raise Damage(f"has a damaged copy of {name_of_bad}")
    check_adapters(archive)
