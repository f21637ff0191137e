"""The CPU backend's GEMM in each encoding that this processor has."""

import pytest
import torch

from fairlane.config import Settings
from fairlane.engine.backends.base import MoEParams, Projection
from fairlane.engine.backends.cpu import amx, encodings, instructions, processor
from fairlane.engine.backends.cpu.backend import CpuBackend
from fairlane.engine.backends.cpu.compression import MAX_COMPRESSED
from fairlane.engine.backends.cpu.encodings import ENCODINGS, Encoding
from fairlane.engine.backends.cpu.gemm import GROUP_SIZE
from fairlane.engine.backends.grouped import Code
from fairlane.engine.backends.sampling_buffers import SamplingBuffers
from fairlane.engine.layers.quantization.int8 import Int8
from fairlane.engine.layers.quantization.unquantized import Unquantized
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.step_plan import Chunk, StepPlan
from fairlane.errors import StartupError

# The root mean square of the error, over that of the outputs. Rounding only the inputs to float16 gives 2.1e-4.
TOLERANCES = {torch.float32: 1e-6, torch.int16: 2.5e-4, torch.bfloat16: 2e-3}
COMPRESSED = [Encoding(torch.int16, torch.int16, is_compressed=True)] if processor.HAS_INT16_PAIRS else []
each_encoding = pytest.mark.parametrize("encoding", ENCODINGS + COMPRESSED, ids=lambda each: "-".join(map(str, each)))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Layer:
    def __init__(self, encoding, *projections, threads=2):
        sixteen_bits = Unquantized(torch.bfloat16 if encoding.is_compressed else torch.float16)
        self.format = {torch.int8: Int8(), torch.int16: sixteen_bits}.get(encoding.weights)
        self.format = self.format or Unquantized(encoding.weights)
        assert not encoding.uses_amx or amx.request_permission()
        self.backend = CpuBackend(threads, encoding.inputs)
        self.matrix = self.backend.pack([projections], self.format)
        assert self.matrix.encoding == encoding

    def stored(self, weight):
        return self.format.dequantize(*self.format.quantize(weight)).double()

    def run(self, x, function=None):
        self.program = run_rows(self.backend, x, function or (lambda rows: self.backend.linear(rows, self.matrix)))
        return self.program.output.read()


def run_rows(backend, x, function):
    batch = InputBatch(max_tokens=len(x), max_rows=1, max_pages=len(x), page_tokens=1)
    batch.fill(StepPlan([Chunk(0, 0, range(len(x)), range(len(x)), False)]))
    table = backend.pack([(Projection(x),)], Unquantized(torch.float32))
    (program := backend.capture(batch, lambda: function(backend.embed(batch, table, 1)))).run()
    return program


def error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


@each_encoding
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(7, 61, 70), (40, 576, 33), (200, 1345, 50), (17, 4096, 64)])
def test_products_are_as_precise_as_their_format_and_the_same_in_any_batch(encoding, rows, inputs, outputs):
    x, weight, bias = randn(rows, inputs), randn(outputs, inputs, seed=1), randn(outputs, seed=2)
    layer = Layer(encoding, Projection(weight, bias))
    together = layer.run(x)
    assert error(together, x.double() @ layer.stored(weight).T + bias) < TOLERANCES[encoding.inputs]
    for height in (*range(1, 11), 16, 33):
        assert torch.equal(layer.run(x[-height:]), together[-height:])


@each_encoding
def test_a_gated_layer_is_silu_of_the_gate_times_the_up(encoding):
    x, gate, up = randn(23, 700), randn(41, 700, seed=1) / 26, randn(41, 700, seed=2)
    layer = Layer(encoding, Projection(gate), Projection(up))
    expected = torch.nn.functional.silu(x.double() @ layer.stored(gate).T) * (x.double() @ layer.stored(up).T)
    assert error(layer.run(x), expected) < 2 * TOLERANCES[encoding.inputs]


@each_encoding
@pytest.mark.parametrize("size", [1e-12, 1, 1.001, 1.999, 3e4])
@pytest.mark.parametrize("inputs", [1, 2, 640, 5000])
def test_the_sums_of_inputs_that_all_agree_with_their_weights_do_not_overflow(encoding, size, inputs):
    weight = torch.stack([randn(inputs), torch.ones(inputs), torch.eye(1, inputs)[0]]) * max(1, size / 100)
    layer = Layer(encoding, Projection(weight))
    expected = ((x := weight * size).double() @ layer.stored(weight).T).diagonal()
    torch.testing.assert_close(layer.run(x).diagonal().double(), expected, rtol=4e-3, atol=0)


@each_encoding
def test_outputs_whose_sums_are_all_at_their_largest_do_not_overflow(encoding):
    """A compressed tile adds up two outputs at once, which wraps around."""
    weight, x = torch.full((64, 4), float(MAX_COMPRESSED)), torch.tensor([[1.0] * 4, [-1.0] * 4])
    layer = Layer(encoding, Projection(weight))
    torch.testing.assert_close(layer.run(x).double(), x.double() @ layer.stored(weight).T, rtol=4e-3, atol=0)


@each_encoding
def test_a_huge_input_leaves_the_other_blocks_precise(encoding):
    """In int16 it rounds its block, a sixteenth of the row, to steps of 1000 / 32767: an error of 2.2e-3 in all."""
    x, weight = randn(4, 8192), randn(64, 8192, seed=1)
    x[:, 5], weight[:, 5] = 1000, 0
    layer = Layer(encoding, Projection(weight))
    assert error(layer.run(x), x.double() @ layer.stored(weight).T) < (
        2.4e-3 if encoding.is_integer else TOLERANCES[encoding.inputs]
    )


@each_encoding
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_or_column(encoding, bad):
    x, weight = randn(9, 900), randn(20, 900, seed=1)
    x[2, 800] = weight[7, 3] = bad
    expected = torch.ones(9, 20, dtype=torch.bool)
    expected[2] = expected[:, 7] = False
    assert torch.equal(Layer(encoding, Projection(weight)).run(x).isfinite(), expected)


@each_encoding
def test_candidates_get_the_whole_heads_logits_and_embeddings_their_weights(encoding):
    x, weight, buffers = randn(3, 1300), randn(300, 1300, seed=1), SamplingBuffers(3, 300)
    layer, tokens = Layer(encoding, Projection(weight)), torch.tensor([0, 1, 17, 31, 32, 33, 160, 299])
    buffers.candidate_counts[:], buffers.candidates[:, :8] = 8, tokens
    few = layer.run(x, lambda rows: layer.backend.candidate_logits(rows, layer.matrix, buffers))
    assert torch.equal(few[:, :8], layer.run(x)[:, tokens])
    embedded = layer.run(weight, lambda rows: layer.backend.embed(rows.batch, layer.matrix, 2))
    assert error(embedded, 2 * layer.stored(weight)) < (2.2e-4 if encoding.weights == torch.int16 else 1e-7)


@pytest.mark.parametrize("encoding", COMPRESSED)
def test_compression_keeps_every_integer_that_a_bfloat16_can_be_in_three_quarters_of_the_bytes(encoding):
    numbers = torch.arange(-MAX_COMPRESSED, MAX_COMPRESSED + 1.0).bfloat16().unique().float()
    weight = torch.zeros(len(numbers), 512)
    weight[:, 0] = MAX_COMPRESSED  # which makes the scale 1
    weight[range(len(numbers)), torch.arange(len(numbers)) % 511 + 1] = numbers
    layer = Layer(encoding, Projection(weight))
    assert torch.equal(layer.run(weight, lambda rows: layer.backend.embed(rows.batch, layer.matrix, 1)), weight)
    assert layer.matrix.nbytes < 0.77 * weight.bfloat16().nbytes


def test_only_the_experts_that_rows_chose_have_tasks():
    layer, wide = Layer(ENCODINGS[0], Projection(router := torch.zeros(64, 8))), Unquantized(torch.float32)
    backend, expert = layer.backend, Projection(randn(8, 8))
    router[[5, 40]] = 1
    gate_up, down = (backend.pack([parts] * 64, wide, count=64) for parts in ((expert, expert), (expert,)))
    logits, experts = backend.pack([(Projection(router),)], wide), MoEParams(gate_up, down, range(64), 2, True)
    out = layer.run(torch.ones(100, 8), lambda rows: backend.moe(rows, backend.linear(rows, logits), experts))
    groups = next(launch.task_count for launch in layer.program._launches if launch.task_count is not None)
    assert groups[1:].view(-1, GROUP_SIZE)[: groups[0]].tolist() == [
        [5, 0, 96],
        [5, 96, 4],
        [40, 100, 96],
        [40, 196, 4],
    ]
    hidden = expert.weight.sum(1)
    torch.testing.assert_close(out, (expert.weight @ (torch.nn.functional.silu(hidden) * hidden)).expand(100, 8))


@pytest.mark.parametrize(
    ("settings", "features", "expected"),
    [
        ({}, {}, "int16 on AVX2"),
        ({}, {"LANES": 16, "HAS_VNNI": True}, "int16 on AVX-512 VNNI"),
        ({}, {"LANES": 16, "HAS_AMX": True}, "int16 on AVX-512; --cpu-activations bfloat16 would use AMX"),
        ({}, {"LANES": 4, "HAS_INT16_PAIRS": False}, "float32 on 128-bit vectors"),
        ({"kv_cache_dtype": "float32"}, {}, "float32 on AVX2"),
        ({"kv_cache_dtype": "float32", "quantization": "int8"}, {}, "int16 on AVX2"),
        ({"quantization": "int4"}, {"HAS_VNNI": True}, "int8 on AVX2 VNNI"),
        ({"quantization": "int4", "cpu_activations": "int16"}, {}, "int16 on AVX2"),
        ({"cpu_activations": "int8"}, {}, "int16 on AVX2"),
        ({"dtype": "float32"}, {}, "float32 on AVX2"),
        ({"cpu_activations": "float32"}, {}, "float32 on AVX2"),
    ],
)
def test_the_instructions_follow_the_processor_and_the_settings(settings, features, expected, monkeypatch):
    monkeypatch.setattr(encodings, "HAS_INT16_PAIRS", True)
    monkeypatch.setattr(encodings, "EXPANDED_ENCODINGS", [Encoding(torch.int16, torch.int16, code=Code.INT4)])
    for name, value in ({"LANES": 8, "HAS_INT16_PAIRS": True, "HAS_VNNI": False, "HAS_AMX": False} | features).items():
        monkeypatch.setattr(processor, name, value)
    assert instructions.describe(Settings(**{"dtype": "bfloat16"} | settings)) == expected


@pytest.mark.parametrize(
    ("has_bfloat16", "dtype", "cause"), [(False, "bfloat16", "this processor lacks"), (True, "float16", "not float16")]
)
def test_bfloat16_activations_are_refused_where_they_cannot_run(has_bfloat16, dtype, cause, monkeypatch):
    monkeypatch.setattr(processor, "HAS_BFLOAT16_PAIRS", has_bfloat16)
    with pytest.raises(StartupError, match=cause):
        instructions.choose_activations(Settings(dtype=dtype, cpu_activations="bfloat16"))
