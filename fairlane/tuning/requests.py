"""Requests as sizes and times, and the prompts that both the simulator and a real server are given for them."""

from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np

_PREFIX: Final = 0
_OWN: Final = 1


class Request(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0  # of the prompt, which are the beginning of its tenant's one shared prefix
    tenant: int = 0


def at_rate(requests: Sequence[Request], rate: float) -> list[Request]:
    """For requests of a sample, whose times are those of one request a second. The first arrives at 0."""
    first_s = requests[0].at_s
    return [request._replace(at_s=(request.at_s - first_s) / rate) for request in requests]


def cache_fillers(requests: Sequence[Request]) -> list[Request]:
    """Requests after which the prefix cache holds all that these will find in it."""
    longest: dict[int, int] = {}
    for request in requests:
        longest[request.tenant] = max(longest.get(request.tenant, 0), request.cached_tokens)
    return [Request(0, tokens + 1, 1, tokens, tenant) for tenant, tokens in longest.items() if tokens]


class Prompts:
    """Random token ids. No two prompts share more than their tenant's prefix."""

    def __init__(self, vocab_size: int) -> None:
        self._ids = vocab_size // 8, vocab_size // 2  # special tokens lie at either end
        self._made = 0

    def make(self, request: Request) -> list[int]:
        self._made += 1
        prefix = self._random(_PREFIX, request.tenant, request.cached_tokens)
        return prefix + self._random(_OWN, self._made, request.prompt_tokens - request.cached_tokens)

    def _random(self, kind: int, number: int, count: int) -> list[int]:
        ids: list[int] = np.random.default_rng((kind, number)).integers(*self._ids, count).tolist() if count else []
        return ids
