"""The Triton backend's GEMM on grouped weights, against the reference."""

from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends.base import GroupedProjection, MoEParams
from fairlane.engine.backends.gate import SILU
from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.backends.triton.kernels.chip import Chip
from tests.engine.backends.triton.test_layers import backends, both
from tests.support.gpu import DEVICE, DTYPES, TOLERANCES, assert_close
from tests.support.grouped import SHAPES, random_weight

each_code = pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@each_code
@pytest.mark.parametrize("shape", SHAPES)
def test_products_match_the_reference(code, shape):
    dtype, weight = DTYPES[-1], random_weight(code, 70, **SHAPES[shape])
    x, projection = torch.randn(3, weight.codes.shape[1]), GroupedProjection(weight, torch.randn(70).to(dtype))
    pairs = zip(backends(dtype), both(x, dtype), strict=True)
    assert_close(
        *(backend.linear(own, backend.pack_grouped([projection])) for backend, own in pairs), TOLERANCES[dtype]
    )


@each_dtype
@pytest.mark.parametrize("rows", [1, 40, 300])
def test_gated_products_match_the_reference_in_each_tile(dtype, rows):
    x, weight = torch.randn(rows, 128), random_weight(Code.INT4, 44, inputs=128, group_size=64, input_scales=True)
    pairs = zip(backends(dtype), both(x, dtype), strict=True)
    results = (b.linear(own, b.pack_grouped([GroupedProjection(weight)], gate=SILU)) for b, own in pairs)
    assert_close(*results, 2 * TOLERANCES[dtype])


@each_code
@each_dtype
def test_every_code_has_exactly_its_value(code, dtype):
    codes = torch.arange(256).remainder(1 << code.bits).to(torch.uint8).expand(3, 256).clone()
    codes[(codes & 0x7F == 0x7F) & (code == Code.FP8)] = 0
    weight, (backend, _) = GroupedWeight(code, codes, torch.ones(3, 2), even_groups(256, 128)), backends(dtype)
    ours = backend.linear(both(torch.eye(256), dtype)[0], backend.pack_grouped([GroupedProjection(weight)]))
    assert torch.equal(backend.read(ours).T, weight.dequantize())


@pytest.mark.parametrize(
    ("code", "share", "scale_bytes"),
    [
        (Code.FP8, lambda scales: scales[even_groups(300, 128)], 3 * 3 * 4),
        (Code.FP8, lambda scales: scales[:, :1].expand(-1, 3), 300 * 4),
        (Code.FP8, lambda scales: scales[:1, :1].expand(300, 3), 3 * 4),
        (Code.FP4, lambda scales: scales.log2().round().exp2(), 300 * 3),
    ],
    ids=["by block", "by output", "by tensor", "powers of two"],
)
def test_scales_that_are_shared_or_powers_of_two_take_no_more_room_than_they_need(code, share, scale_bytes):
    weight = random_weight(code, 300, inputs=384, group_size=128, dtype=torch.float32)
    weight, x, (backend, _) = replace(weight, scales=share(weight.scales)), torch.randn(2, 384), backends(torch.float32)
    matrix = backend.pack_grouped([GroupedProjection(weight)])
    assert matrix.nbytes == 300 * 384 * code.bits // 8 + scale_bytes
    assert_close(backend.linear(x.to(DEVICE.where), matrix), x @ weight.dequantize().T, TOLERANCES[torch.float32])


def test_split_inputs_add_up_with_the_bias_once():
    weight, x, bias = random_weight(Code.INT4, 20, inputs=1024, group_size=64), torch.randn(2, 1024), torch.randn(20)
    backend = TritonBackend(torch.float32, DEVICE.where, Chip(DEVICE.chip.capability, 132))
    ours = backend.linear(x.to(DEVICE.where), backend.pack_grouped([GroupedProjection(weight, bias)]))
    assert_close(ours, x @ weight.dequantize().T + bias, TOLERANCES[torch.float32])


@each_code
def test_each_expert_has_its_own_order_of_inputs(code):
    def matrix(backend, outputs, inputs, gate):
        shape = {"inputs": inputs, "group_size": 32, "input_scales": True}
        weights = [random_weight(code, outputs, **shape, act_order=seed > 0, seed=seed) for seed in range(4)]
        experts = [GroupedProjection(weight, torch.linspace(0, seed, outputs)) for seed, weight in enumerate(weights)]
        return backend.pack_grouped(experts, count=4, gate=gate)

    dtype, x, logits, results = DTYPES[-1], torch.randn(11, 96), torch.randn(11, 4), []
    for backend, own in zip(backends(dtype), both(x, dtype), strict=True):
        experts = MoEParams(matrix(backend, 128, 96, SILU), matrix(backend, 96, 64, None), range(4), 2, True)
        results.append(backend.moe(own, backend.to_device(logits), experts))
    assert_close(*results, 3 * TOLERANCES[dtype])
