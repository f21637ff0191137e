"""The other replicas that exchange KV pages, as their heartbeats in the store list them."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from fairlane.gateway.peers.messages import Announcement, Fault, PeerFault
from fairlane.gateway.peers.transfer import Transfer
from fairlane.tenancy.store_api import LockStore, StoreUnavailable

logger = logging.getLogger(__name__)

POLL_S = 1.0
AVOID_S = 5.0


class Peer(NamedTuple):
    id: str  # as /admin/status lists the replica
    announced: Announcement

    @property
    def prefills(self) -> bool:
        return self.announced.role == "prefill"


class _Entry(msgspec.Struct):
    id: str
    ready: bool = False
    peer: Announcement | None = None


class PeerList:
    """While the store is down, the last list stands."""

    def __init__(self, locks: LockStore, transfer: Transfer) -> None:
        self.ready: list[Peer] = []
        self._locks = locks
        self._transfer = transfer
        self._avoided: dict[str, tuple[float, Fault]] = {}  # until when, and why
        self._reported: set[tuple[str, bytes]] = set()  # the prefill replicas that lack a model, and its identity

    async def run(self) -> None:
        while True:
            with suppress(StoreUnavailable):
                entries = list(_entries(await self._locks.replicas()))
                peers = [Peer(entry.id, entry.peer) for entry in entries if entry.peer and entry.ready]
                self.ready = [peer for peer in peers if peer.announced.agent != self._transfer.name]
                await self._transfer.keep_only([entry.peer.agent for entry in entries if entry.peer])
            self._avoided = {peer: each for peer, each in self._avoided.items() if time.monotonic() < each[0]}
            self._reported = {each for each in self._reported if any(peer.id == each[0] for peer in self.ready)}
            await asyncio.sleep(POLL_S)

    def avoid(self, peer: Peer, fault: PeerFault) -> None:
        """So that each prompt does not find out for itself."""
        if peer.id not in self._avoided:
            where = peer.id, peer.announced.host, peer.announced.port
            logger.warning("Replica %s at %s port %d is not asked for KV pages for %g s: %s", *where, AVOID_S, fault)
            self._avoided[peer.id] = (time.monotonic() + AVOID_S, fault.fault)

    def fault_of(self, peer: Peer, identity: bytes) -> Fault | None:
        """Why it cannot be asked for a model's pages now."""
        if identity.hex() not in peer.announced.formats:
            if peer.prefills and (peer.id, identity) not in self._reported:
                self._reported.add((peer.id, identity))
                logger.warning(
                    "Prefill replica %s gets none of a model's prompts, as its version, weights or KV format differ; "
                    "see `drift` in /admin/status",
                    peer.id,
                )
            return "different"
        return self._avoided[peer.id][1] if peer.id in self._avoided else None


def _entries(bodies: Iterable[str]) -> Iterator[_Entry]:
    for body in bodies:
        with suppress(msgspec.ValidationError):  # another version's, whose pages would be of no use either
            yield msgspec.json.decode(body, type=_Entry)
