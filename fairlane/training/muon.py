"""Muon (Jordan et al., 2024), which learns a small network's matrices from fewer tokens than Adam does.

torch's own always multiplies in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any, Final

import torch
from torch import Tensor

_MOMENTUM: Final = 0.9
_NEWTON_SCHULZ: Final = (3.4445, -4.7750, 2.0315)
_ITERATIONS: Final = 5


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        """`dtype` is the one that updates are orthogonalized in."""
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                average = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                average.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = _orthogonalized(matrix.grad.lerp(average, _MOMENTUM).to(self._dtype))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """With its singular values moved to about 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
