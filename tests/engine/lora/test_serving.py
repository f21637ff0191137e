"""A real engine pages adapters in from real files."""

import gc
import sys
import threading
import time
import weakref
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from fairlane.engine.spec_decode.draft_lengths import FixedLengths
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step import StepLoop
from tests.support.fake_runner import make_request
from tests.support.lora import random_tensors, save_adapter, with_peft
from tests.support.tiny_models import assert_scores, build, random_tokens, save_tiny

LIMITS = {"block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 24, "max_loras": 2, "max_lora_rank": 8}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny(folder := tmp_path_factory.mktemp("model"), "Llama"), folder


@pytest.fixture
def parts(saved):
    with closing(build(saved[1], **LIMITS)) as parts:
        yield parts


def request(name, adapter, **given):
    return replace(make_request(name, random_tokens(30), temperature=0, **given), adapter=adapter)


def serve(parts, requests, speculator=None, between_steps=lambda: None):
    step_loop, tokens, last = StepLoop(parts.scheduler, parts.runner, speculator), defaultdict(list), {}
    for each in requests:
        assert not parts.scheduler.add(each)
    while step_loop.has_work:
        for delta in step_loop.step():
            tokens[delta.request_id] += [token.id for token in delta.tokens]
            last[delta.request_id] = delta
        time.sleep(0.002 if step_loop.is_blocked else 0)
        between_steps()
        parts.scheduler.audit()
    return tokens, last


class Drafter:
    """Its second branch is right but for its third token."""

    step_s = 0

    def __init__(self, outputs):
        self.outputs = outputs

    def propose(self, lengths):
        right = {s: self.outputs[s.request.id][s.output_tokens :][:2] for s in lengths}
        return {s: Draft([right[s][0] ^ 1, *right[s], 0], [-1, -1, 1, 2]).cut(count) for s, count in lengths.items()}


def test_with_drafts_preemption_retries_and_too_few_slots_tokens_and_prompt_logprobs_are_pefts(saved, parts, tmp_path):
    tensors = [random_tensors(parts.capacity.adapter_targets, 2 * n, n) for n in range(1, 5)]
    models = [saved[0], *(with_peft(saved[0], each) for each in tensors)]
    adapters = [None, *(save_adapter(tmp_path, each) for each in tensors)]
    requests = [request(str(n), adapters[n % 5], max_tokens=12, prompt_logprobs=[2, None][n // 5]) for n in range(10)]
    prompt = torch.tensor([requests[0].prompt])
    greedy = [m.generate(prompt, max_new_tokens=12, eos_token_id=None)[0, 30:].tolist() for m in models]
    expected = {str(n): greedy[n % 5] for n in range(10)}
    assert len(set(map(tuple, greedy))) == 5
    forward, calls, sequences = parts.runner.forward, [], parts.scheduler._sequences

    def faulty_forward(plan):
        forward(plan)
        calls.append(plan)
        if len(calls) in (3, 12, 20):
            raise MemoryError

    def preempt():
        if len(calls) % 9 == 8 and sequences.running:
            sequences.preempt(next(iter(sequences.running.values())))

    parts.runner.forward = faulty_forward
    speculator = Speculator(
        parts.scheduler, Drafter(expected), FixedLengths(), max_outputs=parts.runner.max_outputs, takes_trees=True
    )
    tokens, last = serve(parts, requests, speculator, preempt)
    assert tokens == expected
    assert speculator.stats.accepted_lengths[2]
    for number, model in enumerate(models):
        assert_scores(last[str(number)].prompt_logprobs, model, requests[0].prompt, 2, 2e-4)


MODULE = "model.layers.1.mlp.up_proj"
FAULTS = {
    "cannot be read": lambda path: path.unlink(),
    "does not match its hash": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
    "does not have this model's 70 outputs": {f"{MODULE}.lora_B": torch.ones(71, 4)},
    "has rank 9": {f"{MODULE}.lora_A": torch.ones(9, 60), f"{MODULE}.lora_B": torch.ones(70, 9)},
    "which this model cannot adapt": {"lm_head.scale": torch.ones(1)},
    "not finite": {f"{MODULE}.lora_A": torch.full((4, 60), torch.nan)},
    "too large": {f"{MODULE}.lora_A": torch.full((4, 60), 1e30), f"{MODULE}.scale": torch.tensor([1e30])},
    "is not float32": {f"{MODULE}.lora_A": torch.ones(4, 60, dtype=torch.int8)},
    "needs all of": {"model.layers.0.mlp.up_proj.scale": torch.ones(1)},
    "its tensors must be": {f"{MODULE}.bias": torch.ones(70)},
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_unusable_file_ends_only_its_own_requests_and_the_log_says_why(parts, tmp_path, caplog, cause):
    targets, fault = {MODULE: (70, 60)}, FAULTS[cause]
    good = save_adapter(tmp_path, random_tensors(targets, 4, 1))
    bad = save_adapter(tmp_path, random_tensors(targets, 4) | ({} if callable(fault) else fault))
    if callable(fault):
        fault(bad.path)
    _, last = serve(parts, [request(str(n), adapter) for n, adapter in enumerate([bad, good, None, bad])])
    assert [last[name].finish.reason for name in "0123"] == ["error", "length", "length", "error"]
    assert cause in caplog.text


def test_an_adapter_that_overflows_fails_alone(parts, tmp_path):
    tensors = random_tensors(parts.capacity.adapter_targets, 4)
    huge = {name: torch.tensor([1e38]) if name.endswith("scale") else t / t.abs().max() for name, t in tensors.items()}
    adapters = [save_adapter(tmp_path, {n: t / 2 for n, t in huge.items()}), save_adapter(tmp_path, tensors), None]
    requests = [request(str(n), adapter, max_tokens=30) for n, adapter in enumerate(adapters)]
    tokens, last = serve(parts, requests)
    assert last["0"].finish.reason == "error"
    assert serve(parts, requests[1:])[0] == {name: tokens[name] for name in "12"}


def test_reading_an_adapter_again_and_again_leaks_nothing(parts, tmp_path):
    adapter = save_adapter(tmp_path, random_tensors(parts.capacity.adapter_targets, 4))
    blocks = []
    for _ in range(2):
        for _ in range(50):
            parts.runner.adapter_store.read(adapter)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 50 * len(parts.capacity.adapter_targets)


@pytest.mark.parametrize("ending", ["forget", "close"])
def test_forgetting_the_tenant_or_closing_the_engine_frees_its_adapters(parts, tmp_path, ending):
    threads = set(threading.enumerate())
    serve(parts, [request("a", save_adapter(tmp_path, random_tensors(parts.capacity.adapter_targets, 4)))])
    memory = weakref.ref(parts.runner.model.adapters.slots._adapters[0].memory)
    if ending == "forget":
        parts.scheduler.forget("a")
    else:
        parts.close()
        assert set(threading.enumerate()) <= threads
    gc.collect()
    assert memory() is None
