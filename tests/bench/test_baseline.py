"""`fairlane bench --save` and `--baseline`, and their file."""

import json
import random

import click
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from fairlane.bench import baseline, probes
from fairlane.bench.baseline import Rounds, Run
from fairlane.bench.targets import Target
from fairlane.cli.bench import bench

SMALL = ["-w", "solo", "--rounds", 5, "--requests", 2, "--output-tokens", 3]
SOLO = {"clients": "1", "requests": "2", "input_tokens": "32", "output_tokens": "3"}
FIGURES = {"throughput": [10.0, 11.0, 12.0, 13.0, 14.5]}
RUN = Run("2027", {"address": "a:1"}, {}, {"model": "é"}, {"solo": Rounds(SOLO, FIGURES, {})})
SAVED = baseline.encode(RUN).decode()
NEVER_STARTED = "no-such-server {port}"


def invoke(*arguments):
    return CliRunner().invoke(bench, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(probes, "_MIN_PROBE_S", 0.001)
    monkeypatch.setattr(probes, "_SETTLE_S", 0)
    monkeypatch.setattr(probes, "_MIN_BYTES", 1 << 20)
    monkeypatch.setattr(probes, "_BYTES_A_THREAD", 1 << 20)


def test_a_local_run_is_saved_with_probes_and_without_secrets(tmp_path, live):
    result = invoke(
        live.url, "--admin-key", live.admin_key, *SMALL, "--mix", "chat,solo@50", "--save", file := tmp_path / "a"
    )
    assert result.exit_code == 0, result.output
    run = baseline.read(file)
    assert [next(iter(rounds.figures)) for rounds in run.workloads.values()] == ["throughput", "throughput", "ttft_ms"]
    assert {name: len(series) for name, series in run.workloads["solo"].probes.items()} == dict.fromkeys(
        probes.PROBES, 5
    )
    assert run.server["model"] == "test-model"
    assert "port" not in run.server
    assert live.admin_key not in file.read_text()


@pytest.mark.parametrize(("throughput", "verdict", "status"), [(1e9, "regression", 3), (1e-3, "faster", 0)])
def test_a_comparison_sets_the_exit_status_and_is_in_each_report(tmp_path, live, throughput, verdict, status):
    saved = replace(RUN, workloads={"solo": Rounds(SOLO, {"throughput": [throughput] * 5}, {})})
    (file := tmp_path / "base").write_bytes(baseline.encode(saved))
    reports = ["--json", tmp_path / "json", "--html", tmp_path / "html", "--save", tmp_path / "next"]
    result = invoke(live.url, "--key", live.key, *SMALL, "--remote", "--baseline", file, *reports)
    assert result.exit_code == status
    assert f"**{verdict}**" in result.output
    assert json.loads((tmp_path / "json").read_text())["baseline"]["verdict"] == verdict
    assert f"<strong>{verdict}</strong>" in (tmp_path / "html").read_text()
    assert baseline.read(tmp_path / "next").workloads["solo"].probes == {}


def test_a_run_with_failures_is_not_saved(tmp_path, live):
    result = invoke(live.url, "--key", live.key, *SMALL, "--input-tokens", 5000, "--save", tmp_path / "a")
    assert result.exit_code == 1
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--output-tokens", 4], "output_tokens was 3 and is 4"),
        (["--chat"], "chat was not set and is true"),
        (["--rate", 2], "rate was not set and is 2.0"),
        (["-w", "long"], "no workload 'long', only 'solo'"),
        (["-w", "turns"], "do not work with turns"),
        (["--sweep"], "do not work with --sweep"),
        (["--rounds", 4], "need 5 to 1000 --rounds"),
        ([NEVER_STARTED], "take one target"),
        (["--save", "base"], "it would overwrite base"),
        (["--save", "nowhere/base"], "nowhere is not a folder"),
        (["--tolerance", 100], "--tolerance"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_a_server_starts(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").write_text(SAVED, "utf-8")
    result = invoke(NEVER_STARTED, *SMALL, "--baseline", "base", *arguments)
    assert result.exit_code == 2
    assert cause in result.output


def test_a_trace_is_known_by_its_requests_and_not_by_its_name(tmp_path, live):
    header = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    for name, tokens in (("a", 9), ("same", 9), ("other", 10)):
        (tmp_path / name).write_text(f"{header}2024-01-01,{tokens},3\n")
    given = [live.url, "--key", live.key, "--rounds", 5, "--remote"]
    assert invoke(*given, "--trace", tmp_path / "a", "--save", file := tmp_path / "base").exit_code == 0
    assert "Verdict" in invoke(*given, "--trace", tmp_path / "same", "--baseline", file).output
    assert "another trace workload" in invoke(*given, "--trace", tmp_path / "other", "--baseline", file).output


@pytest.mark.parametrize(
    "data",
    [
        SAVED.replace("\n", "\r\n").encode("utf-8-sig"),
        SAVED.encode("utf-16"),
        json.dumps(json.loads(SAVED), sort_keys=True).replace("10.0", "10").encode(),
    ],
)
def test_a_reformatted_baseline_is_the_same_baseline(tmp_path, data):
    (file := tmp_path / "base").write_bytes(data)
    assert baseline.read(file) == RUN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not JSON"),
        (SAVED[:200], "cut short"),
        ("[" * 100_000, "is not a JSON file"),
        ("[]", "was not written by --save"),
        ('{"machine": {}, "workloads": []}', "A --json report is not a baseline"),
        (SAVED.replace('"version": 1', '"version": 2'), "has format version 2, and this Fairlane reads version 1"),
        (SAVED.replace("14.5", "15.5"), "has been edited since it was saved"),
        (SAVED.replace("14.5", "0"), r"damaged .*figures"),
        (SAVED.replace("14.5", "NaN"), r"damaged .*figures"),
        (SAVED.replace("throughput", "speed"), "missing or unknown"),
        (SAVED.replace("é", "\\ud800"), "damaged"),
    ],
    ids=range(11),
)
def test_a_bad_baseline_is_explained(tmp_path, text, cause):
    (file := tmp_path / "base").write_text(text, "utf-8")
    with pytest.raises(click.BadParameter, match=cause):
        baseline.read(file)


def test_no_damaged_byte_is_read_as_another_baseline(tmp_path):
    rng = random.Random(0)
    for _ in range(300):
        data = bytearray(SAVED.encode())
        data[rng.randrange(len(data))] = rng.randrange(256)
        (file := tmp_path / "base").write_bytes(data)
        try:
            assert baseline.read(file) == RUN
        except click.BadParameter:
            continue


@pytest.mark.parametrize(
    ("host", "is_local"),
    [("localhost:1", True), ("[::1]:1", True), ("127.0.0.2", True), ("me:secret@gpu.example:1", False)],
)
def test_only_a_loopback_url_is_local(host, is_local):
    target = Target("a", "", f"http://{host}/v1")
    assert target.is_on_loopback == is_local
    assert "secret" not in target.address
