"""A tenant's adapters on disk."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairlane.batches.adapters import DamagedAdapter, TooManyAdapters
from fairlane.batches.folder import BatchFolder
from fairlane.batches.space import NoRoom
from fairlane.batches.steps import finish
from tests.support.stored_adapters import put_adapter, weights_in

HOLDER = """
import pathlib, sys
from fairlane.batches.folder import BatchFolder
hold = BatchFolder(pathlib.Path(sys.argv[1])).adapters("acme").hold("a")
print(flush=True)
input()
"""


@pytest.fixture
def folder(tmp_path):
    return BatchFolder(tmp_path, 10_000)


def used_bytes(folder):
    """The cached count, which must be what a recount finds."""
    space = folder.space("acme")
    cached = space.current()[0].bytes
    space.recount()
    assert space.current()[0].bytes == cached
    return cached


def test_an_adapter_counts_against_the_file_space_until_it_is_replaced_or_deleted(folder, tmp_path):
    put_adapter(folder, "a", b"1" * 6000)
    assert 6000 < used_bytes(folder) < 6300
    with pytest.raises(NoRoom, match="Not enough file storage"):
        put_adapter(folder, "b", b"2" * 6000)
    put_adapter(folder, "a", b"3" * 2000)
    assert 2000 < used_bytes(folder) < 2300
    assert folder.adapters("acme").delete("a")
    assert not folder.adapters("acme").delete("a")
    assert used_bytes(folder) == 0
    assert weights_in(tmp_path) == []


def test_names_that_differ_in_case_are_two_adapters_and_list_in_order(folder):
    for name in ("b", "B", "a.1", "a", "x" * 96):
        put_adapter(folder, name, name.encode())
    assert folder.adapters("acme").names() == ["B", "a", "a.1", "b", "x" * 96]
    assert folder.adapters("acme").hold("B").path.read_bytes() == b"B"
    assert folder.adapters("other").hold("B") is None


def test_uploads_that_race_do_not_pass_the_limit_and_a_replacement_needs_no_place(folder):
    def try_put(number):
        try:
            return put_adapter(folder, f"n{number}", b"1", max_count=3)
        except TooManyAdapters:
            return None

    with ThreadPoolExecutor(8) as pool:
        stored = list(filter(None, pool.map(try_put, range(16))))
    assert len(stored) == len(folder.adapters("acme").names()) == 3
    put_adapter(folder, stored[0].name, b"2", max_count=3)


def test_weights_that_another_process_holds_outlive_their_adapter_until_a_sweep(folder, tmp_path):
    put_adapter(folder, "a", b"old")
    adapters = folder.adapters("acme")
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        put_adapter(folder, "a", b"new")
        finish(adapters.sweep())
        assert weights_in(tmp_path) == [b"new", b"old"]
        assert adapters.hold("a").path.read_bytes() == b"new"
        holder.kill()
    finish(folder.delete_expired("acme", 0))
    assert weights_in(tmp_path) == [b"new"]


def test_a_reader_gets_one_whole_version_while_the_adapter_is_being_replaced(folder):
    put_adapter(folder, "a", b"first")
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [put_adapter(folder, "a", b"%d" % number) for number in range(60)])
        while not writer.done():
            hold = folder.adapters("acme").hold("a")
            assert hashlib.sha256(hold.path.read_bytes()).hexdigest() == hold.adapter.content_hash
        writer.result()


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_a_damaged_adapter_is_not_served_and_can_be_deleted(folder, tmp_path, pattern):
    put_adapter(folder, "a", b"weights")
    adapters = folder.adapters("acme")
    next(tmp_path.rglob(pattern)).write_bytes(b"cut")
    with pytest.raises(DamagedAdapter):
        adapters.hold("a")
    assert adapters.delete("a")
    finish(folder.delete_expired("acme", 0))
    assert used_bytes(folder) == 0
