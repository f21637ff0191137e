"""Replays a trace for as long as the soak runs, in an open loop."""

import asyncio

from fairlane.bench.soak.caller import STREAMING, Caller, Kind
from fairlane.bench.soak.clients import TEXT
from fairlane.bench.traces import Replay

KIND = "trace"

_MAX_OPEN = 256  # further arrivals are dropped and counted, so that a server that is too slow still has an end


async def replay_trace(caller: Caller, replay: Replay, duration_s: float) -> None:
    """Requests that are still open at the end are disconnected."""
    observed = caller.observed
    running: set[asyncio.Task[bool]] = set()
    async with asyncio.TaskGroup() as tasks:
        for offset_s, prompt, output_tokens in replay.endless(caller.rng):
            await asyncio.sleep(min(offset_s, duration_s) - observed.elapsed_s)
            if observed.elapsed_s >= duration_s or offset_s >= duration_s:
                break
            if len(running) >= _MAX_OPEN:
                observed.dropped_arrivals += 1
                continue
            running.add(task := tasks.create_task(caller.attempt(_request(prompt, output_tokens))))
            task.add_done_callback(running.discard)
        for task in running:
            task.cancel()
            observed.unnamed_hang_ups += 1


def _request(prompt: str, output_tokens: int) -> Kind:
    async def trace(caller: Caller) -> None:
        body = {"model": caller.models.text, "prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True}
        await caller.stream(TEXT, body | STREAMING, source=KIND)

    return trace
