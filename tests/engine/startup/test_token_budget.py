"""The default budget keeps a step short beside a short prompt's own time, on a machine of any speed."""

import random
from types import SimpleNamespace

import pytest

from fairlane.config import Settings
from fairlane.engine.startup import token_budget
from fairlane.engine.step_plan import StepResult
from tests.support.tiny_models import build, save_tiny

CPU = Settings(device="cpu", max_num_seqs=32)
GPU = Settings(device="cuda", max_num_seqs=256)


class Machine:
    """A runner and its clock. A step reads the weights or multiplies by them, whichever is slower."""

    def __init__(self, reading_s, token_s):
        self.step_s = lambda tokens: max(reading_s, tokens * token_s)
        self.now_s, self.longest = 0.0, 0

    def forward(self, plan):
        (chunk,) = plan.chunks
        self.now_s += self.step_s(len(chunk.tokens))
        self.longest = max(self.longest, len(chunk.tokens))

    def sample(self, plan, masks):
        pass

    def collect(self):
        return StepResult()


@pytest.fixture
def chosen(monkeypatch):
    def choose(machine, settings, context_tokens=2048):
        monkeypatch.setattr(token_budget, "time", SimpleNamespace(perf_counter=lambda: machine.now_s))
        timing = token_budget.measure(
            machine, settings, range(128), lambda run: run(), max_tokens=context_tokens, vocab_size=100
        )
        return token_budget.step_budget(settings, timing, 2048)

    return choose


@pytest.mark.parametrize(
    ("settings", "reading_ms", "token_ms", "expected"),
    [
        pytest.param(CPU, 16, 1.25, 80, id="a slow CPU fills a tenth of a second"),
        pytest.param(CPU, 3, 0.125, 96, id="a fast CPU does not"),
        pytest.param(CPU, 200, 20, 48, id="every row can decode beside a little prefill"),
        pytest.param(GPU, 6.3, 0.024, 384, id="a GPU gets a whole graph"),
        pytest.param(GPU, 20, 0.02, 1536, id="experts that are slow to read need large steps"),
    ],
)
def test_the_budget_suits_the_machine(chosen, settings, reading_ms, token_ms, expected):
    assert chosen(Machine(reading_ms / 1000, token_ms / 1000), settings) == expected


def test_a_full_step_takes_about_one_and_a_half_times_a_short_prompts_time(chosen):
    rng = random.Random(0)
    for _ in range(200):
        token_s = 10 ** rng.uniform(-6, -4)
        for settings, balance_tokens in ((CPU, rng.uniform(4, 60)), (GPU, rng.uniform(160, 450))):
            machine = Machine(balance_tokens * token_s, token_s)
            assert 1.1 <= machine.step_s(chosen(machine, settings)) / machine.step_s(64) <= 1.9


def test_a_short_context_is_not_overrun_and_gives_the_same_budget(chosen):
    machine = Machine(0.001, 0.0002)
    assert (chosen(machine, CPU, context_tokens=16), machine.longest) == (96, 16)


def test_the_setting_is_obeyed(chosen):
    assert (
        chosen(Machine(0.006, 0.00002), Settings(device="cuda", max_num_seqs=256, max_num_batched_tokens=1000)) == 1000
    )


def test_a_runner_that_was_not_timed_gets_all_that_it_can_take():
    assert token_budget.step_budget(CPU, token_budget.Timing(), 2048) == 2048


def test_an_engine_with_a_quick_model_reports_a_small_budget(tmp_path):
    save_tiny(tmp_path, "Llama")
    assert build(tmp_path, max_num_batched_tokens=None).settings.max_num_batched_tokens <= 96
