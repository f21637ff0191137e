"""Starts the engine and the background tasks, serves, and shuts down without dropping a request."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from fairlane.gateway.app import Gateway
from fairlane.gateway.audit_follower import AuditFollower
from fairlane.gateway.batch.supervisor import BatchSupervisor
from fairlane.gateway.fleet_shares import FleetShares
from fairlane.gateway.http.server import HttpServer
from fairlane.gateway.supervision import keep_running, watch_store
from fairlane.gateway.tasks import background
from fairlane.heap import keep_heap_trimmed
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.throttle import metered_task

logger = logging.getLogger(__name__)

_WATCHDOG_EVERY_S = 0.1
_IDLE_POLL_S = 0.1
_DRAIN_POLL_S = 0.02


async def serve_until_stopped(gateway: Gateway, http: HttpServer) -> None:
    settings = gateway.settings
    supervisor = BatchSupervisor(gateway.line_dependencies, gateway.store.locks, gateway.state, settings)
    url = http.listeners.url(http.listeners.main)
    gateway.state.restoring_models = True
    async with running(gateway), gateway.registry.registered(url, store_is_shared=bool(settings.redis_url)):
        if settings.kv_disk_space:
            await _forget_deleted_tenants(gateway)
        with suppress(StoreUnavailable):  # so that the first request finds the aliases, and an admin's settings
            await gateway.models.refresh()
            await gateway.live_settings.refresh()
        batches = keep_running("batches", supervisor.run, gateway.state, needed_to_serve=False)
        extras = {
            "webhooks": gateway.notifier.run,
            "history": gateway.history.run,
            "models": gateway.models.run,
            "live_settings": gateway.live_settings.run,
            "shadow_traffic": gateway.pipeline.shadow_traffic.run,
        }
        if settings.redis_url:
            extras["fleet_shares"] = FleetShares(gateway.engine_client.engine, gateway.store.locks).run
        if gateway.peers:
            extras["peers"] = gateway.peers.run
        if keeper := gateway.store.keeper:
            extras["ledger_mover"] = keeper.run
        beside = (keep_running(name, run, gateway.state, needed_to_serve=False) for name, run in extras.items())
        async with background(*beside), background(http.serve(), batches) as tasks:
            await _poll(lambda: gateway.state.stopping, math.inf, _IDLE_POLL_S)
            supervisor.stop()
            await _drain(gateway)
            await gateway.engine_client.stop()
            http.should_exit = True
            await asyncio.wait(tasks)
    if keeper:
        await keeper.flush()


@asynccontextmanager
async def running(gateway: Gateway) -> AsyncIterator[None]:
    """Runs the engine, and the background tasks that requests need, for the length of a block."""
    tasks: dict[str, Callable[[], Awaitable[None]]] = {
        "ledger_writer": gateway.ledger_writer.run,
        "watchdog": partial(_watchdog, gateway),
        "heap_trimmer": keep_heap_trimmed,
        "store_probe": partial(watch_store, gateway.store, gateway.state),
    }
    if gateway.settings.redis_url:
        follower = AuditFollower(gateway.store.directory, gateway.pipeline, gateway.models, gateway.live_settings)
        await follower.skip_to_end()
        tasks["audit_follower"] = follower.run
    asyncio.get_running_loop().set_task_factory(metered_task)
    gateway.engine_client.start()
    try:
        async with background(*(keep_running(name, run, gateway.state) for name, run in tasks.items())):
            yield
    finally:
        await gateway.engine_client.stop()
        await gateway.ledger_writer.flush()
        await asyncio.to_thread(gateway.close)


async def _forget_deleted_tenants(gateway: Gateway) -> None:
    """A crash, or a deletion on another replica, may have left a deleted tenant's KV pages on disk."""
    for tenant in await gateway.directory.tenants():
        if tenant.deleted:
            gateway.pipeline.forget(tenant.id)


async def _drain(gateway: Gateway) -> None:
    """Keeps accepting for --shutdown-delay, then gives open requests --shutdown-timeout to finish."""
    settings = gateway.settings
    state = gateway.state
    if state.engine.healthy:
        logger.info("Stopping: open requests have %g s to finish", settings.shutdown_delay + settings.shutdown_timeout)
    await _poll(lambda: state.forced or not state.engine.healthy, settings.shutdown_delay, _DRAIN_POLL_S)
    state.accepting = False
    await _poll(lambda: state.forced or not state.open_requests, settings.shutdown_timeout, _DRAIN_POLL_S)


async def _poll(is_done: Callable[[], bool], timeout_s: float, interval_s: float) -> None:
    end_s = time.monotonic() + timeout_s
    while not is_done() and time.monotonic() < end_s:
        await asyncio.sleep(interval_s)


async def _watchdog(gateway: Gateway) -> None:
    """Ends open requests while the engine is stuck, and measures the event loop's lag."""
    engine = gateway.engine_client.engine
    was_healthy = True
    while True:
        due_s = time.monotonic() + _WATCHDOG_EVERY_S
        await asyncio.sleep(_WATCHDOG_EVERY_S)
        gateway.metrics.loop_lag.observe(max(0, time.monotonic() - due_s))
        is_healthy = engine.healthy
        if not is_healthy:
            engine.abandon()
            if was_healthy and gateway.state.accepting:
                logger.error("The step loop is stuck or has stopped, so open requests have been ended")
        was_healthy = is_healthy
