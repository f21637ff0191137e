"""A damaged data folder is refused untouched, and `repair` or `restore` brings back all that it still knows."""

import os
import random
import re
import shlex
import shutil
import stat

import pytest

from fairlane.cli import doctor_checks
from fairlane.config import Settings
from fairlane.errors import StartupError
from fairlane.tenancy.admin_keys import AdminKeys
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.stores.sqlite import integrity
from fairlane.tenancy.stores.sqlite.data_folder import note_files_folder
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore
from tests.support.data_folders import (
    NEW_RECORDS,
    OLD_RECORDS,
    bill,
    contents,
    fairlane,
    flip,
    format_1,
    overwrite,
    using,
)

WAL = f"{FILE_NAME}-wal"
PAGE = 4096
FRAME = PAGE + 24
A_COUNT = b"completed" + (1005).to_bytes(2)  # a record's outcome and its prompt tokens


def flip_after(text, beyond=-1):
    return lambda path: flip(path, path.read_bytes().index(text) + len(text) + beyond)


def erase_page_with(text):
    return lambda path: overwrite(path, path.read_bytes().index(text) // PAGE * PAGE, bytes(PAGE))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


# How the server ended, the file, its damage, and what a repair without a backup still has of the bills.
DAMAGE = {
    "emptied": ("stopped", FILE_NAME, lambda path: os.truncate(path, 0), "none"),
    "emptied beside its log": ("crashed", FILE_NAME, lambda path: os.truncate(path, 0), "totals"),
    "deleted": ("stopped", FILE_NAME, os.unlink, "none"),
    "cut short": ("stopped", FILE_NAME, lambda path: os.truncate(path, path.stat().st_size - PAGE), "totals"),
    "bad header": ("stopped", FILE_NAME, lambda path: overwrite(path, 0, bytes(100)), "records"),
    "bad first page": ("stopped", FILE_NAME, lambda path: overwrite(path, 0, bytes(PAGE)), "records"),
    "bad page of records": ("stopped", FILE_NAME, erase_page_with(A_COUNT), "totals"),
    "bad page of keys": ("stopped", FILE_NAME, erase_page_with(b'"revoked_at":1'), "records"),
    "changed token count": ("stopped", FILE_NAME, flip_after(A_COUNT), "totals"),
    "changed time": ("stopped", FILE_NAME, flip_after(A_COUNT, 6), "totals"),
    "changed revocation": ("stopped", FILE_NAME, flip_after(b'"revoked_at":1', -4), "records"),
    "changed trigger": ("stopped", FILE_NAME, flip_after(b"requests = requests +"), "records"),
    "log deleted": ("crashed", WAL, os.unlink, "none"),
    "log cut short": ("crashed", WAL, halve, "none"),
    "bad byte in the log": ("crashed", WAL, lambda path: flip(path, 32 + FRAME + 2000), "records"),
    "bad byte in the log's header": ("crashed", WAL, lambda path: flip(path, 17), "records"),
}


def damaged(history, tmp_path, name):
    ending, file, damage, _ = DAMAGE[name]
    folder = shutil.copytree(getattr(history, ending), tmp_path / "the data")
    damage(folder / file)
    return folder


def refusal_of(folder):
    """Of a start, and of the doctor, which must agree."""
    before = contents(folder)
    with pytest.raises(StartupError) as refusal:
        SqliteStore(folder)
    with pytest.raises(StartupError, match=re.escape(str(refusal.value))):
        doctor_checks._store(Settings(data_dir=str(folder)))
    assert contents(folder) == before
    return str(refusal.value)


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_with_a_command_that_repairs_it_and_keeps_every_revocation(history, tmp_path, name):
    folder = damaged(history, tmp_path, name)
    before = contents(folder)
    command = re.search("`fairlane (repair .*?)`", refusal_of(folder))[1]
    assert fairlane("keys", "reset-admin", "--data-dir", folder).exit_code == 1
    assert fairlane("backup", tmp_path / "copy", "--data-dir", folder).exit_code == 1
    shown = fairlane(*shlex.split(command)).output
    state = using(folder)
    assert state[:3] == history.state[:3]
    assert set(before.values()) <= set(contents(folder).values())
    if (bills := DAMAGE[name][-1]) == "none":
        assert f"Lost:\n  {len(set(history.state.records) - set(state.records))} usage records" in shown
    else:
        assert "Lost: nothing" in shown
        assert state.usage == history.state.usage
    assert bills != "records" or state.records == history.state.records


def test_an_emptied_database_is_repaired_from_the_totals_in_a_log_that_lacks_the_schema(history, tmp_path):
    async def bill_and_crash(store):
        await bill(store, "acme", 3)
        shutil.copytree(running, tmp_path / "crashed")

    running = shutil.copytree(history.stopped, tmp_path / "running")
    using(running, bill_and_crash)
    os.truncate(tmp_path / "crashed" / FILE_NAME, 0)
    assert "Lost: nothing" in fairlane("repair", "--data-dir", tmp_path / "crashed").output
    assert using(tmp_path / "crashed").usage == using(running).usage


def test_a_backup_finds_the_servers_files_and_refuses_a_folder_that_is_not_there(history, tmp_path):
    folder = shutil.copytree(history.stopped, tmp_path / "data")
    note_files_folder(folder, tmp_path / "elsewhere")
    assert f"the files in {tmp_path}/elsewhere" in fairlane("backup", tmp_path / "a", "--data-dir", folder).output
    refused = fairlane("backup", tmp_path / "b", "--data-dir", folder, "--files-dir", tmp_path / "nowhere")
    assert (refused.exit_code, (tmp_path / "b").exists()) == (1, False)


def test_a_database_that_was_swapped_for_an_older_copy_is_refused(history, tmp_path):
    folder = shutil.copytree(history.stopped, tmp_path / "data")
    shutil.copy(history.older_copy, folder / FILE_NAME)
    assert "has lost its last" in refusal_of(folder)
    (folder / "fairlane.witness").unlink()
    assert "has lost changes to tenants or keys" in refusal_of(folder)


def test_a_backup_takes_the_place_of_the_stand_ins_of_an_earlier_repair(history, tmp_path):
    folder = damaged(history, tmp_path, "bad page of records")
    assert "from the hourly totals" in fairlane("repair", "--data-dir", folder).output
    assert fairlane("restore", history.backup, "--data-dir", folder).exit_code == 0
    assert using(folder) == history.state


def test_a_large_ledger_is_still_checked_against_its_totals(history, tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "THOROUGH_RECORDS", 0)
    assert "do not add up" in refusal_of(damaged(history, tmp_path, "changed token count"))


@pytest.mark.parametrize(
    ("ending", "file"), [("stopped", FILE_NAME), ("crashed", WAL), ("crashed", "fairlane.changes")]
)
@pytest.mark.parametrize("flips", [2, pytest.param(80, marks=pytest.mark.long)])
def test_no_flipped_bit_changes_a_bill_or_a_key(history, tmp_path, ending, file, flips):
    rng = random.Random(flips)
    offsets = [at for at, byte in enumerate((getattr(history, ending) / file).read_bytes()) if byte]
    for offset in rng.sample(offsets, flips):
        folder = shutil.copytree(getattr(history, ending), tmp_path / str(offset))
        flip(folder / file, offset)
        shown = fairlane("repair", "--data-dir", folder).output
        state = using(folder)
        assert state[:3] == history.state[:3]
        assert state.usage == history.state.usage or "1 usage record, which" in shown
        shutil.rmtree(folder)


@pytest.mark.parametrize("file", ["fairlane.witness", "fairlane.changes"])
@pytest.mark.parametrize("harm", [os.unlink, halve, lambda path: flip(path, 12)])
def test_a_lost_or_torn_file_beside_the_database_is_written_again(history, tmp_path, file, harm):
    folder = shutil.copytree(history.crashed, tmp_path / "data")
    harm(folder / file)
    assert using(folder) == history.state
    (folder / FILE_NAME).unlink()
    assert f"{OLD_RECORDS + NEW_RECORDS} usage records" in fairlane("repair", "--data-dir", folder).output
    assert using(folder)[:3] == history.state[:3]


def test_a_power_cut_may_take_any_write_that_was_not_confirmed(history, tmp_path):
    folder = shutil.copytree(history.stopped, tmp_path / "data")

    async def images(store):
        confirmed = shutil.copytree(folder, tmp_path / "confirmed")
        await bill(store, "acme", 1)
        await Directory(store.directory).add_key("acme")
        return confirmed, (folder / WAL).read_bytes()

    confirmed, log = using(folder, images)
    for size in range((confirmed / WAL).stat().st_size, len(log) + 1, FRAME * 3 // 2):
        cut = shutil.copytree(confirmed, tmp_path / str(size))
        (cut / WAL).write_bytes(log[:size])
        assert set(history.state.records) <= set(using(cut).records)


def test_an_admin_key_that_is_reset_beside_the_server_is_no_damage_and_outlives_the_database(history, tmp_path):
    folder = shutil.copytree(history.stopped, tmp_path / "data")

    async def reset(store):
        directory = Directory(store.directory)
        beside = SqliteStore(folder, beside_server=True)
        await AdminKeys(beside.directory).replace_root(await AdminKeys(store.directory).root_hash(), "admin_key.reset")
        await beside.aclose()
        await directory.add_key("acme")
        return await AdminKeys(store.directory).root_hash()

    admin_hash = using(folder, reset)
    assert "is intact" in fairlane("repair", "--data-dir", folder).output
    (folder / FILE_NAME).unlink()
    fairlane("repair", "--data-dir", folder)
    assert using(folder).admin_hash == admin_hash != history.state.admin_hash


@pytest.fixture
def crashed_format_1(tmp_path):
    """Its log has three records, and then three leases, which were not synced."""
    with format_1(tmp_path / "old") as database:
        for number in range(3):
            row = (None, f"r{number}", "acme", "k", "m", "default", "", "completed", 5, 0, 5, 9, 9)
            database.execute(f"INSERT INTO ledger VALUES ({', '.join('?' * 13)})", row)
        for number in range(3):
            database.execute("UPDATE leases SET body = body || ?", [" " * (number + 1)])
        return shutil.copytree(tmp_path / "old", tmp_path / "crashed")


@pytest.mark.parametrize("offset", [5, 32 + 9, 32 + FRAME + 2000])
def test_a_bad_byte_in_a_format_1_log_is_known_by_the_commits_after_it(crashed_format_1, offset):
    flip(crashed_format_1 / WAL, offset)
    assert "damaged write-ahead log" in refusal_of(crashed_format_1)
    fairlane("repair", "--data-dir", crashed_format_1)
    state = using(crashed_format_1)
    assert (len(state.records), state.tenants[0].active) == (5, True)


@pytest.mark.parametrize("frames_from_end", [1, 3])
def test_a_hole_among_a_format_1_logs_unsynced_writes_is_no_damage(crashed_format_1, frames_from_end):
    log = crashed_format_1 / WAL
    overwrite(log, log.stat().st_size - frames_from_end * FRAME, bytes(FRAME))
    assert len(using(crashed_format_1).records) == 5


def test_where_a_revocation_may_be_lost_a_repair_locks_everyone_out(crashed_format_1):
    (crashed_format_1 / WAL).unlink()
    assert "lost its write-ahead log" in refusal_of(crashed_format_1)
    assert "Every tenant is now suspended" in fairlane("repair", "--data-dir", crashed_format_1).output
    state = using(crashed_format_1)
    assert ([tenant.active for tenant in state.tenants], state.admin_hash) == ([False, False], None)


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 0), flip_after(b'"revoked_at":1', -4)])
def test_a_damaged_format_1_database_is_refused(tmp_path, damage):
    with format_1(folder := tmp_path / "old"):
        pass
    damage(folder / FILE_NAME)
    assert "fairlane repair" in refusal_of(folder)


def test_a_format_1_record_whose_tenant_has_changed_is_billed_to_the_right_one_alone(tmp_path):
    with format_1(folder := tmp_path / "old"):
        pass
    flip_after(b"req_1acme")(folder / FILE_NAME)
    assert "fairlane repair" in refusal_of(folder)
    fairlane("repair", "--data-dir", folder)
    state = using(folder)
    assert ([tenant.id for tenant in state.tenants], state.usage["cost"]) == (["acme", "gone"], "0.0000036")


def test_only_the_owner_can_read_the_folder_though_it_was_made_by_mkdir(tmp_path):
    async def modes(store):
        return {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}

    (new := tmp_path / "new").mkdir(0o755)
    with format_1(old := tmp_path / "old"):
        pass
    for folder in (new, old):
        assert using(folder, modes) == {0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_folder_that_others_use_keeps_its_mode(tmp_path):
    (tmp_path / "projects").mkdir()
    tmp_path.chmod(0o755)
    using(tmp_path)
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
