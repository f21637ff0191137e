"""What a backup holds, and what a restore keeps of the present."""

import itertools
import os
import shutil
import stat
import threading
import zipfile
from functools import partial

import pytest
from msgspec.structs import replace

from fairlane.backup import tenant_files
from fairlane.batches.folder import BatchFolder
from fairlane.batches.object_usage import bytes_on_disk
from fairlane.errors import StartupError
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import Tenant
from fairlane.tenancy.stores.redis.store import RedisStore
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tenancy.stores.sqlite.store import SqliteStore
from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, read, submit
from tests.support.data_folders import (
    NEW_RECORDS,
    OLD_RECORDS,
    change_everything,
    contents,
    fairlane,
    fill,
    flip,
    format_1,
    overwrite,
    using,
)
from tests.support.live import TEXT, serving
from tests.support.money import credit, set_prices

A_FILE = f"file-{'1' * 32}"


@pytest.fixture
def folder(history, tmp_path):
    return shutil.copytree(history.crashed, tmp_path / "data")


def put_file(folder, tenant):
    (path := folder / "files/tenants" / tenant.encode().hex() / A_FILE).parent.mkdir(parents=True)
    path.write_text("private")
    path.with_suffix(".json").write_text("{}")
    return path


def test_a_restore_keeps_every_revocation_and_bill_and_so_needs_no_question(history, folder):
    shown = fairlane("restore", history.backup, "--data-dir", folder).output
    assert using(folder) == history.state
    for text in (f"Kept {NEW_RECORDS} usage records", "2 keys", "deleted, suspended", "Would be lost: nothing"):
        assert text in shown


def test_a_restore_says_which_settings_it_would_undo_and_asks(history, folder):
    using(folder, lambda store: Directory(store.directory).change_tenant("acme", lambda old: replace(old, weight=5)))
    before = contents(folder)
    for answer in (None, "n\n"):
        refused = fairlane("restore", history.backup, "--data-dir", folder, answer=answer)
        assert (refused.exit_code, "settings of these tenants: acme" in refused.output) == (1, True)
        assert contents(folder) == before
    assert fairlane("restore", history.backup, "--data-dir", folder, "--yes").exit_code == 0
    assert using(folder) == history.state


def test_with_the_database_gone_revocations_are_kept_and_the_lost_bills_are_counted(history, folder):
    for path in folder.glob(f"{FILE_NAME}*"):
        path.unlink()
    shown = fairlane("restore", history.backup, "--data-dir", folder, answer="y\n").output
    assert f"Would be lost:\n  {NEW_RECORDS} usage records" in shown
    state = using(folder)
    assert (state[:3], len(state.records)) == (history.state[:3], OLD_RECORDS)


def test_money_and_all_that_goes_with_it_survive_a_restore_a_repair_and_a_move(tmp_path, smollm_encoder, redis_server):
    paths = ("/plans", "/prices", "/keys", "/webhooks", "/usage", "/tenants/acme/credits", "/tenants/acme/invoice")
    paths += ("/tenants/acme/keys", "/tenants/acme/usage?group_by=user", "/tenants?used=true", "/settings")

    def state(live):
        allowances = live.call("GET", "/v1/usage", key=key).json["remaining"]
        records = [record | {"cursor": None} for record in live.records()]
        return [live.admin("GET", path).json for path in paths], allowances, records

    with serving(folder := tmp_path / "data", smollm_encoder) as live:
        set_prices(live)
        live.admin("POST", "/plans", {"id": "pro", "prepaid": True})
        live.new_tenant("acme", plan="pro")
        key = live.admin(
            "POST", "/tenants/acme/keys", {"limits": {"spend_per_month": "5", "max_prompt_tokens": 9}}
        ).json["key"]
        admin = live.admin("POST", "/keys", {"name": "gone", "role": "owner"}).json
        hook = live.admin("POST", "/webhooks", {"url": "http://127.0.0.1:9/", "events": ["limit.reached"]}).json
        credit(live, "acme", "1")
        live.admin("PATCH", "/settings", {"max_num_seqs": 3})
        live.post(TEXT, key=key, user="ada")
        fairlane("backup", backup := tmp_path / "backup", "--data-dir", folder)
        credit(live, "acme", "2", "later")
        live.admin("POST", "/tenants/acme/corrections", {"id": "1", "amount": "-0.01", "reason": "Sorry"})
        live.admin("PUT", "/prices", {"default": {"input": 1}})
        live.admin("PATCH", "/plans/pro", {"discount_percent": 5, "limits": {"max_prompt_tokens": 50}})
        live.admin("PATCH", "/settings", {"max_num_seqs": 2})
        live.admin("DELETE", f"/keys/{admin['id']}")
        live.admin("DELETE", f"/webhooks/{hook['id']}")
        live.post(TEXT, key=key, user="bob")
        expected = state(live)
    assert "Would be lost: nothing" in fairlane("restore", backup, "--data-dir", folder).output
    overwrite(folder / FILE_NAME, 0, bytes(100))
    assert "Lost: nothing" in fairlane("repair", "--data-dir", folder).output
    with serving(folder, smollm_encoder) as live:
        assert state(live) == expected
    assert fairlane("move-to-redis", "--data-dir", folder, "--redis-url", redis_server.url).exit_code == 0
    with serving(folder, smollm_encoder, redis_url=redis_server.url) as live:
        assert state(live) == expected
        assert credit(live, "acme", "2", "later").status == 200
    fairlane("backup", tmp_path / "again", "--data-dir", folder, "--redis-url", redis_server.url)
    for each in (backup, tmp_path / "again"):
        assert fairlane("restore", each, "--data-dir", tmp_path / "new", "--yes").exit_code == 0
    with serving(tmp_path / "new", smollm_encoder) as live:
        assert state(live) == expected


def test_a_newer_backup_brings_its_revocations_to_an_older_folder(history, folder, tmp_path):
    fairlane("backup", newer := tmp_path / "newer", "--data-dir", folder)
    for backup in (history.backup, newer):
        assert fairlane("restore", backup, "--data-dir", tmp_path / "standby").exit_code == 0
    assert using(tmp_path / "standby") == history.state


def test_a_format_1_backup_restores_from_a_folder_that_it_never_writes_in(tmp_path):
    with format_1(mount := tmp_path / "mount"):
        pass
    os.utime(mount, (0, 0))
    assert fairlane("restore", mount / FILE_NAME, "--data-dir", tmp_path / "data").exit_code == 0
    assert mount.stat().st_mtime == 0
    assert using(tmp_path / "data").usage["cost"] == "0.0000036"


def test_the_id_of_a_forgotten_tenant_that_has_files_cannot_be_taken(history, tmp_path):
    put_file(folder := tmp_path / "data", "forgotten")
    assert "forgotten" in fairlane("restore", history.backup, "--data-dir", folder).output
    assert not using(folder, lambda store: Directory(store.directory).add_tenant(Tenant("forgotten", 5)))


def test_another_stores_tenant_of_the_same_id_gives_up_its_keys_and_files(history, tmp_path):
    using(folder := tmp_path / "data", lambda store: Directory(store.directory).add_first_tenant(Tenant("acme", 1)))
    (key,) = using(folder, lambda store: Directory(store.directory).keys("acme"))
    file = put_file(folder, "acme")
    assert fairlane("restore", history.backup, "--data-dir", folder).exit_code == 1
    assert fairlane("restore", history.backup, "--data-dir", folder, "--yes").exit_code == 0
    assert using(folder, lambda store: Directory(store.directory).key(key.secret_hash)).revoked_at
    assert (file.exists(), len(list(folder.glob(f"files/before-restore-*/tenants/*/{A_FILE}")))) == (False, 1)


def test_files_come_back_privately_except_those_of_a_tenant_deleted_since(tmp_path):
    using(folder := tmp_path / "data", fill)
    files = [put_file(folder, tenant) for tenant in ("acme", "deleted")]
    fairlane("backup", backup := tmp_path / "backup", "--data-dir", folder)
    using(folder, change_everything)
    shutil.rmtree(folder / "files")
    fairlane("restore", backup, "--data-dir", folder)
    assert [file.exists() for file in files] == [True, False]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (backup, *folder.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("name", ["files/../../outside", "{root}/outside", f"files/tenants/../{A_FILE}", "lock"])
def test_an_archive_with_a_name_that_is_not_ours_is_refused(history, folder, tmp_path, name):
    with zipfile.ZipFile(backup := shutil.copy(history.backup, tmp_path), "a") as archive:
        archive.writestr(name.format(root=tmp_path), "text")
    before = contents(tmp_path)
    assert "no backup does" in fairlane("restore", backup, "--data-dir", folder, "--yes").output
    assert contents(tmp_path) == before


def test_a_damaged_backup_is_refused_before_anything_changes(folder, tmp_path):
    file = put_file(folder, "acme")
    fairlane("backup", backup := tmp_path / "backup", "--data-dir", folder)
    file.unlink()
    before = contents(folder)
    flip(backup, backup.read_bytes().index(b"private"))
    assert "damaged copy of" in fairlane("restore", backup, "--data-dir", folder, "--yes").output
    os.truncate(backup, 9000)
    assert "is damaged" in fairlane("restore", backup, "--data-dir", folder, "--yes").output
    assert contents(folder) == before


@pytest.mark.long
def test_a_restore_that_is_killed_at_any_step_loses_nothing_and_can_be_run_again(history, tmp_path, monkeypatch):
    folder = shutil.copytree(history.crashed, tmp_path / "data")
    images = []

    def after_an_image(step, *arguments, **options):
        if (folder / "unfinished").exists():
            images.append(shutil.copytree(folder, tmp_path / str(len(images))))
        return step(*arguments, **options)

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, partial(after_an_image, getattr(os, name)))
    fairlane("restore", history.backup, "--data-dir", folder)
    monkeypatch.undo()
    assert len(images) > 6
    for image in images:
        with pytest.raises(StartupError, match=r"run `fairlane restore .*` again"):
            SqliteStore(image)
        assert fairlane("restore", history.backup, "--data-dir", image).exit_code == 0
        assert using(image) == history.state


def half_run_batch(live, sdk):
    """The engine is held after some of its lines."""
    tokens = itertools.count()
    is_held = threading.Event()
    say = live.runner.next_token

    def say_or_hold(*arguments):
        if next(tokens) == 100:
            live.runner.hold()
            is_held.set()
        return say(*arguments)

    live.runner.next_token = say_or_hold
    batch = submit(sdk, list(map(line, range(60))))
    wait_until(lambda: is_held.is_set() and len(live.records()) > 5)
    return batch


def finish(folder, encoder, key, batch, **settings):
    with serving(folder, encoder, **settings) as live, live.sdk(key) as sdk:
        answers = read(sdk, ended(sdk, batch).output_file_id)
        assert [answer["custom_id"] for answer in answers] == list(map(str, range(60)))
        assert_billed_once(answers, live.records())
        assert len(sdk.files.list().data) == 2


@pytest.mark.parametrize(
    "goes_on", [pytest.param(True, id="ends meanwhile"), pytest.param(False, id="held", marks=pytest.mark.long)]
)
def test_a_batch_that_ran_during_the_backup_ends_with_each_line_billed_once(
    start, redis_url, smollm_encoder, tmp_path_factory, monkeypatch, goes_on
):
    live = start(data_dir=str(folder := tmp_path_factory.mktemp("data")))
    restored = tmp_path_factory.mktemp("restored")
    where = ["--redis-url", redis_url] if redis_url else []
    with live.sdk() as sdk:
        batch = half_run_batch(live, sdk)
        copy_file = tenant_files.FilesBackup._copy_file

        def end_the_batch_first(backup, path):
            live.runner.let_go()
            ended(sdk, batch)
            copy_file(backup, path)

        if goes_on:
            monkeypatch.setattr(tenant_files.FilesBackup, "_copy_file", end_the_batch_first)
        assert fairlane("backup", restored / "backup", "--data-dir", folder, *where).exit_code == 0
    assert fairlane("restore", restored / "backup", "--data-dir", restored).exit_code == 0
    finish(restored, smollm_encoder, live.key, batch)


def test_the_bills_that_a_batchs_journal_knows_outlive_the_database(smollm_encoder, tmp_path):
    with serving(folder := tmp_path / "data", smollm_encoder) as live, live.sdk() as sdk:
        fairlane("backup", backup := tmp_path / "backup", "--data-dir", folder)
        batch = half_run_batch(live, sdk)
    (folder / FILE_NAME).unlink()
    assert fairlane("restore", backup, "--data-dir", folder, "--yes").exit_code == 0
    finish(folder, smollm_encoder, live.key, batch)


def test_a_restore_into_redis_keeps_what_is_newer_there_and_can_be_repeated(history, redis_server, tmp_path):
    where = ("--redis-url", redis_server.url, "--data-dir", tmp_path / "data")
    assert fairlane("restore", history.backup, *where).exit_code == 0
    assert len(using(RedisStore(redis_server.url)).records) == OLD_RECORDS
    using(RedisStore(redis_server.url), change_everything)
    state = using(RedisStore(redis_server.url))
    assert "Would be lost: nothing" in fairlane("restore", history.backup, *where).output
    assert using(RedisStore(redis_server.url)) == state
    using(RedisStore(redis_server.url), lambda store: store.locks.heartbeat("replica", "{}", 99))
    assert "stop every replica" in fairlane("restore", history.backup, *where).output


def test_a_redis_that_has_lost_its_data_serves_again_once_the_loss_is_accepted(history, redis_server, tmp_path):
    def store():
        return RedisStore(redis_server.url, watermark_folder=tmp_path / "files")

    where = ("--redis-url", redis_server.url, "--data-dir", tmp_path)
    fairlane("restore", history.backup, *where)
    using(store(), change_everything)
    redis_server.command("FLUSHALL")
    assert fairlane("backup", tmp_path / "copy", *where).exit_code == 1
    assert "that Redis has lost" in fairlane("restore", history.backup, *where, answer="y\n").output
    assert len(using(store()).records) == OLD_RECORDS


def test_a_moved_folder_is_refused_until_redis_is_restored_into_it(history, redis_server, tmp_path):
    using(folder := tmp_path / "data", fill)
    fairlane("backup", stale := tmp_path / "stale", "--data-dir", folder)
    assert fairlane("move-to-redis", "--data-dir", folder, "--redis-url", redis_server.url).exit_code == 0
    using(RedisStore(redis_server.url), change_everything)
    with pytest.raises(StartupError, match="was moved to Redis"):
        SqliteStore(folder)
    other_redis = ("move-to-redis", "--redis-url", f"{redis_server.url}/1")
    for command in (("backup", tmp_path / "copy"), ("keys", "reset-admin"), ("repair",), other_redis):
        assert "was moved to Redis" in fairlane(*command, "--data-dir", folder).output
    assert fairlane("restore", stale, "--data-dir", folder).exit_code == 1
    fairlane("backup", tmp_path / "copy", "--data-dir", folder, "--redis-url", redis_server.url)
    assert fairlane("restore", tmp_path / "copy", "--data-dir", folder).exit_code == 0
    assert using(folder) == using(RedisStore(redis_server.url))


def test_a_restore_brings_back_lost_and_damaged_objects_but_not_deleted_ones(tmp_path):
    using(tmp_path, fill)
    files = BatchFolder(tmp_path / "files")
    kept, lost, damaged, deleted = ids = [f"resp_{digit * 32}" for digit in "1234"]
    for tenant in ("acme", "deleted"):
        files.create(tenant)
        for object_id in ids:
            files.objects(tenant).put(object_id, object_id.encode(), 86_400)
    assert fairlane("backup", tmp_path / "backup", "--data-dir", tmp_path).exit_code == 0
    using(tmp_path, change_everything)
    files.delete_tenant("deleted")
    objects = files.objects("acme")
    objects.put(kept, b"newer", 86_400)
    objects.delete(deleted)
    next(tmp_path.rglob(lost)).unlink()
    flip(next(tmp_path.rglob(damaged)), 20)
    assert fairlane("restore", tmp_path / "backup", "--data-dir", tmp_path).exit_code == 0
    assert [objects.get(object_id) for object_id in ids] == [b"newer", lost.encode(), damaged.encode(), None]
    assert files.tenants() == ["acme"]
    with files.space("acme").counting_objects() as counts:
        assert counts.total() == sum(bytes_on_disk(path.stat().st_size) for path in tmp_path.rglob("objects/*/*"))
