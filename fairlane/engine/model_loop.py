"""What the engine's thread needs of each model that it runs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from fairlane.engine.scheduler.fair_queue import FairQueue
from fairlane.engine.step_timer import StepTimer
from fairlane.engine_api import Delta, EngineStats, StepBounds, StepSettings, Tier


class Demand(NamedTuple):
    """Who is waiting for a model's next step."""

    weights: Mapping[tuple[str, Tier], float]  # of the tenants that have work which could run, in each tier
    is_light: bool = False  # a few streams and no prompt, so that every other model's step is a gap in them


class ModelLoop(Protocol):
    """One model's queue and steps. Only `announce` and `kv_waste_share` are called off the engine's thread."""

    @property
    def timer(self) -> StepTimer: ...

    @property
    def fair_queue(self) -> FairQueue[Any]: ...

    @property
    def has_work(self) -> bool: ...

    @property
    def is_blocked(self) -> bool:
        """The last step could compute nothing, although there was work."""

    @property
    def last_step_s(self) -> float:
        """The device time that was predicted for the last step, and that its logits processors took."""

    @property
    def step_bounds(self) -> StepBounds | None:
        """None if its steps cannot be changed. It is constant, so any thread may read it."""

    def demand(self) -> Demand: ...

    def stats(self) -> EngineStats: ...

    def kv_waste_share(self) -> float:
        """Of the memory that all models share: the slots in its sequences' KV pages that no token is meant for."""

    def announce(self, tenant: str, tier: Tier, *, is_own: bool) -> None:
        """A request for this model or for another is in the inbox, so a long step should give way."""

    def add(self, *requests: Any) -> list[Delta]:
        """Queues the parts of one API request, of the kind that this model takes."""

    def grant(self, request_id: str, tokens: int) -> None: ...

    def abort(self, request_id: str) -> list[Delta]: ...

    def set_weight(self, tenant: str, weight: float) -> None: ...

    def set_step_settings(self, settings: StepSettings) -> None: ...

    def forget(self, tenant: str) -> list[Delta]: ...

    def audit(self) -> None:
        """Raises RuntimeError if its counts are wrong."""

    def step(self, *, is_shared: bool = False) -> list[Delta]:
        """`is_shared` while other models have work, or have had some lately."""

    def pause(self) -> list[Delta]:
        """Commits the step that is still on the device, if there is one, before another model's turn."""
