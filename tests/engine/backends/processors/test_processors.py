"""The CPU kernels for processors other than this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fairlane.engine.backends.cpu import processor
from tests.support import program

HERE = Path(__file__).parent
AVX2 = "+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512vl,+avx512dq"
BF16 = AVX512 + ",+avx512vnni,+avx512bf16"

pytestmark = [
    pytest.mark.skipif(not processor.IS_X86 or processor.LANES < 8, reason="needs an x86 processor with AVX2"),
    pytest.mark.timeout(900),
]


def run(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_kernel_tests(*names, lanes, first="", **environment):
    """`first` runs before the kernels are imported."""
    check = f"{first}\nfrom {processor.__name__} import LANES\nassert LANES == {lanes}"
    files = (str(HERE.parent / f"test_{name}.py") for name in names)
    run("-c", f"{check}\nimport pytest\nexit(pytest.main())", "-qx", "-p", "no:cacheprovider", *files, **environment)


@pytest.mark.parametrize(
    ("name", "features", "lanes"),
    [
        pytest.param("haswell", AVX2, 8, marks=pytest.mark.long),
        pytest.param("ivybridge", "+avx,+f16c", 4, marks=pytest.mark.slow),
    ],
)
def test_the_kernels_pass_at_other_vector_widths(name, features, lanes):
    run_kernel_tests(
        "cpu", "cpu_gemm", "cpu_grouped", "sampling", lanes=lanes, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features
    )


@pytest.mark.parametrize(
    "has_amx", [pytest.param(True, marks=pytest.mark.long), pytest.param(False, marks=pytest.mark.slow)]
)
def test_the_kernels_pass_on_an_emulated_avx512(has_amx, tmp_path):
    subprocess.run([program("cc"), "-O2", "-shared", "-fPIC", "-o", tmp_path / "amx.so", HERE / "amx.c"], check=True)
    amx = {"AMX_LIBRARY": str(tmp_path / "amx.so")} if has_amx else {}
    first = "import tests.engine.backends.processors.emulation"
    run_kernel_tests("cpu", "cpu_gemm", "cpu_grouped", lanes=16, first=first, NUMBA_CACHE_DIR=str(tmp_path), **amx)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "features", "wanted"),
    [
        ("haswell", AVX2, {r"vpmaddwd\t.*%ymm": 48, r"vpmaddubsw\t.*%ymm": 80}),
        ("alderlake", AVX2 + ",+avxvnni", {r"\{vex\}\s+vpdpwssd\t.*%ymm": 48, r"\{vex\}\s+vpdpbusd\t.*%ymm": 96}),
        ("skylake-avx512", AVX512, {r"vpmaddwd\t.*%zmm": 64, r"vpmaddubsw\t.*%zmm": 128}),
        ("znver4", BF16, {r"vpdpwssd\t.*%zmm": 64, r"vdpbf16ps\t.*%zmm": 64, r"vpdpbusd\t.*%zmm": 128}),
        ("sapphirerapids", BF16 + ",+amx-tile,+amx-bf16", {r"vpdpwssd\t.*%zmm": 64, r"tdpbf16ps\t": 4}),
    ],
)
def test_the_gemm_uses_a_processors_own_instructions_and_keeps_its_sums_in_registers(name, features, wanted):
    """`wanted` has each instruction's count in the tallest tile's loop. All expand compressed weights alike."""
    assembly = run(str(HERE / "machine_code.py"), NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    blocks = re.split(r"\n\.LBB|\n\tj[a-z]+\t", assembly)
    for instruction, count in (wanted | {r"vpshufb\t": 8, r"vpmaddubsw\t": 16}).items():
        loops = [block for block in blocks if len(re.findall(instruction, block)) >= count]
        assert loops, instruction
        assert not any(re.search(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", loop) for loop in loops)
