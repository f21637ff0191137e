"""Random grouped weights, in the shapes that exercise each kernel's edges."""

import torch

from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups

SHAPES = {
    "groups of 32": {"inputs": 1376, "group_size": 32, "dtype": torch.bfloat16, "has_zeros": False},
    "groups of 64, with input scales": {"inputs": 1345, "group_size": 64, "input_scales": True},
    "groups of 128, in act-order": {"inputs": 1408, "group_size": 128, "act_order": True},
    "groups of 16": {"inputs": 80, "group_size": 16},
    "one group": {"inputs": 701, "group_size": 701, "dtype": torch.float32},
    "a shard in act-order": {"inputs": 1024, "group_size": 128, "act_order": True, "columns": slice(300, 812)},
    "a shard that cuts groups": {"inputs": 1024, "group_size": 128, "columns": slice(200, 550)},
}


def random_weight(
    code,
    outputs,
    *,
    inputs,
    group_size,
    dtype=torch.float16,
    has_zeros=True,
    act_order=False,
    input_scales=False,
    columns=slice(None),
    seed=0,
):
    generator, groups = torch.Generator().manual_seed(seed), even_groups(inputs, group_size)
    shape = outputs, int(groups[-1]) + 1
    codes = torch.randint(1 << code.bits, (outputs, inputs), dtype=torch.uint8, generator=generator)
    if code == Code.FP8:
        codes = (torch.randn(outputs, inputs, generator=generator) * 80).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = (0.2 + torch.rand(shape, generator=generator)) / (40 if code.bits == 4 else 700)
    zeros = torch.randint(1 << code.bits, shape, dtype=torch.uint8, generator=generator)
    return GroupedWeight(
        code,
        codes,
        scales.to(dtype),
        groups[torch.randperm(inputs, generator=generator)] if act_order else groups,
        zeros if has_zeros and code.zero else None,
        0.1 + 0.9 * torch.rand(inputs, generator=generator) if input_scales else None,
    ).columns(columns)
