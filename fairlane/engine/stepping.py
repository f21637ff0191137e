"""One step of scheduler and runner together: plain, or looking ahead on a device that works on its own time."""

import logging

from fairlane.engine.plan import AheadRunner, Masks, StepPlan, StepResult, StepRunner
from fairlane.engine.scheduler import Flight, Scheduler
from fairlane.messages import Delta

logger = logging.getLogger(__name__)


class Stepper:
    def __init__(self, scheduler: Scheduler, runner: StepRunner) -> None:
        self._scheduler = scheduler
        self._runner = runner

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def step(self) -> list[Delta]:
        return self._run(self._scheduler.plan())

    def _run(self, plan: StepPlan) -> list[Delta]:
        return self._scheduler.commit(plan, _logged(self._compute(plan, self._scheduler.masks(plan))))

    def _compute(self, plan: StepPlan, masks: Masks) -> StepResult:
        """Runs a plan. If that raises, runs it in halves, so that only the chunks at fault fail."""
        try:
            self._runner.forward(plan)
            return self._runner.sample(masks)
        except Exception:
            if len(plan.chunks) == 1:
                logger.exception("A request failed in the model runner")
                return StepResult(failed_rows={plan.chunks[0].row})
        middle = len(plan.chunks) // 2
        halves = plan.chunks[:middle], plan.chunks[middle:]
        first, second = (self._compute(StepPlan(half), masks) for half in halves)
        return StepResult(first.tokens | second.tokens, first.failed_rows | second.failed_rows)


class LookAhead(Stepper):
    """Launches a step's layers before the last step's tokens are known, and commits those while the layers run.

    So a sequence that ends may have one more token in the step in hand. Its row and pages are freed all the same: the
    device works in order, and whatever takes them next is launched after that step.
    """

    _runner: AheadRunner
    _flight: Flight | None = None

    @property
    def has_work(self) -> bool:
        return self._flight is not None or self._scheduler.has_work

    def step(self) -> list[Delta]:
        scheduler, runner = self._scheduler, self._runner
        plan, launched = scheduler.plan(), True
        try:
            if plan.chunks:
                runner.forward(plan)
        except Exception:
            launched = False
        deltas = scheduler.land(self._flight, _logged(runner.collect())) if self._flight else []
        self._flight, plan = None, scheduler.settle(plan)
        if not plan.chunks:
            return deltas
        if launched and self._start_sampling(plan):
            self._flight = scheduler.take_off(plan)
            return deltas
        runner.drain()  # raises, and so stops the engine, if the fault is the device's and not a request's
        return deltas + self._run(plan)

    def _start_sampling(self, plan: StepPlan) -> bool:
        try:
            self._runner.start_sampling(plan, self._scheduler.masks(plan))
        except Exception:
            return False
        return True


def stepper_for(scheduler: Scheduler, runner: StepRunner) -> Stepper:
    return (LookAhead if isinstance(runner, AheadRunner) else Stepper)(scheduler, runner)


def _logged(result: StepResult) -> StepResult:
    if result.failed_rows:
        logger.error("%d requests failed, or their logits are not finite", len(result.failed_rows))
    return result
