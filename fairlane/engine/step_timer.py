"""Where the engine thread's time goes: always as totals, and step by step while a profile is taken."""

import time
from collections.abc import Sequence

from fairlane.engine.profiling.recording import HasTokens, current_recording
from fairlane.engine_api import PHASES, Phase


class StepTimer:
    """Only a timer that the engine restarts adds to a profile. So a draft model's laps are not taken for phases."""

    def __init__(self) -> None:
        self.totals_s = dict.fromkeys(PHASES, 0.0)
        self.restart()

    def restart(self) -> None:
        self.rows = 0  # launched since the restart
        self.tokens = 0
        self._last_s = time.perf_counter()
        self._recording = current_recording.get()
        if self._recording:
            self._recording.begin_step(self._last_s)

    def lap(self, phase: Phase) -> None:
        """Counts the time since the last lap toward `phase`."""
        now_s = time.perf_counter()
        self.totals_s[phase] += now_s - self._last_s
        self._last_s = now_s
        if self._recording:
            self._recording.add_phase(phase, now_s)

    def note_chunks(self, chunks: Sequence[HasTokens]) -> None:
        """What the step computes, of which the metrics and a profile keep the size."""
        self.rows += len(chunks)
        self.tokens += sum([len(chunk.tokens) for chunk in chunks])
        if self._recording:
            self._recording.add_chunks(chunks)
