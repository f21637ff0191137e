"""A receiver on loopback for the server's webhooks."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from fairlane.bench.soak.accounts import Admin, delete_if_up


@asynccontextmanager
async def receiving(admin: Admin) -> AsyncIterator[set[str]]:
    """Yields the tenants of whom the server has said that they reached a limit. The set grows during the block."""
    reached: set[str] = set()

    async def receive(request: web.BaseRequest) -> web.Response:
        event = await request.json()
        if event["type"] == "limit.reached":
            reached.add(event["data"]["tenant"])
        return web.Response()

    runner = web.ServerRunner(web.Server(receive, access_log=None))
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        made = await admin("POST", "/admin/webhooks", {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/"})
        try:
            yield reached
        finally:
            await delete_if_up(admin, f"/admin/webhooks/{made['id']}")
    finally:
        await runner.cleanup()
