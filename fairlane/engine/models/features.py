"""The hidden states that a draft head reads, kept on the device from one forward pass to the next."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from fairlane.engine.backends.base import Backend
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.layers.context import Activations


class Taps(NamedTuple):
    layers: tuple[int, ...] = ()  # whose inputs are read. The number of layers stands for the final norm's output
    head_width: int = 0  # of a head's own state, if that cannot stand in for the model's


NO_TAPS: Final = Taps()


class Features:
    """A row for each token of the model's last forward pass, and then one for each output of the head's.

    The model writes the first columns of its rows, and the head the last columns of its own. The rest stay 0.
    """

    def __init__(self, backend: Backend[Any, Any], taps: Taps, hidden_size: int, batch: BatchLayout) -> None:
        self.width = len(taps.layers) * hidden_size
        self.first_head_row = batch.max_tokens
        self.rows = backend.to_device(torch.zeros(batch.max_tokens + batch.max_rows, self.width + taps.head_width))
        self._taps = taps
        self._hidden_size = hidden_size
        self._backend = backend

    def record(self, layer: int, x: Activations) -> None:
        for index, tapped in enumerate(self._taps.layers):
            if tapped == layer:
                self._backend.store_rows(x, self.rows[:, index * self._hidden_size : (index + 1) * self._hidden_size])


class HeadInputs:
    """Each of a head's tokens follows one row of the features."""

    def __init__(self, backend: Backend[Any, Any], features: Features, hidden_size: int, rows: Tensor) -> None:
        self._backend = backend
        self._features = features
        self._rows = rows
        self._own = features.rows[:, -hidden_size:]
        self._zeros = backend.to_device(torch.zeros(1, hidden_size)).expand(len(features.rows), -1)

    def tapped(self, batch: BatchLayout) -> Activations:
        return self._backend.load_rows(batch, self._features.rows[:, : self._features.width], self._rows)

    def own_state(self, batch: BatchLayout) -> Activations:
        return self._backend.load_rows(batch, self._own, self._rows)

    def zeros(self, batch: BatchLayout) -> Activations:
        """To begin a residual stream with."""
        return self._backend.load_rows(batch, self._zeros, self._rows)

    def keep(self, state: Activations) -> None:
        """Of the outputs, for the head's next run."""
        self._backend.store_rows(state, self._own[self._features.first_head_row :])
