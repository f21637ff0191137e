"""The one place that wires the parts together."""

import asyncio
import gc
import json
import resource
import shlex
import signal
import socket
import sys
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import uvicorn
import uvloop

from fairlane.config import Settings
from fairlane.engine.build import build_engine
from fairlane.engine.loop import Engine
from fairlane.engine.machine import usable_cores
from fairlane.engine.models.spec import read_spec
from fairlane.engine.placement import place
from fairlane.engine.tiers import disk
from fairlane.engine.tiers.build import kv_folder
from fairlane.errors import StartupError
from fairlane.gateway.app import create_app
from fairlane.gateway.connection import IDLE_TIMEOUT_S, Connection
from fairlane.gateway.served_model import describe_model
from fairlane.gateway.services import Services
from fairlane.grammar.pool import SERVER_STACK_BYTES
from fairlane.grammar.toolkit import Toolkit
from fairlane.model_folder import find_model
from fairlane.tenancy.directory import DEFAULT_TENANT
from fairlane.tenancy.opening import FirstKeys, make_first_keys, open_store
from fairlane.tenancy.store import StoreUnavailable
from fairlane.tokenize.encoder import load_encoder

SHUTDOWN_GRACE_S = 5
_LAST_WORDS_S = 10  # after the grace: for the last step, the error events and the ledger
_SWITCH_INTERVAL_S = 0.001  # the longest that the engine waits for a busy event loop to give up the GIL


def serve(settings: Settings, admin_key: str | None) -> None:
    """Runs until SIGINT or SIGTERM. What is quick to check is checked before the weights are fetched."""
    threading.stack_size(SERVER_STACK_BYTES)
    settings = place(settings)
    with ExitStack() as resources:
        listener = resources.enter_context(bind(settings.host, settings.port))
        loop = resources.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
        store = open_store(settings)
        resources.callback(lambda: loop.run(store.aclose()))
        if not settings.kv_disk_space:
            disk.erase(kv_folder(settings))
        folder = find_model(settings.model, weights=False)
        spec = read_spec(folder)
        encoder = resources.enter_context(closing(load_encoder(folder, usable_cores())))
        if settings.load_format != "dummy":
            folder = find_model(settings.model, weights=True)
        parts = resources.enter_context(closing(build_engine(settings, folder, spec)))
        model = describe_model(
            settings.model_name, folder, encoder, vocab_size=spec.vocab_size, context_tokens=parts.context_tokens
        )
        engine, toolkit = Engine(parts.stepper, watchdog=not parts.interpreted), None
        if model.end_tokens:
            toolkit = Toolkit(encoder.tokenizer, encoder.vocabulary, model.vocab_size, model.end_tokens)
            resources.callback(toolkit.close)
        services = Services(
            parts.settings,
            model,
            engine,
            store,
            admin_key=admin_key,
            kv_capacity_tokens=parts.kv_capacity_tokens,
            toolkit=toolkit,
        )
        loop.run(run(services, engine, listener))


def bind(host: str, port: int) -> socket.socket:
    """Takes the port without listening yet, so that a clash shows at once and no client connects too early."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from error
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> StartupError:
    return StartupError(f"cannot listen on {host} port {port}: {error}; choose another --host or --port")


class HttpServer(uvicorn.Server):
    """Serves the gateway, and starts and stops the engine with it."""

    def __init__(self, services: Services, engine: Engine) -> None:
        protocol: Any = partial(Connection, services.settings)
        config = uvicorn.Config(
            create_app(services),
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
            timeout_graceful_shutdown=SHUTDOWN_GRACE_S + _LAST_WORDS_S,
        )
        super().__init__(config)
        self._services = services
        self._engine = engine

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._services.dispatcher.start()
        if self._services.settings.kv_disk_space:  # a crash, or another replica, may have left a deleted tenant's files
            for tenant in await self._services.directory.tenants():
                if tenant.deleted:
                    self._engine.forget(tenant.id)
        self._bookkeeping = asyncio.create_task(self._services.bookkeeper.run())
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_S, self._engine.stop)
        await super().shutdown(sockets)
        self._engine.stop()
        await asyncio.to_thread(self._engine.join, _LAST_WORDS_S)
        self._bookkeeping.cancel()
        await self._services.bookkeeper.catch_up()
        if self._services.grammars:
            await asyncio.to_thread(self._services.grammars.close)


async def run(services: Services, engine: Engine, listener: socket.socket) -> None:
    settings = services.settings
    try:
        listener.listen()  # this can still clash, and keys that are shown only once must not be made before it
        keys = await make_first_keys(services.directory, settings, has_admin_key=bool(services.fixed_admin_hash))
    except OSError as error:
        raise _cannot_listen(settings.host, settings.port, error) from error
    except StoreUnavailable as error:
        raise StartupError(f"cannot write to the store: {error}") from error
    _tune_process()
    server = HttpServer(services, engine)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # uvicorn passes a signal on to these once it has shut down
        signal.signal(stop_signal, server.handle_exit)
    print(_greeting(services, keys, listener), flush=True)
    await server.serve([listener])


def _greeting(services: Services, keys: FirstKeys, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    lines = []
    if keys.admin:
        lines.append(f"Admin key, shown only this once: {keys.admin}")
    if services.fixed_admin_hash:
        lines.append("The admin key is FAIRLANE_ADMIN_KEY's; no stored one works while that is set")
    if keys.tenant:
        body = {"model": services.model.name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
        lines += [
            f"Key of the tenant '{DEFAULT_TENANT}', shown only this once: {keys.tenant}",
            "Try it:",
            f"  curl {shlex.quote(f'{url}/v1/chat/completions')} "
            f"-H 'Authorization: Bearer {keys.tenant}' "
            f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}",
        ]
    kept = "Redis" if services.settings.redis_url else services.settings.data_dir
    lines.append(f"Serving {services.model.name} at {url}/v1, with tenants and usage in {kept}")
    return "\n".join(lines)


def _tune_process() -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.collect()
    gc.freeze()  # so that no collection walks torch's and numba's objects in the middle of a step
    with suppress(ValueError, OSError):  # each stream is a socket, and the usual soft limit is 1,024
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
