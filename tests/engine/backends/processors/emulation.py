"""Once imported, gives the kernels AVX-512's shapes on any processor, and emulates its special instructions.

With AMX_LIBRARY, which is amx.c compiled, that includes AMX. It needs a NUMBA_CACHE_DIR of its own.
"""

import os

from llvmlite import binding, ir

from fairlane.engine.backends.cpu import processor


def emulate():
    processor.LANES, processor.REGISTERS = 16, 32
    processor.HAS_INT16_PAIRS = processor.HAS_BFLOAT16_PAIRS = True
    processor.HAS_VNNI = False
    processor.HAS_AMX = "AMX_LIBRARY" in os.environ
    from fairlane.engine.backends.cpu import amx, simd

    def add_bfloat16_pairs(builder, a, b, total):
        def widened(pairs, half):
            words = builder.lshr(builder.bitcast(pairs, simd.I32_LANES), simd.I32_LANES([16 * half] * 16))
            return builder.bitcast(builder.shl(words, simd.I32_LANES([16] * 16)), simd.F32_LANES)

        for half in (1, 0):
            total = simd.multiply_add(builder, widened(a, half), widened(b, half), total)
        return total

    def run(builder, instruction, *operands):
        arguments = (simd.I8(operand) if isinstance(operand, int) else operand for operand in operands)
        simd.call(builder, f"emulated_{instruction}", ir.VoidType(), *arguments)

    def by_halves(builder, name, result, a, b):
        half, count = ir.VectorType(result.element, result.count // 2), a.type.count // 2
        lanes = (ir.VectorType(simd.I32, count)(list(range(first, first + count))) for first in (0, count))
        operands = ([builder.shuffle_vector(each, each, some) for each in (a, b)] for some in lanes)
        low, high = (simd.call(builder, f"llvm.x86.avx2.{name}", half, *each) for each in operands)
        return builder.shuffle_vector(low, high, ir.VectorType(simd.I32, result.count)(list(range(result.count))))

    def add_byte_pairs(builder, unsigned, signed, total):
        operands = (builder.bitcast(each, simd.BYTE_LANES) for each in (unsigned, signed))
        products = by_halves(builder, "pmadd.ub.sw", simd.PAIRS, *operands)
        return builder.add(total, products) if total else products

    simd.add_byte_pairs = add_byte_pairs
    simd.x86 = by_halves
    simd.HAS_INT16_PAIRS = False
    simd.add_bfloat16_pairs = add_bfloat16_pairs
    from fairlane.engine.backends.cpu import int4_tiles

    int4_tiles._settled = lambda builder, total: total  # it names a 512-bit register
    if processor.HAS_AMX:
        binding.load_library_permanently(os.environ["AMX_LIBRARY"])
        amx._run, amx.request_permission = run, lambda: True


emulate()
