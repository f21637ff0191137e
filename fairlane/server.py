"""Starts a server: opens the store, loads the model, builds the engine and the gateway, and runs them."""

import asyncio
import gc
import json
import os
import resource
import shlex
import signal
import sys
import threading
from contextlib import ExitStack, closing, suppress
from functools import partial

import uvloop

from fairlane.batches.folder import check_usable
from fairlane.config import Settings
from fairlane.engine.core import Engine
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.distributed.torchrun import torchrun_rank
from fairlane.engine.kv_cache.offload import disk
from fairlane.engine.profiling.torch_profiler import TorchProfiler
from fairlane.engine.startup.auto_settings import select_device
from fairlane.engine.startup.build import EngineParts, kv_folder
from fairlane.errors import StartupError
from fairlane.gateway.app import Gateway
from fairlane.gateway.http.listeners import Listeners, open_listeners
from fairlane.gateway.lifecycle import serve_until_stopped
from fairlane.gateway.peers.link import PeerLink, open_peer_link
from fairlane.gateway.tasks import has_daemon_work
from fairlane.grammar.pool import SERVER_STACK_BYTES
from fairlane.model_loading import ModelLoader
from fairlane.tenancy.directory import DEFAULT_TENANT
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.store_factory import InitialKeys, open_store, prepare_store
from fairlane.tenancy.stores.sqlite.data_folder import note_files_folder

_SWITCH_INTERVAL_S = 0.001  # the longest that the engine waits for a busy event loop to give up the GIL
# Above the usual rise and fall of live objects. Served requests leave no cycles, and a collection stops every thread.
_COLLECT_AFTER_OBJECTS = 20_000
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "rerank": ("/v1/rerank", {"query": "What is a fjord?", "documents": ["A kind of soup.", "A narrow sea inlet."]}),
}


def serve(settings: Settings, admin_key: str | None, metrics_key: str | None, peer_key: str | None) -> None:
    """Runs until SIGINT or SIGTERM."""
    follow_unless_rank_zero(settings)
    with ExitStack() as resources:
        listeners = open_listeners(settings, resources)
        link = open_peer_link(settings, peer_key, resources)
        loop, gateway = open_gateway(settings, resources, admin_key, metrics_key, link)[:2]  # the parts may be unloaded
        loop.run(run(gateway, listeners))
    if has_daemon_work():  # a model is being loaded, and Python's own exit would abort inside torch
        sys.stdout.flush()
        os._exit(0)


def follow_unless_rank_zero(settings: Settings) -> None:
    """Under torchrun every rank runs the same command, and this returns only on rank 0."""
    if rank := torchrun_rank(settings):
        from fairlane.engine.startup.worker_rank import run_worker

        run_worker(Shard.of(settings, rank), select_device(settings).device, int(os.environ["LOCAL_RANK"]))


def open_gateway(
    settings: Settings,
    resources: ExitStack,
    admin_key: str | None = None,
    metrics_key: str | None = None,
    peer_link: PeerLink | None = None,
) -> tuple[asyncio.Runner, Gateway, EngineParts | None]:
    """Builds everything but the HTTP server. The quick checks come before the weights are downloaded."""
    threading.stack_size(SERVER_STACK_BYTES)
    settings = select_device(settings)
    loop = resources.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop))
    check_usable(settings.files_folder)
    store = open_store(settings)
    resources.callback(lambda: loop.run(store.aclose()))
    if store.keeper:
        loop.run(store.keeper.start())
    if not settings.redis_url:
        note_files_folder(settings.data_folder, settings.files_folder if settings.files_dir else None)
    if not settings.kv_disk_space:
        disk.erase(kv_folder(settings))
    engine = Engine(
        stuck_after_s=settings.step_timeout,
        max_slowdown=settings.max_slowdown,
        new_device_profiler=lambda: TorchProfiler() if settings.device == "cuda" else None,
    )
    loader = resources.enter_context(closing(ModelLoader(settings, engine)))
    first = loader.load_first()
    if first.parts and (group := first.parts.group):
        group.on_loss = partial(_stop_on_rank_loss, engine)
        if group.failure_reason:
            raise StartupError("a rank was lost")  # closing the engine then says which
    gateway = Gateway(
        first.settings,
        [first.model, *map(loader.load, settings.extra_models)],
        engine,
        store,
        admin_key=admin_key,
        metrics_key=metrics_key,
        loader=loader,
        given_settings=settings,
        peer_link=peer_link,
    )
    tune_process()
    return loop, gateway, first.parts


def _stop_on_rank_loss(engine: Engine) -> None:
    engine.stop()
    os.kill(os.getpid(), signal.SIGTERM)


async def run(gateway: Gateway, listeners: Listeners) -> None:
    listeners.listen()  # keys that are shown only once must not be made before this has worked
    try:
        has_admin_key = bool(gateway.auth.fixed_admin_hash)
        keys = await prepare_store(gateway.store, gateway.settings, has_admin_key=has_admin_key)
    except StoreUnavailable as error:
        raise StartupError(f"cannot write to the store: {error}") from error
    server = gateway.http_server(listeners)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # uvicorn handles them only while it serves
        signal.signal(stop_signal, server.handle_exit)
    print(_banner(gateway, keys, listeners), flush=True)
    await serve_until_stopped(gateway, server)


def _banner(gateway: Gateway, keys: InitialKeys, listeners: Listeners) -> str:
    url = listeners.url(listeners.main)
    lines = []
    if keys.admin:
        lines.append(f"Admin key, shown only this once: {keys.admin}")
    if gateway.auth.fixed_admin_hash:
        lines.append("The admin key comes from FAIRLANE_ADMIN_KEY; a stored admin key does not work while that is set")
    if keys.tenant:
        lines.append(f"Key of the tenant '{DEFAULT_TENANT}', shown only this once: {keys.tenant}")
    if keys.tenant and (model := next(iter(gateway.catalogue.models.values()), None)):
        path, fields = _EXAMPLES[model.task]
        body = {"model": model.name, **fields}
        lines += [
            "Try it:",
            f"  curl --noproxy '*' {shlex.quote(url + path)} "
            f"-H 'Authorization: Bearer {keys.tenant}' "
            f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}",
        ]
    store = "Redis" if gateway.settings.redis_url else gateway.settings.data_dir
    lines.append(f"The console is at {listeners.url(listeners.admin or listeners.main)}/admin/ui")
    lines.append(f"The tenants' portal is at {url}/portal")
    lines.append(f"Serving {', '.join(gateway.catalogue.models)} at {url}/v1, with tenants and usage in {store}")
    return "\n".join(lines)


def tune_process() -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.collect()
    gc.freeze()  # so that no collection walks torch's and numba's objects in the middle of a step
    gc.set_threshold(_COLLECT_AFTER_OBJECTS)
    with suppress(ValueError, OSError):  # each stream is a socket, and the usual soft limit is 1,024
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
