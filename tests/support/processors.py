"""Logits processors for tests, and requests that use them."""

import math

import torch

from fairlane.engine_api import InstalledProcessor, ProcessorUse
from fairlane.logits_processors import LogitsProcessor


class Scripted(LogitsProcessor):
    """Each row's argument is a function of its logits and its `Row`. It notes the rows of each call."""

    def __init__(self):
        self.calls = []

    def apply(self, logits, rows):
        self.calls.append(list(rows))
        return torch.stack([row.arguments(own, row) for own, row in zip(logits, rows, strict=True)])


def install(instance=None, order=0):
    return InstalledProcessor(f"tests:Number{order}", order, instance or Scripted())


def using(processor, arguments):
    return (ProcessorUse(processor, arguments),)


def by_history(logits, row):
    """It depends on every token before, and bans the last one."""
    rate = hash((*row.prompt, -1, *row.output)) % 1000 / 7
    tokens = torch.arange(len(logits), device=logits.device)
    return (2 * logits + 3 * torch.sin(rate * tokens)).masked_fill(tokens == [*row.prompt, *row.output][-1], -math.inf)


def unchanged(logits, row):
    return logits


def from_token(count, function):
    return lambda logits, row: function(logits) if len(row.output) >= count else logits
