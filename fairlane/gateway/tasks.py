"""Ways to run work beside a task, so that none outlives its owner or fails unnoticed."""

import asyncio
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, TypeVar

_CANCEL_AGAIN_S = 0.01
_DAEMON_NAME = "fairlane-loader"

Result = TypeVar("Result")


@asynccontextmanager
async def background(*coroutines: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Runs the coroutines beside a block, and cancels them when it ends. If one fails, the block is cancelled.

    A single exception is raised as itself and not in a group, so that callers can catch it by type.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            try:
                yield tasks
            finally:
                for task in tasks:
                    cancel_until_ended(task)
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) > 1:
            raise
        traceback.clear_frames(errors.__traceback__)  # the task group's frame and the group refer to each other
        error = errors.exceptions[0]
        raise error from error.__cause__


async def run_until(work: Coroutine[Any, Any, Result], *events: asyncio.Event) -> Result | None:
    """The result of `work`, or None if one of the events is set first, which cancels it."""
    async with background(work, *(event.wait() for event in events)) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return None if tasks[0].cancelled() else tasks[0].result()


async def in_daemon_thread(work: Callable[[], Result]) -> Result:
    """For work that may take minutes, such as a download, and that the server's exit must not wait for."""
    outcome: Future[Result] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:  # a Rust panic
            outcome.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=run, name=_DAEMON_NAME, daemon=True).start()
    return await asyncio.wrap_future(outcome)


def has_daemon_work() -> bool:
    return any(thread.name == _DAEMON_NAME for thread in threading.enumerate())


def cancel_until_ended(task: asyncio.Task[Any]) -> None:
    """Repeats until the task ends: the Redis client uses `wait_for`, which on Python 3.11 can lose a cancellation."""
    if task.cancel():
        task.get_loop().call_later(_CANCEL_AGAIN_S, cancel_until_ended, task)
