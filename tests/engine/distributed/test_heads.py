"""Draft heads on rank 0 of a tensor-parallel model, over gloo."""

from contextlib import closing

import pytest

from tests.support import device_heads, heads
from tests.support.device_heads import ON_GPU_RUNNER, Tutor, assert_same_replies
from tests.support.fake_runner import make_request
from tests.support.gpu import needs_fake_device
from tests.support.heads import VOCAB_SIZE, generate, largest_error, saved
from tests.support.tiny_models import build, random_tokens

LIMITS = {"tensor_parallel_size": 2, "threads": 1, "max_num_batched_tokens": 18, "max_num_seqs": 12, "block_size": 4}


def requests(**sampling):
    prompts = [random_tokens(5 + 20 * n, n, VOCAB_SIZE) for n in range(2)]
    return [
        make_request(str(n), own, max_tokens=20, seed=n, top_logprobs=0, **sampling) for n, own in enumerate(prompts)
    ]


@pytest.mark.long
@pytest.mark.parametrize("case", ["eagle makers", "mtp deepseek_v3"])
def test_the_text_is_one_ranks_and_the_heads_logits_match_plain_torch(tmp_path, case):
    settings, oracle = saved(tmp_path, case)
    hot = requests(temperature=20)  # so that a random head's drafts are often accepted
    expected = generate(build(tmp_path, backend="reference", speculative="off"), hot)
    with closing(build(tmp_path, **settings | LIMITS)) as parts:
        heads.make_peaked(parts)
        guesses = heads.watch_guesses(parts)
        assert_same_replies(generate(parts, hot), expected)
        assert sum(parts.step_loop.speculator.stats.accepted_lengths[1:])
    assert largest_error(guesses, oracle) < 2e-4


@needs_fake_device
@pytest.mark.long
def test_in_overlapped_steps_the_other_rank_learns_from_the_device_how_many_were_accepted(tmp_path, monkeypatch):
    settings, oracle = saved(tmp_path, "mtp glm4_moe")
    expected = generate(build(tmp_path, backend="reference", speculative="off"), requests())
    on_each_rank = "from tests.support.device_heads import use_reference_kernels\nuse_reference_kernels()"
    (tmp_path / "sitecustomize.py").write_text(on_each_rank)
    monkeypatch.syspath_prepend(tmp_path)
    device_heads.use_reference_kernels(monkeypatch.setattr)
    with closing(build(tmp_path, **settings | LIMITS | ON_GPU_RUNNER)) as parts:
        tutor = Tutor(parts, expected[0])
        assert_same_replies(generate(parts, requests()), expected)
        assert sum(parts.step_loop.speculator.stats.accepted_lengths[2:])
    assert largest_error(tutor.guesses, oracle) < 2e-4
