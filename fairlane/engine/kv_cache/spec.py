"""What each layer keeps of the tokens before. A model declares it, and groups.py lays the layers' pages out by it.

How the numbers lie inside a page is the backend's matter. Counts of heads are this rank's.
"""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FullAttentionSpec:
    """Keys and values of every token."""

    kv_heads: int
    head_dim: int
    window: ClassVar[None] = None

    @property
    def numbers(self) -> int:
        """For each token."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class SlidingWindowSpec:
    """A token sees itself and the `window - 1` before it."""

    kv_heads: int
    head_dim: int
    window: int

    @property
    def numbers(self) -> int:
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True)
class LatentSpec:
    """One key for all heads, of which the first `latent_dim` numbers are also the value."""

    numbers: int
    latent_dim: int
    window: ClassVar[None] = None


@dataclass(frozen=True)
class RecurrentSpec:
    """A state of one size however long the sequence: a matrix for each value head, and a convolution's inputs."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


PagedSpec = FullAttentionSpec | SlidingWindowSpec | LatentSpec
CacheSpec = PagedSpec | RecurrentSpec | None  # None for a layer that reads another's keys and values
