"""Prometheus metrics of the settings in force, so that an alert can name the one on which replicas differ."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fairlane import __version__
from fairlane.engine_api import StepBounds, StepSettings
from fairlane.gateway.observability.drift import scope_of


class SharedSettings(Protocol):
    @property
    def settings(self) -> Mapping[str, Any]:
        """Those that replicas should agree on. They hold no address and no secret."""

    @property
    def settings_hash(self) -> str: ...


class StepLimits(Protocol):
    @property
    def overrides(self) -> Mapping[str, StepSettings]: ...

    def bounds(self) -> Mapping[str, StepBounds]: ...


class SettingsMetrics(Collector):
    def __init__(self, role: str, shared: SharedSettings, limits: StepLimits) -> None:
        self._role = role
        self._shared = shared
        self._limits = limits

    def collect(self) -> Iterator[Metric]:
        text = "1, with a hash of the settings that replicas of one role should agree on."
        whole = GaugeMetricFamily("fairlane:settings_info", text, labels=["hash", "role"])
        whole.add_metric([self._shared.settings_hash, self._role], 1)
        yield whole
        text = "1 for each of those settings. `role` is set if other roles may differ in it."
        each = GaugeMetricFamily("fairlane:setting_info", text, labels=["setting", "value", "role"])
        for name, value in {**self._shared.settings, "version": __version__}.items():
            each.add_metric([name, _label(value), scope_of(name, self._role)], 1)
        yield each
        yield from self._step_limits()

    def _step_limits(self) -> Iterator[Metric]:
        rows = GaugeMetricFamily("fairlane:max_num_seqs", "The row limit in force.", labels=["model"])
        text = "The token budget, as set or as measured at the start."
        tokens = GaugeMetricFamily("fairlane:max_num_batched_tokens", text, labels=["model"])
        for model, bounds in self._limits.bounds().items():
            changed = self._limits.overrides.get(model, StepSettings())
            rows.add_metric([model], bounds.rows_under(changed))
            tokens.add_metric([model], bounds.budget_under(changed))
        yield from (rows, tokens)


def _label(value: object) -> str:
    """A list or a table is hashed: it may be long, and prices are not for whoever has the metrics key."""
    if isinstance(value, str):
        return value
    encoded = msgspec.json.encode(value, order="sorted")
    if value and isinstance(value, list | dict):
        return f"#{hashlib.sha256(encoded).hexdigest()[:16]}"
    return encoded.decode()
