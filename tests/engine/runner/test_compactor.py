"""KV compression in real engines, against plain torch versions of its methods."""

from collections import defaultdict
from contextlib import ExitStack, closing

import pytest
import torch

from fairlane.config import load_settings
from fairlane.engine.kv_cache.compressing_manager import Compaction, CompressingManager
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.models.checkpoint import SafetensorsCheckpoint
from fairlane.engine.models.loader import read_config
from fairlane.engine.runner import compactor
from fairlane.engine.runner.compactor import TorchCompactor
from fairlane.engine.runner.query_recorder import QueryRecorder
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.startup.cache_size import CacheSize
from fairlane.engine.startup.compression import attention_scales, compressed_spec
from fairlane.engine.startup.gpu import load_gpu_runner
from fairlane.engine.startup.runners import ModelSource
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import Chunk, QuerySlots
from fairlane.errors import StartupError
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES, FULL
from tests.support.gpu import gpu_settings, new_device
from tests.support.plain_compression import h2o_choice, plain_logprobs, snapkv_choice
from tests.support.tiny_models import MULTIPLIERS, build, random_tokens, save_tiny

KEPT = 67
METHODS = pytest.mark.parametrize("method", ["snapkv", "h2o"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_tiny(folder, "Llama")


@pytest.fixture
def engine():
    with ExitStack() as engines:

        def start(folder, method, **settings):
            compression = {"kv_compression": method, "kv_compression_tokens": KEPT}
            return engines.enter_context(closing(build(folder, **compression | settings)))

        yield start


def request(name, prompt, max_tokens=40, **fields):
    return make_request(name, prompt, max_tokens=max_tokens, top_logprobs=0, **fields)


def serve(step_loop, *requests, preempt_at=()):
    """Each one's tokens, and its last delta."""
    tokens, last = defaultdict(list), {}
    assert not step_loop.add(*requests)
    while step_loop.has_work:
        for delta in step_loop.step():
            tokens[delta.request_id] += delta.tokens
            last[delta.request_id] = delta
        step_loop.audit()
        sequences = step_loop.scheduler._sequences
        if step_loop.stats().steps in preempt_at and sequences.running:
            sequences.preempt(next(iter(sequences.running.values())))
    assert {delta.finish.reason for delta in last.values()} == {"length"}
    return tokens, last


def errors(model, method, prompt, tokens, kept_tokens=KEPT):
    expected = plain_logprobs(model, method, kept_tokens, prompt, [token.id for token in tokens])
    return (torch.tensor([token.logprob for token in tokens]) - expected).abs()


@METHODS
@pytest.mark.parametrize(
    "settings",
    [{"backend": "reference", "block_size": 3}, {"max_num_batched_tokens": 23}, {"speculative": "draft"}],
    ids=["reference", "chunked", "drafts"],
)
def test_logprobs_are_those_of_the_plain_method(tiny, engine, monkeypatch, method, settings):
    monkeypatch.setitem(compactor._TILE_NUMBERS, "cpu", 5000)  # so that a head's queries take several tiles
    folder, model = tiny
    if "speculative" in settings:
        settings = settings | {"draft_model": str(folder)}
    prompts = {"long": random_tokens(170), "just over": random_tokens(KEPT + 1, 1), "outgrows": [5, 6, 7] * 20}
    tokens, last = serve(
        engine(folder, method, **settings).step_loop, *(request(*each, 75) for each in prompts.items())
    )
    for name, prompt in prompts.items():
        assert errors(model, method, prompt, tokens[name]).max() < 1e-4
        assert last[name].kv_compression == (None if (name, method) == ("outgrows", "snapkv") else method)
        assert last[name].finish.usage.prompt_tokens == len(prompt)
    assert errors(model, "off", prompts["long"], tokens["long"]).max() > 0.1


@METHODS
@pytest.mark.parametrize(("family", "config"), [("Qwen3", {"head_dim": 24}), ("Granite", MULTIPLIERS)])
def test_queries_are_scored_after_their_norm_and_with_the_models_scale(tmp_path, engine, method, family, config):
    model, prompt = save_tiny(tmp_path, family, **config), random_tokens(120)
    tokens, _ = serve(engine(tmp_path, method).step_loop, request("r", prompt, 8))
    assert errors(model, method, prompt, tokens["r"]).max() < 1e-4


@METHODS
@pytest.mark.parametrize("kv_cache_dtype", ["int16", "fp8"])
def test_choices_that_share_pages_and_are_preempted_get_what_they_get_alone(tiny, engine, method, kv_cache_dtype):
    (folder, model), prompt = tiny, random_tokens(120)
    choices = [request(str(choice), prompt, 70, choice=choice) for choice in range(3)]
    roomy = engine(folder, method, kv_cache_dtype=kv_cache_dtype)
    tight = engine(folder, method, kv_cache_dtype=kv_cache_dtype, max_num_batched_tokens=50)
    together, _ = serve(tight.step_loop, *choices, preempt_at=(4, 20, 55, 70))
    assert together == {each.id: serve(roomy.step_loop, each)[0][each.id] for each in choices}
    own, full = (errors(model, each, prompt, together["0"]).mean() for each in (method, "off"))
    assert own < full / (100 if kv_cache_dtype == "int16" else 2)


@METHODS
def test_a_compressed_sequence_leaves_its_prompt_exact_in_the_prefix_cache(tiny, engine, method):
    (folder, model), prompt = tiny, random_tokens(161)
    step_loop = engine(folder, method).step_loop
    first, _ = serve(step_loop, request("first", prompt))
    longer = prompt + [token.id for token in first["first"]]
    tokens, last = serve(step_loop, request("next", longer, 1))
    assert (last["next"].finish.usage.cached_tokens, last["next"].kv_compression) == (160, None)
    assert errors(model, "off", longer, tokens["next"]).max() < 1e-4


@METHODS
@pytest.mark.parametrize("kv_cache_dtype", ["float32", "float16", "bfloat16", "int16", "fp8"])
def test_an_eviction_keeps_the_plain_methods_tokens_bit_for_bit(tiny, engine, method, kv_cache_dtype):
    parts = engine(tiny[0], method, backend="reference", kv_cache_dtype=kv_cache_dtype)
    cache, worker = parts.runner.model.cache, parts.scheduler.kv_cache._compactor
    (layout, pool), tokens = cache.all_heads(), 101
    pages, targets = [9, 3, 8, 1, 7, 2, 5], [4, 3, 6, 1, 0]
    slots = torch.arange(tokens)
    source = torch.tensor(pages)[slots // 16], slots % 16
    torch.manual_seed(0)
    layout.write(pool, *source, *torch.randn(2, tokens, 4, 10))
    keys, values = layout.read(pool, *source)
    count, query_pages = 32 if method == "snapkv" else tokens, range(20, 60)
    queries = cache.queries[:, :tokens].normal_().unflatten(2, (2, 3, 10)).movedim(1, 3).flatten(0, 1)
    QueryRecorder(cache).store(
        [Chunk(0, 0, [0] * tokens, pages, False, queries=QuerySlots(tokens - count, 0, query_pages))]
    )
    score_pages = range(60, 60 + worker.spec.score_pages(tokens))
    for heads in (range(1), range(1, 4)):
        worker.run(Compaction(pages, tokens, count, tokens, query_pages, score_pages, targets), heads)

    logits = torch.einsum("hgqd,khd->hgqk", queries, keys) / 10**0.5
    probabilities = logits.masked_fill(slots > slots[:, None], -torch.inf).softmax(-1)[:, :, -count:]
    kept = snapkv_choice(probabilities, KEPT) if method == "snapkv" else h2o_choice(probabilities.sum((1, 2)), KEPT)
    left = torch.cat(layout.read(pool, torch.tensor(targets)[slots[:KEPT] // 16], slots[:KEPT] % 16), 2)
    for head, expected in enumerate(torch.cat([keys, values], 2).unbind(1)):
        assert sorted(left[:, head].tolist()) == sorted(expected[kept[head]].tolist())


@METHODS
@pytest.mark.long
def test_the_gpu_runner_compresses_with_graphs_and_overlap_scheduling(tmp_path, method):
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 24}
    model, config = save_tiny(tmp_path, "Llama", **small), read_config(tmp_path)
    settings = gpu_settings(tmp_path, kv_compression=method, kv_compression_tokens=64, max_num_seqs=2)
    source = ModelSource(config, SafetensorsCheckpoint(tmp_path, None), saves_queries=True)
    runner = load_gpu_runner(settings, source, new_device(), CacheSize(40))
    runner.capture()
    spec, scales = compressed_spec(settings, config), attention_scales(runner.model)
    with closing(TorchCompactor(spec, runner.model.cache, scales, runner.synchronize, 1)) as worker:
        kv_cache = CompressingManager(PagePool(40, 16), None, worker)
        step_loop = StepLoop(Scheduler(kv_cache, rows=2, budget_tokens=64, context_tokens=256), runner)
        prompts = {"short": [1, 2, 3], "long": random_tokens(100)}
        lengths = {"short": 6, "long": 36 if method == "h2o" else 4}
        tokens, last = serve(step_loop, *(request(name, prompts[name], lengths[name]) for name in prompts))
    assert step_loop.overlaps
    assert last["long"].kv_compression == method
    for name, prompt in prompts.items():
        assert errors(model, method, prompt, tokens[name], 64).max() < 1e-3


@pytest.mark.parametrize(
    ("case", "config", "cause"),
    [
        ("gemma3", {}, "sliding windows"),
        ("deepseek_v3", {}, "latent attention"),
        ("qwen3_5", {}, "linear attention layers"),
        ("gpt_oss", {"layer_types": [FULL] * 2}, "attention sinks"),
        ("gemma4-shared-kv", {"layer_types": [FULL] * 4}, "layers that share keys and values"),
        ("gemma4", {"sliding_window": 256}, "layers whose heads differ"),
    ],
)
def test_a_model_that_cannot_be_compressed_is_refused_by_name(tmp_path, engine, case, config, cause):
    save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1] | config)
    with pytest.raises(StartupError, match=f"--kv-compression.* does not work with {cause}"):
        engine(tmp_path, "snapkv", backend="reference")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "tensor or pipeline parallelism"),
        ({"pipeline_parallel_size": 2}, "tensor or pipeline parallelism"),
        ({"max_model_len": KEPT}, "would never compress"),
        ({"kv_cache_memory": 40_000}, "would never compress"),
        ({"block_size": 1, "kv_cache_dtype": "fp8"}, "--block-size of at least 2"),
    ],
)
def test_settings_that_compression_cannot_serve_are_refused(tiny, engine, settings, message):
    with pytest.raises(StartupError, match=message):
        engine(tiny[0], "h2o", backend="reference", **settings)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kv_compression_tokens": "512"}, "needs --kv-compression snapkv or h2o"),
        ({"kv_compression": "h2o", "kv_compression_tokens": "63"}, "is not valid"),
        ({"extra_models": [{"model": "m", "kv_compression_tokens": 512}]}, "needs kv_compression"),
    ],
)
def test_a_budget_that_means_nothing_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        load_settings(flags, {}, None)
