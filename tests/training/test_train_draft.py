"""`fairlane train-draft` on a tiny model."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from fairlane.cli import main
from fairlane.engine.models.loader import read_config
from fairlane.errors import StartupError
from fairlane.training import generation, run, trainer
from fairlane.training.samples import Sample, SampleStore
from tests.support import heads
from tests.support.fake_runner import make_request
from tests.support.tiny_models import build, save_tiny

FLAGS = ["--tokens", "2500", "--epochs", "2", "--device", "cpu", "--threads", "1", "--kv-cache-memory", "64MiB"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm_folder):
    folder = tmp_path_factory.mktemp("model")
    model = save_tiny(folder, "Llama", vocab_size=49152, num_hidden_layers=3)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, folder)
    model.folder = folder
    return model


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(generation, "QUESTION_TOKENS", 6)
    monkeypatch.setattr(generation, "REPLY_TOKENS", 12)
    monkeypatch.setattr(run, "_SHARD_TOKENS", 500)
    monkeypatch.setattr(run, "_MIN_DRAFT_VOCAB_SIZE", 1)
    monkeypatch.setattr(trainer, "_SAVE_EVERY_S", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def train(model_folder, output, *flags):
    return CliRunner().invoke(main, ["train-draft", str(model_folder), "-o", str(output), *FLAGS, *flags])


def interrupt_after(monkeypatch, owner, name, calls):
    original, left = getattr(owner, name), iter(range(calls))

    def interrupted(*arguments):
        if next(left, None) is None:
            monkeypatch.setattr(owner, name, original)
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


@torch.no_grad()
def assert_is_the_models_own(sample, model, taps):
    out = model(sample.tokens[None], output_hidden_states=True)
    features = torch.cat([out.hidden_states[tap][0] for tap in taps], 1)
    torch.testing.assert_close(sample.features[:-1].float(), features[:-1], rtol=0.01, atol=0.01)
    (sampled,) = sample.top_probabilities[:, 0].nonzero().T
    assert len(sampled) == 6 + 12
    expected = out.logits[0, sampled - 1].softmax(1).gather(1, sample.top_tokens[sampled].long())
    torch.testing.assert_close(sample.top_probabilities[sampled], expected, rtol=0.01, atol=0)


def test_the_head_is_trained_on_the_models_own_text_and_is_served_as_it_was_trained(model, tmp_path):
    result = train(model.folder, tmp_path)
    assert result.exit_code == 0, result.output
    assert f"--draft-model {tmp_path}" in result.stdout
    assert "too seldom to gain" in result.stdout
    config, weights = json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")
    taps, store = config["eagle_aux_hidden_state_layer_ids"], SampleStore(tmp_path / "training")
    assert_is_the_models_own(sample := Sample(*store.refs[-1].read()), model, taps)

    oracle, tokens = heads.eagle_oracle(model, weights, config, taps), sample.tokens.tolist()
    network = run._new_network(model.folder, read_config(model.folder), store)
    network.load_state_dict(torch.load(tmp_path / "training" / "checkpoint.pt")["network"])
    with torch.no_grad():
        for depth, states in enumerate(network(sample.features[None, :40].float(), sample.tokens[None], 2)):
            expected = oracle(tokens[:41], tokens[41 : 41 + depth])[network.token_ids]
            torch.testing.assert_close(network.lm_head @ states[0, 39], expected, rtol=0, atol=0.05)

    with closing(build(model.folder, speculative="eagle", draft_model=str(tmp_path))) as parts:
        guesses = heads.watch_guesses(parts)
        heads.generate(parts, [make_request("a", tokens[:30], temperature=0)])
    assert heads.largest_error(guesses, oracle) < 1e-3


def test_an_interrupted_run_keeps_its_text_and_ends_with_the_same_weights(model, tmp_path, monkeypatch):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    interrupt_after(monkeypatch, SampleStore, "add", 2)
    assert train(model.folder, whole).exit_code == 1
    kept = {path: path.read_bytes() for path in whole.glob("training/text-*")}
    assert train(model.folder, whole).exit_code == 0
    assert [path.read_bytes() == content for path, content in kept.items()] == [True, True]
    texts = [tuple(ref.read("tokens")[0].tolist()) for ref in SampleStore(whole / "training").refs]
    assert len(set(texts)) == len(texts)

    shutil.copytree(whole / "training", resumed / "training", ignore=shutil.ignore_patterns("checkpoint.pt"))
    interrupt_after(monkeypatch, trainer.Trainer, "_step", 5)
    assert train(model.folder, resumed).exit_code == 1
    assert torch.load(resumed / "training" / "checkpoint.pt")["steps"] == 5
    assert train(model.folder, resumed).exit_code == 0
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


def test_a_run_with_more_text_starts_from_the_weights_so_far(model, tmp_path, monkeypatch):
    assert train(model.folder, tmp_path, "--tokens", "1000").exit_code == 0
    before = load_file(tmp_path / "model.safetensors")
    steps = []
    monkeypatch.setattr(trainer.Trainer, "_step", lambda _, step: steps.append(step) or 0.0)
    assert train(model.folder, tmp_path, "--tokens", "2500").exit_code == 0
    assert steps[:2] == [0, 1]
    name = "midlayer.mlp.up_proj.weight"
    assert torch.equal(load_file(tmp_path / "model.safetensors")[name], before[name])


def test_a_folder_with_other_files_or_another_models_text_or_too_little_room_is_refused(model, tmp_path):
    assert "has other files" in train(model.folder, model.folder).output
    assert "to spare; lower --tokens" in train(model.folder, tmp_path / "head", "--tokens", str(10**13)).output
    save_tiny(tmp_path / "other", "Llama")
    assert "is for another model" in train(tmp_path / "other", tmp_path / "head").output


def test_a_model_that_has_a_folder_named_training_is_not_overwritten(model, tmp_path):
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "training").mkdir()
    assert "has other files" in train(tmp_path, tmp_path).output
    assert (tmp_path / "model.safetensors").read_bytes() == (model.folder / "model.safetensors").read_bytes()


def test_an_unfinished_or_damaged_run_says_what_to_do_and_that_works(model, tmp_path, monkeypatch):
    flags = ["--tokens", "1,000", "--epochs", "1"]
    interrupt_after(monkeypatch, trainer.Trainer, "_step", 1)
    assert train(model.folder, tmp_path, *flags).exit_code == 1
    with pytest.raises(StartupError, match="has no head yet; run the same `fairlane train-draft` again"):
        build(model.folder, draft_model=str(tmp_path))
    for path in (tmp_path / "training" / "checkpoint.pt", tmp_path / "training" / "text-00001.safetensors"):
        path.write_bytes(path.read_bytes()[:5000])
        assert f"{path} is damaged; delete it" in train(model.folder, tmp_path, *flags).output
        path.unlink()
    assert train(model.folder, tmp_path, *flags).exit_code == 0
