"""`fairlane tune` as an operator runs it. No test depends on how fast the machine is."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser

import psutil
import pytest
from click.testing import CliRunner

from fairlane.bench.metrics import Slo
from fairlane.cli import main
from fairlane.config import Settings, load_settings
from fairlane.tuning import output, report, search, settings_file, tuner
from fairlane.tuning.findings import Findings, Job
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Request
from fairlane.tuning.simulator import simulate
from fairlane.tuning.step_times import TOKENS
from fairlane.tuning.traffic import Traffic
from fairlane.tuning.trial_server import trial_server
from tests.support import simulated, wait_until
from tests.support.process import clean_environment
from tests.support.tiny_models import SHAPE

HOSTILE = '`<script>alert(1)</script>|**b**\n# "\\\x7f\U0001f600'
LOOSE = ("--ttft-ms", "60,000", "--tpot-ms", "10000")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


class SimulatedServer:
    """Stands for a real one whose steps each take `delay_s` more than the tuner measured."""

    def __init__(self, candidate, delay_s):
        times = replace(simulated.STEP_TIMES, step_s=simulated.STEP_TIMES.step_s + delay_s)
        self.play = partial(simulate, replace(simulated.machine(), step_times=times), candidate)

    def keep_busy(self, *load):
        pass


@pytest.fixture
def tune_simulated(monkeypatch, tmp_path):
    """The whole tuner, with no process. `delays_s` has those of the defaults' server and of the others'."""

    def run(slo, delays_s=(0, 0), prompt_tokens=90, **changes):
        @contextmanager
        def start(job, candidate, tenants):
            yield SimulatedServer(candidate, delays_s[candidate != job.base])

        monkeypatch.setattr(tuner, "_start", start)
        monkeypatch.setattr(tuner, "_MIN_SAMPLE", 40)
        monkeypatch.setattr(tuner, "_SAMPLE_ROWS", 1)
        monkeypatch.setattr(search, "_ROW_FACTORS", ())
        monkeypatch.setattr(search, "_BUDGET_FACTORS", (0.35, 8))
        monkeypatch.setattr(tuner, "_calibrate", lambda job, _: Findings(job, simulated.machine(), job.traffic, 0))
        monkeypatch.setattr(tuner.Calibration, "update", lambda *_: simulated.machine())
        monkeypatch.setattr(tuner.Calibration, "slowdown", lambda *_: 1.0)
        fields = {"settings": Settings(model=HOSTILE, currency="<i>`"), "trades_isolation": False} | changes
        fields |= {"size_scale": 1, "candidates": 1, "trial_s": 2, "time_limit_s": 1e6, "busy_hours": 8}
        traffic = Traffic(HOSTILE, [Request(0, prompt_tokens, 8)])
        findings = tuner.tune(Job(slo=slo, traffic=traffic, price_per_hour=1.5, **fields), lambda line: None)
        output.write(tmp_path, findings)
        return findings, json.loads((tmp_path / "report.json").read_text())

    return run


def test_the_results_load_and_the_users_text_stays_text(tune_simulated, tmp_path):
    findings, document = tune_simulated(Slo(700, 45))
    settings = load_settings({}, {}, tmp_path / "settings.toml")
    assert settings.model == HOSTILE
    assert (settings.max_num_seqs, settings.max_num_batched_tokens) == findings.chosen.found.candidate
    assert document["requests_per_second"] > document["default_requests_per_second"] > 0
    page = Page((tmp_path / "report.html").read_text())
    assert "svg" in page.tags
    assert not page.tags & {"script", "i", "a", "img", "link"}
    assert "<script>alert(1)</script>|**b**" in page.text


def test_the_real_server_decides_and_not_the_simulator(tune_simulated):
    findings, document = tune_simulated(Slo(700, 45), delays_s=(0, 0.022))
    assert findings.chosen.found.candidate == Candidate()
    assert "max_num_batched_tokens" not in document["settings"]
    slowed = document["checks"][1]
    assert slowed["measured_rate"] < slowed["failed_rate"] < 0.8 * slowed["predicted_rate"]


def test_defaults_that_fail_in_simulation_still_get_a_real_trial(tune_simulated):
    findings, document = tune_simulated(Slo(3000, 45), prompt_tokens=900)
    tuned, defaults = document["checks"]
    assert defaults["is_default"]
    assert defaults["searched_rate"] == defaults["measured_rate"] == 0
    assert [trial["rate"] for trial in defaults["trials"]] == [tuned["measured_rate"]]
    assert "No trial of the defaults met the SLO" in report.summary(findings)[1]


def test_an_slo_that_nothing_meets_gets_a_report_and_no_settings(tune_simulated, tmp_path):
    _, document = tune_simulated(Slo(20, 45))
    assert not document["meets_slo"]
    assert "Even alone on the server" in Page((tmp_path / "report.html").read_text()).text
    assert not (tmp_path / "settings.toml").exists()


def test_an_slo_that_only_the_simulator_meets_is_not_reported_as_met(tune_simulated, tmp_path):
    _, document = tune_simulated(Slo(500, 45), delays_s=(1, 1))
    assert "the real server did not" in document["failure"]
    assert not (tmp_path / "settings.toml").exists()


def test_isolation_is_traded_only_when_asked_and_then_it_is_said(tune_simulated):
    slo, small_steps = Slo(4000, 5000), Settings(max_num_seqs=8, max_num_batched_tokens=24)
    kept, _ = tune_simulated(slo, prompt_tokens=300, settings=small_steps)
    assert not kept.isolations[kept.chosen.found.candidate].is_weaker_than(kept.isolations[kept.job.base])
    assert "With --trade-isolation it could choose" in report.summary(kept)[-1]
    traded, _ = tune_simulated(slo, prompt_tokens=300, settings=small_steps, trades_isolation=True)
    assert traded.chosen.rate > kept.chosen.rate
    assert "These settings weaken isolation" in report.summary(traded)[-1]


def test_only_the_two_step_settings_and_the_slo_differ_from_what_was_given():
    given = Settings(quantization="int8", max_slowdown=1.3, max_num_seqs=9, redis_url="redis://:secret@host", port=1)
    assert settings_file.values_for(given, Candidate(None, 64), Slo(1, 2)) == {
        **{"model": given.model, "quantization": "int8", "max_slowdown": 1.3},
        **{"max_num_batched_tokens": 64, "slo_ttft_ms": 1, "slo_tpot_ms": 2},
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--traffic", "chatty"), "neither a file nor one of chat, prefix, long"),
        (("--ttft-ms", "0"), "not above 0"),
        (("--tpot-ms", "nan"), "is not a number"),
        (("--price-per-hour", "1,50"), "write 1.50"),
        (("-o", "live"), "is not the tuner's"),
        (("-o", "tuned", "--config", "tuned/settings.toml"), "is the --config file"),
        (("-o", "live/settings.toml/below"), "cannot write to"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    for folder, text in (("live", "port = 1\n"), ("tuned", settings_file.render({}))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "settings.toml").write_text(text)
    result = CliRunner().invoke(main, ["tune", "m", "--traffic", "chat", *LOOSE, "-o", "out", *arguments])
    assert result.exit_code in (1, 2)
    assert cause in result.output


@pytest.fixture
def start_tuning(tmp_path, smollm_folder):
    """In a folder that has a live server's settings, with a Redis at which nobody may knock."""
    (model := tmp_path / "model").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, model)
    config = SHAPE | {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 512}
    (model / "config.json").write_text(json.dumps(config))
    (tmp_path / "live.toml").write_text('data_dir = "live"\nload_format = "dummy"\nthreads = 1\nmax_num_seqs = 4\n')
    (scratch := tmp_path / "scratch").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as redis:
        url = f"redis://127.0.0.1:{redis.getsockname()[1]}"

        def start(*arguments):
            command = [sys.executable, "-m", "fairlane", "tune", "model", "--config", "live.toml", "-o", "out"]
            return subprocess.Popen(
                [*command, "--kv-cache-memory", "8MiB", "--traffic", "prefix", "--size-scale", "0.05", *arguments],
                cwd=tmp_path,
                env=clean_environment(FAIRLANE_REDIS_URL=url, TMPDIR=str(scratch)),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )

        yield start
        redis.setblocking(False)
        with pytest.raises(BlockingIOError):
            redis.accept()
    assert not (tmp_path / "live").exists()
    assert not list(scratch.glob("fairlane*"))


@pytest.mark.long
def test_a_real_server_is_tuned_and_a_live_one_is_left_alone(start_tuning, tmp_path):
    process = start_tuning(*LOOSE, "--trial-seconds", "0.3", "--max-minutes", "0.01", "--tenants", "2")
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    assert "The search was cut short" in printed
    assert "not used, and are not in settings.toml: data_dir, redis_url" in printed
    document = json.loads((tmp_path / "out/report.json").read_text())
    assert document["requests_per_second"] > 0
    assert document["checks"][0]["trials"][0]["measured"]["completed"] == document["traffic"]["trial_requests"]
    settings = load_settings({}, {}, tmp_path / "out/settings.toml")
    assert (settings.model, settings.model_name) == (str(tmp_path / "model"), "model")


@pytest.mark.long
def test_a_trial_skips_idle_time_and_finds_its_prefixes_cached(start_tuning, tmp_path):
    settings = {"model": str(tmp_path / "model"), "load_format": "dummy", "threads": 1, "kv_cache_memory": "8MiB"}
    settings["speculative"] = "off"
    with trial_server(settings_file.render(settings), tenants=2) as server:
        results = server.play([Request(0, 50, 2, 32, 0), Request(0, 40, 3, 16, 1), Request(10**5, 50, 2, 48, 0)])
        assert server.new_steps()[:, TOKENS].sum() == (49 + 17) + (18 + 1) + (24 + 2) + (2 + 1)
    assert [result.cached_tokens for result in results] == [32, 16, 48]
    assert results[2].sent_s - results[0].sent_s == pytest.approx(10**5)
    assert results[2].ended_s > results[2].sent_s


@pytest.mark.long
def test_an_interrupt_leaves_no_server_and_no_results(start_tuning, tmp_path):
    process = start_tuning(*LOOSE, "--trial-seconds", "600")
    wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("scratch/*/steps")), 240)
    time.sleep(1)
    servers = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode == 1
    assert servers
    assert not any(server.is_running() for server in servers)
    assert not list((tmp_path / "out").iterdir())
