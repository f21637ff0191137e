"""A tree's node gives what decoding its path would, and the accepted path's KV ends up in the sequence's own slots."""

import random
from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends.cpu.attention_tiles import BLOCK_KEYS
from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import PLACEHOLDER, Chunk, NewRequestData, StepPlan, run_plan
from fairlane.engine_api import MAX_DRAFT_TOKENS, SamplingParams
from tests.support.bench import OverlapTreeBench, TreeBench, alone
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.speculation import VOCAB, mixed_requests, serve
from tests.support.tiny_models import build, random_tokens, save_tiny
from tests.support.trees import WholeTrees, paths_of, random_parents, replaying

TREE = Draft([5, 6, 7, 8, 6], [-1, 0, -1, 0, 2])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama", vocab_size=VOCAB)
    return path


def test_a_draft_that_is_cut_to_a_chain_has_no_parents():
    assert TREE.cut(9) == TREE
    assert TREE.cut(3) == Draft([5, 6, 7], [-1, 0, -1])
    assert TREE.cut(2) == TREE.cut(9, to_chain=True) == Draft([5, 6])


@pytest.mark.parametrize(
    ("draft", "generated", "path"),
    [(TREE, [7, 6, 1], [2, 4]), (TREE, [5, 8], [0, 3]), (TREE, [6, 5], []), (Draft([1, 2, 3]), [1, 3], [0])],
)
def test_a_path_goes_from_parent_to_child(draft, generated, path):
    assert draft.path(generated) == path


def check_trees(runner, prompt_lengths, tolerance=0.0):
    """Every node's logits, and then those of a step that reads one path's moved KV."""

    def decode(tokens, start):
        plans = (StepPlan([Chunk(0, at, [token], other_pages, True)]) for at, token in enumerate(tokens, start))
        return [run_plan(runner, plan) and runner.logits()[0] for plan in plans]

    vocab_size, rng = runner.model.config.vocab_size, random.Random(0)
    count = len(runner.model.config.cache_groups) * -(-160 // runner._batch.page_tokens)
    pages, other_pages = rng.sample(range(count), count), range(count, 2 * count)
    widest = [-1] * (MAX_DRAFT_TOKENS - 2) + [0, MAX_DRAFT_TOKENS - 3]
    for length in prompt_lengths:
        parents = random_parents(rng, MAX_DRAFT_TOKENS) if length % 3 else widest
        prompt = random_tokens(length, length, vocab_size)
        drafts = rng.sample(range(vocab_size), MAX_DRAFT_TOKENS)
        paths = [[], *([drafts[node] for node in path] for path in paths_of(parents))]
        new_request = NewRequestData(SamplingParams(1), prompt, ())
        for row, own in enumerate([other_pages, pages]):
            run_plan(runner, StepPlan([Chunk(row, 0, prompt, own, False, new_request)]))
        expected = [torch.stack(decode([prompt[-1], *path, 1], length - 1)[-2:]) for path in paths]
        chunk = Chunk(1, length - 1, [prompt[-1], *drafts], pages, True, drafts=len(drafts), parents=parents)
        run_plan(runner, StepPlan([Chunk(0, 0, [3, 4], other_pages, False, new_request), chunk]))
        torch.testing.assert_close(runner.logits(), torch.stack(expected)[:, 0], atol=tolerance, rtol=0)

        runner.sample(StepPlan([chunk.after(paths[-1])], verifies_drafts=True), {})
        run_plan(runner, StepPlan([Chunk(1, length + len(paths[-1]), [1], pages, True)]))
        torch.testing.assert_close(runner.logits()[0], expected[-1][1], atol=tolerance, rtol=0)


@pytest.mark.parametrize("block_size", [2, 16])
@pytest.mark.parametrize("kv_dtype", ["int16", "float32", "float16", "bfloat16", "fp8"])
def test_a_nodes_logits_are_those_of_decoding_its_path_to_the_bit(tmp_path, kv_dtype, block_size):
    save_tiny(tmp_path, "Llama")
    runner = build(tmp_path, kv_cache_dtype=kv_dtype, block_size=block_size, threads=1).runner
    check_trees(runner, [1, 14, *range(BLOCK_KEYS - 17, BLOCK_KEYS - 3, 4), *range(BLOCK_KEYS - 3, BLOCK_KEYS + 2)])


@pytest.mark.parametrize(
    ("backend", "kv_dtype"),
    [("cpu", "auto"), ("cpu", "fp8"), ("reference", "float32")],
    ids=["cpu", "fp8", "reference"],
)
@pytest.mark.parametrize("case", ["gemma4-shared-kv", "gpt_oss", "deepseek_v3"])
def test_they_are_with_windows_sinks_and_latents_too(tmp_path, case, backend, kv_dtype):
    family, config = FAMILY_CASES[case]
    save_tiny(tmp_path, family, **config | ({"sliding_window": 3} if case == "gpt_oss" else {}))
    runner = build(tmp_path, backend=backend, kv_cache_dtype=kv_dtype, block_size=4, threads=1).runner
    if backend == "cpu":
        check_trees(runner, [2, BLOCK_KEYS - 2, BLOCK_KEYS - 1, BLOCK_KEYS + 2])
    else:
        check_trees(runner, [20], 1e-4)


def with_trees(parts, drafter):
    runner = parts.runner
    speculator = Speculator(
        parts.scheduler, drafter, WholeTrees(), max_outputs=runner.max_outputs, takes_trees=runner.takes_trees
    )
    return replace(parts, step_loop=StepLoop(parts.scheduler, runner, speculator))


@pytest.mark.parametrize(
    ("kv_dtype", "pool_bytes", "prunes"), [("int16", 4 << 20, False), ("int16", 60_000, True), ("fp8", 40_000, False)]
)
def test_tokens_logprobs_and_usage_are_those_without_speculation(folder, kv_dtype, pool_bytes, prunes, monkeypatch):
    """The second time, prompts reach into the first replies, whose pages are in the prefix cache."""

    def follow_ups():
        asked = [request for request in mixed_requests() if not request.matcher]
        prompts = {each.id: [*each.prompt, *(token.id for token in expected[0][each.id])] for each in asked}
        return [make_request(name, prompt, max_tokens=2, top_logprobs=2) for name, prompt in prompts.items()]

    if prunes:
        monkeypatch.setattr(CpuBackend, "head_costs", HeadCosts())
    settings = {"kv_cache_dtype": kv_dtype, "speculative": "off", "threads": 1}
    plain = build(folder, **settings)
    expected = serve(plain, mixed_requests())
    parts = build(folder, kv_cache_memory=pool_bytes, block_size=4, **settings)
    parts = with_trees(parts, replaying(expected[0], VOCAB))
    moved, accepted_copies = [], parts.runner._batch.accepted_copies
    parts.runner._batch.accepted_copies = lambda chunks: (
        moved.extend(accepted_copies(chunks)) or accepted_copies(chunks)
    )
    assert serve(parts, mixed_requests()) == expected
    assert serve(parts, follow_ups()) == serve(plain, follow_ups())
    assert len(moved) > 20
    assert sum(parts.step_loop.speculator.stats.accepted_lengths[3:])
    assert parts.scheduler.stats().grammar_stats.jump_tokens
    assert bool(parts.scheduler.stats().preemptions) == (pool_bytes < 1 << 20)
    assert parts.step_loop.retried_steps == 0


def test_a_model_with_linear_attention_gets_a_trees_first_path(tmp_path):
    save_tiny(tmp_path, "Qwen3_5", **FAMILY_CASES["qwen3_5"][1], vocab_size=VOCAB)
    expected = serve(build(tmp_path, speculative="off", threads=1), mixed_requests()[:3])
    parts = with_trees(build(tmp_path, threads=1), replaying(expected[0], VOCAB))
    assert not parts.runner.takes_trees
    assert serve(parts, mixed_requests()[:3]) == expected
    assert sum(parts.step_loop.speculator.stats.accepted_lengths[2:])


def test_the_accepted_length_is_the_paths():
    bench, request = TreeBench(), make_request("r", [1, 2], max_tokens=9)
    (_, first, second, *_), _ = alone(request)
    bench.drafter.propose = lambda lengths: dict.fromkeys(lengths, Draft([41, 42, first, second], [-1, 0, -1, 2]))
    bench.add(request)
    bench.step()
    bench.step()
    assert bench.tokens["r"] == alone(request)[0][:4]
    assert bench.step_loop.speculator.stats.accepted_lengths[:3] == [0, 0, 1]
    assert bench.step_loop.speculator.stats.drafted_tokens == 4


def test_steps_overlap_while_no_draft_is_wanted_and_drafts_resume_after_one_step():
    def run(steps):
        """For each, whether it overlapped the one before and whether it had drafts."""
        chunks.clear()
        for _ in range(steps):
            bench.step()
        return [(chunk.tokens[0] == PLACEHOLDER, chunk.drafts > 0) for chunk in chunks]

    bench, request, chunks = OverlapTreeBench(), make_request("r", [1, 2], max_tokens=60), []
    lengths, forward = bench.step_loop.speculator._lengths, bench.runner.forward
    bench.runner.forward = lambda plan: (chunks.extend(plan.chunks), forward(plan))
    bench.add(request)
    lengths.choose = WholeTrees().choose
    assert run(3) == [(False, False), (False, True), (False, True)]
    lengths.choose = lambda *_: {}
    assert run(3) == [(False, False), (True, False), (True, False)]
    lengths.choose = WholeTrees().choose
    assert run(3) == [(True, False), (False, True), (False, True)]
    bench.drain()
    assert bench.tokens["r"] == alone(request)[0]


@pytest.mark.parametrize("parents", [[-1, 1], [-1, -2], [-1]])
def test_a_malformed_tree_is_dropped_and_costs_no_request(parents, caplog):
    bench, request = TreeBench(), make_request("r", [1, 2], max_tokens=5)
    bench.drafter.propose = lambda lengths: dict.fromkeys(lengths, Draft([1, 2], parents))
    bench.add(request)
    bench.drain()
    assert bench.tokens["r"] == alone(request)[0]
    assert "needs a parent before it" in caplog.text
