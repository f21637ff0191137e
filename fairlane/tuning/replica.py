"""What the simulator must know of a started server, and the settings that are searched."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from fairlane.config import Settings
from fairlane.engine.kv_cache.groups import ONE_GROUP, CacheGroups
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.startup import token_budget


class Candidate(NamedTuple):
    """Each field is a setting, which is left to the server if it is None."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} {value or 'default'}" for name, value in self._asdict().items())


class Budgets(NamedTuple):
    """As `StepBudget` takes them."""

    least_tokens: int
    most_tokens: int
    large_tokens: int


@dataclass(frozen=True)
class Replica:
    settings: Settings  # with what the server chose
    timing: token_budget.Timing
    cost_model: CostModel  # the scheduler's first guess, which it goes on to correct
    pages: int
    context_tokens: int
    vocab_size: int
    attention_tokens: float
    groups: CacheGroups = ONE_GROUP
    state_slots: int = 0
    overlaps: bool = False

    @property
    def kv_tokens(self) -> int:
        return int(self.pages * self.groups.tokens_per_page(self.context_tokens, self.settings.block_size))

    def rows(self, candidate: Candidate) -> int:
        return candidate.max_num_seqs or self.settings.max_num_seqs or 1

    def settings_with(self, candidate: Candidate) -> Settings:
        return replace(self.settings, **candidate._replace(max_num_seqs=self.rows(candidate))._asdict())

    def budgets(self, candidate: Candidate) -> Budgets:
        settings = self.settings_with(candidate)
        arguments = settings, self.timing, token_budget.max_budget_tokens(settings)
        return Budgets(token_budget.step_budget(*arguments), *token_budget.growth(*arguments))
