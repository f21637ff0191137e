"""Batches on a disk that fills up or is damaged, and with a key that is revoked."""

import os
import time
from contextlib import suppress

import openai
import pytest

from fairlane import disk
from fairlane.gateway.batch import line_runner, supervisor
from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, once, read, slow_down, submit
from tests.support.live import TEXT

MIB = 1 << 20
ECHOES = [line(n, prompt=" international" * 150, echo=True, n=16, max_tokens=1) for n in range(40)]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(line_runner, "RETRY_S", 0.02)
    monkeypatch.setattr(supervisor, "_BACKOFF_S", 0.02)
    monkeypatch.setattr(supervisor, "_SCAN_EVERY_S", 0.05)


def bytes_under(folder):
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    statuses = []
    for path in paths:
        with suppress(FileNotFoundError):
            statuses.append(os.stat(path))
    return sum({status.st_ino: status.st_size for status in statuses}.values())


class SmallDisk:
    """A disk that holds only the folder, and whatever `other_bytes` says. It notes the most that the folder held."""

    def __init__(self, folder, size_bytes, monkeypatch):
        self.other_bytes = 0
        self.peak_bytes = 0
        self._folder, self._size_bytes = folder, size_bytes
        append = disk.append
        monkeypatch.setattr(os, "statvfs", self._statvfs)
        monkeypatch.setattr(disk, "append", lambda path, data: (append(path, data), self._statvfs(path)))

    def _statvfs(self, path):
        self.peak_bytes = max(self.peak_bytes, used := bytes_under(self._folder))
        free = self._size_bytes - used - self.other_bytes
        return os.statvfs_result((1, 1, self._size_bytes, free, free, 0, 0, 0, 0, 255))


@pytest.mark.parametrize(
    ("allowed", "disk_size", "code"),
    [(MIB, 999 * MIB, "file_space_exceeded"), (999 * MIB, 2 * MIB, "insufficient_storage")],
)
def test_a_batch_that_runs_out_of_room_stops_and_delivers_what_was_billed(
    start, tmp_path, monkeypatch, allowed, disk_size, code
):
    live = start(max_tenant_file_space=allowed)
    small = SmallDisk(tmp_path / "files", disk_size, monkeypatch)
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, ECHOES))
        answers, errors = read(sdk, batch.output_file_id), read(sdk, batch.error_file_id)
    assert (batch.status, [error.code for error in batch.errors.data]) == ("failed", [code])
    assert 0 < len(answers) == batch.request_counts.completed == 40 - len(errors) < 40
    assert {error["error"]["code"] for error in errors} == {"batch_failed"}
    assert_billed_once(answers, live.records())
    assert 0.8 * MIB < small.peak_bytes < MIB + 4096  # the job's own metadata is never refused
    assert live.admin("GET", "/tenants?used=true").json["data"][0]["used"]["tokens_held"] == 0


def test_a_batch_with_no_room_to_list_its_requests_fails_before_it_bills_any(start):
    live = start(max_tenant_file_space=20_000)
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, map(line, range(100))))
    assert (batch.status, batch.errors.data[0].code, batch.error_file_id) == ("failed", "file_space_exceeded", None)
    assert live.records() == []


def test_while_others_fill_the_disk_uploads_are_refused_and_a_small_batch_waits(live, tmp_path, monkeypatch, caplog):
    small = SmallDisk(tmp_path / "files", 999 * MIB, monkeypatch)
    live.runner.hold()
    with live.sdk() as sdk:
        batch = submit(sdk, map(line, range(3)))
        wait_until(lambda: live.runner.steps_begun)
        small.other_bytes = 950 * MIB
        live.runner.let_go()
        wait_until(lambda: "is waiting" in caplog.text)
        with pytest.raises(openai.APIStatusError, match=r"507.*disk is too full"):
            sdk.files.create(file=b"x", purpose="batch")
        assert sdk.files.delete(batch.input_file_id).deleted
        assert live.post(TEXT).status == 200
        small.other_bytes = 0
        answers = read(sdk, ended(sdk, batch).output_file_id)
    assert len(answers) == 3
    assert_billed_once(answers, live.records())


def run_until_stuck(live, sdk, answered, lines):
    """Returns the batch once so many lines are answered. The replies of the others go on and on."""
    script = live.runner.next_token

    def next_token(output, sampling):
        if sampling.seed >= answered:
            return script(output[:0], sampling)  # never the end token
        return script(output, sampling)

    live.runner.next_token = next_token
    slow_down(live, 0.001)
    batch = submit(sdk, [line(n, seed=n, max_tokens=2000) for n in range(lines)])
    return once(sdk, batch, lambda now: now.request_counts.completed == answered)


DAMAGE = {
    "a bad byte": lambda path: path.write_bytes(path.read_bytes().replace(b"{", b"\0", 1)),
    "valid JSON": lambda path: path.write_bytes(path.read_bytes().replace(b"Hello", b"Jello", 1)),
    "older copy": lambda path: path.write_bytes(b"".join(path.read_bytes().splitlines(True)[:5])),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize(
    ("damage", "redis_url"), [*((name, "sqlite") for name in DAMAGE), ("older copy", "redis")], indirect=["redis_url"]
)
def test_after_damage_to_the_journal_each_line_is_billed_once_for_the_usage_that_it_reports(
    start, tmp_path, redis_url, caplog, damage
):
    with (first := start()).sdk() as sdk:
        batch = run_until_stuck(first, sdk, 8, 10)
    first.stop()
    DAMAGE[damage](next(tmp_path.glob("files/work/*/journal")))
    with (second := start()).sdk(first.key) as sdk:
        batch = ended(sdk, batch)
        answers = read(sdk, batch.output_file_id)
    assert [answer["custom_id"] for answer in answers] == list(map(str, range(10)))
    assert {answer["response"]["body"]["choices"][0]["text"] for answer in answers} == {"Hello there, world!"}
    assert_billed_once(answers, second.records())
    used = second.admin("GET", "/tenants?used=true").json["data"][0]["used"]
    assert (used["tokens_this_month"], used["tokens_held"]) == (batch.usage.total_tokens, 0)
    assert "damaged" in caplog.text


def test_answers_lost_while_a_batch_runs_are_delivered_even_if_it_is_cancelled_and_the_quota_is_spent(live, tmp_path):
    with live.sdk() as sdk:
        batch = run_until_stuck(live, sdk, 4, 5)
        live.runner.hold()
        DAMAGE["emptied"](next(tmp_path.glob("files/work/*/journal")))
        sdk.batches.cancel(batch.id)
        time.sleep(0.4)
        live.admin("PATCH", "/tenants/default", {"limits": {"tokens_per_day": 1, "max_prompt_tokens": 1}})
        live.say("Another answer, of another length.")
        live.runner.let_go()
        batch = ended(sdk, batch)
        answers = read(sdk, batch.output_file_id)
    assert (batch.status, len(answers)) == ("cancelled", 4)
    assert_billed_once(answers, live.records())


def test_a_batch_whose_input_is_lost_fails_and_delivers_what_was_billed(start, tmp_path):
    with (first := start()).sdk() as sdk:
        batch = run_until_stuck(first, sdk, 2, 3)
    first.stop()
    next(tmp_path.glob("files/work/*/input")).unlink()
    with (second := start()).sdk(first.key) as sdk:
        batch = ended(sdk, batch)
        assert (batch.status, batch.errors.data[0].code) == ("failed", "input_damaged")
        assert_billed_once(read(sdk, batch.output_file_id), second.records())


def test_damaged_metadata_stops_no_listing_and_no_batch(start, tmp_path, caplog):
    with (first := start()).sdk() as sdk:
        old = ended(sdk, submit(sdk, [line("old")]))
        batch = run_until_stuck(first, sdk, 2, 3)
    first.stop()
    for name in (old.id, old.output_file_id, batch.id):
        next(tmp_path.glob(f"files/tenants/*/{name}.json")).write_text("{")
    with (second := start()).sdk(first.key) as sdk:
        answers = read(sdk, ended(sdk, batch).output_file_id)
        assert [each.id for each in sdk.batches.list()] == [batch.id]
        assert len(sdk.files.list().data) == 4
        assert_billed_once(answers + read(sdk, old.output_file_id), second.records())
    assert caplog.text.count("is damaged, and is ignored") == 3


@pytest.mark.parametrize("graces_s", [[], pytest.param([0, 3600], marks=pytest.mark.long)])
def test_a_batch_follows_its_key_through_rotations_and_stops_when_the_last_is_revoked(live, graces_s):
    key = live.admin("POST", "/tenants/default/keys", {}).json
    with live.sdk(key["key"]) as sdk:
        batch = run_until_stuck(live, sdk, 2, 30)
    with live.sdk() as sdk:
        for grace_s in graces_s:
            key = live.admin("POST", f"/tenants/default/keys/{key['id']}/rotate", {"grace_seconds": grace_s}).json
            time.sleep(0.4)
            assert sdk.batches.retrieve(batch.id).status == "in_progress"
        assert live.admin("DELETE", f"/tenants/default/keys/{key['id']}").status == 200
        batch = ended(sdk, batch)
        assert (batch.status, batch.errors.data[0].code) == ("cancelled", "key_revoked")
        assert_billed_once(read(sdk, batch.output_file_id), live.records())
    assert len(live.records()) < 30
