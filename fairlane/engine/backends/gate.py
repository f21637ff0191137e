"""Gated activations. All are one formula, so a backend needs one kernel."""

import math
from typing import Final, NamedTuple


class Gate(NamedTuple):
    """(up + up_offset) * g * sigmoid(slope * g + cubic * g^3), where g is at most `limit` and up is within it."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0
    is_linear_unit: bool = True  # if not, the factor g is left out


SILU: Final = Gate()
GELU_TANH: Final = Gate(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
SIGMOID: Final = Gate(is_linear_unit=False)
