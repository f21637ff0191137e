"""What the Triton backend launches compiles for real GPUs, on a machine that has none."""

import ast
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import triton

from fairlane.engine.backends.triton import kernels

SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}  # the most that one program may have
KERNELS = {"_embed", "_add_norm", "_gate", "_quantize", "_rope_and_cache", "_attend", "_merge", "_gemm"}
KERNELS |= {"_candidate_logits", "_route", "_list_pairs", "_combine", "_sample", "_score", "_sum_splits"}
KERNELS |= {
    "attend_prefix",
    "_soft_cap",
    "_delta_rule",
    "_keep_inputs",
    "_grouped_gemm",
    "_lora_shrink",
    "_lora_expand",
}


def compiles(test):
    return pytest.mark.compiles(pytest.mark.timeout(3000)(test))


def known_spill_bytes(variant):
    """Triton 3.8.0 spills two registers in an 8B Llama's FP8 decode. Avoiding that takes a second warp."""
    is_fp8_decode = variant["name"] == "_attend" and variant["types"]["pool"] == "*u8" and "parts" in variant["types"]
    shape = variant["constants"].get("HEAD"), variant["constants"].get("GROUP")
    return 8 if triton.__version__ == "3.8.0" and is_fp8_decode and shape == (128, 4) else 0


@pytest.fixture(scope="module")
def variants():
    def compile_for(capability):
        command = [sys.executable, "-m", "tests.support.ahead_of_time", str(capability)]
        environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "1"}
        run = subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-5000:]
        return [json.loads(line) for line in run.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))


@compiles
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_within_shared_memory_and_with_native_fp8_only_where_it_exists(variants, capability):
    assert {variant["name"] for variant in variants[capability]} == KERNELS
    attention = [v for v in variants[capability] if v["name"] == "_attend"]
    assert {(v["types"]["pool"], v["constants"]["HEAD"], "parts" in v["types"]) for v in attention} == {
        (pool, head, short)
        for pool in ("*bf16", "*fp16", "*fp32", "*u8")
        for head in (64, 96, 128, *((256, 512) if pool in ("*bf16", "*u8") else ()))
        for short in (0, 1)
    }
    grouped = [v["constants"] for v in variants[capability] if v["name"] == "_grouped_gemm"]
    assert {(each["BITS"], each["IS_FLOAT"]) for each in grouped} == {(4, False), (8, False), (4, True), (8, True)}
    for variant in variants[capability]:
        reads_codes = variant["name"] in ("_attend", "attend_prefix", "_gemm") and "*u8" in variant["types"].values()
        reads_codes |= variant["constants"].get("IS_FLOAT", False) and variant["constants"]["BITS"] == 8
        assert variant["native_fp8"] == (reads_codes and capability >= 89), variant
        assert variant["shared_bytes"] <= SHARED_BYTES[capability], variant


@compiles
def test_on_sm_90_attention_uses_tensor_cores_and_no_kernel_spills(variants):
    for variant in variants[90]:
        assert variant["tensor_cores"] or not re.search("attend|grouped", variant["name"]), variant
        assert variant["spilled_bytes"] == known_spill_bytes(variant), variant


def test_the_kernels_import_only_torch_and_triton():
    imported = set()
    for path in Path(kernels.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            imported |= {name.name for name in node.names} if isinstance(node, ast.Import) else set()
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    outside = {name.split(".")[0] for name in imported if not name.startswith(kernels.__name__)}
    assert outside - sys.stdlib_module_names == {"torch", "triton"}
