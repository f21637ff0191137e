"""Which adapter loses its slot when another needs one and none is free.

In order: an idle adapter; one of a lower tier; one of the tenant with the most slots for its weight, if the move evens
them out; and, for a tenant that has long found no slot, one whose time slice is over.
"""

from collections.abc import Collection
from typing import Final

from fairlane.engine.scheduler.adapter_table import AdapterState, TenantAdapters
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine_api import TIERS

KEEP_IDLE_S: Final = 30.0  # for which an idle adapter is safe from tenants that have more slots than its own
TIME_SLICE_STEPS: Final = 128

_BATCH: Final = TIERS.index("batch")

State = AdapterState[Sequence]


def first_wanted(owner: TenantAdapters[Sequence]) -> State:
    """That of the tenant's first sequence in its highest tier."""
    if owner.first_wanted is None:
        owner.first_wanted = min(owner.wanted, key=lambda w: min((s.flow.tier.index, s.queue_key) for s in w.paging))
    return owner.first_wanted


def slot_victim(wanted: State, resident: Collection[State], step: int, now_s: float) -> State | None:
    idle = [state for state in resident if not state.active]
    busy = [state for state in resident if state.active]
    return _idle_victim(wanted.owner, idle, now_s) or _busy_victim(wanted, busy, step)


def _idle_victim(taker: TenantAdapters[Sequence], idle: list[State], now_s: float) -> State | None:
    if stale := [state for state in idle if now_s - state.used_at_s > KEEP_IDLE_S]:
        return min(stale, key=lambda state: state.used_at_s)
    allowed = [s for s in idle if s.owner is taker or not taker.held or _evens_out(taker, s.owner)]
    return min(allowed, key=lambda state: (-state.owner.load, state.used_at_s), default=None)


def _busy_victim(wanted: State, busy: list[State], step: int) -> State | None:
    taker, tier = wanted.owner, _tier(wanted.paging)
    tiers = {state: _tier(state.active) for state in busy}
    if lower := [s for s in busy if tiers[s] > tier and (s.owner is taker or tiers[s] == _BATCH)]:
        return min(lower, key=lambda state: (-tiers[state], -state.owner.load, len(state.running)))
    rivals = [s for s in busy if tiers[s] >= tier or (s.owner is not taker and tier != _BATCH)]
    if richer := [state for state in rivals if state.owner is not taker and _evens_out(taker, state.owner)]:
        return min(richer, key=lambda state: (-state.owner.load, len(state.running), -tiers[state]))
    if taker.stalled_since_step is None or step - taker.stalled_since_step < TIME_SLICE_STEPS:
        return None
    # Another tenant's last slot goes only to a tenant that would otherwise have none.
    has_own = any(state.owner is taker for state in rivals)
    sliced = [
        s for s in rivals if (s.owner is taker or not has_own) and step - s.resident_since_step >= TIME_SLICE_STEPS
    ]
    return min(sliced, key=lambda state: state.resident_since_step, default=None)


def _evens_out(taker: TenantAdapters[Sequence], owner: TenantAdapters[Sequence]) -> bool:
    """The owner is left with a slot, and would not take this one back."""
    if len(owner.held) < 2:
        return False
    return not taker.held or (len(taker.held) + 1) / taker.weight < owner.load


def _tier(sequences: Collection[Sequence]) -> int:
    """The highest, as its index."""
    return min(sequence.flow.tier.index for sequence in sequences)
