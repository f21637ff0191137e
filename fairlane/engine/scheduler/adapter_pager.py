"""Pages LoRA adapters in from disk, on other threads. Their sequences stay out of the fair queue until then."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Final

from fairlane.engine.scheduler.adapter_slots import State, first_wanted, slot_victim
from fairlane.engine.scheduler.adapter_table import TenantAdapters
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.scheduler.sequence_table import SequenceTable
from fairlane.engine.step_plan import AdapterStore, AdapterUnusable, LoadedAdapter
from fairlane.engine_api import Adapter

logger = logging.getLogger(__name__)

_READERS: Final = 2  # a tenant has at most one of them
_MAX_TRIES: Final = 8  # tenants for which one step looks for a slot
# Reading takes a core from the steps. So beside another tenant's work, a tenant may read for only this share of the
# time, after a burst of that share of `_BURST_S`.
_READ_SHARE: Final = 0.2
_BURST_S: Final = 2.0


@dataclass(eq=False)
class _Load:
    state: State
    read: Future[tuple[LoadedAdapter, float]]  # with the processor time that it took
    install: Iterator[None] | None = None
    is_dropped: bool = False


class AdapterPager:
    def __init__(self, sequences: SequenceTable, store: AdapterStore, clock: Callable[[], float]) -> None:
        self._sequences = sequences
        self._table = sequences.adapters
        self._store = store
        self._clock = clock
        self._readers = ThreadPoolExecutor(_READERS, "fairlane-adapters")
        self._free_slots = list(reversed(range(store.slot_count)))
        self._resident: dict[State, None] = {}
        self._loads: list[_Load] = []
        self._step = 0

    def advance(self) -> list[Sequence]:
        """Before each step. Returns the sequences whose adapters cannot be used, which the caller must end."""
        if not (self._resident or self._loads or self._table.wanting):
            return []
        self._step += 1
        now_s = self._clock()
        for state in self._resident:
            if state.active:
                state.used_at_s = now_s
        if failed := [sequence for load in list(self._loads) for sequence in self._continue(load, now_s)]:
            return failed  # while they are open, their adapter would be read again
        if len(self._loads) < _READERS:
            self._start_loads(now_s)
        return []

    def forget(self, tenant: str) -> None:
        """Follows the end of its sequences."""
        for load in self._loads:
            load.is_dropped |= load.state.owner.tenant == tenant
        if owner := self._table.tenants.get(tenant):
            for state in list(owner.held):
                self._evict(state)

    def close(self) -> None:
        """Waits for the files that are being read, and frees every slot."""
        self._readers.shutdown(cancel_futures=True)
        self._loads.clear()
        self._store.close()

    def audit(self) -> None:
        held = [state for owner in self._table.tenants.values() for state in owner.held]
        if sorted([*(state.slot or 0 for state in held), *self._free_slots]) != list(range(self._store.slot_count)):
            raise RuntimeError("adapter audit failed: a slot is lost, or is held twice")
        if any(s.adapter and not s.adapter.is_resident for s in self._sequences.running.values()):
            raise RuntimeError("adapter audit failed: a running sequence's adapter is not in a slot")

    def _start_loads(self, now_s: float) -> None:
        reading = {load.state.owner.tenant for load in self._loads}
        ready = [o for o in self._table.wanting if o.tenant not in reading and not self._is_paced(o, now_s)]
        ready.sort(key=lambda owner: (owner.load, owner.stalled_since_step or self._step, owner.may_read_at_s))
        for owner in ready[:_MAX_TRIES]:
            state = first_wanted(owner)
            if not self._free_slots and (victim := slot_victim(state, self._resident, self._step, now_s)):
                self._evict(victim)
            if not self._free_slots:
                owner.stalled_since_step = owner.stalled_since_step or self._step
                continue
            owner.stalled_since_step = None
            state.slot = self._free_slots.pop()
            self._table.update(state)
            self._loads.append(_Load(state, self._readers.submit(self._read, state.adapter)))
            if len(self._loads) == _READERS:
                return

    def _is_paced(self, owner: TenantAdapters[Sequence], now_s: float) -> bool:
        if now_s >= owner.may_read_at_s:
            return False
        return any(flow.tenant.tenant != owner.tenant for tier in self._sequences.queue.live for flow in tier.flows)

    def _read(self, adapter: Adapter) -> tuple[LoadedAdapter, float]:
        began_s = time.thread_time()
        return self._store.read(adapter), time.thread_time() - began_s

    def _continue(self, load: _Load, now_s: float) -> list[Sequence]:
        state = load.state
        if not load.read.done():
            return []
        if load.is_dropped:
            self._loads.remove(load)
            return []
        if error := load.read.exception():
            trace = None if isinstance(error, AdapterUnusable) else error
            logger.error("The adapter at %s cannot be used: %s", state.adapter.path, error, exc_info=trace)
            self._loads.remove(load)
            self._evict(state)
            return list(state.paging)
        if load.install is None:
            assert state.slot is not None
            loaded, read_s = load.read.result()
            # What a tenant read while it was alone is no debt.
            owed_from_s = min(max(state.owner.may_read_at_s, now_s - _BURST_S), now_s)
            state.owner.may_read_at_s = owed_from_s + read_s / _READ_SHARE
            state.share_of_weights = loaded.share_of_weights
            load.install = self._store.install(state.slot, loaded)
        for _ in load.install:
            return []
        self._loads.remove(load)
        self._resident[state] = None
        state.resident_since_step = self._step
        state.used_at_s = now_s
        self._sequences.set_resident(state, is_resident=True)
        return []

    def _evict(self, state: State) -> None:
        assert state.slot is not None
        self._sequences.set_resident(state, is_resident=False)
        self._resident.pop(state, None)
        self._store.clear(state.slot)
        self._free_slots.append(state.slot)
        state.slot = None
        self._table.update(state)
