"""`fairlane compare` as an operator runs it, on a tiny model with a real tokenizer."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from fairlane.cli import main
from tests.support.tiny_models import save_tiny

SHAPE = {"vocab_size": 49152, "max_position_embeddings": 1024, "tie_word_embeddings": True}
SMALL = 'threads = 1\nkv_cache_memory = "16MiB"\nmax_num_seqs = 4\n'
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
BODIES = [
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"temperature": 0, "response_format": {"type": "json_object"}}),
    ("/v1/completions", {"prompt": ["one two", "three"], "n": 2, "max_tokens": 5}),
    ("/v1/completions", {"prompt": "word " * 300, "max_tokens": 7}),
    ("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
    ("/v1/completions", {"prompt": "x", "temperature": -1}),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm_folder):
    save_tiny(folder := tmp_path_factory.mktemp("model"), "Llama", **SHAPE)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, folder)
    return folder


@pytest.fixture
def arguments(tmp_path, model):
    def arguments(base="", candidate="", bodies=BODIES):
        lines = (
            {"custom_id": f"r{n}", "method": "POST", "url": url, "body": body | {"model": str(model)}}
            for n, (url, body) in enumerate(bodies)
        )
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        (tmp_path / "a.toml").write_text(SMALL + base)
        (tmp_path / "b.toml").write_text(SMALL + candidate)
        return ["compare", f"{tmp_path}/in.jsonl", "--base", f"{tmp_path}/a.toml", "--candidate", f"{tmp_path}/b.toml"]

    return arguments


def run(*given, **environment):
    return subprocess.run(
        [sys.executable, "-m", "fairlane", *given], capture_output=True, text=True, env=os.environ | environment
    )


@pytest.mark.long
def test_two_equal_configurations_differ_in_nothing_and_a_servers_data_is_left_alone(arguments, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    production = f'data_dir = "{tmp_path}/data"\nmax_tenant_queue_depth = 1\nserved_model_name = "other"'
    done = run(*arguments(production), "--json", "--min-agreement", "1", TMPDIR=str(scratch))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["top1_agreement"], report["kl_mean"], report["changes"]) == (1, 0, [])
    assert [(each["min_prompt_tokens"], each["requests"]) for each in report["by_prompt_length"]] == [(1, 4), (128, 1)]
    assert report["by_prompt_length"][1]["tokens"] == 7
    assert [each["line"] for each in report["failures"]] == [6]
    assert "Answering with the candidate: 100%" in done.stderr
    assert not (tmp_path / "data").exists()
    assert not list(scratch.glob("fairlane-*"))


@pytest.mark.long
def test_damaged_weights_fail_the_threshold_whatever_the_environment_says(arguments, model, tmp_path):
    damaged = shutil.copytree(model, tmp_path / "damaged", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors, name = load_file(model / "model.safetensors"), "model.layers.1.mlp.down_proj.weight"
    save_file(tensors | {name: torch.roll(tensors[name], 1, 0)}, damaged / "model.safetensors")
    done = run(*arguments(candidate=f'model = "{damaged}"'), "--min-agreement", "0.9", FAIRLANE_MODEL=str(model))
    assert done.returncode == 1
    assert "is below --min-agreement 0.9" in done.stderr
    assert "Changed answers" in done.stdout
    assert "Line 4, r3, KL" in done.stdout


@pytest.mark.long
def test_a_request_that_only_the_candidate_refuses_counts_against_it(arguments):
    done = run(*arguments(candidate="max_model_len = 128", bodies=BODIES[2:4]), "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert report["top1_agreement"] == 20 / 27
    assert "too long" in report["changes"][0]["candidate"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"base": "max_model_len = 5000"}, "the base could not run: --max-model-len 5000 exceeds"),
        ({"bodies": BODIES[-1:]}, "line 1: temperature must be"),
    ],
)
def test_a_base_that_gives_nothing_to_compare_says_why(arguments, given, cause):
    done = run(*arguments(**given))
    assert done.returncode == 1
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("given", "flags", "cause"),
    [
        ({}, ["--min-agreement", "95"], "from 0 to 1"),
        ({}, ["--min-agreement", "nan"], "from 0 to 1"),
        ({"candidate": 'quantisation = "int4"'}, [], "did you mean quantization?"),
        ({"candidate": 'model = "./nowhere"'}, [], "b.toml: ./nowhere is not a folder"),
        ({"bodies": []}, [], "The file has no requests"),
        ({"bodies": [("/v1/moderations", {})]}, [], "line 1: url must be"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(arguments, given, flags, cause):
    result = CliRunner().invoke(main, [*arguments(**given), *flags])
    assert result.exit_code
    assert cause in result.output


def test_a_threshold_needs_one_tokenizer(arguments, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    (other / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}))
    result = CliRunner().invoke(main, [*arguments(candidate=f'model = "{other}"'), "--min-agreement", "0.5"])
    assert (result.exit_code, "the same tokenizer" in result.output) == (1, True)


def test_kv_compression_is_refused_as_its_logits_would_be_the_full_caches(arguments):
    result = CliRunner().invoke(main, arguments(candidate='kv_compression = "h2o"'))
    assert result.exit_code
    assert "b.toml: kv_compression cannot be compared" in result.output
