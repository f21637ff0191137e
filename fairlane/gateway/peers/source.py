"""The asking side: finds who has a prompt's KV pages or will compute them, and pulls them for the engine."""

import asyncio
import logging
import random
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from fairlane.config import Settings
from fairlane.engine_api import EngineRequest, KVFormat, Page, PageRun, PageStream
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.peers.channel import Channel, connect
from fairlane.gateway.peers.discovery import Peer, PeerList
from fairlane.gateway.peers.link import PeerLink
from fairlane.gateway.peers.messages import (
    Fault,
    Holding,
    KeepAlive,
    Next,
    PeerFault,
    Probe,
    Pull,
    Refusal,
    Run,
    Taken,
    Work,
    page_digests,
    silence_s,
)
from fairlane.gateway.peers.metrics import PeerMetrics
from fairlane.gateway.tasks import background

logger = logging.getLogger(__name__)

_MAX_PROBED_PREFILL = 4
_MAX_PROBED_OTHERS = 8
_PROBE_SHARE = 0.01  # of --peer-timeout, that a prompt waits for the slowest answer
_MIN_FETCH_SHARE = 0.25  # of --remote-prefill-tokens. A shorter prefix is not worth waiting for another engine's step
_MAX_UNTAKEN_RUNS = 2


@dataclass(frozen=True)
class Asker:
    """What all of a replica's sources share."""

    settings: Settings
    link: PeerLink
    peers: PeerList
    metrics: PeerMetrics
    tasks: set[asyncio.Task[None]] = field(default_factory=set)


class PeerSource:
    """One prompt's, shared by its choices. After a fault it is computed here, whatever becomes of it later."""

    def __init__(self, asker: Asker, kv_format: KVFormat, request: EngineRequest, stats: RequestStats) -> None:
        self.asker = asker
        self.kv_format = kv_format
        self.request = request
        self.stats = stats
        self.loop = asyncio.get_running_loop()
        self.has_failed = False
        self.has_handed_over = False  # so what the peers hold by now may have been computed for this very request

    def open(self, tokens: Sequence[int], block_hashes: Sequence[bytes]) -> PageStream | None:
        if self.has_failed or not self.is_long(len(block_hashes)):
            return None
        return _Stream(self, tokens, list(block_hashes))

    def is_long(self, pages: float) -> bool:
        return pages * self.kv_format.page_tokens >= self.asker.settings.remote_prefill_tokens

    def note(self, fault: Fault) -> None:
        self.stats.peer_fallback = fault
        self.asker.metrics.fallbacks.labels(fault).inc()


class _Stream:
    """The engine's thread creates it, takes from it and closes it. All else runs on the event loop."""

    def __init__(self, source: PeerSource, tokens: Sequence[int], block_hashes: list[bytes]) -> None:
        self._source = source
        self._asker = source.asker
        self._format = source.kv_format
        self._timeout_s = source.asker.settings.peer_timeout
        self._tokens = tokens
        self._block_hashes = block_hashes
        self._received = 0  # pages
        self._runs: deque[PageRun] = deque()
        self._taken = asyncio.Event()
        self._is_over = False
        source.loop.call_soon_threadsafe(self._start)

    @property
    def has_ended(self) -> bool:
        return self._is_over and not self._runs

    def take(self) -> PageRun | None:
        if not self._runs:
            return None
        run = self._runs.popleft()
        self._source.loop.call_soon_threadsafe(self._taken.set)
        return run

    def close(self) -> None:
        self._runs.clear()
        with suppress(RuntimeError):  # the loop closed before the last step ended
            self._source.loop.call_soon_threadsafe(self._cancel)

    def _start(self) -> None:
        task = asyncio.create_task(self._run())
        self._task: asyncio.Task[None] | None = task
        self._asker.tasks.add(task)
        task.add_done_callback(self._end)

    def _cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _end(self, task: asyncio.Task[None]) -> None:
        self._is_over = True
        self._task = None
        self._asker.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._source.has_failed = True
            logger.error("KV pages could not be fetched, and are computed here", exc_info=error)

    async def _run(self) -> None:
        """First what some replica has cached, and then the rest from a prefill replica."""
        source = self._source
        hands_over = self._asker.settings.role == "decode"
        holdings = await self._probe(needs_prefill=hands_over)
        prefills = [peer for peer in holdings if peer.prefills and hands_over]
        prefill = min(prefills, key=lambda p: holdings[p].queued_pages - holdings[p].cached_pages, default=None)
        at_prefill = holdings[prefill].cached_pages if prefill else 0
        holder = max(holdings, key=lambda peer: holdings[peer].cached_pages, default=None)
        if holder and source.is_long((holdings[holder].cached_pages - at_prefill) / _MIN_FETCH_SHARE):
            await self._pull(holder, holdings[holder].cached_pages)
        if not (hands_over and source.is_long(len(self._block_hashes) - self._received)):
            return
        if not prefill:
            source.note(self._why_no_prefill())
            source.has_failed = True
        elif not await self._pull(prefill, len(self._block_hashes), self._work()):
            source.has_failed = True

    async def _probe(self, *, needs_prefill: bool) -> dict[Peer, Holding]:
        peers = self._asker.peers
        usable = [peer for peer in peers.ready if not peers.fault_of(peer, self._format.identity)]
        random.shuffle(usable)
        prefills = [peer for peer in usable if peer.prefills][:_MAX_PROBED_PREFILL]
        asked = prefills + [peer for peer in usable if not peer.prefills][:_MAX_PROBED_OTHERS]
        holdings: dict[Peer, Holding] = {}
        if not asked:
            return holdings
        async with background(*(self._ask_holding(peer, holdings) for peer in asked)) as tasks:
            await asyncio.wait(tasks, timeout=_PROBE_SHARE * self._timeout_s)
            if needs_prefill and prefills and holdings.keys().isdisjoint(prefills):
                await asyncio.wait(tasks[: len(prefills)], timeout=silence_s(self._timeout_s))
        for peer in asked:
            if peer not in holdings:
                peers.avoid(peer, PeerFault("slow", "it did not answer in time"))
        return holdings

    async def _ask_holding(self, peer: Peer, holdings: dict[Peer, Holding]) -> None:
        try:
            async with connect(peer.announced.host, peer.announced.port, self._asker.link.key) as channel:
                channel.send(Probe(self._format.identity, self._block_hashes))
                answer = await channel.receive()
            if not (isinstance(answer, Holding) and answer.cached_pages <= len(self._block_hashes)):
                raise PeerFault("different", "it does not have the model")
            holdings[peer] = answer
        except PeerFault as fault:
            self._asker.peers.avoid(peer, fault)

    def _why_no_prefill(self) -> Fault:
        peers = self._asker.peers
        faults = [peers.fault_of(peer, self._format.identity) for peer in peers.ready if peer.prefills]
        return min(filter(None, faults), key=lambda fault: fault == "different", default="no_peer")

    def _work(self) -> Work:
        request = self._source.request
        remaining_s = None if request.deadline_s is None else request.deadline_s - time.monotonic()
        adapter_hash = request.adapter.content_hash if request.adapter else None
        return Work(self._tokens, request.tier, remaining_s, self._source.stats.adapter, adapter_hash)

    async def _pull(self, peer: Peer, end: int, work: Work | None = None) -> bool:
        """Pulls the pages up to `end`, and keeps those that arrive before a fault. False if there is one."""
        source = self._source
        request = source.request
        hashes = self._block_hashes[self._received : end]
        pull = Pull(self._format.identity, request.tenant, request.cache_namespace, hashes, self._timeout_s, work)
        is_repeat = source.has_handed_over
        source.has_handed_over |= work is not None
        source.stats.peer = peer.id
        try:
            async with (
                asyncio.timeout(silence_s(self._timeout_s)) as connecting,
                connect(peer.announced.host, peer.announced.port, self._asker.link.key) as channel,
            ):
                connecting.reschedule(None)
                channel.send(pull)
                while self._received < end:
                    await self._wait_for_room()
                    channel.send(Next())
                    run = await self._next_run(channel)
                    self._hand_on(await self._read(peer, channel, run, end), 0 if is_repeat else run.cached_pages)
        except TimeoutError:
            self._asker.peers.avoid(peer, PeerFault("slow", "it has stopped answering"))
            source.note("slow")
        except PeerFault as fault:
            if fault.fault in ("unreachable", "unauthorized", "damaged"):  # the others concern only this request
                self._asker.peers.avoid(peer, fault)
            source.note(fault.fault)
        return self._received == end

    async def _wait_for_room(self) -> None:
        while len(self._runs) >= _MAX_UNTAKEN_RUNS:
            self._taken.clear()
            await self._taken.wait()

    async def _read(self, peer: Peer, channel: Channel, run: Run, end: int) -> list[Page]:
        count = len(run.digests)
        size = self._format.page_bytes
        if not 0 < count <= min(end - self._received, self._format.run_pages):
            raise PeerFault("damaged", "it sent pages that were not asked for")
        read = partial(self._asker.link.transfer.read, peer.announced.agent, run.agent)
        data = memoryview(await read(run.address, count * size, silence_s(self._timeout_s)))
        with suppress(PeerFault):  # these pages are of use even if the sender has gone since
            channel.send(Taken())
        pages: list[Page] = [data[start : start + size] for start in range(0, len(data), size)]
        hashes = self._block_hashes[self._received : self._received + count]
        if await asyncio.to_thread(page_digests, self._format.identity, hashes, pages) != run.digests:
            raise PeerFault("damaged", "a page does not match its digest")
        return pages

    async def _next_run(self, channel: Channel) -> Run:
        give_up_at_s = time.monotonic() + self._timeout_s
        while time.monotonic() < give_up_at_s:
            async with asyncio.timeout(silence_s(self._timeout_s)):
                message = await channel.receive()
            if isinstance(message, Run):
                return message
            if isinstance(message, Refusal):
                raise PeerFault(message.fault, message.detail)
            if not isinstance(message, KeepAlive):
                raise PeerFault("damaged", "it sent a message out of turn")
        raise PeerFault("slow", "no page came within --peer-timeout")

    def _hand_on(self, pages: list[Page], cached_pages: int) -> None:
        cached, computed = pages[:cached_pages], pages[cached_pages:]
        self._runs.extend(run for run in (PageRun(cached, True), PageRun(computed, False)) if run.pages)
        self._received += len(pages)
        stats = self._source.stats
        page_tokens = self._format.page_tokens
        stats.remote_cached_tokens = (stats.remote_cached_tokens or 0) + len(cached) * page_tokens
        stats.remote_prefill_tokens = (stats.remote_prefill_tokens or 0) + len(computed) * page_tokens
        self._asker.metrics.received.labels("cached").inc(len(cached) * page_tokens)
        self._asker.metrics.received.labels("prefill").inc(len(computed) * page_tokens)
