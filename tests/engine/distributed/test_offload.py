"""KV offload on several local ranks, over gloo."""

from contextlib import closing

import pytest

from tests.engine.distributed.test_ranks import run
from tests.support.fake_runner import make_request
from tests.support.tiny_models import build, random_tokens, save_tiny

LIMITS = {"threads": 1, "max_num_batched_tokens": 24, "max_num_seqs": 2, "kv_cache_memory": 24 << 10}


def ask(parts, seeds):
    """The tokens of a prompt for each seed, and each one's cached tokens."""
    requests = [make_request(str(seed), random_tokens(50, seed), temperature=0, top_logprobs=0) for seed in seeds]
    tokens, finishes = run(parts, requests)
    return tokens, [finish.usage.cached_tokens for finish in finishes]


@pytest.mark.long
def test_pages_come_back_from_host_memory_to_every_rank_while_steps_are_in_flight(tmp_path):
    save_tiny(tmp_path, "Llama", num_hidden_layers=3)  # so that the stages' parts differ in size
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    with closing(build(tmp_path, kv_host_memory=1 << 20, **sizes, **LIMITS)) as parts:
        assert parts.capacity.kv_tokens < 4 * 48
        expected, cached_tokens = ask(parts, range(6))
        assert cached_tokens == [0] * 6
        assert ask(parts, range(6)) == (expected, [48] * 6)
        assert parts.scheduler.stats().restored_tokens >= 3 * 48


@pytest.mark.long
def test_pages_on_disk_outlive_a_restart_but_not_another_split_of_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("fairlane.engine.kv_cache.offload.restorer._MIN_TIMEOUT_S", 60)
    save_tiny(tmp_path, "Llama")
    disk = {"kv_disk_space": 1 << 20, "data_dir": str(tmp_path / "data")} | LIMITS
    with closing(build(tmp_path, tensor_parallel_size=2, **disk)) as parts:
        expected, _ = ask(parts, [0])
        ask(parts, range(1, 6))
    with closing(build(tmp_path, tensor_parallel_size=2, **disk)) as parts:
        assert ask(parts, [0]) == (expected, [48])
    with closing(build(tmp_path, pipeline_parallel_size=2, **disk)) as parts:  # whose pages have the same size
        assert ask(parts, [0])[1] == [0]
