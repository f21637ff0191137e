"""Records the commands that a server sends to Redis, and sends them again as many replicas would."""

import os
import re
import socket
import socketserver
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedIOBase

import click

_REQUEST_ID = re.compile(rb"req_[0-9a-f]{12}")


def _read_value(stream: BufferedIOBase) -> bytes:
    """The bytes of one RESP2 value."""
    if not (head := stream.readline()):
        raise EOFError
    if head.startswith(b"*"):
        return head + b"".join([_read_value(stream) for _ in range(int(head[1:]))])
    if head.startswith(b"$") and (size := int(head[1:])) >= 0:
        return head + stream.read(size + 2)
    return head


@contextmanager
def _connect(port: int) -> Iterator[tuple[socket.socket, BufferedIOBase]]:
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as replies:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection, replies


@contextmanager
def recording_proxy(redis_port: int) -> Iterator[tuple[int, list[bytes]]]:
    """Yields its port, and a list to which it adds each command that Redis has carried out."""
    commands: list[bytes] = []

    class Relay(socketserver.StreamRequestHandler):
        disable_nagle_algorithm = True

        def handle(self) -> None:
            with suppress(EOFError, OSError), _connect(redis_port) as (connection, replies):
                while command := _read_value(self.rfile):
                    connection.sendall(command)
                    if not (reply := _read_value(replies)).startswith(b"-"):
                        commands.append(command)
                    self.wfile.write(reply)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy.server_address[1], commands
        finally:
            proxy.shutdown()


def name_of(command: bytes) -> str:
    """A call of the store's script is named by its operation, which follows the digest and one key."""
    words = command.split(b"\r\n")[2::2]
    return (words[4] if words[0] == b"EVALSHA" else words[0]).decode()


def with_new_request_ids(commands: Sequence[bytes]) -> list[bytes]:
    start = b"req_" + os.urandom(6).hex().encode()
    return [_REQUEST_ID.sub(start, command) for command in commands]


def replay(redis_port: int, copies: Sequence[Sequence[bytes]]) -> None:
    """Each copy has a connection, on which a command is sent once the one before it has its reply."""
    with ExitStack() as stack:
        connections = [stack.enter_context(_connect(redis_port)) for _ in copies]
        for (connection, _), commands in zip(connections, copies, strict=True):
            connection.sendall(commands[0])
        for next_commands in zip(*([*commands[1:], b""] for commands in copies), strict=True):
            for (connection, replies), command in zip(connections, next_commands, strict=True):
                if (reply := _read_value(replies)).startswith(b"-"):
                    raise click.ClickException(f"Redis refused a command: {reply.decode().strip()}")
                connection.sendall(command)
