"""Two ends of a channel on loopback, with a relay between them that records what passes, and may damage it."""

import asyncio
from contextlib import closing, suppress

import pytest

from fairlane.gateway.peers.channel import accept, connect
from fairlane.gateway.peers.messages import Holding, PeerFault, Probe, page_digests

KEY = b"the-peer-key-of-the-suite"
PROBE = Probe(b"identity", [b"first hash", b"second hash"])


def exchange(caller_key=KEY, callee_key=KEY, upstream=bytes, downstream=bytes):
    """What the caller and the callee each received or failed with, and all the bytes between them."""
    got = {"caller": [], "callee": []}
    wire = bytearray()

    async def run():
        served = asyncio.Event()
        relayed = asyncio.Event()

        async def serve(reader, writer):
            with closing(writer):
                try:
                    channel = await accept(reader, writer, callee_key)
                    while True:
                        got["callee"].append(await channel.receive())
                        channel.send(Holding(1, 2))
                except PeerFault as fault:
                    got["callee"].append(fault.fault)
            served.set()

        async def copy(reader, writer, change):
            with closing(writer), suppress(OSError):
                while data := await reader.read(65536):
                    wire.extend(data)
                    writer.write(change(data))

        async def relay(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*callee.sockets[0].getsockname())
            await asyncio.gather(copy(reader, far_writer, upstream), copy(far_reader, writer, downstream))
            relayed.set()

        async with (
            await asyncio.start_server(serve, "127.0.0.1", 0) as callee,
            await asyncio.start_server(relay, "127.0.0.1", 0) as between,
        ):
            try:
                async with connect(*between.sockets[0].getsockname(), caller_key) as channel:
                    channel.send(PROBE)
                    got["caller"].append(await channel.receive())
            except PeerFault as fault:
                got["caller"].append(fault.fault)
            await served.wait()
            await relayed.wait()

    asyncio.run(run())
    return got["caller"], got["callee"], bytes(wire)


def test_replicas_with_one_key_exchange_messages_and_never_send_it():
    caller, callee, wire = exchange()
    assert (caller, callee) == ([Holding(1, 2)], [PROBE, "unreachable"])
    assert b"first hash" in wire
    assert KEY not in wire
    assert exchange()[2] != wire


def test_with_different_keys_both_sides_refuse_before_any_request_is_sent():
    caller, callee, wire = exchange(caller_key=KEY + b"!")
    assert (caller, callee) == (["unauthorized"], ["unauthorized"])
    assert b"first hash" not in wire


def test_a_callee_whose_proof_is_wrong_is_told_nothing():
    caller, callee, wire = exchange(downstream=lambda data: data[::-1] if len(data) == 32 else data)
    assert (caller, callee) == (["unauthorized"], ["unreachable"])
    assert b"first hash" not in wire


def test_a_changed_message_is_refused():
    assert exchange(upstream=lambda data: data.replace(b"first", b"other"))[1] == ["damaged"]


def test_a_repeated_message_is_refused():
    assert exchange(upstream=lambda data: 2 * data if b"first" in data else data)[1] == [PROBE, "damaged"]


def test_another_protocol_is_named_as_different():
    assert exchange(downstream=lambda data: data.replace(b"peer-1", b"peer-9"))[0] == ["different"]


@pytest.mark.parametrize("other", [(b"B", [b"h"], [b"p"]), (b"A", [b"i"], [b"p"]), (b"A", [b"h"], [b"q"])])
def test_a_digest_covers_the_model_the_block_hash_and_the_content(other):
    assert page_digests(b"A", [b"h"], [b"p"]) != page_digests(*other)
