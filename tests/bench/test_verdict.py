"""Verdicts on simulated runs, in which the server's and the machine's true changes are known."""

import math
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from fairlane.bench.baseline import Rounds, Run
from fairlane.bench.probes import CORE_SHARE, SPEEDS
from fairlane.bench.verdict import Verdict, judge, render, render_precision, shift

STEADY = (1, 1, 1)


def simulate(rng, *, own=1.0, machine=STEADY, shares=(0.5, 0.4, 0.1), noise=0.015, core_share=1, figure="throughput"):
    """The server spends `shares` of its time on what each probe measures, and the rest on what none does."""

    def rounds(value):
        return [value * math.exp(rng.gauss(0, noise)) for _ in range(10)]

    time = 1 - sum(shares) + sum(share / speed for share, speed in zip(shares, machine, strict=True))
    probes = dict(zip(SPEEDS, map(rounds, machine), strict=True)) | {CORE_SHARE: [core_share] * 10}
    figures = {figure: rounds(100 * own / time if figure == "throughput" else 100 * time / own)}
    return Run("2027", {"cores": "2"}, {"numpy": "2"}, {"device": "cpu"}, {"chat": Rounds({}, figures, probes)})


def verdict_of(seed=0, **changes):
    rng = random.Random(seed)
    shared = {name: value for name, value in changes.items() if name in ("shares", "noise", "figure")}
    return judge(simulate(rng, **shared), simulate(rng, **changes), 10).verdict


def remote(run, address="gpu-1:8000"):
    workloads = {name: replace(rounds, probes={}) for name, rounds in run.workloads.items()}
    return replace(run, machine={"address": address}, probe_software={}, workloads=workloads)


@pytest.mark.parametrize(
    ("changes", "verdict", "status"),
    [
        ({}, Verdict.NO_CHANGE, 0),
        ({"own": 0.85}, Verdict.REGRESSION, 3),
        ({"own": 1.2}, Verdict.FASTER, 0),
        ({"own": 1.1, "machine": (1.1, 1, 1), "shares": (0, 1, 0)}, Verdict.NO_SLOWER, 0),
        ({"machine": (0.8, 0.8, 0.8)}, Verdict.NO_CHANGE, 0),
        ({"own": 0.85, "machine": (0.8, 0.8, 0.8)}, Verdict.REGRESSION, 3),
        ({"machine": (0.7, 1, 1)}, Verdict.DRIFTED, 4),
        ({"machine": (0.5, 0.5, 0.5)}, Verdict.DRIFTED, 4),
        ({"own": 0.8, "machine": (1.3, 1.3, 1.3)}, Verdict.DRIFTED, 4),
        ({"own": 0.8, "machine": (0.9, 0.9, 0.9), "core_share": 0.9}, Verdict.DRIFTED, 4),
        ({"own": 0.85, "figure": "ttft_ms"}, Verdict.REGRESSION, 3),
        ({"own": 0.5, "machine": (0.9, 0.9, 0.9), "figure": "ttft_ms"}, Verdict.DRIFTED, 4),
    ],
)
def test_a_verdict_follows_the_servers_own_change(changes, verdict, status):
    found = verdict_of(**changes)
    assert found == verdict
    assert found.exit_status == status


def test_a_slowdown_that_noise_hides_does_not_pass():
    verdicts = Counter(verdict_of(seed, own=0.85, noise=0.15) for seed in range(200))
    assert verdicts[Verdict.NOISY] > 0
    assert sum(count for verdict, count in verdicts.items() if verdict.exit_status == 0) <= 2


def test_no_drift_makes_a_regression_of_an_unchanged_server_or_passes_a_slowed_one():
    for seed in range(300):
        rng = random.Random(seed)
        machine = [math.exp(rng.uniform(-0.7, 0.7) * rng.random()) for _ in SPEEDS]
        weights = [rng.random() ** 3 for _ in SPEEDS]
        given = {"machine": machine, "shares": [weight / sum(weights) for weight in weights]}
        assert verdict_of(seed, **given) not in (Verdict.REGRESSION, Verdict.FASTER)
        assert verdict_of(seed, own=0.85, **given).exit_status != 0


def test_the_interval_holds_the_true_shift_and_ignores_a_wild_round():
    rng = random.Random(0)
    shifts = [shift(*([scale * rng.lognormvariate(0, 0.1) for _ in range(8)] for scale in (1, 2))) for _ in range(500)]
    assert 0.93 < len([each for each in shifts if each.low < math.log(2) < each.high]) / 500 < 0.99
    assert shift([1] * 10, [1] * 9 + [0.01]) == (0, 0, 0)


def test_slower_probes_do_not_excuse_a_server_on_a_gpu():
    rng = random.Random(0)
    runs = simulate(rng, shares=(0, 0, 0)), simulate(rng, own=0.8, machine=(0.8, 0.8, 0.8), shares=(0, 0, 0))
    assert judge(*(replace(run, server={"device": "cuda"}) for run in runs), 10).verdict == Verdict.DRIFTED


def test_other_hardware_gets_no_verdict_and_other_settings_are_listed():
    rng = random.Random(0)
    old = simulate(rng)
    slowed = simulate(rng, own=0.8)
    moved = judge(old, replace(slowed, machine={"cores": "8"}), 10)
    assert moved.verdict == Verdict.OTHER_MACHINE
    assert "cores was 2 and is 8" in render(moved)
    changed = judge(old, replace(slowed, server={"device": "cpu", "quantization": "int4"}), 10)
    assert changed.verdict == Verdict.REGRESSION
    assert "quantization was not set and is int4" in render(changed)


def test_a_remote_server_is_judged_by_its_rounds_alone_and_only_against_a_remote_one():
    rng = random.Random(0)
    old = simulate(rng)
    slowed = remote(simulate(rng, own=0.8), "gpu-2:8000")
    judgement = judge(remote(old), slowed, 10)
    assert judgement.verdict == Verdict.REGRESSION
    assert "nothing was probed" in render(judgement)
    assert "address was gpu-1:8000 and is gpu-2:8000" in render(judgement)
    assert judge(old, slowed, 10).verdict == Verdict.OTHER_MACHINE


def test_a_noisy_baseline_says_so_when_it_is_saved():
    assert "too noisy" in render_precision(simulate(random.Random(0), noise=0.1), 10)
    assert "too noisy" not in render_precision(simulate(random.Random(0)), 10)
