"""A GPU's kernels, from torch's profiler. Only their names and times are read, and no shape, argument or stack."""

import time
from collections.abc import Iterator

import torch
from torch.profiler import ProfilerActivity

from fairlane.engine.profiling.recording import Span


class TorchProfiler:
    def __init__(self, device: str = "cuda") -> None:
        """With `cpu` it records torch's operations instead, which is how it is tested without a GPU."""
        self._device_type = device.upper()

    def start(self) -> None:
        self._profile = torch.profiler.profile(activities=[getattr(ProfilerActivity, self._device_type)])
        self._profile.start()

    def stop(self) -> Iterator[tuple[int, Span]]:
        """Waits for the device. The profiler's `events` would build a tree in Python, which takes seconds."""
        self._profile.stop()
        assert self._profile.profiler
        assert self._profile.profiler.kineto_results
        events = self._profile.profiler.kineto_results.events()
        offset_ns = time.time_ns() - time.perf_counter_ns()  # its times are the calendar's

        def kernels() -> Iterator[tuple[int, Span]]:
            for event in events:
                if event.device_type().name == self._device_type:
                    began_s = (event.start_ns() - offset_ns) / 1e9
                    yield event.device_resource_id(), Span(event.name(), began_s, began_s + event.duration_ns() / 1e9)

        return kernels()
