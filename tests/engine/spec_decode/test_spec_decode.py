"""Speculation changes how fast tokens come, and nothing else."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.sequence_table import SequenceTable
from fairlane.engine.spec_decode.draft_lengths import AdaptiveLengths
from fairlane.engine.spec_decode.draft_model import ModelDrafter
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.ngram import NgramDrafter
from fairlane.engine_api import MAX_DRAFT_TOKENS
from fairlane.errors import StartupError
from tests.support.bench import SpeculativeBench
from tests.support.fake_runner import fake_kv_cache, make_request
from tests.support.matchers import constrained
from tests.support.speculation import VOCAB, mixed_requests, serve
from tests.support.tiny_models import build, logits_at, random_tokens, save_tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama", vocab_size=VOCAB)
    return path


@pytest.fixture(scope="module")
def draft_folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("draft"), "Mistral", vocab_size=VOCAB, max_position_embeddings=64)
    return path


@pytest.mark.parametrize("pool_bytes", [4 << 20, 100_000], ids=["roomy", "crowded"])
@pytest.mark.parametrize("drafter", ["ngram", "auto", "another model", "itself"])
def test_tokens_logprobs_and_usage_are_those_without_speculation(folder, draft_folder, drafter, pool_bytes):
    models = {"another model": draft_folder, "itself": folder}
    chosen = (
        {"speculative": "draft", "draft_model": str(models[drafter])} if drafter in models else {"speculative": drafter}
    )
    parts = build(folder, kv_cache_memory=pool_bytes, block_size=4, **chosen)
    assert serve(parts, mixed_requests()) == serve(build(folder, speculative="off"), mixed_requests())
    lengths = parts.step_loop.speculator.stats.accepted_lengths
    assert drafter == "auto" or (lengths[0] and sum(lengths[2:]))


@pytest.mark.parametrize("wide", [[], [range(VOCAB)]], ids=["few tokens are legal", "at times all are"])
def test_rows_with_drafts_are_pruned_and_a_step_reads_the_lm_head_at_most_once(folder, wide, monkeypatch):
    def requests():
        legal = [[3, 4], [5, 6], [7, 8], [3, 8], *wide]
        return [constrained(name, legal, vocab_size=VOCAB, max_tokens=40, temperature=0) for name in "ab"]

    monkeypatch.setattr(CpuBackend, "head_costs", HeadCosts())
    monkeypatch.setattr("fairlane.engine.runner.sampling_state.MAX_CANDIDATES", 2)
    parts, head_steps = build(folder, speculative="ngram"), []
    run = parts.runner._lm_head.run
    monkeypatch.setattr(parts.runner._lm_head, "run", lambda: head_steps.append(parts.scheduler.stats().steps) or run())
    assert serve(parts, requests()) == serve(build(folder, speculative="off", candidate_pruning=False), requests())
    assert sum(parts.step_loop.speculator.stats.accepted_lengths[2:])
    assert len(head_steps) == len(set(head_steps))
    assert bool(head_steps) == bool(wide)


def test_a_draft_model_that_is_the_model_itself_is_always_right_across_shared_pages_and_preemption(folder):
    parts = build(folder, speculative="draft", draft_model=str(folder), kv_cache_memory=110_000, block_size=4)
    stem = random_tokens(40, 0, VOCAB)
    serve(parts, [make_request(str(n), [*stem, n], max_tokens=50, temperature=0) for n in range(6)])
    totals = parts.step_loop.speculator.stats
    assert parts.scheduler.stats().preemptions
    assert sum(length * count for length, count in enumerate(totals.accepted_lengths)) == totals.drafted_tokens > 50


@pytest.mark.parametrize("max_tokens", range(1, 21))
def test_usage_is_max_tokens_whatever_was_drafted(max_tokens):
    bench = SpeculativeBench(accuracy=1)
    bench.add(make_request("r", [1, 2], max_tokens=max_tokens))
    assert bench.steps_until(lambda: bench.finishes) == 1 + -(-(max_tokens - 1) // 5)
    assert bench.finishes["r"].usage.completion_tokens == len(bench.tokens["r"]) == max_tokens


def test_the_token_in_a_drafts_place_follows_the_models_distribution(folder):
    """The first token is fixed, so that the second always has the same draft."""
    prompt, legal = [5, 6, 7, 5], [[6], range(VOCAB), range(VOCAB)]
    parts = build(folder, speculative="ngram", max_num_seqs=8)
    shares = logits_at(build(folder).runner, [*prompt, 6], [5])[0].softmax(0)
    requests = [
        constrained(str(n), legal, prompt, vocab_size=VOCAB, jump_forward=False, max_tokens=3, seed=n)
        for n in range(1500)
    ]
    counts = Counter(tokens[1].id for tokens in serve(parts, requests)[0].values())
    assert parts.step_loop.speculator.stats.accepted_lengths[:2] == [1500 - counts[7], counts[7]]
    expected = 1500 * shares
    chi_square = ((torch.tensor([counts[token] for token in range(VOCAB)]) - expected) ** 2 / expected).sum()
    assert chi_square < 31.3  # the 99.9th percentile, with 11 degrees of freedom


def sequence_of(tokens):
    return SequenceTable(fake_kv_cache(9, 4), 1, CostModel()).add([make_request("r", tokens)])[0]


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 0, 0, 1, 2, 8, 8, 8, 1, 2], [8, 8, 8]),  # the latest
        ([5, 6, 1, 2, 7, 7, 7, 1, 2, 8, 5, 6, 1, 2], [7, 7, 7]),  # but the longest first
        ([4, 5, 4, 5], [4, 5, 4]),
        ([1, 2, 3, 2], None),
        ([1], None),
        ([1 << 8, 1 << 8, 0, 9, 1, 1], None),  # the same bytes, but across tokens
    ],
)
def test_lookup_drafts_what_followed_before(tokens, draft):
    assert NgramDrafter().propose({(sequence := sequence_of(tokens)): 3}).get(sequence) == (draft and Draft(draft))


def test_lengths_follow_acceptance_and_load_down_to_zero():
    def length(rows, accepted, rejections, draft_s=0):
        speed = CostModel(token_s=0.0015, step_s=0.012, sample_s=0.0004)
        lengths, sequence = AdaptiveLengths(speed, SimpleNamespace(step_s=draft_s)), sequence_of([1])
        for _ in range(30):
            lengths.observe(sequence, accepted, rejected=rejections)
        return lengths.choose({sequence: 99}, rows, 99).get(sequence, 0)

    assert length(1, 5, False) == MAX_DRAFT_TOKENS > length(1, 3, True) > length(1, 1, True) > length(1, 0, True) == 0
    assert length(16, 1, True) == length(1, 1, True, draft_s=0.01) == 0


def test_a_draft_model_that_once_seemed_slow_is_tried_again():
    drafter = ModelDrafter(None, page_tokens=4, context_tokens=9, budget_tokens=9, step_s=0.001)
    drafter.step_s = 1.0
    for _ in range(400):
        drafter.propose({})
    assert drafter.step_s < 0.002


def test_a_drafter_that_raises_costs_no_request():
    bench = SpeculativeBench()
    bench.drafter.propose = lambda lengths: 1 // 0
    bench.add(make_request("r", [1, 2], max_tokens=5))
    bench.drain()
    assert bench.finishes["r"].reason == "length"


def test_a_draft_model_with_other_tokens_is_refused(folder, tmp_path):
    save_tiny(tmp_path, "Llama")
    with pytest.raises(StartupError, match="has vocab_size 211, and needs the main model's 12"):
        build(folder, draft_model=str(tmp_path))
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    with pytest.raises(StartupError, match="has another tokenizer"):
        build(folder, draft_model=str(tmp_path))
