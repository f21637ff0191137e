import random

import numpy as np
import pytest

from fairlane.bench.metrics import ttft_ms
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Prompts, Request
from fairlane.tuning.simulator import Simulation, simulate
from fairlane.tuning.step_times import StepTimes, fit, slowdown
from tests.support.simulated import STEP_TIMES, machine


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_lone_request_takes_the_sum_of_its_steps(overlaps):
    (result,) = simulate(machine(0.004, overlaps=overlaps), Candidate(4, 32), [Request(7, 20, 3)])
    prefill_s = STEP_TIMES.of_counts(20, 1, 20 * 10, 20)
    decodes_s = sum(STEP_TIMES.of_counts(1, 1, start + 0.5, start + 1) for start in (20, 21))
    assert ttft_ms(result) == pytest.approx(1000 * (0.004 + prefill_s))
    assert result.ended_s - result.arrivals_s[0] == pytest.approx(decodes_s)


@pytest.mark.parametrize("seed", range(6))
def test_every_request_gets_its_tokens_and_its_cache_hit(seed):
    rng = random.Random(seed)
    prompts = [rng.randint(1, 300) for _ in range(40)]
    requests = sorted(
        Request(rng.uniform(0, 6), tokens, rng.randint(1, 12), rng.randrange(tokens), rng.randrange(3))
        for tokens in prompts
    )
    candidate = Candidate(rng.choice([None, 1, 5]), rng.choice([None, 16, 200]))
    simulation = Simulation(machine(overlaps=seed % 2 == 1), candidate)
    ended = list(simulation.play(requests))
    simulation.scheduler.audit()
    assert sorted(request[1:] for request, _ in ended) == sorted(request[1:] for request in requests)
    for request, result in ended:
        assert len(result.arrivals_s) == request.output_tokens
        assert result.arrivals_s[0] > result.sent_s
        assert result.cached_tokens == request.cached_tokens // 16 * 16


def test_another_tenant_interrupts_a_large_step_and_the_same_tenant_does_not():
    def wait_ms(tenant):
        ended = Simulation(machine(), Candidate()).play([Request(0, 3000, 1), Request(0.2, 8, 1, 0, tenant)])
        return next(ttft_ms(result) for request, result in ended if request.prompt_tokens == 8)

    assert wait_ms(1) < 50
    assert wait_ms(0) > 250


def test_prompts_share_their_tenants_prefix_and_nothing_else():
    prompts = Prompts(49152)
    short, long, other = (
        prompts.make(Request(0, 99, 1, cached, tenant)) for cached, tenant in ((33, 0), (70, 0), (70, 1))
    )
    assert short[:33] == long[:33]
    assert short[33:40] != long[33:40]
    assert other[:7] != long[:7]


def log_of(times, steps, rng, *, gap_s=0.0, noise=0.0):
    rows = []
    now_s = 0.0
    for _ in range(steps):
        samples = rng.randint(1, 32)
        prompt, context = rng.choice([0, 0, rng.randint(1, 600)]), rng.randint(20, 2000)
        counts = samples + prompt, samples, (samples + prompt) * context, (samples + 1) * context
        duration_s = times.of_counts(*counts) * rng.gauss(1, noise) - gap_s
        now_s += duration_s
        rows.append((now_s, duration_s, *counts))
        now_s += gap_s
    return np.array(rows)


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_finds_a_machines_times_through_noise_and_counts_the_time_between_steps(seed):
    rng = random.Random(seed)
    true = StepTimes(0.01, ((0, 2e-4), (16, 1e-3), (256, 7e-4)), 3e-4, 4e-7, 8e-7)
    fitted = fit(log_of(true, 1500, rng, gap_s=0.002, noise=0.05))
    for counts in log_of(true, 50, rng)[:, 2:]:
        assert fitted.of_counts(*counts) == pytest.approx(true.of_counts(*counts), rel=0.05)


def test_the_fit_follows_a_machine_that_has_slowed():
    rng = random.Random(0)
    slower = log_of(STEP_TIMES, 600, rng) * [1.5, 1.5, 1, 1, 1, 1]
    assert slowdown(STEP_TIMES, slower) == pytest.approx(1.5)
    assert slowdown(fit(np.vstack([log_of(STEP_TIMES, 600, rng), slower])), slower) == pytest.approx(1, abs=0.06)


def test_no_term_is_negative_however_few_and_alike_the_steps():
    rng = random.Random(0)
    for steps in (1, 2, 5, 30):
        fitted = fit(log_of(STEP_TIMES, steps, rng, noise=0.25))
        assert min(fitted.step_s, fitted.sample_s, fitted.pair_s, fitted.read_s, *dict(fitted.token_s).values()) >= 0
