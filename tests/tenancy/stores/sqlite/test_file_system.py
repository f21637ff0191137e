"""A data folder on a network file system. The mount table is made up; SQLite and its files are real."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner

from fairlane.cli import doctor_checks, main
from fairlane.config import Settings
from fairlane.errors import StartupError
from fairlane.tenancy.stores.sqlite.file_system import is_on_network, mark_temporary
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME, migrate
from fairlane.tenancy.stores.sqlite.store import SqliteStore
from tests.support.live import TEXT, serving
from tests.support.machine import pretend_mounts

NFS = ("nfs4", "rw,vers=4.2,hard,local_lock=none")


def fairlane(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def journal_mode(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA journal_mode").fetchone()[0]


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "delete") for kind in ("nfs", "nfs4", "cifs", "smbfs", "ceph", "lustre", "9p", "fuse.glusterfs")]
    + [(kind, "wal") for kind in ("ext4", "overlay", "zfs", "apfs", "fuseblk", "fuse.fuse-overlayfs")],
)
def test_only_a_local_disk_gets_a_write_ahead_log(monkeypatch, tmp_path, kind, mode):
    pretend_mounts(monkeypatch, (tmp_path, kind, "rw"))
    asyncio.run(SqliteStore(tmp_path / "new").aclose())
    assert journal_mode(tmp_path / "new" / FILE_NAME) == mode


def test_the_mount_that_counts_is_the_innermost_one_behind_any_link(monkeypatch, tmp_path):
    share = tmp_path / "share"
    pretend_mounts(monkeypatch, (share / "disk", "xfs", "rw"), (share, "autofs", "rw"), (share, *NFS))
    (tmp_path / "link").symlink_to(share / "data")
    names = ("share/data", "link", "share/disk/data", "shared")
    assert [is_on_network(tmp_path / name / FILE_NAME) for name in names] == [True, True, False, False]


def test_a_folder_whose_server_crashed_in_wal_mode_opens_intact_and_may_move_back(
    monkeypatch, tmp_path, smollm_encoder
):
    with serving(tmp_path / "old", smollm_encoder) as old:
        old.post(TEXT)
        records = old.records()
        share = shutil.copytree(tmp_path / "old", tmp_path / "share")
    request_id = records[0]["request_id"].encode()
    assert request_id in (share / f"{FILE_NAME}-wal").read_bytes()
    assert request_id not in (share / FILE_NAME).read_bytes()
    pretend_mounts(monkeypatch, (share, *NFS))
    (index := share / f"{FILE_NAME}-shm").write_bytes(b"stale")
    with serving(share, smollm_encoder) as new:
        assert new.records() == records != []
        assert new.post(TEXT, key=old.key).status == 200
    assert (journal_mode(share / FILE_NAME), index.read_bytes()) == ("delete", b"stale")
    with serving(local := shutil.copytree(share, tmp_path / "local"), smollm_encoder) as moved:
        assert (len(moved.records()), journal_mode(local / FILE_NAME)) == (2, "wal")


def test_a_file_that_an_older_server_has_open_in_wal_mode_is_left_alone(monkeypatch, tmp_path):
    migrate(path := tmp_path / FILE_NAME)
    pretend_mounts(monkeypatch, (tmp_path, *NFS))
    monkeypatch.setattr("fairlane.tenancy.stores.sqlite.schema.BUSY_TIMEOUT_S", 0)
    script = f"import sqlite3; d = sqlite3.connect({str(path)!r}); d.execute('SELECT * FROM audit'); input('open\\n')"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as older:
        older.stdout.readline()
        assert "stop the server" in fairlane("keys", "reset-admin", "--data-dir", tmp_path).output
        assert "locked" in fairlane("backup", tmp_path / "copy.db", "--data-dir", tmp_path).output
        older.communicate(b"\n")
    assert journal_mode(path) == "wal"


def test_every_command_works_there_and_a_backup_beside_requests_fails_none(
    monkeypatch, tmp_path, smollm_encoder, redis_server
):
    pretend_mounts(monkeypatch, (folder := tmp_path / "share", *NFS))
    with serving(folder, smollm_encoder) as live, ThreadPoolExecutor(4) as clients:
        replies = [clients.submit(lambda: (live.post(TEXT).status, bool(live.records()))) for _ in range(20)]
        replies[0].result()
        assert fairlane("backup", folder / "copy.db", "--data-dir", folder).exit_code == 0
        assert fairlane("keys", "reset-admin", "--data-dir", folder).exit_code == 0
        assert "passes its integrity check" in doctor_checks._store(Settings(data_dir=str(folder)))[1]
        assert [reply.result() for reply in replies] == [(200, True)] * 20
        assert live.gateway.store.database.writer.execute("PRAGMA synchronous").fetchone() == (3,)
    assert (
        "20 ledger records" in fairlane("move-to-redis", "--data-dir", folder, "--redis-url", redis_server.url).output
    )
    assert fairlane("restore", folder / "copy.db", "--data-dir", folder, "--yes").exit_code == 0
    assert journal_mode(folder / FILE_NAME) == "delete"
    assert [*folder.glob("*-wal"), *folder.glob("*-shm")] == []


def test_a_backup_made_on_a_local_disk_can_be_kept_there_and_restored(monkeypatch, tmp_path):
    (share := tmp_path / "share").mkdir()
    pretend_mounts(monkeypatch, (share, "nfs", "rw,nolock"))
    migrate(tmp_path / FILE_NAME)
    assert fairlane("backup", share / "copy.db", "--data-dir", tmp_path).exit_code == 0
    assert fairlane("restore", share / "copy.db", "--data-dir", tmp_path).exit_code == 0
    assert [path.name for path in share.iterdir()] == ["copy.db"]


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("nfs", "rw,nolock,local_lock=all", "nfs mounted with local_lock=all, nolock"),
        ("cifs", "rw,nobrl", "cifs mounted with nobrl"),
        ("fuse.sshfs", "rw", "fuse.sshfs"),
    ],
)
def test_without_shared_locks_every_command_refuses_and_touches_nothing(monkeypatch, tmp_path, kind, options, named):
    migrate(path := tmp_path / FILE_NAME)
    before, refusal = path.read_bytes(), f"is on {named}, whose locks other machines may not see"
    pretend_mounts(monkeypatch, (tmp_path, kind, options))
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(StartupError, match=refusal):
            SqliteStore(folder)
        with pytest.raises(StartupError, match=refusal):
            doctor_checks._store(Settings(data_dir=str(folder)))
    commands = [("backup", tmp_path / "a"), ("restore", path), ("keys", "reset-admin")]
    for command in (*commands, ("move-to-redis", "--redis-url", "redis://127.0.0.1:1")):
        assert refusal in fairlane(*command, "--data-dir", tmp_path).output
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_the_batch_commands_temporary_store_needs_no_shared_locks(monkeypatch, tmp_path):
    pretend_mounts(monkeypatch, (tmp_path, "gpfs", "rw"))
    mark_temporary(tmp_path)
    asyncio.run(SqliteStore(tmp_path).aclose())
    assert journal_mode(tmp_path / FILE_NAME) == "delete"
