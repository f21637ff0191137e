"""The live replicas, as they list themselves in the store, and the settings on which they differ."""

import asyncio
import hashlib
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import msgspec

from fairlane import __version__
from fairlane.config import Settings
from fairlane.gateway.observability.drift import ReplicaSettings, differences
from fairlane.gateway.observability.refusals import Refusals, Refused, combined
from fairlane.gateway.state import ServerState
from fairlane.gateway.storage import Storage
from fairlane.gateway.supervision import keep_running
from fairlane.gateway.tasks import background
from fairlane.tenancy.store_api import LockStore, StoreUnavailable

_HEARTBEAT_EVERY_S = 2.0
_ENTRY_TTL_S = 6.0
_SHARED_REFUSALS = 200  # tenants, the latest to be refused

_LOCAL_SETTINGS = (
    "host",
    "port",
    "admin_host",
    "admin_port",
    "ssl_certfile",
    "ssl_keyfile",
    "data_dir",
    "files_dir",
    "redis_url",
    "ledger_url",
    "otlp_traces_endpoint",
    "kv_events_config",
    "role",
    "peer_host",
    "peer_port",
)
_MEASURED_SETTINGS = ("threads", "max_num_batched_tokens", "kv_cache_memory")


def shared_settings(effective: Settings, given: Settings) -> dict[str, Any]:
    """What replicas should agree on: not addresses and paths, nor what each has measured for itself."""
    settings = msgspec.json.decode(msgspec.json.encode(effective))  # as the other replicas read them
    settings |= {name: getattr(given, name) for name in _MEASURED_SETTINGS}
    return {name: value for name, value in settings.items() if name not in _LOCAL_SETTINGS}


class ReplicaRegistry:
    def __init__(
        self,
        locks: LockStore,
        storage: Storage,
        state: ServerState,
        settings: dict[str, Any],
        admin_hash: str | None,
        refusals: Refusals,
        changed_settings: Callable[[], dict[str, int]] = dict,
    ) -> None:
        """`changed_settings` are those that an admin has changed since `settings`."""
        self._settings = settings
        self._changed_settings = changed_settings
        self._admin_mark = admin_hash and admin_hash[:4]  # too short to guess a key by
        self._locks = locks
        self._storage = storage
        self._state = state
        self._refusals = refusals
        self.id = secrets.token_hex(6)
        self.announcements: dict[str, Callable[[], object]] = {}  # further fields of its entry, which may change
        self._entry: dict[str, Any] = {
            "id": self.id,
            "host": socket.gethostname(),
            "started_at": int(time.time()),
            "version": __version__,
            "files": None,
        }

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings | self._changed_settings()

    @property
    def settings_hash(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self.settings, order="sorted")).hexdigest()[:16]

    @asynccontextmanager
    async def registered(self, url: str, *, store_is_shared: bool) -> AsyncIterator[None]:
        """Sends heartbeats for the length of a block, unless the store can have no other replica to read them."""
        self._entry["url"] = url
        if not store_is_shared:
            yield
            return
        # The first heartbeat may be the last, and must already tell the others which folder has this one's replies.
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_ENTRY_TTL_S):
                await self._storage.run("/registry", self._storage.folder.create_root)
        try:
            async with background(
                keep_running("heartbeats", self._send_heartbeats, self._state, needed_to_serve=False)
            ):
                yield
        finally:
            with suppress(StoreUnavailable):
                await self._locks.heartbeat(self.id, "", 0)

    async def report(self) -> dict[str, Any]:
        """`drift` names what the replicas disagree on. While the store is down, only this replica is listed."""
        entries: dict[str, Any] = {}
        store_answers = False
        with suppress(StoreUnavailable):
            entries = {entry["id"]: entry for entry in map(msgspec.json.decode, await self._locks.replicas())}
            store_answers = True
        entries[self.id] = await self._own_entry()
        for entry in entries.values():
            entry.pop("refusals", None)
        compared = {
            replica: ReplicaSettings(
                entry.setdefault("role", "mixed"),
                entry.pop("settings") | {"version": entry["version"], "files_dir": entry.pop("files")},
            )
            for replica, entry in entries.items()
        }
        values = differences(compared)
        drift = set(values)
        if len({entry["peer"].get("key_hash") for entry in entries.values() if "peer" in entry}) > 1:
            drift.add("peer_key")
        return {
            "replica": self.id,
            "replicas": sorted(entries.values(), key=lambda entry: (entry["started_at"], entry["id"])),
            "drift": sorted(drift),
            "drift_values": {name: each for name, each in values.items() if name not in ("admin_key", "files_dir")},
            "store_answers": store_answers,
        }

    async def refusals(self) -> dict[str, Refused]:
        """By tenant, from every live replica. Raises StoreUnavailable."""
        entries = (entry for entry in map(msgspec.json.decode, await self._locks.replicas()) if entry["id"] != self.id)
        others = (msgspec.convert(entry["refusals"], dict[str, Refused]) for entry in entries)
        return combined([self._refusals.recent(), *others])

    async def all_share_files(self) -> bool:
        """Whether every live replica has this one's --files-dir. Raises StoreUnavailable."""
        folder_id = await self._storage.run("/registry", self._storage.folder.identity)
        entries = map(msgspec.json.decode, await self._locks.replicas())
        return all(entry["files"] == folder_id for entry in entries if entry["id"] != self.id)

    async def _own_entry(self) -> dict[str, Any]:
        """While --files-dir cannot be read, it is taken to be the folder that it last was."""
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_EVERY_S):
                self._entry["files"] = await self._storage.run("/registry", self._storage.folder.identity)
        announced = {name: msgspec.to_builtins(read()) for name, read in self.announcements.items()}
        settings = self.settings | {"admin_key": self._admin_mark}
        current = {"settings_hash": self.settings_hash, "settings": settings, "ready": self._state.ready}
        return self._entry | announced | current

    async def _send_heartbeats(self) -> None:
        while True:
            entry = msgspec.json.encode(
                await self._own_entry() | {"refusals": self._refusals.recent(_SHARED_REFUSALS)}
            ).decode()
            with suppress(StoreUnavailable):
                await self._locks.heartbeat(self.id, entry, _ENTRY_TTL_S)
            await asyncio.sleep(_HEARTBEAT_EVERY_S)
