import asyncio
import threading

import pytest

from fairlane.workers import Workers


@pytest.fixture
def workers():
    pool = Workers(2, "test")
    yield pool
    pool.close()


def test_more_jobs_than_threads_each_get_their_own_result(workers):
    async def run():
        return await asyncio.gather(*(workers.run(pow, number, 2) for number in range(200)))

    assert asyncio.run(run()) == [number**2 for number in range(200)]


@pytest.mark.parametrize(("raised", "seen"), [(ValueError, ValueError), (SystemExit, RuntimeError)])
def test_a_failure_reaches_the_caller_and_costs_no_thread(workers, raised, seen):
    def fail():
        raise raised

    async def run():
        for _ in range(3):
            with pytest.raises(seen):
                await workers.run(fail)
        both = threading.Barrier(2, timeout=10)
        return await asyncio.gather(workers.run(both.wait), workers.run(both.wait))

    assert sorted(asyncio.run(run())) == [0, 1]


def test_a_job_cancelled_while_queued_never_runs(workers):
    release, ran = threading.Event(), []

    async def run():
        busy = [workers.run(release.wait) for _ in range(2)]
        workers.run(ran.append, "cancelled").cancel()
        kept = workers.run(ran.append, "kept")
        release.set()
        await asyncio.gather(*busy, kept)

    asyncio.run(run())
    assert ran == ["kept"]


def test_a_callback_gets_the_result_or_the_error_on_the_loops_thread(workers):
    async def run(*job):
        done = asyncio.get_running_loop().create_future()
        workers.call(lambda result, error: done.set_result((result, type(error), threading.current_thread())), *job)
        return await done

    assert asyncio.run(run(int, "7")) == (7, type(None), threading.current_thread())
    assert asyncio.run(run(int, "x")) == (None, ValueError, threading.current_thread())
