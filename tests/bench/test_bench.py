import json
import random
import sys

import pytest
from click.testing import CliRunner

from fairlane.bench.client import RequestResult
from fairlane.bench.metrics import Slo, measure
from fairlane.bench.scenarios import beside
from fairlane.bench.words import WORDS
from fairlane.bench.workloads import WORKLOADS
from fairlane.cli.bench import bench
from tests.support import SMOLLM

SMALL = ["--rounds", "2", "--requests", "5", "--clients", "2", "--input-tokens", "7", "--output-tokens", "4"]


def run(tmp_path, *arguments):
    result = CliRunner().invoke(
        bench, [*SMALL, *arguments, "--json", str(tmp_path / "report.json")], catch_exceptions=False
    )
    return result, json.loads(path.read_text()) if (path := tmp_path / "report.json").exists() else None


def test_metrics_are_computed_from_known_timings():
    quick = RequestResult(0.0, 1.0, [0.1, 0.2, 0.7], prompt_tokens=5, output_tokens=4)
    late = RequestResult(1.0, 3.0, [2.5, 2.6], prompt_tokens=5)
    figures = measure([[quick, late, RequestResult(0.0, 4.0, [0.1] * 50, error="cut")]], Slo(ttft_ms=1000, tpot_ms=250))
    assert (figures.output_tokens_per_s, figures.requests_per_s, figures.goodput_per_s) == (1.5, 0.5, 0.25)
    assert figures.ttft_ms == pytest.approx({"p50": 800, "p90": 1360, "p99": 1486})
    assert (figures.tpot_ms["p50"], figures.itl_ms["p50"]) == pytest.approx((150, 100))
    assert figures.errors == {"cut": 1}
    assert measure([[quick]], Slo(ttft_ms=1000, tpot_ms=150)).goodput_per_s == 0


def test_every_word_is_one_token_and_prompts_share_only_their_prefix(smollm_encoder):
    encode = smollm_encoder.tokenizer.encode
    assert [word for word in WORDS if len(encode(" " + word).ids) != 1] == []
    prompts = [tuple(encode(prompt).ids) for prompt in WORKLOADS["prefix"].prompts(random.Random(0))]
    assert ({len(p) for p in prompts}, len({p[:1024] for p in prompts}), len(set(prompts))) == ({1056}, 1, 48)


@pytest.mark.parametrize("mode", [[], ["--rate", "200", "--chat"]], ids=["closed-loop", "poisson"])
def test_two_targets_are_compared_in_one_run(tmp_path, live, mode):
    result, report = run(tmp_path, f"a={live.url}", f"b={live.url.removesuffix('/v1')}", "--key", live.key, *mode)
    (comparison,) = report["workloads"]
    assert result.exit_code == 0
    assert f"a over the fastest other: **{comparison['ratio']:.2f}x**" in result.output
    assert [(r["overall"]["completed"], r["overall"]["output_tokens"]) for r in comparison["results"]] == [(10, 40)] * 2
    assert live.key not in result.output + json.dumps(report)


def test_neighbour_times_a_second_tenant_alone_and_under_a_flood(tmp_path, live):
    keys = "--key", live.key, "--quiet-key", live.new_tenant("quiet")
    result, report = run(tmp_path, live.url, "-w", "neighbour", "--probe-seconds", "0.01", *keys)
    (figures,) = report["neighbour"]
    assert (result.exit_code, f"{figures['worst_ratio']:.2f}x" in result.output) == (0, True)
    assert 0 < figures["median_ratio"] <= figures["worst_ratio"]
    assert live.admin("GET", "/tenants/quiet/usage").json["requests"] == 2 * (8 + 8)


def test_failures_are_reported_and_give_no_ratio(tmp_path, live):
    live.runner.next_token = lambda output, sampling: 1 // 0
    result, report = run(tmp_path, live.url, live.url, "--key", live.key)
    assert (result.exit_code, report["workloads"][0]["ratio"]) == (1, None)
    assert "failed 10 times" in result.output


def test_a_missing_key_and_a_command_that_dies_are_explained(tmp_path, live):
    assert "pass --key mine=KEY" in run(tmp_path, f"mine={live.url}")[0].output
    assert "no room" in run(tmp_path, f"{sys.executable} -c 'exit(\"no room\")' {{port}}")[0].output


def test_a_command_is_started_and_its_settings_are_reported(tmp_path, smollm_folder):
    result, report = run(tmp_path, f"ours={sys.executable} -m fairlane serve {SMOLLM} --port {{port}} --max-num-seqs 3")
    assert (result.exit_code, report["targets"]["ours"]["settings"]["max_num_seqs"]) == (0, 3)
    assert report["workloads"][0]["results"][0]["overall"]["prompt_tokens"] == 70
    phases = report["workloads"][0]["results"][0]["step_ms"]
    assert phases["forward"] > phases["plan"] > 0 < phases["gateway"]
    assert "Python and gateway are" in result.output
    ran = report["workloads"][0]["results"][0]
    assert f"A step makes {ran['overall']['output_tokens'] / ran['steps']:.2f} tokens." in result.output


def test_documents_are_counted_only_when_valid(tmp_path, live):
    def valid(max_tokens):
        _, report = run(tmp_path, live.url, "-w", "documents", "--key", live.key, "--output-tokens", max_tokens)
        return report["workloads"][0]["results"][0]["overall"]["valid_documents"]

    assert (valid("200"), valid("4")) == (10, 0)


def test_beside_times_a_stream_with_each_kind_of_neighbour(tmp_path, live, monkeypatch):
    monkeypatch.setattr(beside, "_RAMP_UP_S", 0.2)
    result, report = run(tmp_path, live.url, "-w", "beside", "--key", live.key)
    (figures,) = report["beside"]
    assert (result.exit_code, min(figures["neighbours_served"]) > 0, min(figures["mean_ms"]) > 0) == (0, True, True)
