"""The sampler picks the reference's tokens."""

import math
import random

import pytest
import torch

from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.backends.triton.kernels import sampler
from fairlane.engine.runner.sampling_state import SamplingState
from fairlane.engine.step_plan import Chunk, NewRequestData
from fairlane.engine_api import SamplingParams
from tests.support.gpu import DEVICE, batch_on_device


def sample_on_both(logits, samplings, masks=None, uniforms=None, prompt=(0,), output=(), paths=None):
    """Each backend's result for one output a row."""
    results = []
    for on_device in (True, False):
        table = SamplingState(*logits.shape, HeadCosts())
        table.prepare(
            [Chunk(row, 0, [0], [0], True, NewRequestData(s, prompt, output)) for row, s in enumerate(samplings)]
        )
        full, few = logits[table.constrain(masks or {})], logits.gather(1, table.candidates.long())
        table.paths = paths
        if uniforms:
            table.uniforms[:] = torch.tensor(uniforms, dtype=torch.float64)
        if on_device:
            sampler.sample(full.to(DEVICE.where), few.to(DEVICE.where), moved := batch_on_device(table))
            table.tokens[:], table.logprobs[:] = moved.tokens, moved.logprobs
        else:
            ReferenceBackend().sample(full, few, table)
        results.append(table.collect())
    return results


def ids(result):
    return [tokens[0].id for tokens in result.tokens.values()]


@pytest.mark.parametrize("vocab_size", [7, 211, 9001])
def test_a_mixed_batch_of_free_masked_and_pruned_rows_matches_the_reference(vocab_size):
    rng, rows = random.Random(vocab_size), 48
    logits = torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))
    samplings = [
        SamplingParams(
            9,
            temperature=rng.choice([0, 0.01, 0.7, 2]),
            top_k=rng.choice([0, 0, 1, 40, 3000]),
            top_p=rng.choice([1, 1, 0, 0.3, 0.95]),
            min_p=rng.choice([0, 0, 0, 0.05, 1]),
            repetition_penalty=rng.choice([1, 1.3]),
            frequency_penalty=rng.choice([0, -0.5, 2]),
            presence_penalty=rng.choice([0, 1]),
            logit_bias=rng.choice([{}, {}, {3: 9.0}]),
            top_logprobs=rng.choice([None, None, 0, 5, 20]),
            seed=row,
        )
        for row in range(rows)
    ]
    legal = {row: rng.sample(range(vocab_size), rng.choice([1, 5, vocab_size // 2])) for row in range(0, rows, 2)}
    masks = {row: sum(1 << t for t in some).to_bytes(4 * -(-vocab_size // 32), "little") for row, some in legal.items()}
    prompt, output = (rng.choices(range(vocab_size), k=vocab_size // 2) for _ in range(2))
    logits *= torch.linspace(0.1, 12, rows)[:, None]
    ours, expected = sample_on_both(logits, samplings, masks, prompt=prompt, output=output)
    assert (len(ours.tokens), ours.pruned_rows > 3) == (rows, True)
    for (a,), (b,) in zip(ours.tokens.values(), expected.tokens.values(), strict=True):
        assert (a.id, a.logprob) == (b.id, pytest.approx(b.logprob, abs=3e-5))
        assert [i for i, _ in a.top_logprobs] == [i for i, _ in b.top_logprobs]
        assert dict(a.top_logprobs) == pytest.approx(dict(b.top_logprobs), abs=3e-5)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.05, 0.4, 0.1, 0.25, 0.2]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"final_min_p": 0.3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"final_min_p": 0.3, "top_p": 0.9}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.2, "top_k": 5}, [0, 0.4, 0.1, 0.25, 0.2]),
    ],
    ids=str,
)
def test_each_token_gets_exactly_its_share_of_the_random_number(settings, weights):
    tokens, logits = [1, 4095, 4096, 8200, 8999], torch.full((9000,), -1e4)
    logits[tokens] = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.2]).log()
    kept = [token for token, weight in zip(tokens, weights, strict=True) if weight]
    ends = [sum(weights[: index + 1]) / sum(weights) for index, weight in enumerate(weights) if weight]
    numbers = [0, *(end + side for end in ends[:-1] for side in (-1e-5, 1e-5)), 1 - 2**-53]
    ours, _ = sample_on_both(
        logits.expand(len(numbers), -1), [SamplingParams(9, **settings)] * len(numbers), uniforms=numbers
    )
    assert ids(ours) == [token for token in kept for _ in range(2)]


@pytest.mark.parametrize("sampling", [{"top_k": 50}, {"top_p": 0.9}, {"top_p": 0.999}, {"min_p": 0.01}], ids=str)
@pytest.mark.parametrize("order", ["scattered", "likeliest first"])
def test_ruling_out_runs_of_tokens_loses_none_that_is_kept(sampling, order):
    logits = -1.3 * torch.arange(1, 20_001).log()  # as in text, a few tokens and then a long, heavy tail
    if order == "scattered":
        logits = logits[torch.randperm(len(logits), generator=torch.Generator().manual_seed(0))]
    numbers = [0, 0.1, 0.5, 0.9, 0.99, 1 - 1e-4]
    ours, expected = sample_on_both(
        logits.expand(len(numbers), -1), [SamplingParams(9, **sampling)] * len(numbers), uniforms=numbers
    )
    assert ids(ours) == ids(expected)


def test_the_draft_tokens_before_an_output_count_toward_its_penalties_as_sampled_ones_do():
    logits = torch.randn(12, 6, generator=torch.Generator().manual_seed(0)) + 3
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.6, "presence_penalty": 0.3}
    samplings = [SamplingParams(9, temperature=row % 2, seed=row, **penalties) for row in range(12)]
    paths = torch.tensor([[3, 2, 4, 4, 5]] * 12, dtype=torch.int32)
    ours, expected = sample_on_both(logits, samplings, output=[2], paths=paths)
    assert ids(ours) == ids(expected) == ids(sample_on_both(logits, samplings, output=[2, 2, 4, 4])[1])
    assert ids(ours) != ids(sample_on_both(logits, samplings, output=[2])[1])


def test_ties_are_kept_together_and_greedy_and_logprobs_take_the_first():
    logits = torch.tensor([0.0] * 4090 + [3.0] * 10).expand(3, -1)
    samplings = [
        SamplingParams(9, temperature=0, top_logprobs=3),
        SamplingParams(9, top_k=2),
        SamplingParams(9, top_p=0.001),
    ]
    ours, expected = sample_on_both(logits, samplings, uniforms=[0.5, 0.99, 0.99])
    assert ids(ours) == ids(expected) == [4090, 4099, 4099]
    assert [token for token, _ in ours.tokens[0][0].top_logprobs] == [4090, 4091, 4092]


def test_a_row_with_nothing_to_sample_fails_alone():
    logits = torch.tensor([[0, math.nan], [0, math.inf], [0, math.nan], [0, 0], [0, 9]])
    banned = SamplingParams(9, min_tokens=1, stop_tokens=frozenset([0, 1]))
    ours, _ = sample_on_both(
        logits, [SamplingParams(9), SamplingParams(9), SamplingParams(9, 0), banned, SamplingParams(9, top_k=1)]
    )
    assert (ours.failed_rows, ids(ours)) == ({0, 1, 2, 3}, [1])
