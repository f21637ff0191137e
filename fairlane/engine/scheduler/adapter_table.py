"""The LoRA adapters that open sequences use or that slots hold, by tenant. Tenants never share one."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fairlane.engine_api import Adapter

S = TypeVar("S")


@dataclass(eq=False)
class AdapterState(Generic[S]):
    adapter: Adapter
    owner: "TenantAdapters[S]"
    slot: int | None = None
    is_resident: bool = False  # its slot is ready for a step
    share_of_weights: float = 0.0  # its size over the model's, once it has been read
    open_sequences: int = 0
    paging: dict[S, None] = field(default_factory=dict)  # its sequences that wait for it to be resident
    active: dict[S, None] = field(default_factory=dict)  # those that are waiting or running, which need it to be
    running: dict[S, None] = field(default_factory=dict)
    used_at_s: float = 0.0  # when it was last seen with an active sequence
    resident_since_step: int = 0

    @property
    def share_for_each_row(self) -> float:
        """A step reads an adapter once for all of its rows."""
        return self.share_of_weights / max(1, len(self.running))


@dataclass(eq=False)
class TenantAdapters(Generic[S]):
    tenant: str
    weight: float = 1.0
    states: dict[Adapter, AdapterState[S]] = field(default_factory=dict)
    held: dict[AdapterState[S], None] = field(default_factory=dict)  # those with a slot
    wanted: dict[AdapterState[S], None] = field(default_factory=dict)  # those with none, and a paging sequence
    first_wanted: AdapterState[S] | None = None  # of those, the next to be read; None if that must be worked out
    stalled_since_step: int | None = None  # since when it has found no slot
    may_read_at_s: float = -float("inf")

    @property
    def load(self) -> float:
        return len(self.held) / self.weight


class AdapterTable(Generic[S]):
    def __init__(self) -> None:
        self.tenants: dict[str, TenantAdapters[S]] = {}
        self.wanting: dict[TenantAdapters[S], None] = {}

    def open(self, tenant: str, weight: float, adapter: Adapter) -> AdapterState[S]:
        if tenant not in self.tenants:
            self.tenants[tenant] = TenantAdapters(tenant)
        owner = self.tenants[tenant]
        owner.weight = weight
        if adapter not in owner.states:
            owner.states[adapter] = AdapterState(adapter, owner)
        owner.states[adapter].open_sequences += 1
        return owner.states[adapter]

    def close(self, state: AdapterState[S]) -> None:
        state.open_sequences -= 1
        self.update(state)

    def update(self, state: AdapterState[S]) -> None:
        """Follows any change to its slot or to its paging sequences."""
        owner = state.owner
        _include(owner.held, state, state.slot is not None)
        if state.paging or state in owner.wanted:
            owner.first_wanted = None
        _include(owner.wanted, state, state.slot is None and bool(state.paging))
        _include(self.wanting, owner, bool(owner.wanted))
        if not owner.wanted:
            owner.stalled_since_step = None
        if state.slot is None and not state.open_sequences:
            del owner.states[state.adapter]
            if not owner.states:
                del self.tenants[owner.tenant]


def _include(members: dict[S, None], member: S, is_member: bool) -> None:
    if is_member:
        members[member] = None
    else:
        members.pop(member, None)
