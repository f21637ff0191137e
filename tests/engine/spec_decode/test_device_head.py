"""Heads in steps that overlap: the GPU's runner and step loop, with the reference backend's kernels."""

import random
from collections import defaultdict
from contextlib import closing

import pytest
import torch

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.spec_decode.device_head import choose_nodes
from tests.support import heads
from tests.support.device_heads import (
    ON_GPU_RUNNER,
    Tutor,
    assert_same_replies,
    prefer_wide_trees,
    use_reference_kernels,
)
from tests.support.fake_device import FakeDevice
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.gpu import needs_fake_device
from tests.support.heads import VOCAB_SIZE, generate, largest_error, saved
from tests.support.matchers import constrained
from tests.support.processors import by_history, install, using
from tests.support.tiny_models import build, random_tokens, save_tiny

pytestmark = needs_fake_device

LIMITS = {"block_size": 4, "max_num_seqs": 32, "max_num_batched_tokens": 48, "threads": 1}


@pytest.fixture(autouse=True)
def quick_and_wide(monkeypatch):
    use_reference_kernels(monkeypatch.setattr)
    prefer_wide_trees(monkeypatch.setattr)
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)  # so that no run differs from the last


def prompt(count, seed=0):
    return random_tokens(count, seed, VOCAB_SIZE)


def plain(folder, requests):
    with closing(build(folder, backend="reference", dtype="float32", speculative="off", threads=1)) as parts:
        return generate(parts, requests)


def overlapped(folder, **settings):
    return closing(build(folder, **ON_GPU_RUNNER | LIMITS | settings))


def accepted_lengths(parts):
    return parts.step_loop.speculator.stats.accepted_lengths


@pytest.mark.parametrize("case", ["eagle speculators", "medusa makers", "mtp deepseek_v3", "mtp qwen3_5"])
def test_a_heads_logits_match_plain_torch_after_paths_that_only_the_device_knew(tmp_path, case):
    settings, oracle = saved(tmp_path, case)
    requests = [make_request(str(n), prompt(5 + 20 * n, n), max_tokens=24, seed=n) for n in range(2)]
    expected = plain(tmp_path, requests)
    with overlapped(tmp_path, **settings, max_num_batched_tokens=20, max_num_seqs=18) as parts:
        tutor = Tutor(parts, expected[0])
        assert_same_replies(generate(parts, requests), expected)
        assert sum(accepted_lengths(parts)[2:])
    assert {len(drafts) for _, drafts, _ in tutor.guesses} >= {0, 1, 2}
    assert largest_error(tutor.guesses, oracle) < 2e-4


class LazyDevice(FakeDevice):
    """It cannot record the reference backend, which reads its tensors. So it puts the work itself off."""

    def run(self, work):
        self.stream.append(work)


def test_no_step_waits_for_its_own_work_and_a_grammar_beside_it_does_not_stop_the_drafts(tmp_path, monkeypatch):
    monkeypatch.setattr("fairlane.engine.runner.device.InterpretedDevice", LazyDevice)
    settings, _ = saved(tmp_path, "eagle makers", num_hidden_layers=1)

    def requests():
        grammar = constrained("c", [[1, 4, 5, 9], [0, 3]] * 20, prompt(4), vocab_size=VOCAB_SIZE, max_tokens=40)
        return [make_request("a", prompt(3), max_tokens=40, seed=1, frequency_penalty=0.5), grammar]

    expected = plain(tmp_path, requests())
    with overlapped(tmp_path, **settings) as parts:
        Tutor(parts, expected[0])
        device, step = parts.runner._device, parts.step_loop.step

        def checked_step():
            launched_before = device.done + len(device.stream)
            deltas = step()
            assert device.done <= launched_before
            return deltas

        parts.step_loop.step = checked_step
        assert_same_replies(generate(parts, requests()), expected)
        assert sum(length * count for length, count in enumerate(accepted_lengths(parts))) > 15


def mixed_requests(seed, credit=10**6):
    rng = random.Random(seed)
    samplings = [
        {"temperature": 0, "top_logprobs": 2},
        {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.5, "top_logprobs": 0},
        {"temperature": 0, "frequency_penalty": 0.5, "presence_penalty": 0.7},
        {"min_tokens": rng.randrange(8, 20), "stop_tokens": frozenset(range(1, VOCAB_SIZE, 2))},
        {"temperature": 3, "stop_tokens": frozenset([3])},
        {"processors": using(install(), by_history)},
    ]
    made = [
        make_request(
            str(n), prompt(8) + prompt(2 * n, n), max_tokens=rng.randrange(25, 35), seed=seed, credit=credit, **sampling
        )
        for n, sampling in enumerate(samplings)
    ]
    legal = [[1, 4, 5, 9], [2], [0, 3]] * 6
    return [*made, constrained("c", legal, prompt(9), vocab_size=VOCAB_SIZE, max_tokens=18, credit=credit)]


def serve_roughly(parts, requests, rng):
    """Between steps, sequences get credit and lose pages or rows, the loop pauses, and once a request is aborted."""
    loop, sequences, tokens, usage = parts.step_loop, parts.scheduler._sequences, defaultdict(list), {}
    for request in requests:
        assert not loop.add(request)
    while len(usage) < len(requests):
        deltas = loop.step()
        if sequences.running and rng.random() < 0.25:
            rng.choice([sequences.preempt, sequences.displace])(rng.choice(list(sequences.running.values())))
        deltas += loop.pause() if rng.random() < 0.1 else []
        deltas += loop.abort("0") if len(tokens["0"]) > 15 else []
        for delta in deltas:
            tokens[delta.request_id] += delta.tokens
            if delta.finish:
                usage[delta.request_id] = delta.finish.reason, delta.finish.usage.completion_tokens
        for sequence in list(sequences.by_id.values()):
            assert sequence.credit_tokens >= 0
            loop.grant(sequence.request.id, rng.choice([0, 0, 1, 14]) if sequence.credit_tokens < 4 else 0)
        loop.audit()
    return tokens, usage


def saved_with_windows(folder):
    family, config = FAMILY_CASES["gpt_oss"]
    model = save_tiny(folder, family, **config | {"vocab_size": VOCAB_SIZE})
    heads.save_medusa(folder / "head", model, "vllm")
    return {"speculative": "medusa", "draft_model": str(folder / "head")}


@pytest.mark.parametrize(("seed", "case"), [*enumerate(["eagle makers", "windows", "mtp glm4_moe", "mtp qwen3_5"])])
def test_text_logprobs_and_usage_do_not_change_whatever_happens_while_a_step_runs(tmp_path, seed, case):
    settings = saved_with_windows(tmp_path) if case == "windows" else saved(tmp_path, case)[0]
    expected_tokens, expected_usage = plain(tmp_path, mixed_requests(seed))
    with overlapped(tmp_path, **settings) as parts:
        Tutor(parts, expected_tokens, seed)
        tokens, usage = serve_roughly(parts, mixed_requests(seed, credit=12), random.Random(seed))
        assert parts.step_loop.retried_steps == 0
        assert all(accepted_lengths(parts)[:4])
    expected_tokens["0"] = expected_tokens["0"][: len(tokens["0"])]
    assert_same_replies((tokens, usage), (expected_tokens, expected_usage | {"0": ("abort", len(tokens["0"]))}))


def test_a_pool_that_is_too_small_and_a_runner_that_keeps_failing_change_nothing(tmp_path):
    settings, _ = saved(tmp_path, "eagle makers", num_hidden_layers=3)
    expected = plain(tmp_path, mixed_requests(5))
    with overlapped(tmp_path, **settings, kv_cache_memory=80_000) as parts:
        Tutor(parts, expected[0])
        calls = iter(range(1, 10_000))

        def failing(launch):
            def launch_and_fail(plan, *masks):
                launch(plan, *masks)
                assert not any(chunk.drafts for chunk in plan.chunks) or next(calls) % 7

            return launch_and_fail

        parts.runner.forward, parts.runner.sample = failing(parts.runner.forward), failing(parts.runner.sample)
        assert_same_replies(generate(parts, mixed_requests(5)), expected)
        assert parts.step_loop.retried_steps > 2
        assert parts.scheduler.stats().preemptions
        assert sum(accepted_lengths(parts)[1:])


def test_accepted_tokens_reach_the_prefix_cache_as_sampled_ones_do(tmp_path):
    settings, _ = saved(tmp_path, "medusa makers", num_hidden_layers=1)
    firsts = [make_request(str(n), prompt(5, n), max_tokens=40, stop_tokens=frozenset([n]), seed=n) for n in range(8)]
    replies, _ = plain(tmp_path, firsts)
    turns = [make_request(r.id, [*r.prompt, *(t.id for t in replies[r.id]), 1], max_tokens=1) for r in firsts]
    with overlapped(tmp_path, **settings) as parts:
        Tutor(parts, replies)
        for first, turn in zip(firsts, turns, strict=True):
            generate(parts, [first])
            parts.scheduler.add(turn)
            (delta,) = parts.step_loop.step() + parts.step_loop.pause()
            assert delta.finish.usage.cached_tokens == (len(turn.prompt) - 2) // 4 * 4
            assert delta.tokens == plain(tmp_path, [turn])[0][turn.id]


def test_a_node_whose_logits_are_not_finite_ends_its_request_after_the_same_tokens(tmp_path):
    settings, _ = saved(tmp_path, "medusa makers", num_hidden_layers=1)
    requests = [make_request(str(n), [0, n], max_tokens=60, temperature=3, seed=n) for n in range(3)]
    replies, _ = plain(tmp_path, requests)

    def spoil(model):
        """The logits that follow token 7, and nothing in the cache."""
        forward = model.forward
        model.forward = lambda batch: forward(batch).masked_fill(
            (batch.tokens[batch.output_indices[: batch.output_count]] == 7)[:, None], torch.nan
        )

    with overlapped(tmp_path, **settings) as parts:
        Tutor(parts, replies)
        spoil(parts.runner.model)
        tokens, usage = generate(parts, requests)
    for name, reply in replies.items():
        count = [token.id for token in reply].index(7) + 1
        assert (tokens[name], usage[name]) == (reply[:count], ("error", count))


@pytest.mark.parametrize(("streams", "drafts"), [(1, True), (16, False)])
def test_auto_runs_the_head_only_while_the_rows_are_a_small_part_of_a_step(tmp_path, streams, drafts):
    settings, _ = saved(tmp_path, "eagle makers", num_hidden_layers=1)
    requests = [make_request(str(n), prompt(2, n), max_tokens=8) for n in range(streams)]
    expected = plain(tmp_path, requests)
    with overlapped(tmp_path, draft_model=settings["draft_model"]) as parts:
        parts.scheduler.cost_model.__init__(step_s=1, token_s=0.1)
        tutor = Tutor(parts, expected[0])
        assert generate(parts, requests) == expected
    assert bool(tutor._logprobs) == drafts


def test_a_sequence_whose_guesses_keep_failing_gets_fewer(tmp_path):
    settings, _ = saved(tmp_path, "eagle makers", num_hidden_layers=1)
    outside_the_heads_vocabulary = {3: 100.0}
    with overlapped(tmp_path, draft_model=settings["draft_model"]) as parts:
        parts.scheduler.cost_model.__init__(step_s=1, token_s=0.1)
        parts.scheduler.add(make_request("a", prompt(2), max_tokens=100, logit_bias=outside_the_heads_vocabulary))
        drafted = []
        for _ in range(70):
            parts.step_loop.step()
            drafted.append(parts.step_loop.speculator.stats.drafted_tokens)
    assert drafted[10] >= 15
    assert drafted[-1] - drafted[-11] <= 3


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_chosen_nodes_are_a_path_with_leaves(ranks):
    rng = random.Random(0)
    for _ in range(300):
        count, max_depth = rng.randrange(1, 13), rng.randrange(1, 5)
        nodes = choose_nodes(rng.random(), count, rng.choice([0, 0.05, 0.3]), max_depth=max_depth, ranks=ranks)
        path = [node for node in nodes if not node.rank]
        assert nodes[: len(path)] == [(depth, 0) for depth in range(len(path))]
        assert all(node.depth < min(len(path), max_depth) and node.rank < ranks for node in nodes)
        assert len(set(nodes)) == len(nodes) <= count
