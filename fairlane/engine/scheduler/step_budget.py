"""Each step's token budget, where the server and not the operator has chosen it.

The budget is what a newcomer may have to wait for. A **large step** is one that it need not wait for: while one tenant
has the engine to itself and none of its streams is waiting, a long prompt runs in larger chunks, which are cheaper by
the token, and a request of another tenant or tier interrupts the step.
"""

from collections.abc import Collection
from typing import Final

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.step_plan import Interrupt
from fairlane.engine_api import EngineRequest, Tier

MAX_STEP_S: Final = 0.1

_QUIET_STEPS: Final = 200  # with no other flow, before steps may be large. That bounds what interruptions waste


class StepBudget:
    def __init__(self, least_tokens: int, most_tokens: int = 0, large_tokens: int = 0) -> None:
        """It rises toward `most_tokens` as the cost model finds the machine faster than it was timed at start."""
        self.tokens = least_tokens
        self.large_tokens = large_tokens
        self.interrupt = Interrupt()
        self._least_tokens = least_tokens
        self._most_tokens = most_tokens
        self._is_fixed = False
        self._last_flow: tuple[str, Tier] | None = None
        self._steps_to_wait = 0

    def fix(self, tokens: int | None) -> None:
        """An admin's budget does not rise, and no step is large. None goes back to the budget from the start."""
        self._is_fixed = tokens is not None
        self.tokens = tokens or self._least_tokens

    def announce(self, flow: tuple[str, Tier] | None) -> None:
        """On any thread, once a request is in the engine's inbox. The flow is None if it is for another model."""
        if flow is None or flow != self._last_flow:
            self.interrupt.set()

    def note_arrival(self, request: EngineRequest) -> None:
        if self._last_flow not in (None, _flow(request)):
            self._steps_to_wait = _QUIET_STEPS
        self._last_flow = _flow(request)

    def advance(self, cost_model: CostModel) -> None:
        """Before each step."""
        self._steps_to_wait = max(0, self._steps_to_wait - 1)
        if self._most_tokens > self._least_tokens and not self._is_fixed:
            in_time = int(cost_model.cost_of(MAX_STEP_S - cost_model.step_s))
            self.tokens = max(self._least_tokens, min(self._most_tokens, in_time))

    def is_large(self, running: Collection[Sequence], everyone: Collection[Sequence]) -> bool:
        if self._is_fixed or self.large_tokens <= self.tokens or self._steps_to_wait:
            return False
        if any(s.is_decoding for s in running):
            return False
        has_long_prompt = any(s.owed_tokens > self.tokens and s.request.tier != "batch" for s in running)
        # Only the layers can be interrupted, and not the LM head that scores a prompt, nor KV compression.
        return has_long_prompt and all(
            _flow(s.request) == self._last_flow and not (s.is_scoring or s.kv.is_paused) for s in everyone
        )


def _flow(request: EngineRequest) -> tuple[str, Tier]:
    return request.tenant, request.tier
