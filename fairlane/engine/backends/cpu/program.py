"""Records kernel launches once, so that a whole forward pass is one native call.

A call for each operation would give up the GIL some 250 times a step, and wait for the event loop to hand it back.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import compress, pairwise, starmap
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.compiler import Kernel
from fairlane.engine.backends.cpu.encodings import PANEL
from fairlane.engine.backends.cpu.storage import allocate
from fairlane.engine.backends.cpu.thread_pool import KERNEL, STAGE_SIZE, ThreadPool, Work
from fairlane.engine.step_plan import Interrupt

_FEW_TASKS: Final = 4  # in every stage: then waking another thread costs more than it saves


class Extent(IntEnum):
    """Which of a batch's counts gives the number of rows."""

    TOKENS = 0
    OUTPUTS = 1
    FULL_OUTPUTS = 2
    SAMPLED_OUTPUTS = 3
    CHUNKS = 4


@dataclass(frozen=True)
class Activations:
    """Float32 activations. Columns past `width` are padding that kernels may overwrite and never rely on."""

    data: torch.Tensor
    width: int
    extent: Extent
    batch: BatchLayout

    @property
    def stride(self) -> int:
        return self.data.stride(0)

    def view(self) -> torch.Tensor:
        return self.data[: _counts(self.batch)[self.extent], : self.width]

    def read(self) -> torch.Tensor:
        return self.view().clone()


class _Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    shape: tuple[Extent, int, int]  # with its rows for each task, and its tasks across
    task_count: torch.Tensor | None
    planes: torch.Tensor | None
    for_adapters: bool


class _Variant(NamedTuple):
    """The stages that a step runs, with adapters or without."""

    stages: NDArray[np.int64]
    parts: list[Work]  # between the pauses
    shapes: set[tuple[Extent, int, int]]


def _counts(batch: BatchLayout) -> tuple[int, ...]:
    return batch.token_count, batch.output_count, batch.full_count, batch.sampled_count, batch.chunk_count


class Program:
    """A list of stages, each one kernel over independent tasks. Record with `buffer` and `launch`, then `seal`."""

    output: Activations

    def __init__(self, batch: BatchLayout, pool: ThreadPool) -> None:
        self._batch = batch
        self._pool = pool
        self._spans = np.zeros((len(Extent), 2), dtype=np.int32)
        self._spare: defaultdict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
        self._launches: list[_Launch] = []  # this also keeps the tensors alive
        self._pauses: list[tuple[int, Activations, Callable[[torch.Tensor], None]]] = []  # with the stages before each
        self._scratch_floats = 0
        self.latest_operation: object = None  # if the latest stage is one that the next may absorb, what it does

    def span(self, extent: Extent) -> torch.Tensor:
        """int32 [0, number of rows], refreshed for each run."""
        return torch.from_numpy(self._spans[extent])

    def buffer(self, width: int, extent: Extent, per_row: int = 1) -> Activations:
        """A buffer, which later stages may reuse once the caller has dropped the handle."""
        batch = self._batch
        capacity = (batch.max_tokens if extent in (Extent.TOKENS, Extent.OUTPUTS) else batch.max_outputs) * per_row
        # One cache line more than whole panels need, so that a tile's rows fall in different cache sets.
        shape = (capacity, -(-width // PANEL) * PANEL + 16)
        spare = self._spare[shape]
        rows = Activations(spare.pop() if spare else allocate(shape, torch.float32), width, extent, self._batch)
        weakref.finalize(rows, spare.append, rows.data)
        return rows

    def launch(
        self,
        kernel: Kernel,
        arguments: tuple[Any, ...],
        extent: Extent,
        *,
        rows_per_task: int = 1,
        tasks_across: int = 1,
        count: torch.Tensor | None = None,
        scratch_floats: int = 0,
        planes: torch.Tensor | None = None,
        operation: object = None,
        for_adapters: bool = False,
    ) -> None:
        """Adds a stage of ceil(rows / rows_per_task) * tasks_across tasks, or else of count[0] * tasks_across.

        An earlier stage writes `count`. Threads that wait for earlier stages prefetch `planes`, its packed weights.
        A step with no adapters leaves out the stages that are `for_adapters`.
        """
        shape = extent, rows_per_task, tasks_across
        self._launches.append(_Launch(kernel, arguments, shape, count, planes, for_adapters))
        self._scratch_floats = max(self._scratch_floats, scratch_floats)
        self.latest_operation = operation

    def withdraw(self) -> None:
        """Removes the latest stage, for a caller that will do its work as part of another."""
        self._launches.pop()
        self.latest_operation = None

    def pause(self, rows: Activations, function: Callable[[torch.Tensor], None]) -> None:
        """Adds a call back into Python. It copies the handle, so that later stages can still reuse the buffer."""
        self._pauses.append((len(self._launches), replace(rows), function))
        self.latest_operation = None

    def seal(self, output: Activations) -> None:
        self.output = output
        self.latest_operation = None
        self._blocks = [np.frombuffer(each.kernel.pack(each.arguments), np.int64).copy() for each in self._launches]
        stages = np.zeros((len(self._launches), STAGE_SIZE), np.int64)
        next_planes = (0, 0)
        for index, launch in reversed(list(enumerate(self._launches))):
            count = 0 if launch.task_count is None else launch.task_count.data_ptr()
            call = launch.kernel.address, launch.kernel.takes_range, self._blocks[index].ctypes.data
            stages[index] = *call, *launch.shape, count, *next_planes
            if launch.planes is not None:
                next_planes = launch.planes.data_ptr(), launch.planes[0].nbytes
        self._scratch = allocate((self._pool.size, (self._scratch_floats // 1024 + 1) * 1024), torch.float32)
        self._variants = {wanted: self._variant(stages, has_adapters=wanted) for wanted in (False, True)}

    def _variant(self, stages: NDArray[np.int64], *, has_adapters: bool) -> _Variant:
        scratch, counts = [row.data_ptr() for row in self._scratch], [each.task_count for each in self._launches]
        kept = np.array([has_adapters or not launch.for_adapters for launch in self._launches], bool)
        cuts = [0, *(end for end, _, _ in self._pauses), len(stages)]
        names = [launch.kernel.name for launch in self._launches]
        parts = [
            Work(stages[part][kept[part]], scratch, counts, tuple(compress(names[part], kept[part])))
            for part in starmap(slice, pairwise(cuts))
        ]
        return _Variant(stages[kept], parts, {launch.shape for launch in compress(self._launches, kept)})

    def run(self, interrupt: Interrupt | None = None) -> None:
        _, parts, shapes = self._variants[self._batch.has_adapters]
        rows = self._spans[:, 1] = _counts(self._batch)
        alone = all(-(-rows[extent] // each) * across <= _FEW_TASKS for extent, each, across in shapes)
        for part, (_, paused, function) in zip(parts, self._pauses, strict=False):
            self._pool.run(part, rows, alone=alone)
            function(paused.view())
        self._pool.run(parts[-1], rows, alone=alone, interrupt=interrupt.address if interrupt else 0)

    def run_only(self, kernel: Kernel) -> None:
        """Repeats one kernel's stages of the last run, to time them."""
        stages, parts, _ = self._variants[self._batch.has_adapters]
        self._pool.run(parts[0]._replace(stages=stages[stages[:, KERNEL] == kernel.address]), _counts(self._batch))
