"""What replicas tell each other about KV pages. The pages themselves travel by NIXL (transfer.py).

A connection carries one request. A `Probe` is answered by a `Holding`. For a `Pull`, each `Next` is answered by a
`Run`, which the asker reads and acknowledges with `Taken`, or else by a `Refusal`. Hanging up cancels the work.
"""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairlane.engine_api import Page, Tier

Role = Literal["mixed", "prefill", "decode"]
# Why pages did not come from another replica. docs/disaggregation.md explains each.
Fault = Literal["no_peer", "different", "unreachable", "unauthorized", "slow", "refused", "damaged"]


class PeerFault(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


class Announcement(Struct, frozen=True):
    """A replica's part of its heartbeat in the store."""

    role: Role
    host: str
    port: int
    agent: str  # its name in NIXL
    formats: tuple[str, ...]  # each model's `KVFormat.identity`, in hex
    key_hash: str  # of FAIRLANE_PEER_KEY; too short to guess a key by


class _Message(Struct, frozen=True, tag=True):
    pass


class Probe(_Message, frozen=True):
    identity: bytes
    block_hashes: list[bytes]


class Holding(_Message, frozen=True):
    cached_pages: Annotated[int, Meta(ge=0)]  # of the probe's, from the first
    queued_pages: int  # that it has yet to compute or send for other replicas


class Work(Struct, frozen=True):
    """A prompt to compute, up to the end of its last full page."""

    tokens: Sequence[Annotated[int, Meta(ge=0)]]
    tier: Tier
    remaining_s: float | None  # until its deadline, as replicas share no clock
    adapter_name: str | None
    adapter_hash: str | None


class Pull(_Message, frozen=True):
    identity: bytes
    tenant: str
    cache_namespace: tuple[str, ...]
    block_hashes: list[bytes]
    timeout_s: Annotated[float, Meta(gt=0)]  # the asker's --peer-timeout
    work: Work | None = None  # without it, only pages that are cached are sent


class Next(_Message, frozen=True):
    pass


class Run(_Message, frozen=True):
    """The next pages lie end to end in the sender's staging buffer, until they are `Taken`."""

    agent: bytes  # NIXL's metadata
    address: int
    digests: list[bytes]  # one for each page
    cached_pages: Annotated[int, Meta(ge=0)]  # the first so many were not computed for this pull


class Taken(_Message, frozen=True):
    pass


class KeepAlive(_Message, frozen=True):
    pass


class Refusal(_Message, frozen=True):
    fault: Literal["different", "refused"]
    detail: str


Message = Probe | Holding | Pull | Next | Run | Taken | KeepAlive | Refusal


def silence_s(timeout_s: float) -> float:
    """After which a replica that has sent nothing at all counts as dead."""
    return timeout_s / 10


def page_digests(identity: bytes, block_hashes: Sequence[bytes], pages: Sequence[Page]) -> list[bytes]:
    """Each binds a page's content to the model and KV format, and through its hash to the namespace and tokens."""
    digests = []
    for block_hash, page in zip(block_hashes, pages, strict=False):
        digest = hashlib.sha256(identity + block_hash)
        digest.update(page)
        digests.append(digest.digest())
    return digests
