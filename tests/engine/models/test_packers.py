"""Each quantized layout as its makers' own code packs and unpacks it. `make test-packers` installs that code."""

import importlib
import json
import sys
import types
from importlib.util import find_spec

import pytest
import torch
import transformers
from transformers.integrations import finegrained_fp8, mxfp4

from tests.engine.models.test_quantized import assert_logits
from tests.support.families import FAMILY_CASES
from tests.support.quantized import WIDE, quantize_folder, round_to_integers, shuffled_groups
from tests.support.tiny_models import save_tiny

pytestmark = [pytest.mark.packers, pytest.mark.filterwarnings("default")]


def bare_import(name, monkeypatch):
    """Without the packages' __init__ files, which need their whole tool chains."""
    parts = name.split(".")
    (root,) = find_spec(parts[0]).submodule_search_locations
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = ["/".join([root, *parts[1:depth]])]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)


def linear_of(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.weight.data = weight
    return linear


def test_autoawq(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "awq.utils.utils", types.SimpleNamespace(get_best_device=lambda: "cpu"))
    gemm = bare_import("awq.modules.linear.gemm", monkeypatch)

    def pack(name, weight):
        _, scales, zeros, rounded = round_to_integers(weight, 4, torch.arange(weight.shape[1]) // 32)
        layer = gemm.WQLinear_GEMM.from_linear(linear_of(rounded), 4, 32, scales=scales.T, zeros=zeros.T)
        return layer.state_dict(), gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T

    save_tiny(tmp_path, "Llama", **WIDE)
    config = json.loads(json.dumps(transformers.AwqConfig(bits=4, group_size=32).to_dict()))
    assert_logits(tmp_path, quantize_folder(tmp_path, config, pack))


@pytest.mark.parametrize(("bits", "size", "act_order"), [(4, 32, False), (4, 64, True), (8, 128, True), (4, -1, False)])
def test_autogptq(tmp_path, monkeypatch, bits, size, act_order):
    module = bare_import("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)

    def pack(name, weight):
        inputs = weight.shape[1]
        width = inputs if size < 0 else size
        groups = shuffled_groups(name, inputs, width) if act_order else torch.arange(inputs) // width
        _, scales, zeros, rounded = round_to_integers(weight, bits, groups)
        layer = module.QuantLinear(bits, size, inputs, len(weight), False, weight_dtype=torch.float32)
        layer.pack(linear_of(rounded), scales.float(), zeros, groups.int())
        return layer.state_dict(), layer(torch.eye(inputs)).T

    save_tiny(tmp_path, "Llama", **WIDE)
    config = json.loads(json.dumps(transformers.GPTQConfig(bits, group_size=size, desc_act=act_order).to_dict()))
    assert_logits(tmp_path, quantize_folder(tmp_path, config, pack))


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP4A16"]
)
def test_compressed_tensors(tmp_path, preset):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments, form = scheme.weights, infer_module_format(torch.nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(form.value)

    def pack(name, weight):
        whole_height = len(weight) if arguments.strategy == "tensor" else 1
        height, width = arguments.block_structure or (whole_height, arguments.group_size or weight.shape[1])
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(
            *((low[0], high[0]) if arguments.strategy == "tensor" else (low, high)), arguments
        )
        stored = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    save_tiny(tmp_path, "Llama", **WIDE | {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64})
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=form.value, quantization_status="compressed")
    assert_logits(tmp_path, quantize_folder(tmp_path, json.loads(json.dumps(config.model_dump(), default=str)), pack))


@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_transformers_fp8_blocks(tmp_path, scale_fmt):
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_fmt)
    quantizer = types.SimpleNamespace(quantization_config=config)

    def pack(name, weight):
        stored = finegrained_fp8.Fp8Quantize(quantizer).convert({name: weight})
        dense = finegrained_fp8.Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
        return {key.rpartition(".")[2]: each for key, each in stored.items()}, dense

    save_tiny(tmp_path, "Llama", **WIDE)
    assert_logits(tmp_path, quantize_folder(tmp_path, json.loads(json.dumps(config.to_dict())), pack))


def test_transformers_reading_of_mxfp4(tmp_path):
    def pack(name, weight):
        (experts, inputs, outputs), stem = weight.shape, name.rpartition(".")[2]
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
        dense = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{stem}_blocks": blocks, f"{stem}_scales": scales}, dense

    save_tiny(tmp_path, "GptOss", **FAMILY_CASES["gpt_oss"][1] | WIDE)
    assert_logits(tmp_path, quantize_folder(tmp_path, {"quant_method": "mxfp4"}, pack, "_proj$"))
