"""Whether a stored adapter fits the model that now has its base model's name."""

import hashlib
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from fairlane.adapters.engine_file import fits
from fairlane.adapters.errors import BadAdapter
from fairlane.batches.adapters import DamagedAdapter, StoredAdapter
from fairlane.engine_api import AdapterTargets
from fairlane.gateway.pipeline.catalogue import HostedModel


class BaseModel(NamedTuple):
    targets: AdapterTargets
    targets_hash: str
    max_rank: int

    def is_as_at_upload(self, adapter: StoredAdapter) -> bool:
        return adapter.targets_hash == self.targets_hash and adapter.rank <= self.max_rank

    def problem_with(self, adapter: StoredAdapter, weights: Path) -> str | None:
        """For the tenant. It may read the file's header, and raise DamagedAdapter."""
        if self.is_as_at_upload(adapter):
            return None
        if adapter.rank > self.max_rank:
            return f"Its rank is {adapter.rank}, and the highest allowed is now {self.max_rank}."
        try:
            with weights.open("rb") as file:
                if fits(file, self.targets):
                    return None
        except (BadAdapter, FileNotFoundError) as error:
            raise DamagedAdapter(weights) from error
        return "Its base model has been replaced by one that it does not fit. Upload an adapter for the new model."


class BaseModels:
    """Only the event loop uses it."""

    def __init__(self, max_rank: int) -> None:
        self._max_rank = max_rank
        self._known: WeakKeyDictionary[HostedModel, BaseModel] = WeakKeyDictionary()

    def of(self, model: HostedModel) -> BaseModel:
        if model not in self._known:
            targets = model.capacity.adapter_targets
            digest = hashlib.sha256(msgspec.json.encode(sorted(targets.items())))
            self._known[model] = BaseModel(targets, digest.hexdigest()[:16], self._max_rank)
        return self._known[model]
