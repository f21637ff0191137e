"""EAGLE-3, Medusa and MTP heads in a real engine, against plain torch."""

import json
import os
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from fairlane.config import Settings
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.spec_decode import head_and_lookup
from fairlane.engine.spec_decode.head_drafter import HeadDrafter
from fairlane.engine.startup.memory_plan import plan_memory
from fairlane.errors import StartupError
from tests.support import heads
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.heads import VOCAB_SIZE, generate, largest_error, make_peaked, saved, watch_guesses
from tests.support.matchers import constrained
from tests.support.tiny_models import build, random_tokens, save_tiny

CASES = ["eagle makers", "eagle specforge", "eagle speculators", "medusa makers", "medusa vllm"]
CASES += ["mtp deepseek_v3", "mtp glm4_moe", "mtp qwen3_5", "mtp qwen3_5_moe"]


def prompt(count, seed=0):
    return random_tokens(count, seed, VOCAB_SIZE)


@pytest.mark.parametrize("case", CASES)
def test_a_heads_logits_match_plain_torch_at_every_depth_of_every_step(tmp_path, case):
    settings, oracle = saved(tmp_path, case)
    # So hot that the random number all but decides each token, and a random head's drafts are often accepted.
    requests = [make_request(str(n), prompt(11 + 14 * n, n), max_tokens=12, seed=n, temperature=20) for n in range(2)]
    with closing(build(tmp_path, max_num_batched_tokens=18, max_num_seqs=2, **settings)) as parts:
        make_peaked(parts)
        guesses = watch_guesses(parts)
        generate(parts, requests)
        assert sum(parts.step_loop.speculator.stats.accepted_lengths[1:])
    assert {len(drafts) for _, drafts, _ in guesses} >= {0, 1, 2}
    assert largest_error(guesses, oracle) < 2e-4


@pytest.mark.parametrize("case", ["eagle makers", "medusa makers", "mtp deepseek_v3", "mtp qwen3_5"])
def test_text_logprobs_and_usage_do_not_change_under_preemption_stops_and_grammars(tmp_path, case):
    settings, _ = saved(tmp_path, case)

    def requests():
        samplings = [{"temperature": 0}, {"temperature": 0.7, "top_k": 5}, {"stop_tokens": frozenset([3])}]
        samplings += [{"frequency_penalty": 0.5}, {"top_logprobs": 2}]
        made = [
            make_request(str(n), prompt(20) + prompt(3 * n, n), max_tokens=50, seed=n, **sampling)
            for n, sampling in enumerate(samplings)
        ]
        return [
            *made,
            constrained("c", [[1, 4, 5, 9], [2], [0, 3]] * 10, prompt(9), vocab_size=VOCAB_SIZE, max_tokens=30),
        ]

    with closing(build(tmp_path, speculative="off", kv_cache_dtype="auto")) as parts:
        expected = generate(parts, requests())
        pool_bytes = int(12 * 16 * parts.capacity.kv_bytes_per_token) if "qwen" not in case else 4 << 20
    with closing(build(tmp_path, kv_cache_dtype="auto", kv_cache_memory=pool_bytes, **settings)) as parts:
        make_peaked(parts)
        assert generate(parts, requests()) == expected
        assert sum(parts.step_loop.speculator.stats.accepted_lengths[1:]) > 10
        assert parts.scheduler.stats().preemptions or "qwen" in case


def test_the_head_reads_its_own_entries_of_a_cached_prefix(tmp_path):
    settings, oracle = saved(tmp_path, "eagle makers")
    with closing(build(tmp_path, **settings)) as parts:
        generate(parts, [make_request("first", prompt(40))])
        guesses = watch_guesses(parts)
        generate(parts, [make_request("second", prompt(40), seed=1)])
        assert parts.scheduler.stats().prefilled_tokens == 40 + 8
    assert largest_error(guesses, oracle) < 2e-4


def test_pages_that_the_head_missed_are_left_out_and_never_read(tmp_path):
    settings, _ = saved(tmp_path, "eagle makers")
    with closing(build(tmp_path, **settings)) as parts:
        drafter = heads.head_of(parts)
        drafter._runner.model.cache.pools[0].fill_(torch.nan)
        drafter.min_chance = 1
        guesses = watch_guesses(parts)
        parts.scheduler.add(make_request("a", prompt(20), max_tokens=30))
        for _ in range(5):
            parts.step_loop.step()
        drafter.min_chance = 0
        for _ in range(12):
            parts.step_loop.step()
    assert len(guesses[0][0]) == 32 + 2  # the first entry of the next page, and the token that follows it
    assert all(candidates.tokens for *_, candidates in guesses)


@pytest.mark.parametrize(("streams", "drafts"), [(1, True), (16, False)])
def test_auto_runs_the_head_only_while_the_rows_are_a_small_part_of_a_step(tmp_path, monkeypatch, streams, drafts):
    settings, _ = saved(tmp_path, "eagle makers")
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)
    with closing(build(tmp_path, draft_model=settings["draft_model"])) as parts:
        vars(parts.scheduler.cost_model).update(step_s=1, token_s=0.1, sample_s=0)
        runner, runs = heads.head_of(parts)._runner, []
        monkeypatch.setattr(runner, "run", partial(lambda run, chunks: runs.append(1) or run(chunks), runner.run))
        make_peaked(parts)
        generate(parts, [make_request(str(n), prompt(5, n), max_tokens=8) for n in range(streams)])
        assert bool(runs) == drafts


@pytest.mark.parametrize("streams", [1, 6])
def test_auto_still_looks_up_a_reply_that_repeats_itself_whether_the_head_runs_or_not(tmp_path, monkeypatch, streams):
    settings, _ = saved(tmp_path, "eagle makers")
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)
    outside_the_heads_vocabulary = {3: 100.0}
    requests = [
        make_request(str(n), prompt(5, n), max_tokens=80, logit_bias=outside_the_heads_vocabulary)
        for n in range(streams)
    ]
    with closing(build(tmp_path, draft_model=settings["draft_model"])) as parts:
        vars(parts.scheduler.cost_model).update(step_s=1, token_s=0.15, sample_s=0)
        tokens, _ = generate(parts, requests)
        assert {token.id for own in tokens.values() for token in own} == {3}
        assert parts.scheduler.stats().steps < 40


def test_a_head_takes_up_a_token_of_the_text_that_it_would_never_propose(tmp_path, monkeypatch):
    settings, _ = saved(tmp_path, "eagle makers")
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)
    monkeypatch.setattr(head_and_lookup, "_MIN_LOOKUP_TOKENS", 99)  # so that lookup never takes the head's place
    request = make_request("a", prompt(5), max_tokens=80, logit_bias={3: 100.0}, temperature=0)
    with closing(build(tmp_path, draft_model=settings["draft_model"])) as parts:
        assert 3 not in heads.head_of(parts)._runner.model.token_ids
        vars(parts.scheduler.cost_model).update(step_s=1, token_s=0.05, sample_s=0)
        generate(parts, [request])
        assert parts.scheduler.stats().steps < 60


@pytest.mark.parametrize("case", ["eagle makers", "medusa makers"])
def test_a_head_beside_16_bit_weights_has_8_bit_ones_and_nearly_the_same_logits(tmp_path, case):
    settings, oracle = saved(tmp_path, case)
    with closing(build(tmp_path, **settings, dtype="bfloat16")) as parts:
        matrices = heads.head_of(parts)._runner.model._ctx.matrices
        assert {matrix.encoding.weights for matrix in matrices.values()} == {torch.int8}
        guesses = watch_guesses(parts)
        generate(parts, [make_request("a", prompt(20), max_tokens=8)])
    assert largest_error(guesses, oracle) < 0.15


def has_head(folder, **settings):
    with closing(build(folder, **settings)) as parts:
        return isinstance(heads.head_of(parts), HeadDrafter)


def test_auto_takes_an_mtp_layer_if_it_is_there_and_whole_and_the_plan_counts_it(tmp_path, caplog):
    heads.save_with_mtp(tmp_path, "glm4_moe")
    with_layer, without = (plan_memory(Settings(model=str(tmp_path), speculative=s), 4 << 30) for s in ("auto", "off"))
    assert with_layer.kv_bytes_per_token == without.kv_bytes_per_token * 3 / 2
    assert with_layer.weight_bytes > without.weight_bytes
    assert (has_head(tmp_path), has_head(tmp_path, speculative="ngram")) == (True, False)

    stored = load_file(path := tmp_path / "model.safetensors")
    del stored["model.layers.2.hnorm.weight"]
    save_file({name: tensor.clone() for name, tensor in stored.items()}, path)
    assert not has_head(tmp_path)
    assert "without the checkpoint's MTP layer" in caplog.text

    save_tiny(tmp_path, *FAMILY_CASES["glm4_moe"][:1], **FAMILY_CASES["glm4_moe"][1])
    assert not has_head(tmp_path)
    with pytest.raises(StartupError, match="lacks the MTP layer"):
        has_head(tmp_path, speculative="mtp")


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


def edit_weights(**changes):
    return lambda folder: torch.save(torch.load(folder / "pytorch_model.bin") | changes, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("edit", "settings", "message"),
    [
        (edit_config(vocab_size=99), {}, "for a model with hidden_size 60 and vocab_size 99"),
        (edit_config(eagle_aux_hidden_state_layer_ids=[1, 2, 7]), {}, "input of layer 7, and the model has 7"),
        (edit_config(intermediate_size=8), {}, r"has shape \[50, 60\]; this model needs \[8, 60\]"),
        (edit_weights(d2t=torch.full([9], 5)), {}, "d2t names a token outside"),
        (edit_weights(**{"fc_norm.weight": torch.ones(3)}), {}, "does not apply, such as fc_norm.weight"),
        (edit_weights(**{"norm.weight": torch.full([60], torch.nan)}), {}, "norm.weight in .* holds NaN or infinity"),
        (edit_weights(hook=print), {}, "something other than named tensors"),
        (lambda folder: (folder / "pytorch_model.bin").write_bytes(b""), {}, "is damaged"),
        (lambda folder: (folder / "pytorch_model.bin").write_bytes(b"hello"), {}, "is damaged"),
        (lambda folder: os.truncate(folder / "pytorch_model.bin", 30_000), {}, "is damaged"),
        (lambda folder: torch.save({0: torch.ones(1)}, folder / "pytorch_model.bin"), {}, "is damaged"),
        (lambda folder: (folder / "model.safetensors").mkdir(), {}, "cannot read .*: Is a directory"),
        (lambda folder: (folder / "pytorch_model.bin").unlink(), {}, "has no weights"),
        (edit_config(), {"speculative": "medusa"}, "is an EAGLE-3 head, and not a Medusa head"),
        (edit_config(), {"pipeline_parallel_size": 2}, "do not work with pipeline parallelism"),
        (edit_config(), {"speculative": "mtp", "draft_model": None}, "needs a DeepSeek-V3, GLM or Qwen3.5"),
    ],
)
def test_a_head_that_cannot_serve_is_refused_with_the_cause(tmp_path, edit, settings, message):
    usual, _ = saved(tmp_path, "eagle makers")
    edit(tmp_path / "head")
    with pytest.raises(StartupError, match=message):
        build(tmp_path, **usual | settings)
