"""The layout of a linear attention layer's state slots, which every backend shares.

`matrices` is float32 [slot][value head][key_dim + 1][value_dim]. The extra row repeats the number of tokens that the
matrix covers, so a kernel that is run again after a fault finds what it has done already. `inputs` is a ring,
[slot][position % kept_tokens][width], of the projections that a kernel was given: queries, keys, values, and then two
numbers for each value head, for its update's strength and its decay.
"""

import math
from dataclasses import dataclass

import torch

from fairlane.engine.kv_cache.spec import RecurrentSpec
from fairlane.engine.kv_cache.states import kept_inputs


@dataclass(frozen=True)
class StateLayout:
    spec: RecurrentSpec
    page_tokens: int
    inputs_dtype: torch.dtype  # the activations', so that a replayed token gives the very same state

    @property
    def matrices_shape(self) -> tuple[int, int, int]:
        return self.spec.value_heads, self.spec.key_dim + 1, self.spec.value_dim

    @property
    def inputs_shape(self) -> tuple[int, int]:
        return kept_inputs(self.page_tokens, self.spec.conv_taps), self.spec.channels + 2 * self.spec.value_heads

    @property
    def slot_bytes(self) -> int:
        return 4 * math.prod(self.matrices_shape) + self.inputs_dtype.itemsize * math.prod(self.inputs_shape)
