"""Every family's logits against transformers in float32, through prefill chunks and decode steps."""

import dataclasses
import json
import re
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from fairlane.engine.distributed.shard import Shard
from fairlane.engine.kv_cache.spec import FullAttentionSpec, SlidingWindowSpec
from fairlane.engine.models.loader import read_config
from fairlane.engine.models.registry import FAMILIES
from fairlane.errors import StartupError
from fairlane.gateway.pipeline.generation_config import read_defaults
from tests.support.families import FAMILY_CASES, GEMMA, GROUPED, LATENT, LONG_ROPE, QWEN
from tests.support.tiny_models import (
    EXPERTS,
    MULTIPLIERS,
    QWEN_EXPERTS,
    SHAPE,
    build,
    logits_at,
    random_tokens,
    randomized,
    save_tiny,
)

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0}
SCALED = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 11}
STACKED = {"save": {"save_original_format": False}}

CASES = {
    "llama": ("Llama", {}),
    "llama-tied-bfloat16": ("Llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "llama-float16-no-gqa": ("Llama", {"dtype": torch.float16, "num_key_value_heads": 6}),
    "llama-biases-sharded": ("Llama", {"attention_bias": True, "mlp_bias": True, "save": {"max_shard_size": "40KB"}}),
    "llama-wide-heads-mqa": ("Llama", {"head_dim": 96, "num_key_value_heads": 1}),
    "llama-llama3-rope": ("Llama", {"rope_parameters": LLAMA3 | SCALED, "head_dim": 32}),
    "llama-linear-rope": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "mistral": ("Mistral", {"sliding_window": None}),
    "mistral-window": ("Mistral", {"sliding_window": 7, "head_dim": 16}),
    "qwen2": ("Qwen2", {}),
    "qwen2-window-in-one-layer": ("Qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2-yarn": ("Qwen2", {"rope_parameters": YARN | SCALED}),
    "qwen3": ("Qwen3", {"head_dim": 128, "attention_bias": True}),
    "qwen3-tuned-yarn": (
        "Qwen3",
        {"rope_parameters": YARN | SCALED | {"beta_fast": 4, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "granite": ("Granite", MULTIPLIERS | {"tie_word_embeddings": True}),
    "granitemoe": ("GraniteMoe", MULTIPLIERS | EXPERTS | {"dtype": torch.bfloat16}),
    "granitemoe-stacked": ("GraniteMoe", EXPERTS | STACKED),
    "mixtral": ("Mixtral", EXPERTS | {"sliding_window": 20}),
    "mixtral-stacked": ("Mixtral", EXPERTS | STACKED),
    "qwen3moe": ("Qwen3Moe", QWEN_EXPERTS | WINDOW),
    "qwen3moe-normalised-with-an-mlp-layer": (
        "Qwen3Moe",
        QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    "qwen3moe-sparse-step": ("Qwen3Moe", QWEN_EXPERTS | {"decoder_sparse_step": 2}),
    **FAMILY_CASES,
    "llama-gelu": ("Llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "granitemoehybrid-dense-without-rope": (
        "GraniteMoeHybrid",
        FAMILY_CASES["granitemoehybrid"][1] | {"num_local_experts": 0, "position_embedding_type": "nope"},
    ),
    "gemma3-capped-bfloat16": ("Gemma3", GEMMA | {"final_logit_softcapping": 2.0, "dtype": torch.bfloat16}),
    "glm4_moe-stacked-one-group": ("Glm4Moe", GROUPED | STACKED | {"n_group": 1, "topk_group": 1, "head_dim": 8}),
    "deepseek_v3-whole-queries": (
        "DeepseekV3",
        GROUPED
        | LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
    ),
    "qwen3_5-wide-state": ("Qwen3_5", QWEN | {"linear_value_head_dim": 70, "linear_conv_kernel_dim": 2}),
}
TOKENS = random_tokens(120)
ENDS = [1, 2, 19, 20, 21, 32, 33, 110, *range(111, 121)]


def assert_matches(model, folder, **settings):
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, [end - 1 for end in ENDS]]
    torch.testing.assert_close(logits_at(build(folder, **settings).runner, TOKENS, ENDS), expected, atol=5e-5, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(tmp_path, case, backend):
    family, config = CASES[case]
    assert_matches(save_tiny(tmp_path, family, **config), tmp_path, backend=backend)


@pytest.mark.parametrize(("kind", "scaling"), [("rope_type", LLAMA3), ("type", YARN)])
def test_the_older_spelling_of_rope_settings_means_the_same(tmp_path, kind, scaling):
    model = save_tiny(tmp_path, "Llama", rope_parameters=scaling | SCALED)
    config = json.loads((tmp_path / "config.json").read_text())
    old = config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"], old[kind] = old.pop("rope_theta"), old.pop("rope_type")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(model, tmp_path)


def change_config(folder, **change):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def assert_means_the_same(folder):
    assert_matches(AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"), folder)


@pytest.mark.parametrize(
    "change",
    [
        {"architectures": ["FSDPLlamaForCausalLM"]},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": None},
        {"rope_parameters": YARN | {"rope_theta": 500.0}, "original_max_position_embeddings": 64},
        {"rope_parameters": YARN | SCALED, "original_max_position_embeddings": 32},
        {"rope_parameters": LLAMA3 | SCALED, "original_max_position_embeddings": 32},
        {"rope_parameters": YARN | SCALED | {"factor": None}},
        {
            "rope_parameters": {"rope_type": "linear", "factor": 2.0},
            "rope_scaling": YARN,
            "max_position_embeddings": 64,
        },
    ],
    ids=str,
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, change):
    save_tiny(tmp_path, "Llama")
    change_config(tmp_path, **change)
    assert_means_the_same(tmp_path)
    assert read_config(tmp_path).context_tokens == 256


@pytest.mark.parametrize("model_type", FAMILIES)
def test_keys_that_a_config_leaves_out_have_transformers_defaults(tmp_path, model_type):
    sizes = {"vocab_size": 9, "hidden_size": 1024, "intermediate_size": 8, "num_hidden_layers": 2}
    given = sizes | {"model_type": model_type, "num_attention_heads": 64}
    given |= {"layer_types": ["attention"] * 2} if model_type == "granitemoehybrid" else {"num_hidden_layers": 8}
    (tmp_path / "config.json").write_text(json.dumps(given))
    ours = read_config(tmp_path)
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)  # which writes every key
    theirs = read_config(tmp_path)
    assert ours == theirs
    # These keys have several spellings, and are compared above as the layers' shapes.
    shapes = {"num_key_value_heads", "head_dim", "sliding_window", "layer_types", "num_experts", "mlp_only_layers"}
    shapes |= {"per_layer_config", "no_rope_layers", "num_nextn_predict_layers"}
    for key in set(ours.hf.__struct_fields__) - shapes:
        assert getattr(ours.hf, key) == getattr(theirs.hf, key), key


# Keys of transformers' configs that matter only to training, to its own runtime, or to the tokenizer.
INERT_KEYS = re.compile(
    r".*(dropout|pdrop|token_id)|initializer_range|use_cache|pretraining_tp|.*router_.*|rope_parameters"
    r"|mamba_.*|time_step_limit|vocab_size_per_layer_input"  # Mamba is refused, and the last shows in a tensor's shape
)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_key_that_transformers_knows_is_read_or_refused(model_type):
    ours, fields = FAMILIES[model_type].hf_class, dataclasses.fields(CONFIG_MAPPING[model_type])
    keys = {field.name for field in fields} - {field.name for field in dataclasses.fields(PreTrainedConfig)}
    assert "vocab_size" in keys
    assert {key for key in keys if not INERT_KEYS.fullmatch(key)} <= {*ours.__struct_fields__, *ours.only_values}


@pytest.mark.parametrize("max_model_len", [None, 200])
def test_longrope_takes_its_long_factors_only_for_a_longer_max_model_len(tmp_path, max_model_len):
    scaling = {"partial_rotary_factor": 0.6, "original_max_position_embeddings": 64}
    model = save_tiny(tmp_path, "Phi3", rope_parameters=LONG_ROPE, **scaling)
    parts, length = build(tmp_path, max_model_len=max_model_len), 120 if max_model_len else 64
    assert parts.context_tokens == (max_model_len or 64)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS[:length]])).logits[0, [9, length - 1]]
    torch.testing.assert_close(
        logits_at(parts.runner, TOKENS, [10, length], range(-(-length // 16))), expected, atol=5e-5, rtol=0
    )


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 60}


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    ("case", "vision"),
    [
        ("gemma3", VISION),
        ("gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
        ("qwen3_5", QWEN_VISION),
        ("qwen3_5_moe", QWEN_VISION),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(tmp_path, case, vision, original_format):
    family, text = FAMILY_CASES[case]
    model_class = getattr(transformers, f"{family}ForConditionalGeneration")
    torch.manual_seed(0)
    config = model_class.config_class(
        text_config=deepcopy(SHAPE | text | {"pad_token_id": 0}), vision_config=dict(vision)
    )
    randomized(model_class(config)).save_pretrained(tmp_path, save_original_format=original_format)
    assert_matches(model_class.from_pretrained(tmp_path, experts_implementation="eager"), tmp_path)
    (tmp_path / "generation_config.json").unlink()
    assert read_defaults(tmp_path).eos_token_id == 2


@pytest.mark.parametrize(
    ("case", "unused"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("qwen3_5", "mtp.fc.weight"),
        ("gemma4-shared-kv", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_generation_has_no_use_for_are_skipped_and_any_other_is_refused(tmp_path, case, unused):
    model, path = save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1]), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | {unused: torch.ones(3)}
    save_file(tensors, path)
    assert_matches(model, tmp_path)
    save_file(tensors | {"model.layers.1.self_attn.sinks": torch.ones(6)}, path)
    with pytest.raises(StartupError, match=r"such as model\.layers\.1\.self_attn\.sinks"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"]}, "Mamba layers are not supported"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not supported; only null is"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention true"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "an object for each of layer_types"),
        ("gemma4", {"use_bidirectional_attention": "all"}, 'use_bidirectional_attention "all"'),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window.*per_layer_config"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers leaves layer 1"),
        ("phi3", {"rope_parameters": LONG_ROPE}, "long_factor must have 5 numbers"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func "softmax" is not supported; only "sigmoid" is'),
        ("deepseek_v3", {"n_group": 5}, "n_group 5 must divide"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate false"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3}, "at least one full_attention"),
    ],
)
def test_a_key_that_would_change_the_result_is_refused_by_name(tmp_path, case, change, named):
    save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1])
    change_config(tmp_path, **{"partial_rotary_factor": None} | change)
    with pytest.raises(StartupError, match=named):
        build(tmp_path)


def test_each_layer_declares_its_cache_spec_before_the_weights_are_loaded(tmp_path):
    save_tiny(tmp_path, "Qwen2", **WINDOW, max_window_layers=1)
    config = read_config(tmp_path)
    assert config.cache_specs() == [FullAttentionSpec(2, 10), SlidingWindowSpec(2, 10, window=11)]
    assert config.cache_specs(Shard(rank=3, tensor_size=2, stages=2)) == [SlidingWindowSpec(1, 10, window=11)]
    assert [pool[0].numel() for pool in build(tmp_path).runner.model.cache.pools] == [2 * 2 * 10 * 16] * 2


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("model.embed_tokens", "lm_head"),
        lambda name: name.removeprefix("model."),
    ],
    ids=["only-lm-head", "base-model"],
)
def test_tied_weights_load_under_each_name_that_transformers_takes(tmp_path, rename):
    save_tiny(tmp_path, "Llama", tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    save_file({rename(name): tensor.clone() for name, tensor in load_file(path).items()}, path)
    assert_means_the_same(tmp_path)


def test_shards_may_have_any_name(tmp_path):
    save_tiny(tmp_path, "Llama", save={"max_shard_size": "40KB"})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0", "part-0"))
    for shard in tmp_path.glob("model-0*"):
        shard.rename(tmp_path / shard.name.replace("model-0", "part-0"))
    assert_means_the_same(tmp_path)
