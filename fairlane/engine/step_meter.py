"""Counts each step's time and size, and the time for which the device has had work."""

from fairlane.engine_api import StepStats


class StepMeter:
    """Only the engine's thread writes to it.

    With overlap scheduling or a pipeline, a turn of the loop may launch nothing, and only wait for an earlier step. Its
    time is that step's. So a step's time is counted when the next is launched, or when none is left in flight.
    """

    def __init__(self) -> None:
        self.by_model: dict[str, StepStats] = {}  # replaced and never changed, as other threads read it
        self.busy_s = 0.0
        self._open: StepStats | None = None  # of the model whose latest step has no time yet
        self._open_s = 0.0

    def add_turn(self, model: str, elapsed_s: float, rows: int, tokens: int, *, is_drained: bool) -> None:
        """`rows` and `tokens` are those that the turn launched. `is_drained` if the model has nothing left to run."""
        self.busy_s += elapsed_s
        if rows:
            self._close()
            if model not in self.by_model:
                self.by_model = self.by_model | {model: StepStats()}
            self._open = self.by_model[model]
            self._open.rows.observe(rows)
            self._open.tokens.observe(tokens)
            self._open_s = 0.0
        self._open_s += elapsed_s
        if is_drained:
            self._close()

    def _close(self) -> None:
        if self._open:
            self._open.seconds.observe(self._open_s)
            self._open = None
