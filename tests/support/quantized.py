"""Quantizes a tiny checkpoint's files into each layout, beside a copy with the dequantized weights.

These packers are written from the layouts' definitions. test_packers.py uses their makers' own.
"""

import json
import re
import shutil
import zlib
from functools import partial

import torch
import transformers
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
LINEAR = r"layers\..*(proj|proj_\w+|linear|\.w[123])\.weight$"
# Sizes that the layouts can hold: multiples of 32, and not all of 64.
WIDE = {
    "hidden_size": 192,
    "intermediate_size": 224,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def words(fields, bits, order=None):
    """Along the last dimension, lowest first."""
    each = 32 // bits
    fields = torch.nn.functional.pad(fields.long(), (0, -fields.shape[-1] % each)).unflatten(-1, (-1, each))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def shuffled_groups(name, inputs, size, *, shared=True):
    """Projections of one input have one order, as in a real checkpoint, unless it is not `shared`."""
    key = re.sub(r"([qkv]|gate|up)_proj", "", name) if shared else name
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(zlib.crc32(key.encode()))) // size


def round_to_integers(weight, bits, groups, *, symmetric=False, dtype=torch.float16):
    """Unsigned codes, scales, zeros, and what they stand for."""
    top, index = (1 << bits) - 1, groups.expand_as(weight)
    low, high = (
        torch.zeros(len(weight), int(groups.max()) + 1).scatter_reduce(1, index, weight, how)
        for how in ("amin", "amax")
    )
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 1 << (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def round_to_fp8(weight, height, width):
    rows, columns = torch.arange(len(weight)) // height, torch.arange(weight.shape[1]) // width
    blocks = rows[:, None] * (columns[-1] + 1) + columns
    scales = (
        torch.zeros(int(blocks.max()) + 1).scatter_reduce(0, blocks.flatten(), weight.abs().flatten(), "amax") / 448
    )
    codes = (weight / scales[blocks]).to(torch.float8_e4m3fn)
    return codes, scales.view(int(rows[-1]) + 1, -1), codes.float() * scales[blocks]


def round_to_mxfp4(weight):
    blocks = weight.unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = ((blocks / exponents.exp2())[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return packed, (exponents[..., 0] + 127).to(torch.uint8), (E2M1[codes] * exponents.exp2()).flatten(-2)


def awq(name, weight, size=32):
    codes, scales, zeros, dense = round_to_integers(weight, 4, torch.arange(weight.shape[1]) // size)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, dense


def gptq(name, weight, bits=4, size=32, act_order=False, shared=True, offset=1):
    inputs = weight.shape[1]
    groups = shuffled_groups(name, inputs, size, shared=shared) if act_order else torch.arange(inputs) // size
    codes, scales, zeros, dense = round_to_integers(weight, bits, groups)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words((zeros.T - offset) % (1 << bits), bits)}
    return tensors | {"scales": scales.T, "g_idx": groups.int()}, dense


def fp8(name, weight, block, part):
    codes, scales, dense = round_to_fp8(weight, *block)
    extra = {"input_scale": torch.tensor(0.1)} if scales.numel() == 1 else {}
    return {"weight": codes, part: scales.squeeze() if block == (10**6, 10**6) else scales} | extra, dense


def compressed(name, weight, bits=4, size=32, symmetric=True, act_order=False, is_packed=True):
    inputs = weight.shape[1]
    groups = shuffled_groups(name, inputs, size) if act_order else torch.arange(inputs) // size
    codes, scales, zeros, dense = round_to_integers(weight, bits, groups, symmetric=symmetric, dtype=torch.bfloat16)
    tensors = {"weight_scale": scales} | ({"weight_g_idx": groups.int()} if act_order else {})
    if not is_packed:
        return tensors | {
            "weight": (codes - 128).to(torch.int8),
            "weight_zero_point": (zeros - 128).to(torch.int8),
        }, dense
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors | {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(weight.shape)}, dense


def compressed_mxfp4(name, weight):
    packed, scales, dense = round_to_mxfp4(weight)
    return {"weight_packed": packed.flatten(1), "weight_scale": scales}, dense


def compressed_config(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ["lm_head"]}


AWQ, GPTQ, FP8 = (
    {"quant_method": "awq", "group_size": 32, "version": "GEMM"},
    {"quant_method": "gptq", "bits": 4},
    {"quant_method": "fp8"},
)
LAYOUTS = {
    "awq": (AWQ, awq),
    "gptq": (GPTQ | {"group_size": 128}, partial(gptq, size=128)),
    "gptq act-order": (GPTQ | {"group_size": 64, "desc_act": True}, partial(gptq, size=64, act_order=True)),
    "gptq v2 int8 channel": (
        GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, bits=8, size=10**6, offset=0),
    ),
    "fp8 tensor": (FP8 | {"activation_scheme": "static"}, partial(fp8, block=(10**6, 10**6), part="weight_scale")),
    "fp8 channel": (FP8, partial(fp8, block=(1, 10**6), part="weight_scale")),
    "fp8 block": (FP8 | {"weight_block_size": [128, 128]}, partial(fp8, block=(128, 128), part="weight_scale_inv")),
    "compressed fp8 block": (
        compressed_config("float-quantized", type="float", strategy="block", block_structure="16x32"),
        partial(fp8, block=(16, 32), part="weight_scale"),
    ),
    "compressed int4": (compressed_config("pack-quantized", num_bits=4, group_size=32), compressed),
    "compressed int4 with zeros, act-order": (
        compressed_config("pack-quantized", num_bits=4, group_size=32, symmetric=False, actorder="group"),
        partial(compressed, symmetric=False, act_order=True),
    ),
    "compressed int8 packed": (
        compressed_config("pack-quantized", group_size=64),
        partial(compressed, bits=8, size=64),
    ),
    "compressed int8": (
        compressed_config("int-quantized", strategy="channel"),
        partial(compressed, bits=8, size=10**6, is_packed=False),
    ),
    "compressed mxfp4": (
        compressed_config("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
        compressed_mxfp4,
    ),
}


def quantize_folder(folder, config, pack, layers=LINEAR):
    """Rewrites the folder. `pack(name, weight)` gives the tensors that replace a weight, and what they stand for.

    Returns transformers' float32 model of the dequantized weights.
    """
    stored, dense = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if not re.search(layers, name):
            stored[name], dense[name] = tensor, tensor.float()
            continue
        parts, dense[name] = pack(name, tensor.float())
        stored |= {f"{name.rpartition('.')[0]}.{part}": each.contiguous() for part, each in parts.items()}
    assert stored.keys() != dense.keys()
    copy = shutil.copytree(folder, folder / "dequantized", ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: each.contiguous() for name, each in dense.items()}, copy / "model.safetensors", {"format": "pt"})
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return transformers.AutoModelForCausalLM.from_pretrained(copy, dtype=torch.float32, experts_implementation="eager")
