"""--quantization int4."""

import subprocess
import sys
from contextlib import closing

import pytest
import torch

from fairlane.engine.layers.quantization.int4 import Int4
from tests.support.quantized import WIDE
from tests.support.tiny_models import QWEN_EXPERTS, build, logits_at, random_tokens, save_tiny

# Prints the bytes by which loading raises the process's peak memory, and those of the weights that it then holds.
MEASURE_LOADING = """
import re, sys
from pathlib import Path
from fairlane.engine.backends.cpu import backend
from tests.support.tiny_models import build

def status_bytes(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

build(Path(sys.argv[1]), quantization="int4")
Path("/proc/self/clear_refs").write_text("5")
before = status_bytes("VmRSS")
parts = build(Path(sys.argv[2]), quantization="int4", max_num_batched_tokens=16, max_num_seqs=1, kv_cache_dtype="auto")
print(status_bytes("VmHWM") - before, parts.capacity.weight_bytes)
"""


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def error(weight):
    return (Int4().group(weight).dequantize() - weight).norm(dim=0) / weight.norm(dim=0)


@pytest.mark.parametrize("inputs", [60, 512, 1001])
@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
def test_normal_weights_are_rounded_by_under_9_percent(inputs, size):
    assert error(size * randn(600, inputs)).mean() < 0.09


def test_a_large_column_does_not_coarsen_its_neighbours():
    weight = randn(500, 256)
    weight[:, ::64] *= 8
    assert error(weight).max() < 0.14


def test_dead_rows_and_columns_stay_zero_and_nan_spoils_only_its_row():
    weight = randn(40, 128)
    weight[3] = weight[:, 70] = 0
    weight[9, 5] = torch.nan
    rounded = Int4().group(weight).dequantize()
    assert not rounded[3].any()
    assert not rounded[:, 70].any()
    assert rounded.isnan().any(1).nonzero().tolist() == [[9]]


@pytest.mark.parametrize(("family", "config"), [("Qwen2", {}), ("Qwen3Moe", QWEN_EXPERTS)])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"cpu_activations": "float32"}, 2e-3), ({"cpu_activations": "int16"}, 5e-3), ({"cpu_activations": "int8"}, 0.1)],
)
def test_the_cpu_matches_the_reference_on_the_same_rounded_weights(tmp_path, family, config, settings, tolerance):
    save_tiny(tmp_path, family, **config | WIDE)
    tokens, ends = random_tokens(40), [1, 9, 39, 40]
    ours, expected, wide = (
        logits_at(build(tmp_path, **own).runner, tokens, ends)
        for own in (settings | {"quantization": "int4"}, {"backend": "reference", "quantization": "int4"}, {})
    )
    assert (ours - expected).abs().mean() < tolerance * expected.std()
    assert (ours - expected).abs().mean() < (wide - expected).abs().mean() / 4


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"backend": "triton"}, {"tensor_parallel_size": 2, "threads": 1}], ids=str)
def test_triton_and_tensor_shards_round_about_as_much(tmp_path, settings):
    save_tiny(tmp_path, "Llama", **WIDE)
    results = []
    for own in (settings | {"quantization": "int4"}, {"quantization": "int4"}, {}):
        with closing(build(tmp_path, **own)) as parts:
            results.append(logits_at(parts.runner, random_tokens(12), [1, 6, 11, 12]))
    ours, plain, wide = results
    assert 0.7 < (ours - wide).norm() / (plain - wide).norm() < 1.4


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_never_holds_the_16_bit_model(tmp_path):
    save_tiny(small := tmp_path / "small", "Llama")
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 24}
    save_tiny(large := tmp_path / "large", "Llama", dtype=torch.bfloat16, **shape)
    done = subprocess.run([sys.executable, "-c", MEASURE_LOADING, small, large], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    growth_bytes, weight_bytes = map(int, done.stdout.split())
    file_bytes = (large / "model.safetensors").stat().st_size
    assert weight_bytes < 0.31 * file_bytes
    assert growth_bytes < 0.6 * file_bytes
