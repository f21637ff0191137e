"""How the CPU's threads divide a stage's tasks, and how kernels get their arguments."""

import ctypes
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch

from fairlane.engine.backends.cpu.compiler import Floats, Ints, kernel
from fairlane.engine.backends.cpu.thread_pool import ThreadPool, Work


class Inner(NamedTuple):
    factor: float
    numbers: Floats


class Tally(NamedTuple):
    amount: int
    inner: Inner
    counts: Ints


@kernel(Tally)
def one_task(a, task, scratch):
    a.counts[task] += a.amount
    a.inner.numbers[task] = a.inner.factor * task


@kernel(Tally, takes_range=True)
def some_tasks(a, first, stop, scratch):
    for task in range(first, stop):
        a.counts[task] += a.amount
        a.inner.numbers[task] = a.inner.factor * task


def run(pool, work, tasks, **options):
    """Two stages, which add 1 and 10. The results have room for tasks that should not exist."""
    counts, numbers, scratch = torch.zeros(tasks + 32, dtype=torch.int32), torch.zeros(tasks + 32), torch.zeros(8, 16)
    blocks = [np.frombuffer(work.pack(Tally(amount, Inner(0.5, numbers), counts)), np.int64) for amount in (1, 10)]
    stages = np.array([[work.address, work.takes_range, each.ctypes.data, 0, 1, tasks, 0, 0, 0] for each in blocks])
    pool.run(Work(stages, [row.data_ptr() for row in scratch]), (1,) * 5, **options)
    return counts.tolist(), numbers[:tasks].tolist()


@pytest.mark.parametrize("work", [one_task, some_tasks], ids=lambda work: work.name)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_task_runs_once_with_its_stages_arguments(work, threads):
    pool, rng = ThreadPool(threads), random.Random(threads)
    for tasks in (*range(40), *rng.sample(range(40, 3000), 20)):
        counts, numbers = run(pool, work, tasks, alone=rng.random() < 0.2)
        assert counts == [11] * tasks + [0] * 32
        assert numbers == [task / 2 for task in range(tasks)]


@pytest.mark.parametrize("work", [one_task, some_tasks], ids=lambda work: work.name)
def test_an_interrupted_run_ends_without_doing_its_tasks(work):
    flag = ctypes.c_int32(1)
    counts, _ = run(ThreadPool(2), work, 100, interrupt=ctypes.addressof(flag))
    assert not any(counts)
