"""The CPU backend against the reference, and against itself in other batches."""

import math
import os
import random
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from fairlane.engine.backends import fp8
from fairlane.engine.backends.base import AttentionParams, Projection
from fairlane.engine.backends.cpu import thread_pool
from fairlane.engine.backends.cpu.attention_tasks import COMMON, COUNT, GROUP_SIZE, TASK_SIZE, TOKENS, group_tokens
from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS
from fairlane.engine.backends.cpu.program import Program
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.layers.quantization.int8 import Int8
from fairlane.engine.layers.quantization.unquantized import Unquantized
from fairlane.engine.layers.rope import RopeConfig, cos_sin_cache
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.step_plan import Chunk, NewRequestData, StepPlan, run_plan
from fairlane.engine_api import SamplingParams
from fairlane.errors import StartupError
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.fp8_cases import EVERY_CODE, EVERY_VALUE, HARD_NUMBERS
from tests.support.tiny_models import EXPERTS, QWEN_EXPERTS, build, logits_at, random_tokens, run_to_end, save_tiny

MODELS = {
    "mlp": ("Llama", {"dtype": torch.bfloat16, "head_dim": 64}),
    "window": ("Qwen3", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 0, "head_dim": 40}),
    "moe": ("Mixtral", EXPERTS | {"num_key_value_heads": 3, "dtype": torch.float16}),
    "many-heads": ("Qwen3Moe", QWEN_EXPERTS | {"num_attention_heads": 7, "num_key_value_heads": 1}),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    folder, (family, config) = tmp_path_factory.mktemp("model"), MODELS[request.param]
    save_tiny(folder, family, **config)
    return folder


def poison(runner):
    """Fills every page with NaN, which must not reach a result from any slot that is not in use."""
    for pool in runner.model.cache.pools:
        pool.view(torch.uint8).fill_(0xFF)


@pytest.mark.parametrize(
    ("kv_dtype", "block_size", "tolerance"),
    [
        ("float32", 16, 5e-5),
        ("float32", 5, 5e-5),
        ("float32", 1, 5e-5),
        ("float16", 40, 5e-3),
        ("bfloat16", 16, 3e-2),
        ("int16", 16, 5e-3),
        ("int16", 6, 5e-3),
        ("int16", 40, 5e-3),
        ("fp8", 16, 5e-2),
        ("fp8", 5, 5e-2),
    ],
)
def test_logits_match_the_reference_on_shuffled_pages(folder, kv_dtype, block_size, tolerance):
    tokens, ends, results = random_tokens(150), [15, 16, 17, 48, 49, 149, 150], []
    pages = random.Random(0).sample(range(-(-150 // block_size) + 9), -(-150 // block_size))
    for backend in ("cpu", "reference"):
        settings = {"kv_cache_dtype": kv_dtype, "block_size": block_size, "cpu_activations": "float32"}
        runner = build(folder, backend=backend, **settings).runner
        poison(runner)
        results.append(logits_at(runner, tokens, ends, pages))
    torch.testing.assert_close(*results, atol=tolerance, rtol=0)


def test_logits_match_the_reference_with_the_default_kv_cache_and_activations(folder):
    tokens, ends = random_tokens(150, seed=3), [15, 16, 17, 48, 49, 149, 150]  # for which no router is near a tie
    runners = (build(folder, backend=backend, kv_cache_dtype="auto").runner for backend in ("cpu", "reference"))
    torch.testing.assert_close(*(logits_at(runner, tokens, ends) for runner in runners), atol=5e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cached_values_are_rounded_as_torch_rounds_them(tmp_path, dtype):
    save_tiny(tmp_path, "Llama", num_hidden_layers=1)
    pages = {}
    for kv_dtype in ("float32", dtype):
        runner = build(tmp_path, kv_cache_dtype=kv_dtype).runner
        logits_at(runner, random_tokens(256), [256])
        pages[kv_dtype] = runner.model.cache.pools[0][:16]
    assert torch.equal(pages["float32"].to(getattr(torch, dtype)), pages[dtype])


def fp8_layer(rows):
    """Runs `rows` of queries, keys and values, each alone at position 0, where rope changes nothing."""
    backend, layout = CpuBackend(2), KvLayout(16, 1, rows.shape[1] // 3, fp8.CODES)
    angles = cos_sin_cache(RopeConfig("default", 1), layout.head_dim, 1)
    layer = AttentionParams(
        1, 0.1, None, angles, None, None, layout, backend.allocate_cache(layout.shape(len(rows)), layout.dtype)
    )
    batch, table = (
        InputBatch(max_tokens=len(rows), max_rows=len(rows), max_pages=1, page_tokens=16),
        backend.pack([(Projection(rows),)], Unquantized(torch.float32)),
    )
    batch.fill(StepPlan([Chunk(row, 0, [row], [row], True) for row in range(len(rows))]))
    write = backend.capture(batch, lambda: backend.rope_and_cache(batch, backend.embed(batch, table, 1), layer))
    attend = backend.capture(batch, lambda: backend.attend(batch, write.output, layer))
    return batch, layer, write, attend


def test_fp8_pages_are_the_references_byte_for_byte_on_every_value_and_tie():
    numbers = torch.cat([HARD_NUMBERS, torch.zeros(26 * 63 - len(HARD_NUMBERS))]).view(26, 63)
    rows = torch.cat([numbers, torch.full((26, 1), 448)], 1).repeat(1, 3)
    rows[:, 64:128], rows[-1] = rows[:, 64:128].abs() * 0.37, 0
    batch, layer, write, _ = fp8_layer(rows)
    write.run()
    expected = replace(layer, pages=torch.zeros_like(layer.pages))
    ReferenceBackend().rope_and_cache(batch, rows, expected)
    assert torch.equal(layer.pages, expected.pages)


def test_every_fp8_code_is_read_as_torch_reads_it():
    _, layer, write, attend = fp8_layer(torch.full((1, 3 * 256), 448.0))
    write.run()
    layer.pages[0, 0, 16 * 256 : 17 * 256] = EVERY_CODE  # the one token's value, whose scale is 1
    attend.run()
    torch.testing.assert_close(attend.output.read()[0], EVERY_VALUE, atol=0, rtol=2e-7, equal_nan=True)


@pytest.mark.parametrize("size", [1e-12, 3, -1e12])
@pytest.mark.parametrize("head_dim", [2, 40, 256])
def test_int16_attention_cannot_overflow_on_equal_numbers(size, head_dim):
    backend, layout = CpuBackend(2), KvLayout(16, 1, head_dim, torch.int16)
    angles = cos_sin_cache(RopeConfig("default", 1), head_dim, 1).repeat(300, 1, 1)  # so that nothing is rotated
    pages = backend.allocate_cache(layout.shape(19), layout.dtype)
    layer = AttentionParams(1, 0.1, None, angles, None, None, layout, pages)
    batch = InputBatch(max_tokens=300, max_rows=1, max_pages=19, page_tokens=16)
    rows = torch.tensor([[1.0] * 2 * head_dim + [size] * head_dim, [-1.0] * 2 * head_dim + [0] * head_dim])
    table = backend.pack([(Projection(rows),)], Unquantized(torch.float32))
    batch.fill(StepPlan([Chunk(0, 0, [0] * 299 + [1], range(19), True)]))
    program = backend.capture(
        batch,
        lambda: backend.attend(batch, backend.rope_and_cache(batch, backend.embed(batch, table, 1), layer), layer),
    )
    program.run()
    last = 299 / (299 + math.exp(0.2 * head_dim))
    expected = torch.tensor([size] * 299 + [size * last])[:, None].expand(-1, head_dim)
    torch.testing.assert_close(program.output.read(), expected, atol=1e-4 * abs(size), rtol=1e-3)


def test_int16_pages_are_nearer_to_float32_than_float16_ones(folder):
    tokens, ends = random_tokens(150, seed=3), list(range(10, 151, 10))
    exact, integers, halves = (
        logits_at(build(folder, kv_cache_dtype=dtype, cpu_activations="float32").runner, tokens, ends)
        for dtype in ("float32", "int16", "float16")
    )
    assert (integers - exact).abs().median() < (halves - exact).abs().median() / 2


@pytest.mark.skipif(not HAS_INT16_PAIRS, reason="needs AVX2")
def test_the_kv_cache_is_int16_by_default_wherever_it_can_be(tmp_path):
    save_tiny(llama := tmp_path / "llama", "Llama", dtype=torch.bfloat16)
    save_tiny(latent := tmp_path / "latent", FAMILY_CASES["deepseek_v3"][0], **FAMILY_CASES["deepseek_v3"][1])
    assert build(llama, kv_cache_dtype="auto").settings.kv_cache_dtype == "int16"
    assert build(llama, kv_cache_dtype="auto", cpu_activations="float32").settings.kv_cache_dtype == "float16"
    for folder, settings, cause in ((llama, {"block_size": 5}, "even --block-size"), (latent, {}, "no latent")):
        assert build(folder, kv_cache_dtype="auto", dtype="bfloat16", **settings).settings.kv_cache_dtype == "float16"
        with pytest.raises(StartupError, match=cause):
            build(folder, kv_cache_dtype="int16", **settings)


@pytest.mark.parametrize("head_dim", [64, 96, 128])
def test_an_fp8_pool_holds_1_8_times_the_tokens(tmp_path, head_dim):
    save_tiny(tmp_path, "Llama", head_dim=head_dim)
    small, wide = (build(tmp_path, kv_cache_dtype=dtype) for dtype in ("fp8", "float16"))
    assert small.capacity.kv_tokens >= 1.8 * wide.capacity.kv_tokens
    assert sum(pool.nbytes for pool in small.runner.model.cache.pools) <= 4 << 20


@pytest.mark.parametrize(
    ("kv_dtype", "threads"), [("float16", 2), ("float32", 1), ("bfloat16", 5), ("fp8", 2), ("int16", 2)]
)
def test_a_rows_logits_are_bit_identical_in_any_batch_and_chunking(folder, kv_dtype, threads):
    sequences = [random_tokens(length, seed=length) for length in (90, 64, 33, 17, 75, 5, 48, 150, 31, 16, 2)]
    runner = build(folder, kv_cache_dtype=kv_dtype).runner
    alone = [logits_at(runner, tokens, list(range(1, len(tokens) + 1))) for tokens in sequences]
    runner = build(folder, kv_cache_dtype=kv_dtype, threads=threads, max_num_batched_tokens=1024).runner
    for seed in range(6):
        poison(runner)
        rng, done = random.Random(seed), [0] * len(sequences)
        pages = rng.sample(range(10 * len(sequences)), 10 * len(sequences))
        while unfinished := [row for row, tokens in enumerate(sequences) if done[row] < len(tokens)]:
            chunks = []
            for row in rng.sample(unfinished, rng.randint(1, len(unfinished))):
                tokens = sequences[row][done[row] : done[row] + rng.choice([1, 1, 2, 7, 30, 200])]
                new_request = None if done[row] else NewRequestData(SamplingParams(max_tokens=1), sequences[row], ())
                chunks.append(Chunk(row, done[row], tokens, pages[10 * row :][:10], True, new_request))
                done[row] += len(tokens)
            run_plan(runner, StepPlan(chunks))
            assert torch.equal(runner.logits(), torch.stack([alone[c.row][done[c.row] - 1] for c in chunks]))


@pytest.mark.parametrize(
    ("kv_dtype", "quantization"), [("float16", None), ("fp8", None), ("int16", None), ("float32", "int8")]
)
def test_rows_that_share_a_prefix_get_the_logits_that_they_get_alone(folder, kv_dtype, quantization):
    runner = build(folder, kv_cache_dtype=kv_dtype, quantization=quantization, block_size=8).runner
    for seed in range(4):
        poison(runner)
        rng, stem, chunks, alone = random.Random(seed), random_tokens(160, seed), [], []
        for row in range(13):
            shared = rng.choice([0, 2, 15, 16, 17, 20, 20])
            tokens = stem[: 8 * shared] + random_tokens(rng.randint(1, 20), 100 + row)
            pages = [*range(shared), *range(20 + 3 * row, 23 + 3 * row)]
            alone.append(logits_at(runner, tokens, [len(tokens)], pages)[0])
            chunks.append(
                Chunk(row, len(tokens) - 1, tokens[-1:], pages, True, NewRequestData(SamplingParams(1), tokens, ()))
            )
        run_plan(runner, StepPlan(chunks))
        assert torch.equal(runner.logits(), torch.stack(alone))


def grouped(chunks, layout, threads=1):
    """The groups as (common prefix, tokens), the tasks, and the split tokens."""
    backend, found = CpuBackend(1), []
    batch = InputBatch(max_tokens=64, max_rows=16, max_pages=6, page_tokens=layout.page_tokens)
    batch.fill(StepPlan(chunks))
    layer = AttentionParams(3 * layout.kv_heads, 1, None, None, None, None, layout, None)
    backend.capture(batch, lambda: found.append(group_tokens(backend._program, batch, layer, threads))).run()
    groups, tasks, split = (
        listed[1:].view(-1, size)[: listed[0]].tolist()
        for listed, size in zip(found[0], (GROUP_SIZE, TASK_SIZE, 1), strict=True)
    )
    return [(group[COMMON], group[TOKENS:][: group[COUNT]]) for group in groups], tasks, [token for (token,) in split]


def test_decodes_that_share_whole_blocks_of_pages_become_one_task():
    tables = [[0, 1, 2, 3, 4], [7, 8, 9], [0, 1, 5], [0, 1, 2, 3, 6], [0, 1, 2, 10], [0, 11]]
    chunks = [Chunk(row, 64 * len(pages) - 1, [0], pages, True) for row, pages in enumerate(tables)]
    groups, _, _ = grouped(chunks, KvLayout(64, 1, 8, torch.float16))
    assert groups == [(256, [0, 3]), (0, [1]), (128, [2, 4]), (0, [5])]


def test_decodes_take_several_kv_heads_at_once_unless_threads_would_idle():
    chunks = [Chunk(0, 0, range(32), [0, 1], True), *(Chunk(row, 3, [0], [row + 1], True) for row in range(1, 5))]
    layout = KvLayout(16, 6, 64, torch.float16)
    _, tasks, split = grouped(chunks, layout)
    assert [(first, heads) for group, first, heads in tasks if group == 0] == [(head, 1) for head in range(6)]
    assert [(first, heads) for group, first, heads in tasks if group == 2] == [(0, 4), (4, 2)]
    assert split == list(range(32))
    assert {heads for _, _, heads in grouped(chunks, layout, threads=16)[1]} == {1}


def barriers_of(runner):
    """In its latest forward pass."""
    return sum(each.task_count is None or int(each.task_count[0]) > 0 for each in runner.forward_pass._launches)


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_fusing_stages_changes_no_bit(case, tmp_path, monkeypatch):
    family, config = FAMILY_CASES[case]
    save_tiny(tmp_path, family, **config)
    tokens, ends = random_tokens(70), [1, 2, 4, 69, 70]
    fused = build(tmp_path).runner
    monkeypatch.setattr(Program, "latest_operation", property(lambda _: None, lambda *_: None), raising=False)
    apart = build(tmp_path).runner
    assert torch.equal(logits_at(fused, tokens, ends), logits_at(apart, tokens, ends))
    assert barriers_of(fused) < barriers_of(apart)


def test_a_llama_layer_has_five_barriers_in_a_decode(tmp_path):
    barriers = []
    for layers in (2, 3):
        save_tiny(folder := tmp_path / str(layers), "Llama", num_hidden_layers=layers)
        runner = build(folder).runner
        logits_at(runner, random_tokens(9), [8, 9])
        barriers.append(barriers_of(runner))
    assert barriers[1] - barriers[0] == 5


def test_int8_logits_match_the_reference_on_the_same_rounded_weights(folder):
    tokens, ends = random_tokens(60), [1, 2, 9, 60]
    ours, expected, wide = (
        logits_at(build(folder, backend=backend, quantization=quantization).runner, tokens, ends)
        for backend, quantization in (("cpu", "int8"), ("reference", "int8"), ("cpu", None))
    )
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=0)
    assert 4e-3 < (ours - wide).abs().mean() < 0.1


@pytest.mark.parametrize("inputs", [1, 61, 20_000])
def test_integer_sums_cannot_overflow_and_nan_stays_in_its_row(inputs):
    backend, batch = CpuBackend(2), InputBatch(max_tokens=4, max_rows=1, max_pages=1, page_tokens=16)
    rows = torch.tensor([[3e4], [-1e-9], [0], [torch.nan]]).expand(4, inputs)
    table, ones = (
        backend.pack([(Projection(rows),)], Unquantized(torch.float32)),
        backend.pack([(Projection(torch.ones(3, inputs)),)], Int8()),
    )
    batch.fill(StepPlan([Chunk(0, 0, range(4), [0], False)]))
    (program := backend.capture(batch, lambda: backend.linear(backend.embed(batch, table, 1), ones))).run()
    torch.testing.assert_close(
        program.output.read(), rows[:, :1].expand(4, 3) * inputs, atol=0, rtol=1e-3, equal_nan=True
    )


def test_seeded_tokens_and_logprobs_survive_load_cache_hits_and_preemption(folder):
    sampling = {"max_tokens": 40, "top_p": 0.9, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "top_logprobs": 3}
    sampling |= {"min_tokens": 20, "stop_tokens": frozenset(range(10))}
    requests = [make_request(str(n), random_tokens(30 + n), seed=n // 2, choice=n % 2, **sampling) for n in range(8)]
    quiet = build(folder)
    expected = {}
    for request in requests:
        expected |= run_to_end(quiet.scheduler, quiet.runner, [replace(request, cache_namespace=(request.id,))])
    crowded = build(folder, kv_cache_memory=8 * quiet.runner.model.cache.layout.page_bytes, max_num_batched_tokens=13)
    assert run_to_end(crowded.scheduler, crowded.runner, requests) == expected
    assert crowded.scheduler.stats().preemptions


def test_a_row_that_turns_to_nan_fails_alone(folder):
    runner, tokens = build(folder).runner, random_tokens(20)
    expected = logits_at(runner, tokens, [20])[0]
    poison(runner)
    new_request = NewRequestData(SamplingParams(max_tokens=1), tokens, ())
    for _ in range(2):
        chunks = [Chunk(0, 5, tokens[5:], [2, 3], True, new_request), Chunk(1, 0, tokens, [0, 1], True, new_request)]
        result = run_plan(runner, StepPlan(chunks))
        assert (result.failed_rows, list(result.tokens)) == ({0}, [1])
        assert torch.equal(runner.logits()[1], expected)


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux")
@pytest.mark.parametrize("extra_threads", [0, 1])
def test_kernel_threads_keep_off_their_callers_core_unless_they_outnumber_the_others(extra_threads, monkeypatch):
    cores, earlier = os.sched_getaffinity(0), set(threading.enumerate())
    pool = thread_pool.ThreadPool(len(cores) + extra_threads)
    helpers = [each for each in set(threading.enumerate()) - earlier if each.name == "fairlane-kernels"]
    for core in sorted(cores)[:2]:
        monkeypatch.setattr(thread_pool, "_current_core", lambda core=core: core)
        pool.run(thread_pool.Work(np.zeros((0, thread_pool.STAGE_SIZE), np.int64), [0] * pool.size), (0,) * 5)
        expected = cores if extra_threads else cores - {core}
        assert [os.sched_getaffinity(each.native_id) for each in helpers] == [expected] * (pool.size - 1)
    assert os.sched_getaffinity(0) == cores
