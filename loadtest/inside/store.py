"""Measures a request's cost to Redis, which limits the requests a second of all replicas together."""

import asyncio
import itertools
import subprocess
import tempfile
import time
from contextlib import aclosing
from pathlib import Path
from typing import Any

import click
import redis

from fairlane.engine_api import Usage
from fairlane.gateway.pipeline.credit import MAX_CREDIT_TOKENS
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.records import Labels, Lease, Limits, Tenant
from fairlane.tenancy.stores.redis.store import RedisStore

_CLIENTS = 48
_PROMPT_TOKENS = 500


async def _measure(url: str, client: Any, requests: int, output_tokens: int) -> None:
    """The store's calls, as the gateway makes them for a tenant that has limits."""
    async with aclosing(RedisStore(url)) as store:
        directory = Directory(store.directory)
        numbers = itertools.count()
        await directory.add_tenant(Tenant("acme", 0, limits=Limits(tokens_per_minute=10**12, tokens_per_day=10**13)))
        key, _ = await directory.add_key("acme")

        async def serve() -> None:
            while (number := next(numbers)) < requests:
                lease = Lease(f"req_{number:032x}", "acme", Labels(key.id, "a/model", "default", "0.1/0.01/0.4"), 0)
                await directory.key(key.secret_hash)
                await directory.account("acme")
                await store.meter.limit_status("acme", key.id)
                await store.meter.admit(lease, _PROMPT_TOKENS, MAX_CREDIT_TOKENS)
                for made in range(1, output_tokens, MAX_CREDIT_TOKENS // 2):
                    await store.meter.renew(lease, Usage(_PROMPT_TOKENS, 0, made), MAX_CREDIT_TOKENS // 2)
                await store.ledger.settle(lease, "completed", Usage(_PROMPT_TOKENS, 0, output_tokens))

        before = client.info("all")
        began_s = time.perf_counter()
        await asyncio.gather(*(serve() for _ in range(_CLIENTS)))
        took_s = time.perf_counter() - began_s
        after = client.info("all")
    each = {name: (after[name] - before[name]) / requests for name in ("used_cpu_user", "used_cpu_sys", "used_memory")}
    processor_s = each["used_cpu_user"] + each["used_cpu_sys"]
    click.echo(f"Redis {after['redis_version']}, appendfsync always, {output_tokens} output tokens a request")
    click.echo(f"{1e6 * processor_s:.0f} us of Redis CPU time a request, so at most {1 / processor_s:.0f} a second")
    click.echo(
        f"{each['used_memory']:.0f} bytes of Redis memory each; one client made {requests / took_s:.0f} a second"
    )


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(min=100), default=10_000, help="Requests to simulate.")
@click.option("--output-tokens", type=click.IntRange(min=1), default=256, help="Output tokens per request.")
def store(requests: int, output_tokens: int) -> None:
    """A request's cost to Redis. It starts a redis-server of its own, on a Unix socket."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "socket")
        options = [
            "--port",
            "0",
            "--unixsocket",
            str(path),
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            "always",
        ]
        try:
            server = subprocess.Popen(["redis-server", *options], cwd=folder, stdout=subprocess.DEVNULL)
        except OSError as error:
            raise click.ClickException(f"cannot run redis-server: {error}") from error
        with server, redis.Redis(unix_socket_path=str(path)) as client:
            try:
                while not path.exists() and server.poll() is None:
                    time.sleep(0.05)
                asyncio.run(_measure(f"unix://{path}", client, requests, output_tokens))
            finally:
                server.terminate()
