"""The GPU runner, with padding, CUDA graphs and overlap scheduling, against the reference backend."""

import random
from collections import defaultdict

import pytest
import torch
from msgspec.structs import replace

from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.kv_cache.offload.copier import PoolCopier
from fairlane.engine.runner import staging
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.spec_decode.draft_lengths import FixedLengths
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StepPlan, run_plan
from fairlane.engine_api import SamplingParams
from tests.support.fake_runner import fake_kv_cache, make_request
from tests.support.families import FAMILY_CASES
from tests.support.gpu import DTYPES, TOLERANCES, assert_close, gpu_runner, needs_fake_device, new_device
from tests.support.matchers import constrained, mask_of
from tests.support.tiny_models import (
    EXPERTS,
    QWEN_EXPERTS,
    assert_scores,
    build,
    logits_at,
    random_tokens,
    save_tiny,
    score_all,
)
from tests.support.trees import FitfulTrees, replaying

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 24}
PAGES, PAGE_TOKENS, ROWS, BUDGET = 13, 4, 3, 16
LIMITS = {"block_size": PAGE_TOKENS, "max_num_seqs": ROWS, "max_num_batched_tokens": BUDGET}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama", **SMALL)
    return path


@pytest.mark.parametrize(
    ("family", "config", "settings", "tolerance"),
    [
        *(("Qwen2", {}, {"dtype": str(d)[6:], "kv_cache_dtype": str(d)[6:]}, 5 * TOLERANCES[d]) for d in DTYPES),
        ("Mistral", {"sliding_window": 7, "head_dim": 64}, {"kv_cache_dtype": "fp8"}, 0.03),
        ("Mixtral", EXPERTS, {}, 1e-4),
        ("Qwen3Moe", QWEN_EXPERTS, {"quantization": "fp8"}, 0.1),
    ],
)
def test_whole_models_give_the_references_logits(tmp_path, family, config, settings, tolerance):
    save_tiny(tmp_path, family, **config)
    runners = gpu_runner(tmp_path, **settings), build(tmp_path, backend="reference", **settings).runner
    assert_close(*(logits_at(runner, random_tokens(34), [15, 16, 17, 34], [7, 2, 9]) for runner in runners), tolerance)


@needs_fake_device
@pytest.mark.long
@pytest.mark.parametrize("case", ["gemma4-shared-kv", "deepseek_v3", "qwen3_5_moe"])
def test_the_other_kinds_of_layer_can_be_recorded_and_replayed(tmp_path, case):
    save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1])
    runners = gpu_runner(tmp_path), build(tmp_path, backend="reference").runner
    pages = range(len(runners[0].model.config.cache_groups))
    assert_close(*(logits_at(runner, random_tokens(4), [3, 4], pages) for runner in runners), 1e-4)


def requests():
    rng, stem = random.Random(1), random_tokens(9)
    choices = [rng.sample(range(200), size) for size in (5, 1, 1, 150, 1, 2)]
    penalties = {"frequency_penalty": 1.5, "repetition_penalty": 1.3}
    return [
        make_request("greedy", [*stem, 1], max_tokens=14, temperature=0, top_logprobs=2),
        constrained("grammar", choices, [*stem, 2, 3], vocab_size=211, max_tokens=17, seed=1, **penalties),
        make_request("aborted", random_tokens(5, 1), max_tokens=40, seed=2),
        make_request("stops", random_tokens(19, 2), max_tokens=30, min_tokens=4, stop_tokens=frozenset(range(100))),
        make_request("parked", [4], tenant="b", credit=3, max_tokens=12, top_k=20, top_p=0.9, seed=3, **penalties),
        constrained("masked", choices, [5], vocab_size=211, tenant="b", max_tokens=6, top_logprobs=1),
    ]


def serve(runner, drafter=None, lengths=None):
    scheduler = Scheduler(fake_kv_cache(PAGES, PAGE_TOKENS), rows=ROWS, budget_tokens=BUDGET, context_tokens=256)
    speculator = drafter and Speculator(
        scheduler, drafter, lengths or FixedLengths(), max_outputs=runner.max_outputs, takes_trees=runner.takes_trees
    )
    step_loop, tokens, reasons = StepLoop(scheduler, runner, speculator), defaultdict(list), {}
    for request in requests():
        assert not scheduler.add(request)
    while step_loop.has_work:
        deltas = step_loop.step()
        if len(tokens["aborted"]) >= 4:
            deltas += scheduler.abort("aborted")
        if scheduler.stats().parked:
            scheduler.grant("parked", 5)
        for delta in deltas:
            tokens[delta.request_id] += delta.tokens
            reasons |= {delta.request_id: delta.finish.reason} if delta.finish else {}
        scheduler.audit()
    return tokens, reasons, scheduler.stats(), step_loop


@pytest.mark.parametrize("pruning", [True, pytest.param(False, marks=pytest.mark.long)])
def test_graphs_and_overlap_give_the_reference_tokens_with_grammars_preemption_and_an_abort(
    folder, monkeypatch, pruning
):
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1000 if pruning else 40)  # so that each is reused, many times
    monkeypatch.setattr(TritonBackend, "head_costs", HeadCosts())  # so small a vocabulary is not worth pruning
    runner = gpu_runner(folder, pages=PAGES, graphs=True, candidate_pruning=pruning, **LIMITS)
    tokens, reasons, load, step_loop = serve(runner)
    expected, expected_reasons, _, _ = serve(build(folder, backend="reference", **LIMITS).runner)
    assert step_loop.overlaps
    assert (reasons, reasons["stops"], reasons["aborted"]) == (expected_reasons, "stop", "abort")
    assert load.preemptions > 0
    assert load.grammar_stats.jump_tokens > 0
    assert (load.grammar_stats.pruned_rows > 0) == pruning
    for name in reasons:
        count = 4 if name == "aborted" else None
        assert [t.id for t in tokens[name][:count]] == [t.id for t in expected[name][:count]]
        logprobs = [[t.logprob for t in run[name][:count]] for run in (tokens, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


@pytest.mark.long
def test_drafts_change_no_token(folder):
    expected, *_ = serve(build(folder, backend="reference", **LIMITS).runner)
    runner = gpu_runner(folder, pages=PAGES, graphs=True, **LIMITS | {"max_num_seqs": 8})

    class Drafter:
        step_s = 0

        def propose(self, wanted):
            known = {s: [token.id for token in expected[s.request.id][s.output_tokens :]] for s in wanted}
            return {s: Draft([*known[s][:2], 0, 0][:count]) for s, count in wanted.items()}

    tokens, _, _, step_loop = serve(runner, Drafter())
    assert step_loop.speculator.stats.accepted_lengths[2]
    for name in expected.keys() - {"aborted"}:
        assert [token.id for token in tokens[name]] == [token.id for token in expected[name]]


@pytest.mark.long
def test_trees_between_overlapped_steps_change_no_token_or_logprob(folder):
    expected, *_ = serve(build(folder, backend="reference", **LIMITS).runner)
    runner = gpu_runner(folder, pages=PAGES, graphs=True, **LIMITS | {"max_num_seqs": 12})
    runner.capture_trees()
    tokens, _, _, step_loop = serve(runner, replaying(expected, 211), FitfulTrees())
    assert sum(step_loop.speculator.stats.accepted_lengths[2:])
    assert step_loop.retried_steps == 0
    for name in expected.keys() - {"aborted"}:
        assert [token.id for token in tokens[name]] == [token.id for token in expected[name]]
        assert [t.logprob for t in tokens[name]] == pytest.approx([t.logprob for t in expected[name]], abs=1e-4)


@needs_fake_device
@pytest.mark.parametrize("kv_dtype", ["float16", "fp8"])
def test_a_trees_step_is_replayed_and_its_accepted_kv_is_moved_with_no_wait(folder, kv_dtype):
    limits = LIMITS | {"max_num_seqs": 5, "kv_cache_dtype": kv_dtype}
    runner, prompt = gpu_runner(folder, device := new_device(), **limits), random_tokens(3)
    runner.capture_trees()
    logits_at(runner, prompt[:2], [2], [3, 1])
    tree = Chunk(0, 2, [prompt[2], 5, 6, 7, 8], [3, 1], True, drafts=4, parents=[-1, -1, 1, 2])
    replays, waits = device.replays, device.waits
    runner.forward(StepPlan([tree]))
    runner.sample(StepPlan([tree.after([6, 7, 8])], verifies_drafts=True), {})
    assert (device.replays, device.waits) == (replays + 1, waits)
    run_plan(runner, StepPlan([Chunk(0, 6, [9], [3, 1], True)]))
    moved = runner.logits()
    assert_close(moved, logits_at(runner, [*prompt, 6, 7, 8, 9], [7], [4, 5]), 1e-3)


@pytest.mark.long
def test_prompt_logprobs_are_transformers_in_slices_with_graphs_and_overlap(tmp_path):
    model = save_tiny(tmp_path, "Llama", **SMALL)
    runner = gpu_runner(tmp_path, graphs=True, max_num_seqs=2, max_num_batched_tokens=38)
    scheduler = Scheduler(fake_kv_cache(16, 16), rows=2, budget_tokens=38, context_tokens=256)
    prompts = [random_tokens(3), random_tokens(37, 1)]  # two slices in the first step, and a graph in the second
    for scores, prompt in zip(score_all(scheduler, runner, prompts, 2), prompts, strict=True):
        assert_scores(scores, model, prompt, 2, 1e-4)


def test_pages_are_copied_out_after_the_running_step_and_restored_to_other_pages(folder):
    runner, tokens = gpu_runner(folder, **LIMITS), random_tokens(9)
    copier = PoolCopier(runner.model.cache.pools, runner.synchronize)
    copier._arrays = []  # as on a GPU
    runner.forward(StepPlan([Chunk(0, 0, tokens[:8], [3, 1], False, NewRequestData(SamplingParams(1), tokens, ()))]))
    copier.load([6, 8], copier.export([3, 1]))
    run_plan(
        runner, StepPlan([Chunk(0, 8, tokens[8:], [6, 8, 0], True, NewRequestData(SamplingParams(1), tokens, ()))])
    )
    assert_close(runner.logits(), logits_at(build(folder, backend="reference").runner, tokens, [9]), 1e-4)


def chunk(row, start, length, pages, **sampling):
    return Chunk(
        row, start, random_tokens(length, row), pages, True, NewRequestData(SamplingParams(1, **sampling), [1], ())
    )


@needs_fake_device
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([chunk(r, 0, 1, [r]) for r in range(3)], [chunk(r, 9, 1, [8, 9, r], top_k=3) for r in (7, 1, 4, 2)]),
        ([chunk(0, 0, 17, range(5))], [chunk(5, 2, 30, range(8), temperature=0, top_logprobs=3)]),
    ],
    ids=["decodes", "prefills"],
)
def test_two_batches_in_one_bucket_issue_identical_operations_on_identical_buffers(folder, first, second):
    runner, issued = gpu_runner(folder, device := new_device(), block_size=4, max_num_seqs=8), []
    for chunks, masks in ((first, {}), (second, {1: mask_of([3, 4], 211)}), ([chunk(0, 0, 1, [0])], {})):
        device.eager_runs.clear()
        runner.forward(StepPlan(chunks))
        runner.sample(StepPlan(chunks), masks)
        issued.append([launch for run in device.eager_runs for launch in run.describe()])
    assert {"_attend", "_rope_and_cache", "_sample", "mm"} <= {name for name, *_ in issued[0]}
    assert issued[0] == issued[1] != issued[2]


@needs_fake_device
def test_a_step_is_two_replays_and_the_host_waits_only_to_collect(folder):
    runner = gpu_runner(folder, device := new_device(), graphs=True, **LIMITS)
    device.eager_runs.clear()
    waits, plan = device.waits, StepPlan([chunk(1, 0, 1, [0]), chunk(0, 0, 1, [1])])
    runner.forward(plan)
    runner.sample(plan, {})
    assert (device.replays, device.eager_runs, device.waits) == (2, [], waits)
    assert (list(runner.collect().tokens), len(device.stream)) == ([1, 0], 0)


@pytest.mark.long
def test_a_graph_for_shared_prefixes_gives_the_references_logits(tmp_path):
    save_tiny(tmp_path, "Llama", **SMALL, max_position_embeddings=512, num_hidden_layers=1)
    limits = {"block_size": 64, "max_num_seqs": 9, "max_num_batched_tokens": 9}
    runners = gpu_runner(tmp_path, graphs=True, **limits), build(tmp_path, backend="reference", **limits).runner
    for runner in runners:
        torch.manual_seed(0)
        for pool in runner.model.cache.pools:
            pool[:16] = torch.randn(16, *pool.shape[1:])
        run_plan(runner, StepPlan([chunk(row, 256 + row, 1, [0, 1, 2, 3 + row // 8, 5 + row]) for row in range(9)]))
    assert runners[0]._batch.prefix_lens.tolist() == [256] * 8 + [0]
    assert_close(*(runner.logits() for runner in runners), 1e-4)


def test_a_row_that_turns_to_nan_fails_alone(folder):
    runner = gpu_runner(folder, **LIMITS)
    for pool in runner.model.cache.pools:
        pool.fill_(torch.nan)
    scored = replace(chunk(2, 2, 1, [5]), samples=False, scoring=Scoring(0, [9], 1))
    result = run_plan(runner, StepPlan([chunk(0, 2, 1, [3]), chunk(1, 0, 1, [4]), scored]))
    assert (result.failed_rows, list(result.tokens)) == ({0, 2}, [1])
