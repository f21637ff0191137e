"""What the gateway adds to a request, and how many streams it holds, with no model behind it."""

import asyncio
import http.client
import json
import os
import resource
import statistics
import sys
import time
from contextlib import ExitStack, closing
from typing import Any

import aiohttp
import click
import psutil
import uvloop

from fairlane import server
from fairlane.bench.client import Client
from fairlane.bench.metrics import Slo, measure
from fairlane.bench.targets import Target, open_target, prepare
from fairlane.bench.workloads import Workload
from fairlane.config import load_settings
from fairlane.engine.core import Engine
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.step import StepLoop
from fairlane.engine_api import Capacity
from fairlane.gateway.app import Gateway
from fairlane.gateway.http.listeners import open_listeners
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.pipeline.generation_config import Defaults
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.model_folder import find_model
from fairlane.parsers.registry import ChatFormats
from fairlane.tenancy.store_factory import open_store
from fairlane.throttle import REFUSAL_BURST
from fairlane.tokenize.encoder import load_encoder
from loadtest.inside.runner import EmptyRunner, empty_kv_cache

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.command(hidden=True)
@click.argument("port")
@click.argument("step_s", type=float)
def fake_server(port: str, step_s: float) -> None:
    """The real server but for the model. At the end it prints how long each request took to reach its body."""
    settings = load_settings({"port": port}, os.environ, None)
    encoder = load_encoder(find_model(_TOKENIZER, weights=False), 2)
    scheduler = Scheduler(empty_kv_cache(1 << 16, 16), rows=1024, budget_tokens=1 << 16, context_tokens=8192)
    engine = Engine({"fake": StepLoop(scheduler, EmptyRunner(encoder.tokenizer.encode("a").ids[0], step_s))})
    model = ServedModel(
        "fake", 0, encoder.tokenizer.get_vocab_size(), 8192, encoder, Defaults(), frozenset(), ChatFormats()
    )
    admin_key = os.environ["FAIRLANE_ADMIN_KEY"]
    served: Any = Gateway(
        settings,
        [GenerativeModel(model, settings, Capacity(1 << 20))],
        engine,
        open_store(settings),
        admin_key=admin_key,
    )
    record = served.recorder.record
    finished = []

    def keep(stats: RequestStats) -> None:
        record(stats)
        finished.append(stats)

    served.recorder.record = keep
    server.tune_process()
    with ExitStack() as resources:
        uvloop.run(server.run(served, open_listeners(settings, resources)))
    print(
        json.dumps(
            [1000 * (stats.read_s - stats.arrived_s) for stats in finished if stats.read_s and stats.submitted_s]
        )
    )


def _command(step_s: float) -> str:
    return f"{sys.executable} -m loadtest.inside fake-server {{port}} {step_s}"


def _round_trips_ms(target: Target, count: int, method: str, path: str, body: object = None) -> list[float]:
    data, times = body and json.dumps(body).encode(), []
    with closing(http.client.HTTPConnection(target.root.removeprefix("http://"))) as connection:
        for _ in range(count):
            began = time.perf_counter()
            connection.request(method, path, data, target.headers)  # type: ignore[arg-type]
            response = connection.getresponse()
            reply = response.read()
            times.append(1000 * (time.perf_counter() - began))
            if response.status != 200:
                raise click.ClickException(f"{path} answered {response.status}: {reply!r}")
    return times


async def _ready(target: Target) -> None:
    async with aiohttp.ClientSession() as session:
        await prepare(session, target, None)


def _overhead(requests: int) -> None:
    body = {"model": "fake", "messages": [{"role": "user", "content": "Why is the sky blue? " * 5}], "max_tokens": 1}
    with open_target("fake", _command(0), None) as target:
        asyncio.run(_ready(target))
        floor_ms = _round_trips_ms(target, min(requests, REFUSAL_BURST // 2), "GET", "/health")  # more are held back
        total_ms = _round_trips_ms(target, requests, "POST", "/v1/chat/completions", body)
        assert target.process
        assert target.log
        target.process.terminate()
        target.process.wait()
        target.log.seek(0)
        *lines, last = target.log.readlines()
    logged = [json.loads(line) for line in lines if b"gateway_ms" in line]
    click.echo(f"one-token chat requests, one at a time, medians of {requests}:")
    for name, times_ms in {
        "round trip": total_ms,
        "flushing the record": [line["ledger_ms"] for line in logged],
        "round trip less the record": [ms - line["ledger_ms"] for ms, line in zip(total_ms, logged, strict=True)],
        "the gateway's own time, from the headers to the last byte, less the engine and the record": [
            ms + line["gateway_ms"] for ms, line in zip(json.loads(last), logged, strict=True)
        ],
        "of that, from the body on, which is what the metric counts": [line["gateway_ms"] for line in logged],
        "a round trip to /health": floor_ms,
    }.items():
        click.echo(f"  {name}: {statistics.median(times_ms):.3f} ms")


async def _streams(count: int) -> None:
    workload = Workload("streams", clients=count, requests=count, input_tokens=32, output_tokens=200)
    with open_target("fake", _command(0.05), None) as target:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await prepare(session, target, None)
            traces = await Client(session, target, "fake", chat=True).run(workload, "streams")
        assert target.process
        resident_mib = psutil.Process(target.process.pid).memory_info().rss >> 20
    figures, first_end_s = measure([traces], Slo(0, 0)), min(trace.ended_s for trace in traces)
    at_once = sum(bool(trace.arrivals_s) and trace.arrivals_s[0] < first_end_s for trace in traces)
    click.echo(
        f"{at_once} streams open at once, with 50 ms steps: {figures.completed} completed, errors {figures.errors}"
    )
    click.echo(
        f"  {figures.output_tokens_per_s:.0f} tokens/s; token gap p50 {figures.itl_ms['p50']:.0f} ms, "
        f"p99 {figures.itl_ms['p99']:.0f} ms; {resident_mib} MiB resident"
    )


@click.command(context_settings={"show_default": True})
@click.option("--requests", type=click.IntRange(min=1), default=3000)
@click.option("--streams", type=click.IntRange(1, 1024), default=1000)
def gateway(requests: int, streams: int) -> None:
    """The gateway's own time, and many open streams."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    _overhead(requests)
    uvloop.run(_streams(streams))
