"""The tree mask: a draft's node attends to its own path, with the very sums that decoding that path would give.

A path's keys are stored with other branches' between them. A score does not depend on where its key is, so a row's
scores are gathered to their positions on the path, and the softmax sees plain blocks. The probabilities then go back to
where the values are. That keeps their order, and the zeros between them add nothing.

A row's context counts only the keys that it sees. Its **fork** is the first position whose key is stored further on,
or else its context. Its **path** lists where the keys are from there on.
"""

from typing import Any, Final

from fairlane.engine.backends.cpu.attention_scratch import CONTEXTS, FIRST_FORK, FORKS, PATHS
from fairlane.engine.backends.cpu.attention_tiles import TREE_KEYS
from fairlane.engine.backends.cpu.compiler import native
from fairlane.engine.backends.cpu.simd import as_ints

_NO_FORK: Final = 2**31 - 1


@native
def _path_of(r: int, scratch: Any) -> Any:
    """Indexed by position."""
    return as_ints(scratch + PATHS) + (r * TREE_KEYS - as_ints(scratch + FORKS)[r])


@native
def set_context(r: int, stored_keys: int, tree_mask: int, scratch: Any) -> None:
    """For each of a task's rows, in order."""
    span = 0
    while tree_mask >> span:
        span += 1
    context = as_ints(scratch + FORKS)[r] = stored_keys - span
    earlier_fork = as_ints(scratch + FIRST_FORK)[0] if r else _NO_FORK
    as_ints(scratch + FIRST_FORK)[0] = min(earlier_fork, context if span else _NO_FORK)
    for back in range(span - 1, -1, -1):
        if not tree_mask >> back & 1:
            _path_of(r, scratch)[context] = stored_keys - 1 - back
            context += 1
    as_ints(scratch + CONTEXTS)[r] = context


@native
def forks_before(end: int, scratch: Any) -> bool:
    """Whether any of the task's rows does. If none does, the functions below would change nothing."""
    forks: bool = as_ints(scratch + FIRST_FORK)[0] < end
    return forks


@native
def stored_end(first: int, stop: int, end: int, scratch: Any) -> int:
    """How far the keys reach that these rows see before the position `end`."""
    furthest = 0
    for r in range(first, stop):
        own = min(end, as_ints(scratch + CONTEXTS)[r])
        furthest = max(furthest, _path_of(r, scratch)[own - 1] + 1 if own > as_ints(scratch + FORKS)[r] else own)
    return furthest


@native
def gather(r: int, base: int, count: int, numbers: Any, scratch: Any) -> None:
    """In place, for a block that has a number for each stored key from `base` on."""
    for position in range(max(base, as_ints(scratch + FORKS)[r]), min(base + count, as_ints(scratch + CONTEXTS)[r])):
        numbers[position - base] = numbers[_path_of(r, scratch)[position] - base]


@native
def scatter(r: int, base: int, count: int, numbers: Any, scratch: Any) -> None:
    """Undoes `gather`, and leaves 0 for the other branches."""
    first, end = max(base, as_ints(scratch + FORKS)[r]), min(base + count, as_ints(scratch + CONTEXTS)[r])
    for position in range(end - 1, first - 1, -1):
        numbers[_path_of(r, scratch)[position] - base] = numbers[position - base]
        numbers[position - base] = 0
