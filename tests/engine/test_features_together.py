"""Draft heads, logits processors and KV compression together give the text that the last two give without drafts."""

from contextlib import closing

import pytest
import torch

from tests.support import heads
from tests.support.device_heads import ON_GPU_RUNNER, Tutor, assert_same_replies, use_reference_kernels
from tests.support.fake_runner import make_request
from tests.support.gpu import needs_fake_device
from tests.support.heads import VOCAB_SIZE, generate
from tests.support.plain_compression import plain_logprobs
from tests.support.processors import by_history, from_token, install, using
from tests.support.tiny_models import build, random_tokens, save_tiny

KEPT = 64
METHODS = pytest.mark.parametrize("method", ["snapkv", "h2o"])
RUNNERS = pytest.mark.parametrize("runner", ["cpu", pytest.param("gpu", marks=needs_fake_device)])
HOT = 20  # a temperature at which the random number all but decides, so that a random head is often right on a CPU


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = save_tiny(folder := tmp_path_factory.mktemp("model"), "Llama", vocab_size=VOCAB_SIZE)
    heads.save_eagle(folder / "head", model, "makers")
    return folder, model


def prompt(count, seed=0):
    return random_tokens(count, seed, VOCAB_SIZE)


def compressing(method):
    return {"kv_compression": method, "kv_compression_tokens": KEPT}


def without_drafts(folder, requests, **settings):
    with closing(build(folder, speculative="off", threads=1, **settings)) as parts:
        return generate(parts, requests)


def with_head(folder, requests, runner, expected, monkeypatch, **settings):
    """The replies, and how many drafts had a token accepted."""
    use_reference_kernels(monkeypatch.setattr)
    settings |= {"speculative": "eagle", "draft_model": str(folder / "head"), "threads": 1, "max_num_seqs": 24}
    with closing(build(folder, **settings | (ON_GPU_RUNNER if runner == "gpu" else {}))) as parts:
        if runner == "gpu":
            Tutor(parts, expected[0])
        else:
            heads.make_peaked(parts)
        replies = generate(parts, requests)
        assert parts.step_loop.retried_steps == 0
        return replies, sum(parts.step_loop.speculator.stats.accepted_lengths[1:])


@RUNNERS
def test_beside_a_head_a_processor_sees_each_accepted_token_once_and_fails_alone(saved, monkeypatch, runner):
    monkeypatch.setattr("fairlane.engine.scheduler.processor_pacing.ProcessorPacer.max_drafts", lambda _, s, n: n)

    def requests(processor):
        sampling = {"max_tokens": 30, "temperature": HOT, "top_logprobs": 1}
        fails = from_token(9, lambda logits: logits * torch.nan)
        return [
            make_request("processed", prompt(5), processors=using(processor, by_history), **sampling),
            make_request("fails", prompt(6, 1), processors=using(processor, fails), seed=1, **sampling),
            make_request("plain", prompt(7, 2), seed=2, **sampling),
        ]

    expected = without_drafts(saved[0], requests(install()))
    replies, accepted = with_head(saved[0], requests(processor := install()), runner, expected, monkeypatch)
    assert_same_replies(replies, expected)
    assert replies[1]["fails"] == ("processor_failed", 9)
    assert accepted > 3
    seen = [list(row.output) for call in processor.instance.calls for row in call if row.arguments is by_history]
    assert seen == [[token.id for token in replies[0]["processed"][:count]] for count in range(30)]


@METHODS
def test_a_processor_sees_every_token_of_a_compressed_sequence_and_the_logits_of_its_kept_ones(saved, method):
    (folder, model), prompts = saved, {"long": prompt(100), "outgrows": prompt(60, 1)}
    seen = {name: [] for name in prompts}

    def noting(name):
        def note(logits, row):
            seen[name].append((list(row.prompt), list(row.output), logits.log_softmax(0)))
            return by_history(logits, row)

        return using(processor, note)

    processor = install()
    requests = [make_request(name, own, max_tokens=45, processors=noting(name)) for name, own in prompts.items()]
    replies, _ = without_drafts(folder, requests, **compressing(method))
    for name, own in prompts.items():
        tokens = [token.id for token in replies[name]]
        assert [call[:2] for call in seen[name]] == [(own, tokens[:count]) for count in range(45)]
        found = torch.stack([logprobs[token] for (*_, logprobs), token in zip(seen[name], tokens, strict=True)])
        assert (found - plain_logprobs(model, method, KEPT, own, tokens)).abs().max() < 1e-4


@METHODS
@RUNNERS
def test_a_head_drafts_until_a_sequence_is_compressed_and_changes_no_logprob(saved, monkeypatch, method, runner):
    sampling = {"max_tokens": 45, "temperature": HOT, "top_logprobs": 0}
    requests = [make_request(str(n), prompt(count, n), seed=n, **sampling) for n, count in enumerate([100, 60, 58, 9])]
    requests.append(make_request("processed", prompt(70), processors=using(install(), by_history), **sampling))
    expected = without_drafts(saved[0], requests, **compressing(method))
    replies, accepted = with_head(saved[0], requests, runner, expected, monkeypatch, **compressing(method))
    assert_same_replies(replies, expected)
    assert accepted > 10
    reply = replies[0]["1"]
    plain = plain_logprobs(saved[1], method, KEPT, requests[1].prompt, [token.id for token in reply])
    assert (torch.tensor([token.logprob for token in reply]) - plain).abs().max() < 1e-4
