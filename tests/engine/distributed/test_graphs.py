"""CUDA graphs with the collectives inside, on fake devices over gloo. No GPU has run this path."""

from contextlib import closing

import pytest
from torch import distributed as dist

from tests.engine.distributed.test_ranks import TOLERANCE, run
from tests.support import fake_gpu_ranks
from tests.support.fake_runner import make_request
from tests.support.gpu import needs_fake_device
from tests.support.tiny_models import build, random_tokens, save_tiny

LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_loras": 0, "max_model_len": 32}


@needs_fake_device
@pytest.mark.long
def test_ranks_replay_graphs_that_hold_their_collectives_and_free_them_before_the_abort(tmp_path, monkeypatch):
    save_tiny(tmp_path, "Llama", num_attention_heads=2, num_key_value_heads=1)
    requests = [make_request(str(n), random_tokens(5, n), temperature=0, top_logprobs=0) for n in range(2)]
    expected, _ = run(build(tmp_path, backend="reference"), requests)
    (tmp_path / "sitecustomize.py").write_text("from tests.support.fake_gpu_ranks import install\ninstall()")
    monkeypatch.syspath_prepend(tmp_path)  # for the other ranks
    fake_gpu_ranks.install(monkeypatch.setattr)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # so that it is restored
    abort, had_graphs = dist.distributed_c10d._abort_process_group, []
    monkeypatch.setattr(
        dist.distributed_c10d, "_abort_process_group", lambda: (had_graphs.append(device.has_graphs), abort())
    )
    with closing(build(tmp_path, device="cuda", tensor_parallel_size=2, pipeline_parallel_size=2, **LIMITS)) as parts:
        device = fake_gpu_ranks.devices[-1]
        assert set(map(tuple, device.captured_collectives)) == {("broadcast", "all_reduce", "all_reduce", "send")}
        replays = device.replays
        tokens, _ = run(parts, requests)
        assert device.replays - replays >= 2 * 6  # a forward pass and a sampler for each micro-batch of one decode
    assert had_graphs == [False]
    assert [token.id for token in tokens] == [token.id for token in expected]
    assert [token.logprob for token in tokens] == pytest.approx([token.logprob for token in expected], abs=TOLERANCE)
