"""One model on several local ranks, over gloo."""

import json
from contextlib import closing

import psutil
import pytest

from fairlane.config import Settings
from fairlane.engine.models.config import require_even_split
from fairlane.engine.models.loader import read_config
from fairlane.engine_api import EngineRequest, SamplingParams
from fairlane.errors import StartupError
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.matchers import constrained
from tests.support.tiny_models import MULTIPLIERS, QWEN_EXPERTS, build, logits_at, random_tokens, save_tiny, score

TOLERANCE = 1e-4  # in a logit, with float32 KV: the all-reduce sums in another order

LLAMA = {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 4}
CASES = {
    "tensor": ("Llama", LLAMA, 2, 1, "cpu"),
    "pipeline": ("Granite", MULTIPLIERS | {"num_hidden_layers": 3}, 1, 3, "cpu"),
    "tensor and pipeline": ("Llama", LLAMA | {"tie_word_embeddings": True}, 2, 2, "cpu"),
    "experts one by one": ("Qwen3Moe", QWEN_EXPERTS | {"num_key_value_heads": 3}, 3, 1, "cpu"),
    "stacked experts and pipeline": ("GraniteMoe", MULTIPLIERS | {"num_local_experts": 4}, 2, 2, "reference"),
}


def overload():
    """More than the pool holds, with one prefix, and a grammar on every third."""
    fields = {"max_tokens": 24, "top_logprobs": 3, "temperature": 0}
    prompts = [random_tokens(32) + random_tokens(8, seed) for seed in range(1, 7)]
    legal = [[3, 4, 5], [9], list(range(100))]
    return [
        make_request(str(n), prompt, **fields)
        if n % 3
        else constrained(str(n), legal, prompt, vocab_size=211, **fields)
        for n, prompt in enumerate(prompts)
    ]


def run(parts, requests):
    tokens, deltas = {request.id: [] for request in requests}, []
    for request in requests:
        parts.scheduler.add(request)
    while parts.step_loop.has_work:
        deltas += parts.step_loop.step()
    for delta in deltas:
        tokens[delta.request_id] += delta.tokens
    return [token for own in tokens.values() for token in own], [delta.finish for delta in deltas if delta.finish]


@pytest.mark.parametrize(("family", "config", "tensor", "stages", "backend"), CASES.values(), ids=CASES)
def test_shards_give_one_ranks_logits_with_prefix_cache_grammar_and_preemption(
    tmp_path, family, config, tensor, stages, backend
):
    save_tiny(tmp_path, family, **config)
    settings = {
        "backend": backend,
        "threads": 1,
        "max_num_batched_tokens": 24,
        "max_num_seqs": 6,
        "speculative": "ngram",
    }
    whole, prompt = build(tmp_path, **settings), random_tokens(90, 7)
    pool_bytes = int(whole.capacity.kv_bytes_per_token * 128 / tensor / stages)
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages, "kv_cache_memory": pool_bytes}
    others = psutil.Process().children()
    with closing(build(tmp_path, **settings, **sizes)) as parts:
        ranks = [psutil.Process(), *(child for child in psutil.Process().children() if child not in others)]
        listening = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
        assert (len(ranks), set(listening), parts.capacity.kv_tokens) == (tensor * stages, {"127.0.0.1"}, 128)
        ours, expected = (logits_at(each.runner, prompt, [20, 21, 44, 60, 61], range(8)) for each in (parts, whole))
        assert (ours - expected).abs().max() < TOLERANCE
        (tokens, finishes), (expected, _) = run(parts, overload()), run(whole, overload())
        assert [token.id for token in tokens] == [token.id for token in expected]
        assert max(abs(a.logprob - b.logprob) for a, b in zip(tokens, expected, strict=True)) < TOLERANCE
        scores, expected_scores = (score(each.scheduler, each.runner, prompt, 3) for each in (parts, whole))
        assert scores.tokens == expected_scores.tokens
        assert list(scores.logprobs) == pytest.approx(list(expected_scores.logprobs), abs=TOLERANCE)
        assert parts.scheduler.stats().preemptions > 0
        assert sum(finish.usage.cached_tokens for finish in finishes) > 0
        assert parts.capacity.weight_bytes < 0.8 * whole.capacity.weight_bytes
        if backend == "cpu":  # and a row's numbers still do not depend on its batch
            assert run(parts, overload()[1:2])[0] == tokens[24:48]
    assert not any(rank.is_running() for rank in ranks[1:])


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "config", "tensor"),
    [
        ("Llama", LLAMA | {"num_attention_heads": 12, "head_dim": 10, "intermediate_size": 72}, 4),
        *(
            (FAMILY_CASES[case][0], FAMILY_CASES[case][1] | {"num_key_value_heads": 1}, 2)
            for case in ("olmo2", "qwen3_5")
        ),
        ("Gemma4", FAMILY_CASES["gemma4"][1] | {"num_global_key_value_heads": 1}, 2),
    ],
    ids=["llama", "olmo2", "qwen3_5", "gemma4"],
)
def test_more_shards_than_kv_heads_give_one_ranks_logits(tmp_path, family, config, tensor):
    save_tiny(tmp_path, family, **config)
    prompt, ends = random_tokens(40), [1, 20, 21, 40]
    expected = logits_at(build(tmp_path).runner, prompt, ends)
    with closing(build(tmp_path, tensor_parallel_size=tensor, threads=1)) as parts:
        assert (logits_at(parts.runner, prompt, ends) - expected).abs().max() < TOLERANCE


@pytest.mark.long
def test_the_gpus_kernels_shard_too_under_the_interpreter(tmp_path):
    save_tiny(tmp_path, "Mixtral", num_local_experts=4)
    sizes, request = (
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        make_request("a", random_tokens(9), temperature=0, top_logprobs=0),
    )
    with closing(build(tmp_path, backend="triton", max_num_seqs=2, max_num_batched_tokens=6, **sizes)) as parts:
        engines = parts, build(tmp_path, backend="reference")
        (tokens, _), (expected, _) = (run(each, [request]) for each in engines)
        scores, expected_scores = (score(each.scheduler, each.runner, request.prompt, 1) for each in engines)
    assert list(scores.logprobs) == pytest.approx(list(expected_scores.logprobs), abs=TOLERANCE)
    assert [token.id for token in tokens] == [token.id for token in expected] != []
    assert [token.logprob for token in tokens] == pytest.approx([token.logprob for token in expected], abs=TOLERANCE)


@pytest.mark.long
def test_smollm_gives_the_same_greedy_text_on_three_tensor_shards_and_on_two_stages(smollm_folder, smollm_encoder):
    prompts = [smollm_encoder.tokenizer.encode(text).ids for text in ("The capital of France is", "def fibonacci(n):")]
    texts = []
    for sizes in ({}, {"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}):
        with closing(build(smollm_folder, threads=1, kv_cache_memory=32 << 20, **sizes)) as parts:
            requests = [
                EngineRequest(str(n), "a", prompt, SamplingParams(32, 0), (), 32) for n, prompt in enumerate(prompts)
            ]
            texts.append(smollm_encoder.tokenizer.decode([token.id for token in run(parts, requests)[0]]))
    assert texts[1:] == texts[:1] * 2
    assert "Paris" in texts[0]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (
            {"tensor_parallel_size": 2},
            "9 attention heads and intermediate size of 1536, .* 3 KV heads; these do: 1, 3$",
        ),
        ({"pipeline_parallel_size": 31}, "31 exceeds this model's 30 layers$"),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(smollm_folder, sizes, message):
    with pytest.raises(StartupError, match=message):
        require_even_split(Settings(**sizes), read_config(smollm_folder))


def test_a_rank_that_cannot_load_its_shard_stops_the_start_and_says_why(tmp_path, capfd):
    save_tiny(tmp_path, "Llama")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    with pytest.raises(StartupError, match="rank 1 failed"):
        build(tmp_path, pipeline_parallel_size=2)
    assert "has no tensor model.layers.2" in capfd.readouterr().err
