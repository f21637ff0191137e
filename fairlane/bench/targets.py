"""The servers under test: already running at a URL, or started from a command."""

import asyncio
import ipaddress
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any
from urllib.parse import urlsplit

import aiohttp
import click

START_TIMEOUT_S = 600
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_NO_ANSWER = (aiohttp.ClientError, TimeoutError, ValueError)


@dataclass
class Target:
    name: str
    source: str  # the URL or command, as given
    url: str  # ends in /v1
    key: str | None = None
    other_keys: list[str] = field(default_factory=list)  # of additional tenants
    admin_key: str | None = None
    process: subprocess.Popen[bytes] | None = None
    log: IO[bytes] | None = field(default=None, repr=False)
    start: Callable[[], subprocess.Popen[bytes]] | None = field(default=None, repr=False)
    tenant_ids: list[str] = field(default_factory=list)  # of the tenants that were created for this run

    @property
    def headers(self) -> dict[str, str]:
        return _bearer(self.key)

    @property
    def admin_headers(self) -> dict[str, str]:
        return _bearer(self.admin_key)

    def as_tenant(self, number: int) -> "Target":
        """This target with the key of tenant `number`, counted from 0. Keys are reused if there are too few."""
        keys = [self.key, *self.other_keys]
        return replace(self, key=keys[number % len(keys)])

    @property
    def root(self) -> str:
        return self.url.removesuffix("/v1")

    @property
    def address(self) -> str:
        """Its host and port, without any password."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def is_on_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return address.is_loopback or address.is_unspecified
        return host == "localhost"

    def last_output(self) -> str:
        """The end of the log of a server that was started here."""
        assert self.log
        self.log.seek(0)
        return self.log.read()[-2000:].decode(errors="replace")


def _bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


@contextmanager
def open_target(
    name: str, source: str, key: str | None, other_keys: Sequence[str] = (), admin_key: str | None = None
) -> Iterator[Target]:
    """`source` is a URL, or a command with `{port}` in it. A command's process is stopped on exit."""
    if source.startswith(("http://", "https://")):
        url = source.rstrip("/")
        try:
            urlsplit(url)
        except ValueError:
            raise click.UsageError(f"{name}: {source} is not a valid URL") from None
        yield Target(name, source, url if url.endswith("/v1") else f"{url}/v1", key, list(other_keys), admin_key)
        return
    if "{port}" not in source:
        raise click.UsageError(f"{name}: give a URL that starts with http://, or a command with {{port}} in it")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as data_dir, tempfile.TemporaryFile() as log:
        # A Fairlane server gets a temporary data folder, and an admin key for creating tenants.
        admin_key = os.urandom(16).hex()
        environment = os.environ | _NO_TELEMETRY | {"FAIRLANE_DATA_DIR": data_dir, "FAIRLANE_ADMIN_KEY": admin_key}

        def start() -> subprocess.Popen[bytes]:
            command = shlex.split(source.replace("{port}", str(port)))
            return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

        try:
            process = start()
        except (OSError, ValueError) as error:
            raise click.ClickException(f"{name}: cannot run its command: {error}") from error
        url = f"http://127.0.0.1:{port}/v1"
        target = Target(name, source, url, key, list(other_keys), admin_key, process, log, start)
        try:
            yield target
        finally:
            process = target.process or process
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()
            process.wait()


async def prepare(
    session: aiohttp.ClientSession, target: Target, model: str | None, tenants: int = 2
) -> dict[str, Any]:
    """Waits until the target is ready, and returns its model, and its version and settings if it reports them.

    If the target has an admin key, this also creates `tenants` new tenants.
    """
    facts: dict[str, Any] = {"source": target.source}
    if target.process:
        await _await_start(session, target, target.process)
    admin = target.admin_headers
    if admin and (status := await _try_request(session, "GET", f"{target.root}/admin/status", admin)):
        facts |= {"version": f"Fairlane {status['version']}", "settings": status["settings"]}
        keys = []
        run = os.urandom(4).hex()
        for tenant in (f"loadtest-{run}-{number}" for number in range(1, tenants + 1)):
            target.tenant_ids.append(tenant)
            await _try_request(session, "POST", f"{target.root}/admin/tenants", admin, {"id": tenant})
            keys.append(
                (await _try_request(session, "POST", f"{target.root}/admin/tenants/{tenant}/keys", admin, {}))["key"]
            )
        target.key, *target.other_keys = keys
    elif admin and not target.process:
        raise click.ClickException(
            f"{target.name}: no answer at {target.root}/admin/status; the admin key is wrong, "
            "or the server has --admin-port, and then needs --key and --other-key"
        )
    else:
        for path, name in (("/version", "version"), ("/props", "build_info")):  # vLLM's, and llama.cpp's
            if version := (await _try_request(session, "GET", target.root + path, target.headers)).get(name):
                facts["version"] = version
    try:
        async with session.get(f"{target.url}/models", headers=target.headers) as response:
            if response.status == 401:
                raise click.ClickException(f"{target.name} needs a valid API key; pass --key {target.name}=KEY")
            return facts | {"model": model or (await response.json())["data"][0]["id"]}
    except (*_NO_ANSWER, LookupError, TypeError) as error:
        raise click.ClickException(f"{target.name}: no model list at {target.url}/models: {error}") from error


async def kill_and_restart(session: aiohttp.ClientSession, target: Target) -> None:
    """For a server that was started here."""
    assert target.process
    assert target.start
    target.process.kill()
    target.process.wait()
    target.process = target.start()
    await _await_start(session, target, target.process)


async def read_status(session: aiohttp.ClientSession, target: Target) -> dict[str, Any]:
    """The reply of /admin/status. Empty unless the target is a Fairlane server whose admin key is known."""
    return (
        await _try_request(session, "GET", f"{target.root}/admin/status", target.admin_headers)
        if target.admin_key
        else {}
    )


async def call_admin(
    session: aiohttp.ClientSession, target: Target, method: str, path: str, body: object = None
) -> Any:
    """Raises unless the target is a Fairlane server that accepts the call."""
    async with session.request(method, target.root + path, headers=target.admin_headers, json=body) as reply:
        reply.raise_for_status()
        return await (reply.text() if path == "/metrics" else reply.json())


async def read_metric(session: aiohttp.ClientSession, target: Target, name: str, labels: str = "") -> float:
    """The sum of its samples whose labels have this text."""
    text = await call_admin(session, target, "GET", "/metrics")
    samples = re.findall(rf"^{name}({{.*}})? (\S+)$", text, re.MULTILINE)
    return sum(float(value) for own_labels, value in samples if labels in own_labels)


async def read_step_times(session: aiohttp.ClientSession, target: Target) -> Counter[str]:
    """A Fairlane server's step count, and its total seconds in each step phase and on the event loop."""
    status = await read_status(session, target)
    load = status.get("load", {})
    if "phases_s" not in load:
        return Counter()
    return Counter({"steps": load["steps"], **load["phases_s"], "gateway": status["event_loop_s"]})


async def _await_start(session: aiohttp.ClientSession, target: Target, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(*_NO_ANSWER):
            async with session.get(f"{target.url}/models") as response:
                if response.status < 500:
                    return
        await asyncio.sleep(0.25)
    raise click.ClickException(f"{target.name} did not start. Its last output:\n{target.last_output()}")


async def _try_request(
    session: aiohttp.ClientSession, method: str, url: str, headers: dict[str, str], body: object = None
) -> dict[str, Any]:
    """Calls a route that the server may not have. Returns an empty dict on any failure."""
    with suppress(*_NO_ANSWER):
        async with session.request(method, url, headers=headers, json=body) as response:
            if response.ok and isinstance(document := await response.json(), dict):
                return document
    return {}
