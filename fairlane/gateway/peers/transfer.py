"""Moves runs of KV pages between replicas with NIXL, through a staging buffer.

NIXL asks for no credential, so the KV pool is never registered with it. A run is in the buffer only while it travels.
NIXL's own progress thread would spin on a core for ever, so both ends poll instead, and only during a transfer.
"""

import asyncio
import ctypes
import logging
import mmap
import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from fairlane.engine_api import MAX_RUN_BYTES, Page
from fairlane.errors import StartupError
from fairlane.gateway.peers.messages import PeerFault
from fairlane.gateway.tasks import background

_SLOTS = 8  # for each direction
_POLL_S = 0.001

_FORCED = {"NIXL_TELEMETRY_ENABLE": "n"}
_DEFAULTS = {
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_TLS": "tcp",
    "UCX_TCP_CONN_NB": "y",  # or a host that drops packets would block the thread for minutes
    "UCX_LOG_FILE": "stderr",  # standard output is the request log
    "UCX_VFS_ENABLE": "n",  # a monitoring socket
    # UCX would otherwise hook the allocator, and take over SIGHUP and the signals of a crash.
    "UCX_MEM_EVENTS": "n",
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
}

Result = TypeVar("Result")


class Transfer:
    """One thread makes every call to NIXL and every copy, so a slot's users follow one another."""

    def __init__(self, interface: str, *, is_ipv6: bool = False) -> None:
        """NIXL listens on a free port of that network interface."""
        own = {"UCX_NET_DEVICES": interface, "UCX_TCP_AF_PRIO": "inet6" if is_ipv6 else "inet"}
        os.environ.update(_DEFAULTS | own | dict(os.environ) | _FORCED)
        self.name = secrets.token_hex(8)
        self._buffer = mmap.mmap(-1, 2 * _SLOTS * MAX_RUN_BYTES, mmap.MAP_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        self._agent = _start_agent(self.name, self._address, len(self._buffer))
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._thread = ThreadPoolExecutor(1, "fairlane-nixl")
        self._outgoing = _slots(range(_SLOTS))
        self._incoming = _slots(range(_SLOTS, 2 * _SLOTS))
        self._remote_agents: set[str] = set()
        self._reads: Counter[str] = Counter()  # under way, by agent

    @asynccontextmanager
    async def offer(self, pages: Sequence[Page]) -> AsyncIterator[int]:
        """Yields the address from which another replica can read the pages, for the length of the block."""
        async with self._slot(self._outgoing, sum(map(len, pages))) as offset:
            await self._call(self._write, offset, pages)
            async with background(self._answer_reads()):
                yield self._address + offset

    async def read(self, agent: str, metadata: bytes, address: int, size: int, timeout_s: float) -> bytes:
        """Raises PeerFault or TimeoutError.

        NIXL cannot stop a read, so a cancellation waits for it. One that has timed out may still land in its slot
        later, which is why what is returned is a copy, to be checked against the sender's digests.
        """
        reading = asyncio.create_task(self._read(agent, metadata, address, size, timeout_s))
        try:
            return await asyncio.shield(reading)
        finally:
            await asyncio.gather(reading, return_exceptions=True)

    async def keep_only(self, agents: Collection[str]) -> None:
        """Drops the connections to replicas that have gone."""
        for agent in self._remote_agents.difference(agents, self._reads):
            await self._call(self._disconnect, agent)

    def close(self) -> None:
        self._thread.shutdown()
        del self._agent

    async def _read(self, agent: str, metadata: bytes, address: int, size: int, timeout_s: float) -> bytes:
        async with self._slot(self._incoming, size) as offset, asyncio.timeout(timeout_s):
            self._reads[agent] += 1
            handles: list[Any] = []
            try:
                state = await self._call(self._begin_read, handles, agent, metadata, address, offset, size)
                while state == "PROC":
                    await asyncio.sleep(_POLL_S)
                    state = await self._call(lambda: self._agent.check_xfer_state(handles[0]))
            except Exception as error:  # NIXL's have no base class of their own
                state = str(error)
            finally:
                self._reads -= Counter([agent])
                self._thread.submit(handles.clear)  # which releases them
            if state != "DONE":
                if agent not in self._reads:
                    await self._call(self._disconnect, agent)
                raise PeerFault("unreachable", f"NIXL could not read the pages: {state}")
            return await self._call(lambda: self._buffer[offset : offset + size])

    @asynccontextmanager
    async def _slot(self, free: asyncio.Queue[int], size: int) -> AsyncIterator[int]:
        offset = await free.get()
        try:
            yield offset
        finally:
            self._thread.submit(ctypes.memset, self._address + offset, 0, size)
            free.put_nowait(offset)

    async def _answer_reads(self) -> None:
        """Over TCP, a read is served only while this side calls into NIXL."""
        while True:
            await asyncio.sleep(_POLL_S)
            await self._call(lambda: self._agent.get_new_notifs())

    async def _call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _write(self, offset: int, pages: Sequence[Page]) -> None:
        for page in pages:
            self._buffer[offset : offset + len(page)] = page
            offset += len(page)

    def _begin_read(self, handles: list[Any], agent: str, metadata: bytes, address: int, offset: int, size: int) -> str:
        if agent not in self._remote_agents:
            self._agent.add_remote_agent(metadata)
            self._remote_agents = self._remote_agents | {agent}  # replaced, as the event loop reads it
        here, there = (self._agent.get_xfer_descs([(at, size, 0)], "DRAM") for at in (self._address + offset, address))
        handles.append(self._agent.initialize_xfer("READ", here, there, agent))
        return str(self._agent.transfer(handles[0]))

    def _disconnect(self, agent: str) -> None:
        self._remote_agents = self._remote_agents - {agent}
        with suppress(Exception):  # NIXL drops an agent by itself when it sees the connection break
            self._agent.remove_remote_agent(agent)


def _slots(numbers: range) -> asyncio.Queue[int]:
    free = asyncio.Queue[int]()
    for number in numbers:
        free.put_nowait(number * MAX_RUN_BYTES)
    return free


def _start_agent(name: str, address: int, size: int) -> Any:
    try:
        import nixl
    except ImportError as error:
        message = f"replicas exchange KV pages with NIXL, which needs Linux and `pip install 'fairlane[nixl]'`: {error}"
        raise StartupError(message) from error
    nixl_logger = logging.getLogger("nixl")  # its own handler writes to standard output
    nixl_logger.handlers.clear()
    nixl_logger.propagate = True
    try:
        agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, capture_telemetry=False))
        agent.register_memory([(address, size, 0, "")], "DRAM")
    except Exception as error:
        raise StartupError(f"NIXL cannot start: {error}; check --peer-host and any UCX_* variables") from error
    return agent
