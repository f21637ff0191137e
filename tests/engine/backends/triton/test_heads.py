"""Draft heads from a GPU's start on: with its kernels, CUDA graphs and overlap scheduling."""

from contextlib import closing

import pytest

from fairlane.engine.startup import auto_settings, gpu
from tests.support import fake_device
from tests.support.device_heads import Tutor, assert_same_replies, prefer_wide_trees
from tests.support.fake_runner import make_request
from tests.support.gpu import ON_GPU
from tests.support.heads import generate, largest_error, saved
from tests.support.tiny_models import build

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
LIMITS = {"max_num_seqs": 8, "max_num_batched_tokens": 16, "max_loras": 0, "max_model_len": 32, "block_size": 4}


@pytest.fixture(autouse=True)
def some_gpu(monkeypatch):
    prefer_wide_trees(monkeypatch.setattr)
    if not ON_GPU:
        monkeypatch.setattr(auto_settings, "why_no_gpu", lambda: None)
        monkeypatch.setattr("fairlane.engine.runner.device.CudaDevice", fake_device.FakeDevice)
        for check in ("check_kernels", "check_graphs"):  # they have tests of their own, and are slow here
            monkeypatch.setattr(gpu, check, lambda *_: None)


@pytest.mark.long
@pytest.mark.parametrize("case", ["eagle makers", "medusa makers", "mtp qwen3_5"])
def test_a_step_that_drafts_replays_graphs_and_the_host_waits_only_for_the_step_before(tmp_path, case):
    settings, oracle = saved(tmp_path, case, **SMALL)
    sampling = {"temperature": 0.8, "frequency_penalty": 1.0, "top_logprobs": 1, "seed": 3}
    requests = [make_request("a", [1, 5, 7], max_tokens=16, **sampling)]
    expected = generate(build(tmp_path, backend="reference", speculative="off"), requests)
    with closing(build(tmp_path, device="cuda", dtype="float32", **settings | LIMITS)) as parts:
        tutor, device, step = Tutor(parts, expected[0]), parts.runner._device, parts.step_loop.step

        def checked_step():
            launched_before = device.done + len(device.stream)
            device.eager_runs.clear()
            deltas = step()
            assert device.done <= launched_before, "it waited for work of its own"
            outside_graphs = {name for run in device.eager_runs for name, *_ in run.launches}
            assert not outside_graphs & {"_attend", "_gemm", "_sample", "_score"}
            return deltas

        parts.step_loop.step = step if ON_GPU else checked_step
        assert_same_replies(generate(parts, requests), expected)
        assert parts.step_loop.retried_steps == 0
        assert sum(parts.step_loop.speculator.stats.accepted_lengths[2:])
    assert largest_error(tutor.guesses, oracle) < 2e-4
