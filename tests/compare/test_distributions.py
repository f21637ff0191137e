import io
from array import array

import pytest
import torch
from tqdm import tqdm

from fairlane.compare import distributions
from fairlane.compare.records import Answer, Choice
from fairlane.engine.kv_cache import states
from tests.support.families import FAMILY_CASES
from tests.support.tiny_models import build, random_tokens, save_tiny

LIMITS = {"block_size": 4, "max_num_seqs": 2, "max_num_batched_tokens": 16}


def logits_of(model, prompt, answer):
    with torch.no_grad():
        return model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.long)])
@pytest.mark.parametrize("case", ["olmo2", "gemma3", "qwen3_5"])
def test_forced_logits_are_transformers_from_a_cold_and_a_warm_cache(tmp_path, case, backend, monkeypatch):
    monkeypatch.setattr(states, "MIN_SNAPSHOT_TOKENS", 8)
    model, prompt = save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1]), random_tokens(37)
    parts = build(tmp_path, backend=backend, **LIMITS)
    for length in (21, 1, 6):
        answer = random_tokens(length, seed=length)
        ours = torch.cat(list(distributions.forced_logits(parts, prompt, answer)))
        torch.testing.assert_close(ours, logits_of(model, prompt, answer), atol=2e-4, rtol=0)
    parts.scheduler.audit()


def compared(base, candidate, texts):
    def answers():
        return [
            Answer(n, "", [Choice(array("i", prompt), array("i", reply))]) for n, (prompt, reply) in enumerate(texts)
        ]

    file, theirs, ours = io.BytesIO(), answers(), answers()
    distributions.save_base(base, theirs, file, tqdm(disable=True))
    distributions.score_candidate(candidate, ours, theirs, file, tqdm(disable=True))
    return ours


@pytest.mark.parametrize(("vocab_size", "least_share"), [(211, 0.999), (600, 0.7)])
def test_the_figures_are_those_of_the_whole_distributions_or_a_little_less(tmp_path, vocab_size, least_share):
    folders, texts = (
        (tmp_path / "a", tmp_path / "b"),
        [(random_tokens(9, n), random_tokens(30, n + 5)) for n in range(2)],
    )
    models = [
        save_tiny(folder, "Llama", vocab_size=vocab_size, rms_norm_eps=eps)
        for folder, eps in zip(folders, (1e-6, 1e-2), strict=True)
    ]
    for answer, text in zip(compared(*map(build, folders), texts), texts, strict=True):
        p, q = (logits_of(model, *text).log_softmax(1) for model in models)
        assert answer.agreed_tokens == (p.argmax(1) == q.argmax(1)).sum() < 30
        assert least_share < sum(answer.divergences) / (p.exp() * (p - q)).sum() < 1.001


def test_tokens_past_the_candidates_context_are_skipped_and_the_next_answer_still_lines_up(tmp_path):
    save_tiny(tmp_path, "Llama")
    texts = [(random_tokens(20), random_tokens(30, 1)), (random_tokens(5), random_tokens(8, 2))]
    answers = compared(build(tmp_path), build(tmp_path, max_model_len=32), texts)
    assert [(each.agreed_tokens, sum(each.divergences)) for each in answers] == [(13, 0), (8, 0)]


def test_logits_of_nan_never_agree_and_have_a_large_divergence():
    logprobs, tokens = torch.randn(3, 300).log_softmax(1).topk(distributions.TOP_TOKENS)
    agreed, divergences = distributions._differences(logprobs, tokens, torch.full((3, 300), torch.nan))
    assert agreed == 0
    assert all(50 < each < 100 for each in divergences)
