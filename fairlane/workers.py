"""Threads for the event loop's blocking work."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
Done = Callable[[Any, Exception | None], None]  # takes the result, or else the error
Job = Callable[[], None]


class Workers:
    """Like `run_in_executor`, whose second future and its locks cost as much as a short prompt's whole encoding."""

    def __init__(self, count: int, name: str) -> None:
        self._backlog: deque[Job | None] = deque()
        self._idle: list[SimpleQueue[Job | None]] = []  # a stack: the thread that worked last has warm caches
        self._lock = threading.Lock()
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def run(self, function: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        """Cancelling the future skips the job if it has not begun."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._put(partial(_do_unless_cancelled, future, function, arguments))
        return future

    def call(self, done: Done, function: Callable[..., Any], *arguments: Any) -> None:
        """Calls `done` on the event loop, a turn sooner than a future's callback would be."""
        self._put(partial(_do, asyncio.get_running_loop(), done, function, arguments))

    def close(self) -> None:
        """Waits for the jobs that are queued."""
        for _ in self._threads:
            self._put(None)
        for thread in self._threads:
            thread.join()

    def _put(self, job: Job | None) -> None:
        with self._lock:
            self._idle.pop().put(job) if self._idle else self._backlog.append(job)

    def _take(self, mailbox: SimpleQueue[Job | None]) -> Job | None:
        with self._lock:
            if self._backlog:
                return self._backlog.popleft()
            self._idle.append(mailbox)
        return mailbox.get()

    def _work(self) -> None:
        mailbox: SimpleQueue[Job | None] = SimpleQueue()
        while job := self._take(mailbox):
            job()
            del job  # or an idle thread would keep its last prompt in memory


def _do_unless_cancelled(future: asyncio.Future[Any], function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if not future.cancelled():
        _do(future.get_loop(), partial(_resolve, future), function, arguments)


def _resolve(future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
    if not future.cancelled():
        future.set_result(result) if error is None else future.set_exception(error)


def _do(loop: asyncio.AbstractEventLoop, done: Done, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    result = error = None
    try:
        result = function(*arguments)
    except BaseException as raised:  # a panic in a Rust library is not an Exception
        error = raised if isinstance(raised, Exception) else RuntimeError(repr(raised))
    with suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(done, result, error)
