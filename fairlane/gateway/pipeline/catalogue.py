"""The models and aliases that this server has at this moment."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from fairlane.engine_api import Capacity
from fairlane.tenancy.catalogue import Alias

Task = Literal["generate", "embed", "rerank"]


@dataclass(eq=False, kw_only=True)
class HostedModel:
    """A model that the engine runs. A subclass for each task has what prepares its requests."""

    task: ClassVar[Task]

    name: str
    context_tokens: int
    capacity: Capacity
    created_at: int = field(default_factory=lambda: int(time.time()))
    open_requests: int = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """An unload waits for the block to end."""
        self.open_requests += 1
        try:
            yield
        finally:
            self.open_requests -= 1

    def forget(self, tenant_id: str) -> None:
        """Drops what it has cached for a deleted tenant."""

    def close(self) -> None:
        """Blocks until its threads have ended."""


class Catalogue:
    """Only the event loop uses it."""

    def __init__(self, models: Iterable[HostedModel]) -> None:
        self.models = {model.name: model for model in models}  # those that take requests, in the order of loading
        self.aliases: dict[str, Alias] = {}
        self.loading: set[str] = set()
        self.unloaded_at: dict[str, float] = {}

    def default_name(self, task: Task = "generate") -> str:
        """For a request that need not name a model."""
        return next((name for name, model in self.models.items() if model.task == task), "")

    def names(self) -> list[str]:
        """Of the models, and of the aliases that lead to one."""
        aliases = (
            alias.name for alias in self.aliases.values() if any(each.model in self.models for each in alias.targets)
        )
        return list(dict.fromkeys([*self.models, *sorted(aliases)]))
