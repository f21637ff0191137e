"""The numbers on which an FP8 codec can go wrong."""

import torch

EVERY_CODE = torch.arange(256, dtype=torch.uint8)
EVERY_VALUE = EVERY_CODE.view(torch.float8_e4m3fn).float()

_VALUES = EVERY_VALUE[:127]
_EXACT = torch.cat([_VALUES, (_VALUES[1:] + _VALUES[:-1]) / 2])
_NEAR = torch.cat([_EXACT, *(_EXACT.nextafter(torch.tensor(toward)) for toward in (0.0, 448.0))])
HARD_NUMBERS = torch.cat([_NEAR, -_NEAR])  # every value and tie, and the floats on each side of them


def torch_codes(numbers):
    return numbers.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
