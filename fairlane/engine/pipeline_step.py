"""The step loop with pipeline parallelism: several steps are in flight, so that every stage has one to work on."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from fairlane.engine.scheduler.scheduler import LaunchedStep, Scheduler
from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.speculator import Speculation, Speculator
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import Masks, PipelineRunner, StepPlan, StepResult
from fairlane.engine.step_timer import StepTimer
from fairlane.engine_api import Delta

_MAX_NEIGHBOUR: Final = 1.25  # times as long as a step, for that step's time in flight still to be its own


@dataclass(slots=True)
class _MicroBatch:
    launched: LaunchedStep
    sequences: dict[int, Sequence]  # by the row that each had at the launch
    masks: Masks
    speculation: Speculation | None
    predicted_s: float
    neighbour_s: float  # the longest of the steps that were in flight beside it


class PipelineLoop(StepLoop):
    """A step is launched when it enters the first stage, and is sampled and committed when it has left the last.

    In between, its sequences may be preempted or ended, and their rows and pages given to others. That is safe, as each
    stage and the sampler take the steps in order. A sequence that awaits a token is in no other step, but a prompt's
    chunks may follow each other closely.
    """

    _runner: PipelineRunner

    def __init__(
        self,
        scheduler: Scheduler,
        runner: PipelineRunner,
        speculator: Speculator | None = None,
        timer: StepTimer | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`clock` is the scheduler's."""
        super().__init__(scheduler, runner, speculator, timer)
        self._clock = clock
        self._in_flight: deque[_MicroBatch] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight) or self.scheduler.has_work

    def pause(self) -> list[Delta]:
        return [delta for _ in range(len(self._in_flight)) for delta in self._commit_oldest()]

    def _step(self, *, is_shared: bool) -> list[Delta]:
        deltas = self.scheduler.commit_slow_grammars() + self.scheduler.page_adapters()
        plan = self.scheduler.schedule(may_be_large=False)
        self.is_blocked = not (plan.chunks or self._in_flight)
        self.timer.lap("plan")
        if plan.chunks:
            self._launch(plan)
        if len(self._in_flight) >= (self.scheduler.stages if plan.chunks else 1):
            deltas += self._commit_oldest()
        return deltas

    def _launch(self, plan: StepPlan) -> None:
        """A forward pass is not retried: one that raises has left the ranks out of step."""
        speculation = None
        if self.speculator:
            speculation = self.speculator.add_drafts(plan)
            plan = speculation.plan
            self.timer.lap("draft")
        self.timer.note_chunks(plan.chunks)
        self.last_step_s = self.scheduler.cost_model.predict_s(plan)
        self._runner.begin_forward(plan)
        sequences = self.scheduler.sequences_in(plan)
        masks = self.scheduler.grammar_masks(plan)
        launched = self.scheduler.launch(plan)
        neighbour_s = max((step.predicted_s for step in self._in_flight), default=0.0)
        self._note_neighbour(self.last_step_s)
        self._in_flight.append(_MicroBatch(launched, sequences, masks, speculation, self.last_step_s, neighbour_s))

    def _commit_oldest(self) -> list[Delta]:
        step = self._in_flight.popleft()
        self._runner.end_forward()
        result = self._sample(step.launched.plan, step.masks)
        sampled_at_s = self._clock()
        if step.neighbour_s <= _MAX_NEIGHBOUR * step.predicted_s:  # or else it has waited for a longer one
            step_s = sampled_at_s - step.launched.scheduled_at_s - result.processors_s
            self.scheduler.cost_model.observe(step.launched.plan, step_s)
        # A chunk that samples nothing can fail too, in setting up its row.
        sampling = step.launched.sampling | {row: step.sequences[row] for row in result.failed_rows}
        deltas = self.scheduler.commit(step.launched._replace(sampling=sampling), result)
        self._note_neighbour(self.scheduler.stages * (self._clock() - sampled_at_s))  # slow grammars hold all up
        self.timer.lap("commit")
        if not (self.speculator and step.speculation):
            return deltas
        kept_rows = [chunk for chunk in step.launched.plan.chunks if step.sequences[chunk.row].row == chunk.row]
        deltas = self._verify_drafts(StepPlan(kept_rows), deltas)
        self.speculator.record_acceptance(step.speculation)
        self.timer.lap("draft")
        return deltas

    def _note_neighbour(self, step_s: float) -> None:
        for step in self._in_flight:
            step.neighbour_s = max(step.neighbour_s, step_s)

    def _sample(self, plan: StepPlan, masks: Masks) -> StepResult:
        """If that raises, the same hidden states are sampled in halves, and only the requests at fault fail."""

        def sample(part: StepPlan) -> StepResult:
            self._runner.sample(part, masks)
            return self._runner.collect()

        if self._succeeds(lambda: self._runner.sample(plan, masks)):
            return self._runner.collect()
        return self._bisect(plan, sample)
