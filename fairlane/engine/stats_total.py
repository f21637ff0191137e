"""Adds up several models' statistics."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any

from fairlane.engine_api import EngineStats

_GAUGES = (
    *("running", "waiting", "parked", "batch_waiting"),
    *("kv_used_tokens", "kv_live_tokens", "kv_used_share", "kv_live_share", "kv_bytes"),
)


def total(*stats: EngineStats) -> EngineStats:
    return reduce(_add, stats)


def counters_of(stats: EngineStats) -> EngineStats:
    """What is left of a model that has gone, so that no total falls."""
    zeros: dict[str, Any] = dict.fromkeys(_GAUGES, 0)
    return replace(stats, **zeros)


def _add(first: Any, second: Any) -> Any:
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first)]
        return replace(first, **{name: _add(getattr(first, name), getattr(second, name)) for name in names})
    if isinstance(first, Mapping):
        return {key: first.get(key, 0) + second.get(key, 0) for key in {**first, **second}}
    if isinstance(first, list):
        return list(map(_add, first, second))
    return first + second
