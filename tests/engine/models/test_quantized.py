"""Quantized checkpoints give the logits that transformers gives for their dequantized weights."""

import json
import re
from contextlib import closing
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from fairlane.config import Settings
from fairlane.engine.models.loader import read_config
from fairlane.engine.models.quantized.gptq import Gptq
from fairlane.engine.startup.memory_plan import plan_memory, resolve_settings
from fairlane.engine.startup.runners import cpu_backend, load_cpu_runner
from fairlane.engine.startup.self_check import check_kernels
from fairlane.errors import StartupError
from tests.support.families import FAMILY_CASES
from tests.support.quantized import (
    AWQ,
    FP8,
    GPTQ,
    LAYOUTS,
    LINEAR,
    WIDE,
    awq,
    compressed_config,
    gptq,
    quantize_folder,
    round_to_fp8,
    round_to_mxfp4,
    words,
)
from tests.support.tiny_models import QWEN_EXPERTS, build, logits_at, random_tokens, save_tiny

SHAPES = {"dense": ("Qwen2", WIDE), "experts": ("Qwen3Moe", QWEN_EXPERTS | WIDE | {"moe_intermediate_size": 96})}
TOKENS, ENDS = random_tokens(20), [1, 9, 19, 20]
each_backend = pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.long)])


def saved(folder, layout, shape="dense"):
    save_tiny(folder, SHAPES[shape][0], **SHAPES[shape][1])
    return quantize_folder(folder, *LAYOUTS[layout])


def assert_logits(folder, model, tolerance=3e-5, **settings):
    """`tolerance` is for the root mean square error, over the logits' standard deviation."""
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0, [end - 1 for end in ENDS]]
    with closing(build(folder, **settings)) as parts:
        ours = logits_at(parts.runner, TOKENS, ENDS)
    assert (ours - expected).square().mean().sqrt() < tolerance * expected.std()


def change_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_its_dequantized_weights(tmp_path, layout, shape):
    model = saved(tmp_path, layout, shape)
    assert_logits(tmp_path, model, backend="reference")
    assert_logits(tmp_path, model)
    assert_logits(tmp_path, model, 5e-3, kv_cache_dtype="auto")  # and so int16 inputs


@pytest.mark.long
@pytest.mark.parametrize("layout", ["awq", "gptq act-order", "fp8 block", "compressed int8", "compressed mxfp4"])
def test_tritons_kernels_match_them_too(tmp_path, layout):
    assert_logits(tmp_path, saved(tmp_path, layout, "experts"), backend="triton")


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "shape"),
    [("awq", "dense"), ("gptq act-order", "dense"), ("fp8 block", "dense"), ("compressed mxfp4", "experts")],
)
def test_two_tensor_shards_match_them_too_though_they_cut_groups(tmp_path, layout, shape):
    assert_logits(tmp_path, saved(tmp_path, layout, shape), tensor_parallel_size=2, threads=1)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["gptq act-order", "fp8 block"])
def test_so_do_two_that_each_have_a_copy_of_the_one_kv_head(tmp_path, layout):
    save_tiny(tmp_path, "Qwen2", **WIDE | {"num_key_value_heads": 1})
    assert_logits(tmp_path, quantize_folder(tmp_path, *LAYOUTS[layout]), tensor_parallel_size=2, threads=1)


@pytest.mark.parametrize("case", FAMILY_CASES)
def test_every_family_reads_quantized_layers(tmp_path, case):
    save_tiny(tmp_path, FAMILY_CASES[case][0], **FAMILY_CASES[case][1])
    layers = r"layers\..*(proj|proj_\w+|mlp\.(input|output)_linear)\.weight$"
    assert_logits(tmp_path, quantize_folder(tmp_path, *LAYOUTS["gptq act-order"], r"^(?!.*router).*" + layers))


@each_backend
def test_gpt_oss_reads_its_experts_in_mxfp4(tmp_path, backend):
    def pack(name, weight):
        packed, scales, dense = round_to_mxfp4(weight.transpose(1, 2))
        stem = name.rpartition(".")[2]
        return {f"{stem}_blocks": packed, f"{stem}_scales": scales}, dense.transpose(1, 2)

    save_tiny(tmp_path, "GptOss", **FAMILY_CASES["gpt_oss"][1] | WIDE)
    assert_logits(tmp_path, quantize_folder(tmp_path, {"quant_method": "mxfp4"}, pack, "_proj$"), backend=backend)


def test_experts_in_one_tensor_are_read_in_fp8(tmp_path):
    def pack(name, weight):
        codes, scales, dense = map(torch.stack, zip(*(round_to_fp8(each, 32, 32) for each in weight), strict=True))
        return {"weight": codes, "weight_scale_inv": scales}, dense

    save_tiny(tmp_path, "GraniteMoe", num_local_experts=3, num_experts_per_tok=2)
    config = FP8 | {"weight_block_size": [32, 32]}
    assert_logits(tmp_path, quantize_folder(tmp_path, config, pack, r"put_linear\.weight$"))


@each_backend
@pytest.mark.parametrize(
    ("config", "pack", "layers"),
    [
        (AWQ, awq, r"(q|v|up|down)_proj\.weight$"),
        (GPTQ | {"group_size": 32}, partial(gptq, act_order=True, shared=False), LINEAR),
        (
            GPTQ | {"group_size": 32, "dynamic": {"+:.*k_proj": {"bits": 8, "group_size": 64}}},
            lambda name, weight: gptq(name, weight, *((8, 64) if "k_proj" in name else ())),
            r"(proj|lm_head)\.weight$",
        ),
    ],
    ids=["some left out", "each in its own order", "other bits, and the LM head"],
)
def test_projections_of_one_input_may_be_quantized_in_different_ways(tmp_path, backend, config, pack, layers):
    save_tiny(tmp_path, "Qwen2", **WIDE)
    assert_logits(tmp_path, quantize_folder(tmp_path, config, pack, layers), backend=backend)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_gptq_zero_of_0_is_read_as_its_quantizer_wrote_it(bits):
    zeros = torch.tensor([[0, 3, 0, 0, 15, 1, 0, 8]])
    by_field = Gptq("gptq", bits)._zeros(words((zeros - 1) % (1 << bits), bits), bits)
    borrowing = words(zeros, bits) - words(torch.ones_like(zeros), bits)
    by_word = Gptq("gptq", bits, meta={"quantizer": ["gptqmodel:2.2.0"]})._zeros(borrowing, bits)
    assert by_field.tolist() == by_word.tolist() == zeros.tolist()


def test_a_bias_of_zeros_that_the_model_lacks_is_ignored_and_any_other_refused(tmp_path):
    model, name = saved(tmp_path, "gptq"), "model.layers.0.mlp.up_proj.bias"
    change_tensors(tmp_path, lambda tensors: tensors.update({name: torch.zeros(224)}))
    assert_logits(tmp_path, model)
    change_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(224)}))
    with pytest.raises(StartupError, match=f"does not account for, such as {name}"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method "bitsandbytes" is not supported; supported: "awq", '),
        ({"load_in_4bit": True}, "missing required field `quant_method`"),
        ("awq", "quantization_config: Expected `object`"),
        (AWQ | {"version": "gemv"}, 'version "gemv"'),
        (AWQ | {"backend": "llm-awq"}, "backend llm-awq"),
        (AWQ | {"bits": 3}, "bits 3"),
        (AWQ | {"zero_point": False}, "zero_point false"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format "marlin"'),
        (FP8 | {"fmt": "e5m2"}, 'fmt "e5m2"'),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (
            compressed_config("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16, strategy="tensor_group"),
            "nvfp4-pack-quantized",
        ),
        (compressed_config("marlin-24", num_bits=4), 'format "marlin-24"'),
        (compressed_config("pack-quantized", num_bits=3), "num_bits 3"),
        (
            compressed_config("int-quantized") | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse-24-bitmask",
        ),
        (compressed_config("int-quantized") | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed_config("int-quantized") | {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
    ],
)
def test_a_scheme_that_is_not_understood_is_refused_by_name(tmp_path, config, named):
    save_tiny(tmp_path, "Llama")
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    with pytest.raises(StartupError, match=re.escape(named)):
        read_config(tmp_path)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("layout", "part", "change", "named"),
    [
        ("awq", "qzeros", None, f"no tensor {UP}.qzeros"),
        (
            "awq",
            "qweight",
            lambda each: each.T.contiguous(),
            "qweight has shape [28, 192], but config.json implies [192, 28]",
        ),
        ("awq", "qweight", lambda each: each.short(), "qweight is stored as int16, but config.json implies int32"),
        ("gptq", "scales", lambda each: each[:1], "scales has shape"),
        ("gptq", "g_idx", lambda each: each + 1, "g_idx names groups outside 0 to 1"),
        ("gptq act-order", "g_idx", None, "g_idx is missing or unset"),
        (
            "compressed int4 with zeros, act-order",
            "weight_g_idx",
            lambda each: each * 0 - 1,
            "g_idx is missing or unset",
        ),
        ("fp8 block", "weight_scale_inv", None, "weight is stored as float8_e4m3fn"),
        ("fp8 block", "weight_scale_inv", lambda each: each[:1], "has shape [1, 2], but config.json implies [2, 2]"),
        ("compressed int4 with zeros, act-order", "weight_zero_point", None, "weight_zero_point is missing"),
        ("compressed int4", "weight_scale", None, f"no tensor {UP}.weight_scale"),
    ],
)
def test_tensors_that_do_not_fit_their_scheme_are_named(tmp_path, layout, part, change, named):
    saved(tmp_path, layout)
    name = f"{UP}.{part}"
    change_tensors(tmp_path, lambda found: found.update({name: change(found[name])}) if change else found.pop(name))
    with pytest.raises(StartupError, match=re.escape(named)):
        build(tmp_path)


def test_packed_tensors_with_no_scheme_and_a_flag_beside_one_are_explained(tmp_path):
    saved(tmp_path, "awq")
    with pytest.raises(StartupError, match="already quantized, as awq int4; leave out --quantization"):
        build(tmp_path, quantization="int4")
    (tmp_path / "config.json").write_text((tmp_path / "dequantized/config.json").read_text())
    with pytest.raises(StartupError, match="no quantization_config that describes it"):
        build(tmp_path)


def test_a_checkpoint_with_only_kv_scales_loads_as_an_unquantized_one(tmp_path):
    model, path = save_tiny(tmp_path, "Llama"), tmp_path / "config.json"
    config = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"type": "float"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    change_tensors(tmp_path, lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": torch.ones(1)}))
    assert read_config(tmp_path).scheme is None
    assert_logits(tmp_path, model)


def test_an_expert_whose_gate_and_up_differ_in_order_is_refused(tmp_path):
    save_tiny(tmp_path, SHAPES["experts"][0], **SHAPES["experts"][1])
    quantize_folder(tmp_path, GPTQ | {"group_size": 32}, partial(gptq, act_order=True, shared=False))
    with pytest.raises(StartupError, match=r"experts\.gate_up_proj .* the same g_idx"):
        build(tmp_path)


@pytest.mark.parametrize("layout", ["awq", "gptq act-order", "fp8 block", "compressed int4", "compressed mxfp4"])
def test_the_plan_and_the_loaded_weights_are_within_a_tenth_of_the_file(tmp_path, layout):
    save_tiny(tmp_path, "Llama", dtype=torch.float16, **WIDE | {"hidden_size": 512, "intermediate_size": 1024})
    quantize_folder(tmp_path, *LAYOUTS[layout])
    file_bytes = (tmp_path / "model.safetensors").stat().st_size
    planned = plan_memory(Settings(model=str(tmp_path), device="cpu"), 8 << 30).weight_bytes
    assert build(tmp_path, kv_cache_dtype="auto").capacity.weight_bytes == pytest.approx(file_bytes, rel=0.1)
    assert planned == pytest.approx(file_bytes, rel=0.1)


@pytest.mark.parametrize("layout", ["gptq act-order", "fp8 block", "compressed int8", "compressed mxfp4"])
def test_the_self_check_runs_the_checkpoints_kernels(tmp_path, layout):
    def load(own, source, size):
        runner = load_cpu_runner(own, source, cpu_backend(own), size)
        assert runner.model.layers[0].mlp.down_proj.matrix.encoding.code == config.scheme.typical.code
        return runner

    saved(tmp_path, layout)
    config = read_config(tmp_path)
    check_kernels(resolve_settings(Settings(device="cpu", backend="cpu"), config, torch.bfloat16), config, load)
