"""From an input's hidden states to its result: the pooling, and the modules after it.

It runs on the host, an input at a time and without BLAS, so that a result does not depend on the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fairlane.pooling_config import Activation, PoolingMode

Array = NDArray[np.floating[Any]]
Module = Callable[[Array], Array]
Partials = dict[PoolingMode, Array]  # over an input's tokens so far

_MIN_NORM: Final = 1e-12
_ACTIVATIONS: Final[dict[Activation, Module]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "ReLU": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True)
class DenseModule:
    weight: Array  # [outputs, inputs], float32
    bias: Array
    activation: Activation

    def __call__(self, x: Array) -> Array:
        return _ACTIVATIONS[self.activation](np.einsum("oi,i->o", self.weight, x) + self.bias)


def normalize(x: Array) -> Array:
    unit: Array = x / np.maximum(np.sqrt(np.square(x).sum()), _MIN_NORM)
    return unit


class Pooler:
    def __init__(self, modes: Sequence[PoolingMode], modules: Sequence[Module], dimensions: int) -> None:
        self._modes = modes
        self._modules = modules
        self._dimensions = dimensions

    def wanted(self, first: int, length: int) -> range:
        """The positions whose hidden states it needs, of an input that is pooled from `first` on."""
        if set(self._modes) == {"cls"}:
            return range(first, first + 1)
        return range(length - 1 if set(self._modes) == {"lasttoken"} else first, length)

    def add(self, partials: Partials, hidden: Array, positions: range) -> None:
        """`hidden` is [position, width], for the next of the wanted positions."""
        for mode in set(self._modes):
            earlier = partials.get(mode)
            if mode == "cls":
                partials.setdefault(mode, hidden[0].copy())
            elif mode == "lasttoken":
                partials[mode] = hidden[-1].copy()
            elif mode == "max":
                partials[mode] = hidden.max(0) if earlier is None else np.maximum(earlier, hidden.max(0))
            else:
                terms = hidden * (np.array(positions)[:, None] + 1) if mode == "weightedmean" else hidden
                total = terms.sum(0, dtype=np.float64)  # so that where an input was cut into chunks does not show
                partials[mode] = total if earlier is None else earlier + total

    def finish(self, partials: Partials, positions: range, dimensions: int | None) -> Array:
        """With `dimensions`, the result's first numbers, which are normalized again if the whole was."""
        count = len(positions)
        divisors = {
            "mean": count,
            "mean_sqrt_len_tokens": count**0.5,
            "weightedmean": count * (positions.start + positions.stop + 1) / 2,
        }
        x: Array = np.concatenate([partials[mode] / divisors.get(mode, 1) for mode in self._modes], dtype=np.float32)
        for module in self._modules:
            x = module(x)
        if dimensions and dimensions < self._dimensions:
            return normalize(x[:dimensions]) if self._modules and self._modules[-1] is normalize else x[:dimensions]
        return x[: self._dimensions]
