"""The vector unit that the kernels are compiled for: this processor's, unless NUMBA_CPU_FEATURES names another."""

import platform
from typing import Final

from numba.core import codegen, config

FEATURES: Final = frozenset(
    (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
)

IS_X86: Final = platform.machine().lower() in ("x86_64", "amd64")
HAS_FLOAT16: Final = not IS_X86 or "+f16c" in FEATURES
LANES: Final = 16 if "+avx512f" in FEATURES else 8 if "+avx2" in FEATURES else 4  # float32 values in a register
REGISTERS: Final = 16 if IS_X86 and LANES < 16 else 32
