"""The interface of a drafter, which proposes a sequence's next tokens. A wrong draft costs time and changes no text."""

from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple, Protocol

from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.step_plan import ROOT, follow_draft


class Draft(NamedTuple):
    """A chain or a tree. Parents precede their children, siblings differ, and the likeliest path comes first."""

    tokens: list[int]
    parents: list[int] | None = None  # each token's parent's index, or -1 for the sequence's last token. None: a chain

    def cut(self, count: int, *, to_chain: bool = False) -> "Draft":
        """At most its first `count` tokens. It has no `parents` if they are a chain."""
        parents = self.parents or []
        fork = next((node for node, parent in enumerate(parents) if parent != node - 1), count)
        if to_chain or fork >= count:
            return Draft(self.tokens[: min(fork, count)])
        return Draft(self.tokens[:count], parents[:count])

    def path(self, generated: Iterable[int]) -> list[int]:
        """The indices of the tokens that were right, given those that followed the sequence's last."""
        return follow_draft(self.tokens, self.parents, ROOT, generated)

    def has_children(self, node: int) -> bool:
        return node + 1 < len(self.tokens) if self.parents is None else node in self.parents


NO_DRAFT: Final = Draft([])


class Drafter(Protocol):
    @property
    def step_s(self) -> float:
        """The time to draft one more token for every sequence. If it is 0, drafts are asked for in every step."""

    def propose(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, Draft]:
        """Up to so many tokens in all for each sequence. Each is running, and has KV slots for them."""
