"""A rehearsal of `make gpu-check` at a size that the interpreter can take, and of the FP8 report."""

import re
import subprocess
import sys

import psutil
import pytest
import torch
from click.testing import CliRunner

from loadtest.gpu import check
from loadtest.gpu.figures import Scale, figures
from loadtest.gpu.model import LLAMA_8B
from loadtest.gpu.packages import ROOT
from loadtest.gpu.phases import PASSED, Phase, run_phases
from loadtest.inside.fidelity import fidelity
from tests.support import wait_until
from tests.support.gpu import DEVICE


def python(name, code, **more):
    return Phase(name, [sys.executable, "-c", code], **more)


def test_every_figure_is_measured():
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    config = LLAMA_8B | sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    lines = list(figures(DEVICE, Scale(config, "float16", 4096, 16, 2, 40, 20, (1, 3), 4, 2, 1)))
    assert [re.match("[a-z ]+", line)[0].strip() for line in lines] == [
        *("copy bandwidth", "decode attention", "the same in", "decodes that share their context"),
        *("prefill attention", "quantized", "batch", "batch"),
    ]
    assert not re.search("nan|inf", " ".join(lines))


def test_one_failing_file_fails_the_check_and_is_shown(tmp_path, capfd):
    for name, outcome in (("good", True), ("bad", False)):
        (tmp_path / f"test_{name}.py").write_text(f"def test_{name}():\n    assert {outcome}\n")
    assert run_phases([check.pytest_phase(tmp_path)], 250) == {"tests": "failed with status 1"}
    assert re.search(r"(?s)assert False.*test_bad\.py.*1 failed, 1 passed", capfd.readouterr().out)


def test_a_phase_that_overruns_is_ended_with_its_children_and_the_next_is_not_run(tmp_path, monkeypatch):
    child = tmp_path / "child"
    waits = "import subprocess as s, pathlib as p; c = s.Popen(['sleep', '999']); "
    waits += f"p.Path({str(child)!r}).write_text(str(c.pid)); c.wait()"
    wait = subprocess.Popen.wait

    def wait_once_the_child_runs(process, timeout=None):
        wait_until(lambda: child.exists() and child.read_text())
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_the_child_runs)
    outcomes = run_phases([python("slow", waits), python("next", "")], 0.5)
    assert outcomes == {"slow": "not finished: the time ran out", "next": "not run: no time was left"}
    assert not psutil.pid_exists(int(child.read_text()))


def test_a_phase_does_not_get_the_operators_settings(monkeypatch):
    monkeypatch.setenv("FAIRLANE_PORT", "1")
    assert run_phases([python("a", "import os; assert 'FAIRLANE_PORT' not in os.environ")], 250) == {"a": PASSED}


def test_the_command_goes_on_after_a_failure_and_names_each_phase_that_did_not_pass(monkeypatch, capfd):
    phases = [
        python("bad", "raise SystemExit(3)"),
        python("lacking", "", packages=["click", "absent-package"]),
        python("good", "print('a figure')"),
    ]
    monkeypatch.setattr(check, "PHASES", phases)
    monkeypatch.setattr(check, "why_no_gpu", lambda: None)
    monkeypatch.setattr(check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
    result = CliRunner().invoke(check.main)
    assert result.exit_code == 1
    assert re.search(
        "bad: failed with status 3\nlacking: not run: .* lacks absent-package;.*\ngood: passed", result.output
    )
    assert 'ARGS="--phase bad --phase lacking"' in result.output
    assert "a figure" in capfd.readouterr().out
    monkeypatch.setattr(check, "PHASES", phases[2:])
    assert CliRunner().invoke(check.main).exit_code == 0


def test_a_python_with_no_packages_is_told_which_to_install():
    run = subprocess.run([sys.executable, "-E", "-S", "-m", "loadtest.gpu"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 1
    assert re.fullmatch(r"Error: .* lacks click==\S+ .* torch==\S+ .*; run `make dev`.*\n", run.stderr)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_fails_and_says_why():
    result = CliRunner().invoke(check.main)
    assert (result.exit_code, "this needs a GPU" in result.output) == (1, True)


@pytest.mark.long
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_fidelity_is_perfect_against_itself_and_close_in_fp8(smollm_folder, kv_dtype):
    flags = ["--kv-cache-dtype", kv_dtype, "--tokens", "32", "--context", "256", "--haystacks", "1"]
    output = CliRunner().invoke(fidelity, flags, catch_exceptions=False).stdout
    agreement, divergence, found = (float(re.search(p, output)[1]) for p in (r"([\d.]+)%", r"mean (\S+),", r"(\d+) of"))
    assert (agreement, divergence) == (100, 0) if kv_dtype == "auto" else agreement > 85 and 0 < divergence < 0.05
    assert found >= 5


@pytest.mark.parametrize(
    ("gpus", "flags", "outcome", "status"),
    [
        (1, [], "skipped: it needs 2 GPUs, and found 1", 0),
        (1, ["--phase", "ranks"], "skipped", 1),
        (2, [], "passed", 0),
    ],
)
def test_the_phases_for_two_gpus_run_if_there_are_two_and_else_are_said_to_be_skipped(
    monkeypatch, gpus, flags, outcome, status
):
    monkeypatch.setattr(check, "PHASES", [python(phase.name, "", gpus=phase.gpus) for phase in check.PHASES])
    monkeypatch.setattr(check, "why_no_gpu", lambda: None)
    monkeypatch.setattr(check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A GPU")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    result = CliRunner().invoke(check.main, flags)
    assert result.exit_code == status
    for name in flags[1:] or ["ranks", "serve-tensor", "serve-pipeline", "serve-tensor-head"]:
        assert f"\n{name}: {outcome}" in result.output
