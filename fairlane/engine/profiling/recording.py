"""What the engine's thread notes while a profile is taken: times, counts and the names of code, and never a token."""

import logging
import time
from collections.abc import Iterator, Sequence, Sized
from contextvars import ContextVar
from typing import Final, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fairlane.engine_api import EngineStats

logger = logging.getLogger(__name__)

MAX_SPANS: Final = 200_000  # steps and phases, of about 170 bytes each
MAX_STAGE_TIMES: Final = 500_000  # of a CPU stage on one thread, 24 bytes each
MAX_DEVICE_STEPS: Final = 100  # torch's profiler has no limit of its own, and a step has hundreds of kernels
_RUN_OVERHEAD: Final = 10  # the memory that a run's objects take, in stage times

# The clock behind `time.perf_counter`, for native code. Only macOS has the first.
CLOCK: Final[int] = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)
# What a thread writes for a stage in which it has done tasks. The times are nanoseconds of CLOCK.
BEGAN, ENDED, TASKS = range(STAGE_TIME_SIZE := 3)


class Span(NamedTuple):
    """Times are of `time.perf_counter`."""

    name: str
    began_s: float
    ended_s: float


class Step(NamedTuple):
    span: Span  # named as its model
    rows: int
    tokens: int
    predicted_s: float
    running: int
    waiting: int
    kv_used_tokens: int


class ProgramRun(NamedTuple):
    kernels: Sequence[str]  # by stage
    times: NDArray[np.int64]  # [thread, stage, STAGE_TIME_SIZE]


class HasTokens(Protocol):
    @property
    def tokens(self) -> Sized: ...


class DeviceProfiler(Protocol):
    """Records a device's kernels. It is started and stopped once, between steps."""

    def start(self) -> None: ...

    def stop(self) -> Iterator[tuple[int, Span]]:
        """Each kernel, after the number of its stream. Another thread may iterate."""


class Recording:
    """Each kind of record stops at its limit, and leaves a note that says so."""

    def __init__(self, device_profiler: DeviceProfiler | None = None) -> None:
        self.steps: list[Step] = []
        self.phases: list[Span] = []
        self.calls: list[Span] = []  # of the operator's code, inside phases
        self.runs: list[ProgramRun] = []
        self.device_kernels: Iterator[tuple[int, Span]] = iter(())
        self.notes: dict[str, float] = {}  # with the time of each
        self._device_profiler = device_profiler
        self._stage_times = 0
        self._device_steps = 0
        self._rows = 0
        self._tokens = 0
        self._start_device_profiler()
        self.began_at = time.time()
        self.began_s = time.perf_counter()
        self.ended_s = self.began_s
        self._step_began_s = self.began_s
        self._lap_s = self.began_s

    def begin_step(self, at_s: float) -> None:
        self._step_began_s = at_s
        self._lap_s = at_s
        self._rows = 0
        self._tokens = 0

    def add_chunks(self, chunks: Sequence[HasTokens]) -> None:
        self._rows += len(chunks)
        self._tokens += sum(len(chunk.tokens) for chunk in chunks)

    def add_phase(self, phase: str, ended_s: float) -> None:
        """It began when the last one ended, of whichever model."""
        if self._has_room_for_span():
            self.phases.append(Span(phase, self._lap_s, ended_s))
        self._lap_s = ended_s

    def add_call(self, name: str, began_s: float) -> None:
        if self._has_room_for_span():
            self.calls.append(Span(name, began_s, time.perf_counter()))

    def end_step(self, model: str, predicted_s: float, stats: EngineStats) -> None:
        """Follows its last phase."""
        if self._has_room_for_span():
            span = Span(model, self._step_began_s, self._lap_s)
            load = stats.running, stats.waiting, stats.kv_used_tokens
            self.steps.append(Step(span, self._rows, self._tokens, predicted_s, *load))
        self._device_steps += 1
        if self._device_profiler and self._device_steps == MAX_DEVICE_STEPS:
            self._note(f"GPU kernels end here, at their limit of {MAX_DEVICE_STEPS} steps")
            self._stop_device_profiler()

    def add_run(self, kernels: Sequence[str], threads: int) -> int:
        """Returns the address at which the threads of a CPU program are to write their times, or 0 at the limit."""
        self._stage_times += threads * len(kernels) + _RUN_OVERHEAD
        if self._stage_times > MAX_STAGE_TIMES:
            self._note(f"CPU kernels end here, at their limit of {MAX_STAGE_TIMES:,}")
            return 0
        self.runs.append(run := ProgramRun(kernels, np.zeros((threads, len(kernels), STAGE_TIME_SIZE), np.int64)))
        return run.times.ctypes.data

    def finish(self) -> None:
        self.ended_s = time.perf_counter()
        self._stop_device_profiler()

    def _has_room_for_span(self) -> bool:
        has_room = len(self.steps) + len(self.phases) + len(self.calls) < MAX_SPANS
        if not has_room:
            self._note(f"Steps and phases end here, at their limit of {MAX_SPANS:,}")
        return has_room

    def _note(self, text: str) -> None:
        self.notes.setdefault(text, time.perf_counter())

    def _start_device_profiler(self) -> None:
        try:
            if self._device_profiler:
                self._device_profiler.start()
        except Exception:
            self._device_profiler = None
            self._note_device_failure()

    def _stop_device_profiler(self) -> None:
        profiler = self._device_profiler
        self._device_profiler = None
        try:
            if profiler:
                self.device_kernels = profiler.stop()
        except Exception:
            self._note_device_failure()

    def _note_device_failure(self) -> None:
        logger.exception("torch's profiler failed, so this profile has no GPU kernels")
        self._note("No GPU kernels: torch's profiler failed, and the server's standard error says why")


# Set only on the engine's thread, so a model that is being loaded meanwhile adds nothing from its own.
current_recording: ContextVar[Recording | None] = ContextVar("current_recording", default=None)
