"""Whether the server can serve, and whether it is draining or stopping."""

import time
from dataclasses import dataclass, field

from fairlane.engine_api import EnginePort


@dataclass
class ServerState:
    """Plain flags, because a signal handler sets them."""

    engine: EnginePort
    stopping: bool = False  # from the first stop signal
    forced: bool = False  # from the second, which ends the grace period
    accepting: bool = True  # until --shutdown-delay after the first
    open_requests: int = 0
    store_writable: bool = True  # at the last probe
    restoring_models: bool = False  # until the stored orders found at the start have been read and carried out
    task_failures: dict[str, int] = field(default_factory=dict)  # by background task
    tasks_trusted_at_s: float = 0  # a while after the last failure of a task that requests need

    @property
    def tasks_are_running(self) -> bool:
        return time.monotonic() >= self.tasks_trusted_at_s

    @property
    def ready(self) -> bool:
        if self.stopping or self.restoring_models:
            return False
        return self.engine.healthy and self.store_writable and self.tasks_are_running

    def request_stop(self) -> None:
        self.forced = self.stopping
        self.stopping = True
