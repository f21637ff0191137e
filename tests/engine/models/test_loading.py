import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from fairlane.errors import StartupError
from tests.support.tiny_models import EXPERTS, build, logits_at, save_tiny


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, "Qwen2")
    return tmp_path


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}, "own code"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"0": {"hidden_act": "gelu"}}}, "per_layer_config"),
        (
            {"rope_scaling": {"type": "linear", "factor": 2}, "rope_parameters": {"rope_theta": 1e6}},
            "rope_theta 1000000.0 would be lost",
        ),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, 'quant_method "hqq"'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters type 'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "rope_parameters has llama_4_scaling_beta"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"model_type": "gemma3"}, "needs the object text_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"intermediate_size": 71}, r"gate_proj.weight has shape \[70, 60\]"),
        ({"num_hidden_layers": 3, "layer_types": None}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1, "layer_types": None}, "does not account for, such as model.layers.1"),
    ],
)
def test_an_unsupported_or_wrong_config_is_refused_by_name(folder, change, named):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(StartupError, match=named):
        build(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_model_len": 257}, "--max-model-len 257 exceeds this model's 256"),
        ({"kv_cache_memory": 100}, "less than one KV page"),
        ({"kv_cache_memory": 1 << 50}, "is free of"),
    ],
)
def test_settings_that_do_not_fit_are_refused_with_the_numbers(folder, settings, named):
    with pytest.raises(StartupError, match=named):
        build(folder, **settings)


def test_a_file_that_was_cut_short_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        build(folder)


def test_a_clone_without_its_large_files_is_told_so(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        build(folder)


def test_a_missing_shard_is_named(tmp_path):
    save_tiny(tmp_path, "Llama", save={"max_shard_size": "40KB"})
    (shard := sorted(tmp_path.glob("model-*"))[1]).unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("damage", "named"), [(lambda t: t.to(torch.int8), "stored as int8"), (lambda t: t * torch.nan, "not finite")]
)
def test_unusable_weights_are_refused(folder, damage, named):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.norm.weight"] = damage(tensors["model.norm.weight"])
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=named):
        build(folder)


def test_the_pool_bounds_the_context(folder):
    parts = build(folder, kv_cache_memory=2 * 2 * 2 * 10 * 4 * 100)  # layers, K and V, heads, head_dim, bytes, tokens
    assert parts.capacity.kv_tokens == parts.context_tokens == 96


def test_dummy_weights_need_only_the_config(tmp_path):
    save_tiny(tmp_path, "Mixtral", **EXPERTS)
    (tmp_path / "model.safetensors").unlink()
    assert logits_at(build(tmp_path, load_format="dummy").runner, [1, 2, 3], [3]).std() > 0
