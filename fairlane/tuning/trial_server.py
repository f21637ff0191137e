"""A real server that is started for the tuner alone, and the load that it is given."""

import asyncio
import itertools
import pickle
import shlex
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Final, TypeVar

import aiohttp
import numpy as np

from fairlane.bench.client import Client, RequestResult
from fairlane.bench.targets import Target, open_target, prepare
from fairlane.bench.workloads import SAMPLING
from fairlane.errors import StartupError
from fairlane.tuning import recorded_server
from fairlane.tuning.replica import Replica
from fairlane.tuning.requests import Prompts, Request, cache_fillers
from fairlane.tuning.step_times import LOG_COLUMNS, Log

# A reply to random tokens would otherwise repeat itself, and speculation would gain what it does not on real text.
_SAMPLING: Final = SAMPLING | {"temperature": 2.0}
_STREAMING: Final = {"stream": True, "stream_options": {"include_usage": True}}
_SILENCE_TIMEOUT_S: Final = 300
_MAX_IDLE_S: Final = 0.1

Result = TypeVar("Result")


class TrialServer:
    def __init__(self, target: Target, folder: Path, tenants: int) -> None:
        self._target = target
        self._folder = folder
        self._model: str = self._run(lambda session: prepare(session, target, None, tenants))["model"]
        self.replica: Replica = pickle.loads((folder / recorded_server.REPLICA_FILE).read_bytes())
        self._prompts = Prompts(self.replica.vocab_size)
        self._steps_read = 0

    def new_steps(self) -> Log:
        """Those since the last call."""
        time.sleep(2 * recorded_server.WRITE_EVERY_S)
        numbers = np.fromfile(self._folder / recorded_server.STEPS_FILE, offset=8 * LOG_COLUMNS * self._steps_read)
        steps = len(numbers) // LOG_COLUMNS
        self._steps_read += steps
        return numbers[: steps * LOG_COLUMNS].reshape(steps, LOG_COLUMNS)

    def one_by_one(self, requests: Iterable[Request]) -> list[RequestResult]:
        async def run(session: aiohttp.ClientSession) -> list[RequestResult]:
            return [await self._send_now(session, request) for request in requests]

        return self._run(run)

    def keep_busy(self, requests: Sequence[Request], clients: int, duration_s: float) -> None:
        """A closed loop, for that long and until a request has ended. The requests still open are then dropped."""
        queue = itertools.cycle(requests)

        async def run(session: aiohttp.ClientSession) -> None:
            one_ended = asyncio.Event()

            async def one_client() -> None:
                try:
                    for request in queue:
                        await self._send_now(session, request)
                        one_ended.set()
                finally:
                    one_ended.set()

            tasks = [asyncio.create_task(one_client()) for _ in range(clients)]
            try:
                await asyncio.wait(tasks, timeout=duration_s, return_when=asyncio.FIRST_EXCEPTION)
                await one_ended.wait()
            finally:
                for task in tasks:
                    task.cancel()
                outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome

        self._run(run)

    def play(self, requests: Sequence[Request]) -> list[RequestResult]:
        """As `Simulation.play`. Time in which the server would be idle is skipped, and is put back in the results."""
        self.one_by_one(cache_fillers(requests))
        bodies = list(map(self._body, requests))

        async def run(session: aiohttp.ClientSession) -> list[RequestResult]:
            began_s = time.perf_counter() + _MAX_IDLE_S
            skipped_s = 0.0
            sent: list[tuple[asyncio.Task[RequestResult], float]] = []
            open_requests: set[asyncio.Task[RequestResult]] = set()
            async with asyncio.TaskGroup() as tasks:
                for request, body in zip(requests, bodies, strict=True):
                    due_s = began_s + request.at_s - skipped_s
                    if open_requests and (wait_s := due_s - time.perf_counter() - _MAX_IDLE_S) > 0:
                        _, open_requests = await asyncio.wait(open_requests, timeout=wait_s)
                    if not open_requests and (idle_s := due_s - time.perf_counter() - _MAX_IDLE_S) > 0:
                        skipped_s += idle_s
                        due_s -= idle_s
                    open_requests.add(task := tasks.create_task(self._client(session, request).send(body, due_s)))
                    sent.append((task, skipped_s))
            return [_delayed(task.result(), delay_s) for task, delay_s in sent]

        results = self._run(run)
        self._require_alive()
        return results

    async def _send_now(self, session: aiohttp.ClientSession, request: Request) -> RequestResult:
        body = self._body(request)
        result = await self._client(session, request).send(body, time.perf_counter())
        if result.error:
            self._require_alive()
            raise StartupError(f"the trial server failed a request of {request.prompt_tokens} tokens: {result.error}")
        return result

    def _body(self, request: Request) -> dict[str, object]:
        sizes = {"prompt": self._prompts.make(request), "max_tokens": request.output_tokens}
        return {"model": self._model, **sizes, **_SAMPLING, **_STREAMING}

    def _client(self, session: aiohttp.ClientSession, request: Request) -> Client:
        return Client(session, self._target.as_tenant(request.tenant), self._model, chat=False)

    def _require_alive(self) -> None:
        assert self._target.process
        if (status := self._target.process.poll()) is not None:
            raise StartupError(
                f"the trial server ended with status {status}; if that is -9, it may have run out of memory. "
                f"Its last output:\n{self._target.last_output()}"
            )

    def _run(self, work: Callable[[aiohttp.ClientSession], Awaitable[Result]]) -> Result:
        async def with_session() -> Result:
            timeout = aiohttp.ClientTimeout(sock_read=_SILENCE_TIMEOUT_S)
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
                return await work(session)

        return asyncio.run(with_session())


def _delayed(result: RequestResult, delay_s: float) -> RequestResult:
    arrivals_s = [at_s + delay_s for at_s in result.arrivals_s]
    return replace(result, sent_s=result.sent_s + delay_s, ended_s=result.ended_s + delay_s, arrivals_s=arrivals_s)


@contextmanager
def trial_server(settings_text: str, tenants: int) -> Iterator[TrialServer]:
    """The server and its store are gone on exit."""
    with tempfile.TemporaryDirectory(prefix="fairlane-tune-") as scratch:
        folder = Path(scratch)
        (folder / recorded_server.SETTINGS_FILE).write_text(settings_text, encoding="utf-8")
        command = shlex.join([sys.executable, "-m", recorded_server.__name__, scratch])
        with open_target("The trial server", command + " {port}", None) as target:
            try:
                yield TrialServer(target, folder, tenants)
            except KeyboardInterrupt:
                assert target.process
                with suppress(ProcessLookupError):
                    target.process.kill()  # it has nothing to save
                raise
