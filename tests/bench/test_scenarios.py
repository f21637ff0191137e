"""Traces, mixes, sweeps and the HTML report."""

import itertools
import json
import random
import re
import time

import click
import pytest
from click.testing import CliRunner

from fairlane.bench.client import RequestResult
from fairlane.bench.metrics import Slo, measure
from fairlane.bench.scenarios import backfill
from fairlane.bench.sweep import Sweep
from fairlane.bench.traces import Replay, TraceRequest, read_trace
from fairlane.cli.bench import bench

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.5000000,40,6\n2023-11-17 00:00:01.5000000,9000,2\n"
)
MOONCAKE = [
    {"timestamp": 1000 * n, "input_length": 1200, "output_length": 20, "hash_ids": [0, 1, 2 + n]} for n in range(3)
]


def run(tmp_path, live, *arguments):
    given = [live.url, "--admin-key", live.admin_key, "--rounds", 1, "--json", tmp_path / "report.json", *arguments]
    result = CliRunner().invoke(bench, list(map(str, given)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize(
    "data",
    [
        AZURE.encode(),
        AZURE.replace("\n", "\r\n\r\n").encode("utf-16"),
        AZURE.replace(",", ";").encode("utf-8-sig"),
        AZURE.replace("-", "/").replace(",40,", ",40.0,").replace(",9000,", ",9.00E+03,").encode(),
    ],
)
def test_an_azure_trace_is_scaled_cut_and_looped(tmp_path, data):
    (path := tmp_path / "trace.csv").write_bytes(data)
    replay = Replay("trace", read_trace(path), speed=4, size_scale=0.5, context_tokens=100)
    assert (replay.offsets_s(3, None), replay.offsets_s(2, 10)) == ([0, 0.5, 0.75], [0, 0.1])
    assert [len(prompt.split()) for prompt in replay.prompts(3, random.Random(0))] == [20, 99, 20]
    assert replay.output_lengths == (3, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be CSV"),
        ("a,b\n1,2", "must be CSV"),
        (AZURE + "\nsoon,1,2", "line 5"),
        ('{"timestamp": 0}', "line 1"),
        ('{"timestamp": 0, "input_length": 1.5, "output_length": 1}', "whole number .* not 1.5"),
        (AZURE.replace(",9000,", ",9.000,"), "line 3: a token count must be a whole number"),
        (AZURE.replace("2023-11-16", "11/10/2023"), "line 2: a time must begin with the year"),
        pytest.param(AZURE + "x" * 200_000, "line 4", id="a long line"),
    ],
)
def test_a_bad_trace_is_explained(tmp_path, text, cause):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(click.ClickException, match=cause):
        read_trace(path)


def test_a_mooncake_trace_is_replayed_at_its_times_with_its_shared_prefixes(tmp_path, live):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, MOONCAKE)))
    (workload,) = run(tmp_path, live, "--trace", path, "--speed", 4, "--size-scale", 0.25)["workloads"]
    assert workload["results"][0]["overall"]["duration_s"] >= 0.5
    counts = [(r["prompt_tokens"], r["cached_tokens"], r["completion_tokens"]) for r in live.records()[1:]]
    assert counts == [(300, 0, 5), (300, 256, 5), (300, 256, 5)]


def test_a_trace_with_identical_timestamps_is_spread_evenly_at_the_rate():
    assert Replay("", [TraceRequest(5, 1, 1)] * 3, speed=1, size_scale=1, context_tokens=9).offsets_s(3, 2) == [
        0,
        0.5,
        1,
    ]


def test_a_mix_runs_each_workload_as_a_tenant_and_the_html_report_is_self_contained(tmp_path, live):
    sizes = ["--requests", 4, "--clients", 2, "--output-tokens", 3]
    report = run(tmp_path, live, "--mix", "chat,solo@20,solo", *sizes, "--html", page := tmp_path / "report.html")
    assert [each["results"][0]["overall"]["completed"] for each in report["workloads"]] == [4] * 3
    turns = [tenant for tenant, _ in itertools.groupby(record["tenant"] for record in live.records()[2:])]
    assert len(turns) > len(set(turns)) == 3
    assert (page.read_text().count("<svg"), page.read_text().count("<table")) == (3, 3)
    assert not re.search(r'<script|src=|href="[^#]', page.read_text())


def test_each_turn_of_a_conversation_finds_the_last_one_cached(tmp_path, live):
    sizes = ["--clients", 3, "--requests", 3, "--input-tokens", 64, "--output-tokens", 4]
    (reuse,) = run(tmp_path, live, "-w", "turns", *sizes)["turns"]
    assert reuse["hit_rate"] == (0 + 64 + 128) / (64 + 132 + 200)
    assert len({record["tenant"] for record in live.records()}) == 3


def test_backfill_times_streams_alone_and_beside_a_batch_that_it_then_ends(tmp_path, live, monkeypatch):
    monkeypatch.setattr(backfill, "_PAUSE_S", 0.05)
    (figures,) = run(tmp_path, live, "-w", "backfill", "--output-tokens", 900, "--requests", 500)["backfill"]
    assert (figures["alone"]["completed"], figures["beside"]["completed"]) == (6, 6)
    assert live.metric("generation_tokens_total") > 8 + 12 * 32
    live.wait_for_idle()


def test_a_targets_name_is_escaped_in_the_html_report(tmp_path, live):
    arguments = [
        f"<i>$\\x$={live.url}",
        "--key",
        live.key,
        "-w",
        "solo",
        "--rounds",
        "1",
        "--html",
        str(page := tmp_path / "page"),
    ]
    assert CliRunner().invoke(bench, arguments, catch_exceptions=False).exit_code == 0
    assert ("<i>" in page.read_text(), page.read_text().count("&lt;i&gt;")) == (False, 3)


@pytest.mark.parametrize("capacity", [0.01, 0.3, 37, 10**6])
def test_a_sweep_converges_on_the_capacity_or_reports_that_it_is_out_of_range(capacity):
    sweep = Sweep("chat", "target", first_rate=1, wanted_attainment=0.9)
    while rate := sweep.next_rate():
        sweep.record(rate, measure([[RequestResult(0, 9, [0.1 if rate <= capacity else 9])]], Slo(1000, 1000)))
    found = {0.01: sweep.best_rate is None, 10**6: sweep.failed_rate is None}
    assert found[capacity] if capacity in found else capacity / 1.1 <= sweep.best_rate <= capacity


def test_a_sweep_counts_refusals_against_a_rate(tmp_path, start):
    live = start(max_tenant_queue_depth=3, rows=1)
    live.runner.next_token = lambda *_: time.sleep(0.03) or 5
    options = ["--sweep", "--rate", 4, "--sweep-seconds", 0.1, "--output-tokens", 1, "--seed", 1]
    (sweep,) = run(tmp_path, live, "-w", "solo", *options, "--html", tmp_path / "page")["sweeps"]
    assert any(step["figures"]["errors"] for step in sweep["steps"])
    assert all((step["rate"] <= sweep["best_rate"]) == (step["attainment"] >= 0.9) for step in sweep["steps"])
    assert "<svg" in (tmp_path / "page").read_text()


def test_the_hostile_workload_reports_each_flood_with_its_replies(tmp_path, live):
    report = run(tmp_path, live, "-w", "hostile", "--flood", "over-limit", "--requests", 2, "--output-tokens", 300)
    (result,) = report["hostile"]
    assert (result["flood"], list(result["flood_replies"]), result["errors"]) == ("over-limit", ["429"], 0)
    assert result["token_gap"]["worst"] >= result["token_gap"]["median"] > 0
