"""Prints the assembly of the GEMM's inner loops for the processor that NUMBA_CPU_FEATURES describes. Nothing is run."""

import numba
from numba import types

from fairlane.engine.backends.cpu import amx
from fairlane.engine.backends.cpu.compiler import BYTES, FLOATS, LONGS
from fairlane.engine.backends.cpu.compression import expand
from fairlane.engine.backends.cpu.gemm_tiles import multiply_tile


@numba.cfunc(types.void(LONGS, FLOATS, FLOATS, BYTES))
def tile(n, x, out, weights):
    amx.configure()
    expand(weights, n[3], n[2], weights + n[11], weights + n[8], n[10])
    multiply_tile(
        n[0], n[1], x, n[2], weights, n[3], x + n[4], out + n[5], n[6], out, n[7], weights + n[8], n[9], n[10],
        n[12], n[13],
    )  # fmt: skip


print(tile._library.get_asm_str())
