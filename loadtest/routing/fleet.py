"""Starts Redis, three replicas and HAProxy on loopback, and stops them again."""

import asyncio
import os
import shlex
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import aiohttp
import click

from fairlane.bench.targets import Target, open_target, prepare

REPLICAS = 3

_START_TIMEOUT_S = 30
_CHECKS_S = 1.5  # in which HAProxy has asked each replica twice


@dataclass
class Fleet:
    session: aiohttp.ClientSession
    replicas: list[Target]  # the first has the tenants' keys
    model: str

    @asynccontextmanager
    async def behind_haproxy(self, configuration: Path, reachable: int = REPLICAS) -> AsyncIterator[Target]:
        """HAProxy finds the replicas after the first `reachable` to be down."""
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            addresses = [replica.root.removeprefix("http://") for replica in self.replicas[:reachable]]
            addresses += [f"127.0.0.1:{closed.getsockname()[1]}"] * (REPLICAS - reachable)
            variables = {f"REPLICA_{number}": address for number, address in enumerate(addresses, 1)}
            port = _free_port()
            command = ["haproxy", "-db", "-q", "-f", str(configuration)]
            with _running(command, variables | {"LISTEN": f"127.0.0.1:{port}"}):
                await _await_port("haproxy", port)
                await asyncio.sleep(_CHECKS_S)
                yield replace(self.replicas[0], url=f"http://127.0.0.1:{port}/v1")


@asynccontextmanager
async def open_fleet(command: str) -> AsyncIterator[Fleet]:
    """`command` starts one Fairlane server, and has {port} in it."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        port = _free_port()
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", ""]
        running.enter_context(_running([*redis, "--appendonly", "yes", "--appendfsync", "always"], {}))
        await _await_port("redis-server", port)
        shared = shlex.join(["--redis-url", f"redis://127.0.0.1:{port}", "--files-dir", f"{folder}/files"])
        names = [f"replica {number}" for number in range(1, REPLICAS + 1)]
        replicas = [running.enter_context(open_target(name, f"{command} {shared}", None)) for name in names]
        timeout = aiohttp.ClientTimeout(total=600)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
            facts = [await prepare(session, replica, None) for replica in replicas]
            yield Fleet(session, replicas, facts[0]["model"])


@contextmanager
def _running(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[None]:
    environment = {"PATH": os.environ["PATH"] + os.pathsep + "/usr/sbin", **variables}
    try:
        process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    except FileNotFoundError as error:
        raise click.ClickException(f"{command[0]} is not installed") from error
    with process:
        try:
            yield
        finally:
            process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


async def _await_port(name: str, port: int) -> None:
    for _ in range(10 * _START_TIMEOUT_S):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        await asyncio.sleep(0.1)
    raise click.ClickException(f"{name} did not start")
