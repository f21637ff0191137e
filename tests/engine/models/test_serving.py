"""Each family gives transformers' logprobs from the prefix cache, after preemption, with drafts, with FP8 KV and on two
tensor shards."""

from collections import defaultdict
from contextlib import closing

import pytest
import torch
import transformers

from fairlane.config import Settings
from fairlane.engine.backends import fp8
from fairlane.engine.kv_cache import states
from fairlane.engine.models.loader import read_config
from fairlane.engine.spec_decode.draft_lengths import FixedLengths
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.startup.memory_plan import resolve_settings
from fairlane.engine.startup.runners import cpu_backend, load_cpu_runner
from fairlane.engine.startup.self_check import check_kernels
from fairlane.engine.step import StepLoop
from fairlane.errors import StartupError
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.matchers import constrained
from tests.support.tiny_models import build, logits_at, random_tokens, save_tiny

TOLERANCE = 2e-4  # in a logprob, with float32 weights and KV
FP8_TOLERANCE = 0.005  # of the logits' standard deviation, in the median position's root mean square error
TRITON_FP8_TOLERANCE = 0.015  # it also rounds queries and probabilities to float16, which can tip later FP8 codes
LIMITS = {"block_size": 4, "max_num_seqs": 4, "max_num_batched_tokens": 24, "speculative": "off", "threads": 1}


@pytest.fixture(scope="module", params=FAMILY_CASES)
def saved(request, tmp_path_factory):
    family, config = FAMILY_CASES[request.param]
    return save_tiny(folder := tmp_path_factory.mktemp("model"), family, **config), folder


@pytest.fixture(autouse=True)
def early_snapshots(monkeypatch):
    monkeypatch.setattr(states, "MIN_SNAPSHOT_TOKENS", 8)


def conversations(count=5, shared=32, output_tokens=14):
    fields = {"max_tokens": output_tokens, "temperature": 0, "top_logprobs": 3}
    return [make_request(str(n), random_tokens(shared) + random_tokens(3 + n, n + 1), **fields) for n in range(count)]


def serve(parts, requests, drafter=None, between_steps=lambda: None):
    speculator = drafter and Speculator(parts.scheduler, drafter, FixedLengths(), max_outputs=parts.runner.max_outputs)
    step_loop, tokens, cached_tokens = StepLoop(parts.scheduler, parts.runner, speculator), defaultdict(list), 0
    for request in requests:
        assert not parts.scheduler.add(request)
    while step_loop.has_work:
        for delta in step_loop.step():
            tokens[delta.request_id] += delta.tokens
            cached_tokens += delta.finish.usage.cached_tokens if delta.finish else 0
        between_steps()
        parts.scheduler.audit()
    assert step_loop.retried_steps == 0
    return tokens, cached_tokens, speculator


def assert_logprobs(model, requests, tokens):
    for request in requests:
        own = tokens[request.id]
        assert len(own) == request.sampling.max_tokens
        with torch.no_grad():
            logits = model(torch.tensor([[*request.prompt, *(token.id for token in own)]])).logits[0]
        for token, expected in zip(own, logits[len(request.prompt) - 1 :].log_softmax(-1), strict=False):
            ids, logprobs = zip((token.id, token.logprob), *token.top_logprobs, strict=True)
            torch.testing.assert_close(torch.tensor(logprobs), expected[list(ids)], atol=TOLERANCE, rtol=0)
            assert token.logprob > expected.max() - 2 * TOLERANCE


class Drafter:
    """Right for two tokens, and then wrong."""

    step_s = 0

    def __init__(self, model):
        self.model = model

    def propose(self, lengths):
        drafts = {}
        for sequence, count in lengths.items():
            context = list(sequence.tokens)
            with torch.no_grad():
                for _ in range(2):
                    context.append(int(self.model(torch.tensor([context])).logits[0, -1].argmax()))
            drafts[sequence] = Draft([*context[-2:], 0][:count])
        return drafts


def preempt_now_and_then(parts, period):
    steps = iter(range(1, 10**6))

    def preempt():
        sequences = parts.scheduler._sequences
        if next(steps) % period == 0 and sequences.running:
            sequences.preempt(next(iter(sequences.running.values())))

    return preempt


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_prefix_cache_preemption_and_drafts_change_no_logprob(saved, backend):
    (model, folder), requests = saved, conversations()
    parts = build(folder, backend=backend, **LIMITS)
    tokens, cached_tokens, speculator = serve(parts, requests, Drafter(model), preempt_now_and_then(parts, 5))
    assert_logprobs(model, requests, tokens)
    assert cached_tokens >= 3 * 32
    assert speculator.stats.accepted_lengths[2]
    if backend == "cpu":  # to the bit
        assert serve(build(folder, **LIMITS | {"max_num_batched_tokens": 512}), requests[-1:])[0]["4"] == tokens["4"]


@pytest.mark.long
def test_tritons_kernels_give_them_too(saved):
    (model, folder), requests = saved, conversations(3, 16, 5)
    parts = build(folder, backend="triton", **LIMITS)
    tokens, cached_tokens, speculator = serve(parts, requests, Drafter(model), preempt_now_and_then(parts, 4))
    assert_logprobs(model, requests, tokens)
    assert cached_tokens >= 16
    assert speculator.stats.accepted_lengths[2]


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.long)])
def test_fp8_kv_gives_what_transformers_does_with_its_cache_rounded_so(saved, backend, monkeypatch):
    (model, folder), prompt, ends, update = saved, random_tokens(14), [12, 13, 14], transformers.Cache.update

    def rounded(numbers):
        return fp8.dequantize(*fp8.quantize(numbers))

    def update_rounded(cache, *given, **options):
        pair, sizes = given[:2], [each.shape[-1] for each in given[:2]]
        is_latent = model.config.model_type == "deepseek_v3"  # then the two have one scale
        pair = rounded(torch.cat(pair, -1)).split(sizes, -1) if is_latent else map(rounded, pair)
        return update(cache, *pair, *given[2:], **options)

    def error():
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).logits[0, [end - 1 for end in ends]]
        return (ours - expected).square().mean(1).sqrt().median() / expected.std()

    ours = logits_at(build(folder, backend=backend, kv_cache_dtype="fp8").runner, prompt, ends)
    unrounded_error = error()
    monkeypatch.setattr(transformers.Cache, "update", update_rounded)
    assert error() < min(TRITON_FP8_TOLERANCE if backend == "triton" else FP8_TOLERANCE, unrounded_error / 2)


def test_the_self_check_passes_on_the_cpu(saved):
    config = read_config(saved[1])
    settings = resolve_settings(Settings(device="cpu", backend="cpu"), config, torch.bfloat16)
    check_kernels(
        settings, config, lambda own, source, size: load_cpu_runner(own, source, cpu_backend(own), size)
    )  # or raises


def test_pruning_gives_the_whole_heads_tokens(saved):
    request = {"choices": [list(range(0, 200, 67))], "vocab_size": 211, "max_tokens": 12, "seed": 1}
    choices, results = request.pop("choices"), []
    for pruning in (True, False):
        parts = build(saved[1], backend="reference", candidate_pruning=pruning)
        results.append(serve(parts, [constrained("a", choices, random_tokens(9), **request)])[0])
        assert bool(parts.scheduler.stats().grammar_stats.pruned_rows) == pruning
    assert results[0] == results[1]


@pytest.mark.long
def test_two_tensor_shards_give_them_too(saved):
    (model, folder), requests = saved, conversations()
    if getattr(model.config, "num_kv_shared_layers", 0):
        with pytest.raises(StartupError, match="num_kv_shared_layers or hidden_size_per_layer_input cannot use tensor"):
            build(folder, tensor_parallel_size=2)
        return
    with closing(build(folder, tensor_parallel_size=2, **LIMITS)) as parts:
        tokens, cached_tokens, _ = serve(parts, requests, Drafter(model))
    assert_logprobs(model, requests, tokens)
    assert cached_tokens >= 3 * 32


@pytest.mark.long
@pytest.mark.parametrize(("case", "stages"), [("gemma3", 2), ("qwen3_5", 3)])
def test_pipeline_stages_may_have_different_kinds_of_cache(tmp_path, case, stages):
    model, requests = save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1]), conversations()
    with closing(build(tmp_path, pipeline_parallel_size=stages, **LIMITS)) as parts:
        assert_logprobs(model, requests, serve(parts, requests)[0])


@pytest.mark.parametrize("case", ["gemma3", "phi3"])
def test_a_model_with_windows_drafts_for_itself(tmp_path, case):
    model, requests = save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1]), conversations(2)
    (tmp_path / "tokenizer.json").write_text("{}")
    parts = build(
        tmp_path, **LIMITS | {"speculative": "draft", "draft_model": str(tmp_path), "max_num_batched_tokens": 64}
    )
    tokens, _, speculator = serve(parts, requests, parts.step_loop.speculator._drafter)
    assert_logprobs(model, requests, tokens)
    accepted = sum(length * count for length, count in enumerate(speculator.stats.accepted_lengths))
    assert accepted == speculator.stats.drafted_tokens > 0


def test_layers_of_different_sizes_are_offloaded_and_restored(tmp_path):
    model, requests = save_tiny(tmp_path, "Gemma4", **FAMILY_CASES["gemma4"][1]), conversations(2)
    pool_bytes = int(64 * build(tmp_path, kv_host_memory=1 << 20).capacity.kv_bytes_per_token)
    parts = build(tmp_path, kv_host_memory=1 << 20, kv_cache_memory=pool_bytes, **LIMITS)
    serve(parts, [requests[0], make_request("evicts", random_tokens(60, 9))])
    assert_logprobs(model, requests[1:], serve(parts, requests[1:])[0])
    assert parts.scheduler.stats().restored_tokens == 32


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_recurrent_step_that_is_run_twice_gives_the_same(tmp_path, backend):
    model, requests = save_tiny(tmp_path, "Qwen3_5", **FAMILY_CASES["qwen3_5"][1]), conversations(3)
    parts = build(tmp_path, backend=backend, **LIMITS)
    forward = parts.runner.forward
    parts.runner.forward = lambda plan: (forward(plan), forward(plan))
    assert_logprobs(model, requests, serve(parts, requests, Drafter(model))[0])
