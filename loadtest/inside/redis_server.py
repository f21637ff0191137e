"""A redis-server of one's own, on loopback, in a temporary folder."""

import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
import redis


@contextmanager
def redis_server() -> Iterator[tuple[Any, int]]:
    """It never rewrites its append-only file, which another process would do on another core."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--bind 127.0.0.1 --port {port} --save '' --appendonly yes --appendfsync always"
    command = shlex.split(f"redis-server {options} --auto-aof-rewrite-percentage 0")
    with tempfile.TemporaryDirectory() as folder:
        try:
            server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        except OSError as error:
            raise click.ClickException(f"cannot run redis-server: {error}") from error
        with server, redis.Redis("127.0.0.1", port) as client:
            try:
                while server.poll() is None:
                    with suppress(redis.ConnectionError):
                        client.ping()
                        break
                    time.sleep(0.05)
                yield client, port
            finally:
                server.terminate()
