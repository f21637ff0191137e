"""Adapters in backups. tests/gateway/adapters has a server use them after a restore and a move."""

import zipfile

import pytest
from msgspec.structs import replace

from fairlane.backup import tenant_files
from fairlane.batches.folder import BatchFolder
from fairlane.tenancy.directory import Directory
from tests.support.data_folders import fairlane, fill, flip, using
from tests.support.stored_adapters import put_adapter, weights_in


@pytest.fixture
def data(tmp_path):
    using(tmp_path / "data", fill)
    return tmp_path / "data"


def test_a_restore_brings_back_what_is_lost_or_damaged_and_keeps_later_uploads(data, tmp_path):
    folder = BatchFolder(data / "files")
    adapters = folder.adapters("acme")
    for name in ("deleted", "damaged", "replaced"):
        put_adapter(folder, name, name.encode())
    put_adapter(folder, "gone", b"of a deleted tenant", tenant="deleted")
    assert fairlane("backup", tmp_path / "backup", "--data-dir", data).exit_code == 0

    adapters.delete("deleted")
    flip(adapters.hold("damaged").path, 0)
    put_adapter(folder, "replaced", b"later")
    put_adapter(folder, "added", b"added")
    using(data, lambda store: Directory(store.directory).change_tenant("deleted", lambda t: replace(t, deleted=True)))
    folder.delete_tenant("deleted")
    assert fairlane("restore", tmp_path / "backup", "--data-dir", data).exit_code == 0

    assert adapters.names() == ["added", "damaged", "deleted", "replaced"]
    assert weights_in(data) == [b"added", b"damaged", b"deleted", b"later"]
    assert folder.space("acme").current()[0].bytes == sum(path.stat().st_size for path in data.rglob("adapters/*"))


def test_an_adapter_that_is_replaced_during_a_backup_is_in_it_whole(data, tmp_path, monkeypatch):
    folder = BatchFolder(data / "files")
    put_adapter(folder, "a", b"old")
    read_record = tenant_files.read_record

    def read_and_replace(path):
        record = read_record(path)
        monkeypatch.undo()
        put_adapter(folder, "a", b"new")
        return record

    monkeypatch.setattr(tenant_files, "read_record", read_and_replace)
    assert fairlane("backup", tmp_path / "backup", "--data-dir", data).exit_code == 0
    assert fairlane("restore", tmp_path / "backup", "--data-dir", tmp_path / "new").exit_code == 0
    assert BatchFolder(tmp_path / "new/files").adapters("acme").hold("a").path.read_bytes() == b"new"


def test_a_backup_that_lacks_an_adapters_weights_is_refused(data, tmp_path):
    put_adapter(BatchFolder(data / "files"), "a", b"weights")
    assert fairlane("backup", tmp_path / "whole", "--data-dir", data).exit_code == 0
    with zipfile.ZipFile(tmp_path / "whole") as whole, zipfile.ZipFile(tmp_path / "cut", "w") as cut:
        for name in whole.namelist():
            if not name.endswith(".safetensors"):
                cut.writestr(name, whole.read(name))
    result = fairlane("restore", tmp_path / "cut", "--data-dir", tmp_path / "new")
    assert result.exit_code == 1
    assert "Nothing was changed" in result.output
