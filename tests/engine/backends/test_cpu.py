"""The CPU backend against the reference, and against itself in other batches."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends.cpu import processor
from fairlane.engine.plan import Chunk, History, StepPlan
from fairlane.messages import Sampling
from tests.support.fake_runner import make_request
from tests.support.tiny_models import EXPERTS, QWEN_EXPERTS, build, logits_at, random_tokens, run_to_end, save_tiny

MODELS = {
    "dense": ("Llama", {"dtype": torch.bfloat16, "head_dim": 64}),
    "window": ("Qwen3", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 0, "head_dim": 40}),
    "experts": ("Mixtral", EXPERTS | {"num_key_value_heads": 3, "dtype": torch.float16}),
    "many-heads": ("Qwen3Moe", QWEN_EXPERTS | {"num_attention_heads": 7, "num_key_value_heads": 1}),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    folder, (family, config) = tmp_path_factory.mktemp("model"), MODELS[request.param]
    save_tiny(folder, family, **config)
    return folder


def poison(runner):
    """Fills every page with NaN, which must not reach a result from any slot that is not in use."""
    for layer in runner.decoder.layers:
        layer.attention.pages.fill_(torch.nan)


@pytest.mark.parametrize(
    ("kv_dtype", "block_size", "tolerance"),
    [("float32", 16, 5e-5), ("float32", 5, 5e-5), ("float32", 1, 5e-5), ("float16", 40, 5e-3), ("bfloat16", 16, 3e-2)],
)
def test_logits_match_the_reference_on_shuffled_pages(folder, kv_dtype, block_size, tolerance):
    tokens, ends, results = random_tokens(150), [15, 16, 17, 48, 49, 149, 150], []
    pages = random.Random(0).sample(range(-(-150 // block_size) + 9), -(-150 // block_size))
    for backend in ("cpu", "reference"):
        runner = build(folder, backend=backend, kv_cache_dtype=kv_dtype, block_size=block_size).runner
        poison(runner)
        results.append(logits_at(runner, tokens, ends, pages))
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cached_values_are_rounded_as_torch_rounds_them(tmp_path, dtype):
    save_tiny(tmp_path, "Llama", num_hidden_layers=1)
    pages = {}
    for kv_dtype in ("float32", dtype):
        runner = build(tmp_path, kv_cache_dtype=kv_dtype).runner
        logits_at(runner, random_tokens(256), [256])
        pages[kv_dtype] = runner.decoder.layers[0].attention.pages[:16]
    assert torch.equal(pages["float32"].to(getattr(torch, dtype)), pages[dtype])


@pytest.mark.parametrize(("kv_dtype", "threads"), [("float16", 2), ("float32", 1), ("bfloat16", 5)])
def test_a_rows_logits_are_bit_identical_in_any_batch_and_chunking(folder, kv_dtype, threads):
    sequences = [random_tokens(length, seed=length) for length in (90, 64, 33, 17, 75, 5, 48, 120, 31, 16, 2)]
    runner = build(folder, kv_cache_dtype=kv_dtype).runner
    alone = [logits_at(runner, tokens, list(range(1, len(tokens) + 1))) for tokens in sequences]
    runner = build(folder, kv_cache_dtype=kv_dtype, threads=threads, max_num_batched_tokens=1024).runner
    for seed in range(6):
        poison(runner)
        rng, done = random.Random(seed), [0] * len(sequences)
        pages = rng.sample(range(8 * len(sequences)), 8 * len(sequences))
        while unfinished := [row for row, tokens in enumerate(sequences) if done[row] < len(tokens)]:
            chunks = []
            for row in rng.sample(unfinished, rng.randint(1, len(unfinished))):
                tokens = sequences[row][done[row] : done[row] + rng.choice([1, 1, 2, 7, 30, 200])]
                history = None if done[row] else History(Sampling(max_tokens=1), sequences[row], ())
                chunks.append(Chunk(row, done[row], tokens, pages[8 * row : 8 * row + 8], True, history))
                done[row] += len(tokens)
            runner.forward(StepPlan(chunks))
            runner.sample()
            assert torch.equal(runner.logits(), torch.stack([alone[c.row][done[c.row] - 1] for c in chunks]))


def test_seeded_tokens_and_logprobs_survive_load_cache_hits_and_preemption(folder):
    sampling = {"max_tokens": 40, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_logprobs": 3}
    sampling |= {"min_tokens": 20, "stop_tokens": frozenset(range(10))}
    requests = [make_request(str(n), random_tokens(30 + n), seed=n // 2, choice=n % 2, **sampling) for n in range(8)]
    quiet = build(folder)
    expected = {}
    for request in requests:
        expected |= run_to_end(quiet.scheduler, quiet.runner, [replace(request, cache_namespace=(request.id,))])
    bytes_a_token = (4 << 20) // quiet.kv_capacity_tokens
    crowded = build(folder, kv_cache_memory=130 * bytes_a_token, max_num_batched_tokens=13)
    assert run_to_end(crowded.scheduler, crowded.runner, requests) == expected
    assert crowded.scheduler.load().preemptions


def test_a_row_that_turns_to_nan_fails_alone(folder):
    runner, tokens = build(folder).runner, random_tokens(20)
    expected = logits_at(runner, tokens, [20])[0]
    poison(runner)
    history = History(Sampling(max_tokens=1), tokens, ())
    for _ in range(2):
        runner.forward(
            StepPlan([Chunk(0, 5, tokens[5:], [2, 3], True, history), Chunk(1, 0, tokens, [0, 1], True, history)])
        )
        result = runner.sample()
        assert (result.failed_rows, list(result.tokens)) == ({0}, [1])
        assert torch.equal(runner.logits()[1], expected)


@pytest.mark.skipif(not processor.IS_X86 or processor.LANES < 8, reason="needs an x86 processor with AVX2")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "features", "lanes"),
    [("haswell", "+avx2,+fma,+f16c", 8), pytest.param("ivybridge", "+avx,+f16c", 4, marks=pytest.mark.slow)],
)
def test_the_kernels_pass_at_other_vector_widths(name, features, lanes):
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    check = (
        f"from {processor.__name__} import LANES; import pytest, sys; assert LANES == {lanes}; sys.exit(pytest.main())"
    )
    folder = os.path.dirname(__file__)
    command = [sys.executable, "-c", check, "-q", "-x", "-p", "no:cacheprovider", "-k", "not vector_widths", folder]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
