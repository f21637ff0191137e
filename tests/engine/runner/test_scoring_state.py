"""Prompt logprobs on the CPU runner, against transformers."""

import pytest
import torch

from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StepPlan, run_plan
from fairlane.engine_api import SamplingParams
from tests.support.fake_runner import make_request
from tests.support.tiny_models import (
    EXPERTS,
    MULTIPLIERS,
    assert_scores,
    build,
    random_tokens,
    run_to_end,
    save_tiny,
    score,
    score_all,
)

PROMPTS = [random_tokens(length, length) for length in (150, 2, 41)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama")
    return path


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("family", "config", "top"), [("Llama", {}, 0), ("GraniteMoe", EXPERTS | MULTIPLIERS, 20)])
def test_logprobs_ranks_and_top_tokens_are_transformers_over_chunks_and_slices(tmp_path, backend, family, config, top):
    model = save_tiny(tmp_path, family, **config)
    parts = build(tmp_path, backend=backend, max_num_seqs=3, max_num_batched_tokens=100)
    for scores, prompt in zip(score_all(parts.scheduler, parts.runner, PROMPTS, top), PROMPTS, strict=True):
        assert_scores(scores, model, prompt, top, 1e-4)


def test_a_generated_token_scores_to_the_bit_what_it_was_sampled_with_though_its_page_is_cached(folder):
    parts, prompt = build(folder), random_tokens(5)
    request = make_request("r", prompt, max_tokens=40, top_logprobs=0)
    generated = run_to_end(parts.scheduler, parts.runner, [request])["r"]
    scores = score(parts.scheduler, parts.runner, [*prompt, *(token.id for token in generated)], 0)
    assert scores.logprobs.tolist()[4:] == [token.logprob for token in generated]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_no_more_logits_exist_at_once_than_the_sampler_can_have(folder, backend):
    parts, sizes = build(folder, backend=backend, max_num_seqs=2), []
    scorer = parts.runner._scorer
    run = scorer.run
    scorer.run = lambda: (sizes.append(len(parts.runner.logits())), run())
    score(parts.scheduler, parts.runner, random_tokens(256), 1)
    assert sum(sizes) == 255
    assert max(sizes) == parts.runner.max_outputs == 34


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_prompt_whose_logits_are_not_finite_fails_alone(folder, backend):
    runner, new_request = build(folder, backend=backend).runner, NewRequestData(SamplingParams(1), [1], ())
    for pool in runner.model.cache.pools:
        pool[3].fill_(torch.nan)
    chunks = [
        Chunk(row, start, [7, 8], [page], False, new_request, scoring=Scoring(0, [8, 9], 2))
        for row, start, page in ((0, 2, 3), (1, 0, 4))
    ]
    result = run_plan(runner, StepPlan(chunks))
    assert (result.failed_rows, list(result.prompt_logprobs)) == ({0}, [1])
