"""What the GPU runner needs of a device: one stream, events, CUDA graphs, pinned memory and memory statistics."""

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.machine import free_memory_bytes
from fairlane.engine.runner.processor_step import timed_on_host

Work = Callable[[], object]  # launches operations on fixed buffers, and never waits for the device


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


class Device(Protocol):
    """Copies, work and replays run asynchronously, in the order of the calls."""

    @property
    def where(self) -> torch.device: ...

    @property
    def chip(self) -> Chip: ...

    def pinned(self, size_bytes: int) -> Tensor:
        """Pinned host memory, as bytes, that `copy` can use."""

    def copy(self, target: Tensor, source: Tensor) -> None: ...

    def run(self, work: Work) -> None: ...

    def timed(self, work: Work) -> Callable[[], float]:
        """As `run`. Once the work is done, the function gives its seconds on the device, with any wait for the host."""

    def capture(self, work: Work) -> Callable[[], None]:
        """Returns a function that replays the work. Graphs share a memory pool, so work must keep nothing in it."""

    def free_graphs(self) -> None:
        """On any thread. None may be replayed afterwards."""

    def record_event(self) -> Callable[[], None]:
        """Returns a function that waits for all the work launched so far."""

    def memory(self) -> Memory: ...

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """Calls `work`, and returns its peak temporary memory."""


class CudaDevice:
    """This rank's GPU. Every thread's current stream is the default one, so all launches share it."""

    def __init__(self) -> None:
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton's default changes with its version
        self.where = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.where)
        self.chip = Chip(10 * properties.major + properties.minor, properties.multi_processor_count)
        self._graph_pool = torch.cuda.graph_pool_handle()
        # cuBLAS may keep its workspace in the pool, and torch cannot capture into such a pool once it has no graph.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def run(self, work: Work) -> None:
        work()

    def timed(self, work: Work) -> Callable[[], float]:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        began.record()
        work()
        ended.record()
        return lambda: float(began.elapsed_time(ended)) / 1000

    def capture(self, work: Work) -> Callable[[], None]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph, pool=self._graph_pool):
            work()
        return graph.replay

    def free_graphs(self) -> None:
        for graph in self._graphs:
            graph.reset()

    def record_event(self) -> Callable[[], None]:
        event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]  # so that waiting frees the core
        event.record()
        return event.synchronize

    def memory(self) -> Memory:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return Memory(total_bytes, free_bytes)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


class InterpretedDevice:
    """The CPU under Triton's interpreter, which runs everything synchronously."""

    where = torch.device("cpu")
    chip = Chip(80, 8)  # the interpreter cannot be trusted with FP8 types

    def pinned(self, size_bytes: int) -> Tensor:
        return torch.empty(size_bytes, dtype=torch.uint8)

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def run(self, work: Work) -> None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # padding may hold anything
            work()

    def timed(self, work: Work) -> Callable[[], float]:
        return timed_on_host(work)

    def capture(self, work: Work) -> Callable[[], None]:
        return lambda: self.run(work)

    def free_graphs(self) -> None:
        pass

    def record_event(self) -> Callable[[], None]:
        return lambda: None

    def memory(self) -> Memory:
        return Memory(free_bytes := free_memory_bytes(), free_bytes)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        work()
        return 0
