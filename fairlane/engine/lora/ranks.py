"""Adapters with tensor or pipeline parallelism. Rank 0 decides, and every rank reads its own shard from the file.

Reads go through a process group and threads of their own, so that no step waits for one. Changes to the slots are
broadcast between the plans, so that every rank makes them between the same two steps.
"""

import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fairlane.engine.distributed import plan_codec
from fairlane.engine.distributed.plan_codec import SlotChange
from fairlane.engine.lora.store import SlotStore
from fairlane.engine.step_plan import AdapterUnusable, LoadedAdapter
from fairlane.engine_api import Adapter

if TYPE_CHECKING:
    from fairlane.engine.distributed.process_group import GroupCommunicator

logger = logging.getLogger(__name__)


class _Read(msgspec.Struct):
    content_hash: str
    path: str
    rank: int
    ticket: int
    abandoned: list[int]  # the tickets of earlier reads that will never be installed


@dataclass
class _Ticket:
    number: int
    loaded: LoadedAdapter
    abandon: Any = None  # a finalizer, until it is installed


def _share_targets(store: SlotStore, group: "GroupCommunicator") -> None:
    """A pipeline stage knows only its own layers' modules."""
    for own in group.gather_aside(msgspec.json.encode(store.targets)):
        store.targets |= msgspec.json.decode(own, type=dict[str, tuple[int, int]])


def _try_read(store: SlotStore, adapter: Adapter) -> tuple[LoadedAdapter | None, bytes]:
    """The shard, or else the fault. It never raises, as the other ranks wait for its answer."""
    try:
        return store.read(adapter), b""
    except AdapterUnusable as error:
        return None, str(error).encode(errors="replace")
    except Exception as error:
        logger.exception("Reading the adapter at %s failed", adapter.path)
        return None, type(error).__name__.encode()


class LeaderStore:
    """Rank 0's `AdapterStore`."""

    def __init__(self, store: SlotStore, group: "GroupCommunicator") -> None:
        _share_targets(store, group)
        self.slot_count = store.slot_count
        self.targets = store.targets
        self.close = store.close
        self._store = store
        self._group = group
        self._reading = threading.Lock()
        self._numbers = itertools.count()
        self._abandoned: deque[int] = deque()

    def read(self, adapter: Adapter) -> LoadedAdapter:
        with self._reading:
            number, path = next(self._numbers), str(adapter.path.absolute())
            abandoned = [self._abandoned.popleft() for _ in range(len(self._abandoned))]
            request = _Read(adapter.content_hash, path, adapter.rank, number, abandoned)
            self._group.gather_aside(msgspec.json.encode(request))
            loaded, own_fault = _try_read(self._store, adapter)
            for rank, fault in enumerate(self._group.gather_aside(own_fault)):
                if fault:
                    self._abandoned.append(number)
                    raise AdapterUnusable(f"on rank {rank}, {fault.decode()}")
        assert loaded
        ticket = _Ticket(number, loaded)
        ticket.abandon = weakref.finalize(ticket, self._abandoned.append, number)
        return loaded._replace(packed=ticket)

    def install(self, slot: int, loaded: LoadedAdapter) -> Iterator[None]:
        ticket = loaded.packed
        assert isinstance(ticket, _Ticket)
        ticket.abandon.detach()
        for _ in self._store.install(slot, ticket.loaded):
            self._broadcast(SlotChange(slot, ticket.number, is_last=False))
            yield
        self._broadcast(SlotChange(slot, ticket.number))

    def clear(self, slot: int) -> None:
        self._store.clear(slot)
        self._broadcast(SlotChange(slot, None))

    def _broadcast(self, change: SlotChange) -> None:
        with self._group.collective():
            self._group.broadcast(plan_codec.encode(change))


class Follower:
    """Keeps another rank's slots as rank 0's are."""

    def __init__(self, store: SlotStore, group: "GroupCommunicator") -> None:
        _share_targets(store, group)
        self._store = store
        self._group = group
        self._loaded: dict[int, LoadedAdapter] = {}  # by ticket
        self._installs: dict[int, Iterator[None]] = {}  # by slot
        threading.Thread(target=self._read_when_asked, name="fairlane-adapters", daemon=True).start()

    def apply(self, change: SlotChange) -> None:
        slot = change.slot
        if change.ticket is None:
            self._installs.pop(slot, None)
            self._store.clear(slot)
            return
        if slot not in self._installs:
            self._installs[slot] = self._store.install(slot, self._loaded.pop(change.ticket))
        if change.is_last:
            list(self._installs.pop(slot))
        else:
            next(self._installs[slot], None)

    def _read_when_asked(self) -> None:
        with suppress(RuntimeError):  # gloo's, once a rank has gone. The heartbeat then ends this process
            while True:
                request = msgspec.json.decode(self._group.gather_aside(b"")[0], type=_Read)
                for ticket in request.abandoned:
                    self._loaded.pop(ticket, None)
                loaded, fault = _try_read(self._store, Adapter(request.content_hash, Path(request.path), request.rank))
                if loaded:
                    self._loaded[request.ticket] = loaded
                self._group.gather_aside(fault)
