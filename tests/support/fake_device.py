"""A device that does nothing until the host waits for it, and whose graphs replay what was launched in the capture."""

from collections import deque
from contextlib import ExitStack
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.runner.device import Memory

_ALLOCATIONS = ("empty", "empty_like", "new_empty")


class Recording(TorchDispatchMode):
    """Torch's operations and Triton's launches, recorded and not run. One that would need a host sync raises."""

    def __init__(self, work):
        from triton.runtime.interpreter import InterpretedFunction

        super().__init__()
        self.launches, self.allocated = [], []

        def record_kernel(kernel, *arguments, **options):
            self.launches.append((kernel.__name__, partial(run_kernel, kernel), arguments, options))

        run_kernel = InterpretedFunction.run
        with ExitStack() as patches:
            patches.enter_context(mock.patch.object(InterpretedFunction, "run", record_kernel))
            patches.enter_context(self)
            work()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options, name = options or {}, operation.overloadpacket.__name__
        if operation.is_view:
            return operation(*arguments, **options)
        if name in _ALLOCATIONS:
            self.allocated.append(operation(*arguments, **options))
            return self.allocated[-1]
        if operation._schema.is_mutable:
            self.launches.append((name, operation, arguments, options))
            return arguments[0]
        shapes = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
        self.allocated.append(out := torch.empty_like(operation(*shapes, **options), device="cpu"))
        self.launches.append((name, lambda *a, **o: out.copy_(operation(*a, **o)), arguments, options))
        return out

    def replay(self):
        for tensor in self.allocated:  # graphs share their memory, so nothing in it lasts
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0x7F)
        with np.errstate(all="ignore"):
            for _, launch, arguments, options in self.launches:
                launch(*arguments, **options)

    def describe(self):
        """Its launches as plain data. A buffer is its address, or its number if the work itself allocated it."""
        own = {tensor.untyped_storage().data_ptr(): number for number, tensor in enumerate(self.allocated)}

        def buffer(tensor):
            address = tensor.untyped_storage().data_ptr()
            return f"{own.get(address, address)}+{tensor.storage_offset()} {tensor.shape} {tensor.dtype}"

        return [pytree.tree_map_only(torch.Tensor, buffer, (name, *given)) for name, _, *given in self.launches]


class FakeDevice:
    where = torch.device("cpu")
    chip = Chip(80, 8)
    work_s = 1e-5

    def __init__(self, memory=lambda: Memory(1 << 40, 1 << 40), peak_bytes=0):
        self.memory, self._peak_bytes = memory, peak_bytes
        self.stream, self.eager_runs = deque(), []
        self.done = self.replays = self.waits = 0
        self._pinned = set()

    def pinned(self, size_bytes):
        tensor = torch.empty(size_bytes, dtype=torch.uint8)
        self._pinned.add(tensor.data_ptr())
        return tensor

    def copy(self, target, source):
        assert {target.untyped_storage().data_ptr(), source.untyped_storage().data_ptr()} & self._pinned
        self.stream.append(lambda: target.copy_(source))

    def run(self, work):
        self.eager_runs.append(recording := Recording(work))
        self.stream.append(recording.replay)

    def timed(self, work):
        """Every work takes `work_s`, which cannot be read before it is done."""
        times_s = []
        self.run(work)
        self.stream.append(lambda: times_s.append(self.work_s))
        return lambda: times_s[0]

    def capture(self, work):
        recording = Recording(work)

        def replay():
            self.replays += 1
            self.stream.append(recording.replay)

        return replay

    def record_event(self):
        return partial(self._work_until, self.done + len(self.stream))

    def peak_bytes(self, work):
        work()
        return self._peak_bytes

    def _work_until(self, end):
        self.waits += 1
        while self.done < end:
            self.stream.popleft()()
            self.done += 1
