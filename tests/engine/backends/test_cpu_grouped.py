"""The CPU backend's GEMM on grouped weights, for each kind of code and of input."""

from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends.base import GroupedProjection, MoEParams, Projection
from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.cpu.encodings import EXPANDED_ENCODINGS, INT4_BY_INT8
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS
from fairlane.engine.backends.gate import SILU
from fairlane.engine.backends.grouped import Code, GroupedWeight, even_groups
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.layers.quantization.unquantized import Unquantized
from tests.engine.backends.test_cpu_gemm import error, randn, run_rows
from tests.support.grouped import SHAPES, random_weight

# The root mean square of the error, over that of the outputs.
TOLERANCES = {torch.float32: 1e-6, torch.int16: 4e-4, torch.int8: 8e-3}
ENCODINGS = EXPANDED_ENCODINGS + ([INT4_BY_INT8] if HAS_INT16_PAIRS else [])
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS, ids=lambda each: f"{each.code.name}-{each.inputs}")


def product(encoding, weight, x, bias=None, gate=None):
    backend = CpuBackend(2, encoding.inputs)
    matrix = backend.pack_grouped([GroupedProjection(weight, bias)], gate=gate)
    assert matrix.encoding == encoding
    return run_rows(backend, x, lambda rows: backend.linear(rows, matrix)).output.read()


@each_encoding
@pytest.mark.parametrize("shape", SHAPES)
def test_products_are_as_precise_as_their_inputs_and_the_same_in_any_batch(encoding, shape):
    weight = random_weight(encoding.code, 70, **SHAPES[shape])
    x, bias = randn(101, weight.codes.shape[1]), randn(70, seed=2)
    together = product(encoding, weight, x, bias)
    assert error(together, x.double() @ weight.dequantize().double().T + bias) < TOLERANCES[encoding.inputs]
    for height in range(1, 9):
        assert torch.equal(product(encoding, weight, x[-height:], bias), together[-height:])


@each_encoding
def test_a_gated_layer_is_silu_of_the_first_half_times_the_second(encoding):
    weight, x, bias = random_weight(encoding.code, 82, inputs=192, group_size=64), randn(9, 192), randn(82, seed=2)
    gates, ups = (x @ weight.dequantize().T + bias).chunk(2, 1)
    assert (
        error(product(encoding, weight, x, bias, SILU), torch.nn.functional.silu(gates) * ups)
        < 2 * TOLERANCES[encoding.inputs]
    )


@each_encoding
def test_every_code_has_its_value(encoding):
    codes = torch.arange(256).remainder(1 << encoding.code.bits).to(torch.uint8).expand(3, 256).clone()
    codes[(codes & 0x7F == 0x7F) & (encoding.code == Code.FP8)] = 0
    weight = GroupedWeight(encoding.code, codes, torch.ones(3, 4), even_groups(256, 64))
    values = weight.dequantize()
    torch.testing.assert_close(product(encoding, weight, torch.eye(256)).T, values, atol=values.max() * 4e-4, rtol=0)


@pytest.mark.parametrize("encoding", [each for each in ENCODINGS if each.code.zero], ids=str)
@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("size", [1e-12, 1, -3e4])
def test_sums_do_not_overflow_when_every_code_is_as_far_as_it_can_be_from_its_zero(encoding, group_size, size):
    extremes = torch.tensor([[0], [(1 << encoding.code.bits) - 1]], dtype=torch.uint8)
    groups = 1280 // group_size
    codes, zeros = extremes.expand(2, 1280), extremes.flip(0).expand(2, groups)
    weight = GroupedWeight(encoding.code, codes, torch.ones(2, groups), even_groups(1280, group_size), zeros)
    x = torch.full((1, 1280), size * 1.0)
    torch.testing.assert_close(product(encoding, weight, x), x @ weight.dequantize().T, rtol=1e-3, atol=0)


@each_encoding
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_or_column(encoding, bad):
    weight, x = random_weight(encoding.code, 20, inputs=900, group_size=128), randn(9, 900)
    x[2, 800] = weight.scales[7, 1] = bad
    expected = torch.ones(9, 20, dtype=torch.bool)
    expected[2] = expected[:, 7] = False
    assert torch.equal(product(encoding, weight, x).isfinite(), expected)


@each_encoding
def test_each_expert_has_its_own_order_of_inputs(encoding):
    def mixture(backend):
        def matrix(outputs, inputs, gate):
            weights = [
                random_weight(
                    encoding.code,
                    outputs,
                    inputs=inputs,
                    group_size=32,
                    act_order=seed > 0,
                    input_scales=True,
                    seed=seed,
                )
                for seed in range(4)
            ]
            return backend.pack_grouped(map(GroupedProjection, weights), count=4, gate=gate)

        router = backend.pack([(Projection(randn(4, 96, seed=3)),)], Unquantized(torch.float32))
        experts = MoEParams(matrix(128, 96, SILU), matrix(96, 64, None), range(4), 2, True)
        return lambda rows: backend.moe(rows, backend.linear(rows, router), experts)

    backend, x = CpuBackend(2, encoding.inputs), randn(30, 96)
    ours = run_rows(backend, x, mixture(backend)).output.read()
    assert error(ours, mixture(ReferenceBackend())(x)) < 3 * TOLERANCES[encoding.inputs]


@pytest.mark.parametrize("inputs", [576, 896, 1408, 2880, 11008])
@pytest.mark.parametrize(
    ("code", "group_size", "has_zeros", "file_bits"),
    [
        (Code.INT4, 128, True, 4 + 20 / 128),
        (Code.INT4, 32, True, 4 + 20 / 32),
        (Code.INT4, 32, False, 4.5),
        (Code.FP4, 32, False, 4.25),
    ],
)
def test_4_bit_weights_take_at_most_a_tenth_more_than_in_their_file(code, group_size, has_zeros, file_bits, inputs):
    weight = random_weight(code, 256, inputs=inputs, group_size=group_size)
    matrix = CpuBackend(1, torch.int16).pack_grouped(
        [GroupedProjection(weight if has_zeros else replace(weight, zeros=None))]
    )
    assert matrix.nbytes < 1.1 * 256 * inputs * file_bits / 8
