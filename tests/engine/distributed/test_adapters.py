"""LoRA adapters on several local ranks, over gloo."""

import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.lora import random_tensors, save_adapter
from tests.support.tiny_models import build, random_tokens, save_tiny

LIMITS = {"threads": 1, "max_num_batched_tokens": 24, "max_num_seqs": 4, "max_loras": 2}


def serve(parts, adapters):
    for number, adapter in enumerate(adapters):
        request = make_request(str(number), random_tokens(9), max_tokens=6, temperature=0, top_logprobs=0)
        parts.scheduler.add(replace(request, adapter=adapter))
    logprobs, reasons = defaultdict(list), {}
    while parts.step_loop.has_work:
        for delta in parts.step_loop.step():
            logprobs[delta.request_id] += [token.logprob for token in delta.tokens]
            reasons[delta.request_id] = delta.finish and delta.finish.reason
        time.sleep(0.002 if parts.step_loop.is_blocked else 0)
    return torch.tensor([each for name in sorted(logprobs) for each in logprobs[name]]), reasons


@pytest.mark.long
@pytest.mark.parametrize(("case", "kv_heads", "tensor", "stages"), [("phi3", 1, 2, 2), ("qwen3_5_moe", 2, 2, 1)])
def test_shards_give_one_ranks_logprobs_while_adapters_are_paged(tmp_path, case, kv_heads, tensor, stages):
    save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1], num_key_value_heads=kv_heads)
    whole = build(tmp_path, **LIMITS)
    targets = whole.capacity.adapter_targets
    last = dict([list(targets.items())[-1]])  # which the first stage does not have
    adapters = [save_adapter(tmp_path, random_tensors(own, 6, n)) for n, own in enumerate([targets, last, targets])]
    infinite = {name: each * torch.inf for name, each in random_tensors(last, 2).items()}
    adapters += [None, save_adapter(tmp_path, infinite)]
    expected, expected_reasons = serve(whole, adapters)
    assert [expected_reasons[name] for name in "01234"] == [*["length"] * 4, "error"]
    with closing(build(tmp_path, **LIMITS, tensor_parallel_size=tensor, pipeline_parallel_size=stages)) as parts:
        assert parts.capacity.adapter_targets == targets
        for _ in range(2):
            logprobs, reasons = serve(parts, adapters)
            assert reasons == expected_reasons
            torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
            parts.scheduler.forget("a")
