"""Which settings replicas should agree on, and on which of them they do not."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# A prefill replica is sized for prompts and a decode replica for streams, so these need agree only within a role.
_BY_ROLE = (
    *("max_num_seqs", "max_num_batched_tokens", "max_slowdown", "max_queue_depth", "threads"),
    *("kv_cache_memory", "gpu_memory_utilization", "kv_host_memory", "kv_disk_space", "state_snapshot_memory"),
    *("speculative", "draft_model", "max_loras", "tensor_parallel_size", "pipeline_parallel_size"),
)


class ReplicaSettings(NamedTuple):
    role: str
    values: Mapping[str, Any]


def scope_of(setting: str, role: str) -> str:
    """Replicas with the same scope should agree. It is empty for them all. A further model's setting is MODEL.NAME."""
    return role if setting.rpartition(".")[2] in _BY_ROLE else ""


def differences(replicas: Mapping[str, ReplicaSettings]) -> dict[str, dict[str, Any]]:
    """For each setting that has drifted, its value on each replica of the scopes in which it has."""
    found: dict[str, dict[str, Any]] = {}
    for setting in sorted({name for each in replicas.values() for name in each.values}):
        by_scope: dict[str, dict[str, Any]] = {}
        for replica, (role, values) in replicas.items():
            by_scope.setdefault(scope_of(setting, role), {})[replica] = values.get(setting)
        for by_replica in by_scope.values():
            first, *others = by_replica.values()
            if any(value != first for value in others):
                found.setdefault(setting, {}).update(by_replica)
    return found
