"""A connection between two replicas that have proved the shared key to each other, without sending it.

Each side sends a nonce and an HMAC of both nonces. Every later message has an HMAC under a key for that connection and
direction, and of its number, so it cannot be changed, replayed or reflected. Nothing is encrypted.
"""

import asyncio
import hmac
import itertools
import secrets
import struct
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

import msgspec

from fairlane.gateway.peers.messages import Message, PeerFault

_GREETING = b"fairlane-peer-1\n"
_NONCE_BYTES = 32
_MAC_BYTES = 32
_HEADER = struct.Struct(f">I{_MAC_BYTES}s")
_MAX_MESSAGE_BYTES = 64 << 20
_DECODER: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class Channel:
    """Its methods raise PeerFault."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, own: bytes, other: bytes) -> None:
        self._reader = reader
        self._writer = writer
        self._own_key = own
        self._other_key = other
        self._sent = itertools.count()
        self._received = itertools.count()

    def send(self, message: Message) -> None:
        """It need not wait for room, as no side sends more than keep-alives before it has had an answer."""
        body = msgspec.msgpack.encode(message)
        if self._writer.is_closing():
            raise PeerFault("unreachable", "the connection was lost")
        self._writer.write(_HEADER.pack(len(body), _mac(self._own_key, next(self._sent).to_bytes(8), body)) + body)

    async def receive(self) -> Message:
        with _connection_faults():
            size, mac = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            if size > _MAX_MESSAGE_BYTES:
                raise PeerFault("damaged", "a message is too long")
            body = await self._reader.readexactly(size)
        if not hmac.compare_digest(mac, _mac(self._other_key, next(self._received).to_bytes(8), body)):
            raise PeerFault("damaged", "a message was changed on its way")
        try:
            return _DECODER.decode(body)
        except msgspec.DecodeError as error:
            raise PeerFault("different", f"a message is not understood: {error}") from error


@asynccontextmanager
async def connect(host: str, port: int, key: bytes) -> AsyncIterator[Channel]:
    with _connection_faults():
        reader, writer = await asyncio.open_connection(host, port)
    with closing(writer):
        with _connection_faults():
            if await reader.readexactly(len(_GREETING)) != _GREETING:
                raise PeerFault("different", "it does not greet as a replica of this version")
            nonces = await reader.readexactly(_NONCE_BYTES) + secrets.token_bytes(_NONCE_BYTES)
            writer.write(nonces[_NONCE_BYTES:] + _mac(key, b"caller proof", nonces))
            _check_proof(await reader.readexactly(_MAC_BYTES), _mac(key, b"callee proof", nonces))
        yield Channel(reader, writer, _mac(key, b"caller key", nonces), _mac(key, b"callee key", nonces))


async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: bytes) -> Channel:
    """The caller proves the key first, so that a stranger gets nothing by which to guess it."""
    with _connection_faults():
        own_nonce = secrets.token_bytes(_NONCE_BYTES)
        writer.write(_GREETING + own_nonce)
        nonces = own_nonce + await reader.readexactly(_NONCE_BYTES)
        proof = await reader.readexactly(_MAC_BYTES)
    try:
        _check_proof(proof, _mac(key, b"caller proof", nonces))
    except PeerFault:
        writer.write(bytes(_MAC_BYTES))  # so that the caller can tell a wrong key from a crash
        raise
    writer.write(_mac(key, b"callee proof", nonces))
    return Channel(reader, writer, _mac(key, b"callee key", nonces), _mac(key, b"caller key", nonces))


def _mac(key: bytes, label: bytes, data: bytes) -> bytes:
    return hmac.digest(key, label + data, "sha256")


def _check_proof(given: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(given, expected):
        raise PeerFault("unauthorized", "its FAIRLANE_PEER_KEY differs")


@contextmanager
def _connection_faults() -> Iterator[None]:
    try:
        yield
    except asyncio.IncompleteReadError as error:
        raise PeerFault("unreachable", "the connection was lost") from error
    except OSError as error:
        raise PeerFault("unreachable", str(error)) from error
