"""One engine step: schedule, launch on the model runner, and commit the sampled tokens."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from fairlane.engine.model_loop import Demand
from fairlane.engine.scheduler.scheduler import LaunchedStep, Scheduler
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step_plan import ModelRunner, RunnerLost, StepPlan, StepResult, run_plan
from fairlane.engine.step_timer import StepTimer
from fairlane.engine_api import Delta, EngineStats, SpecDecodeStats, Tier

logger = logging.getLogger(__name__)


class StepLoop:
    """Every step is launched and then committed. With overlap scheduling, the commit follows the next step's forward.

    A sequence that a commit ends may therefore have one more token in the forward pass that is running. Its row and
    pages are freed all the same: the device works in order, and whatever takes them next is launched after that pass.

    A drafter on the host needs the last step's tokens. So a step is committed at once if it has that one's drafts or
    the next would want some, and steps overlap whenever it has backed off. With a head on the device, all steps do.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        speculator: Speculator | None = None,
        timer: StepTimer | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.timer = timer or StepTimer()
        self.overlaps = runner.is_async
        self.retried_steps = 0
        self.is_blocked = False  # the last step had nothing to launch or to commit
        self.last_step_s = 0.0
        self.fair_queue = scheduler.fair_queue
        self.add = scheduler.add
        self.grant = scheduler.grant
        self.abort = scheduler.abort
        self.set_weight = scheduler.set_weight
        self.step_bounds = scheduler.step_bounds
        self.set_step_settings = scheduler.set_step_settings
        self.forget = scheduler.forget
        self.audit = scheduler.audit
        self.kv_waste_share = scheduler.kv_waste_share
        self._runner = runner
        self._launched: LaunchedStep | None = None

    @property
    def has_work(self) -> bool:
        return self._launched is not None or self.scheduler.has_work

    def demand(self) -> Demand:
        return Demand(self.scheduler.waiting_weights(), self.scheduler.is_light())

    def stats(self) -> EngineStats:
        return dataclasses.replace(
            self.scheduler.stats(),
            retried_steps=self.retried_steps,
            speculation=self.speculator.stats if self.speculator else SpecDecodeStats(),
            phases_s=self.timer.totals_s,
        )

    def announce(self, tenant: str, tier: Tier, *, is_own: bool) -> None:
        self.scheduler.budget.announce((tenant, tier) if is_own else None)

    def pause(self) -> list[Delta]:
        return self._commit()

    def step(self, *, is_shared: bool = False) -> list[Delta]:
        deltas = self._step(is_shared=is_shared)
        self.last_step_s += self.scheduler.processor_pacer.report_s()
        self.scheduler.budget.interrupt.clear()  # a request that is announced after this interrupts a large step
        return deltas

    def _step(self, *, is_shared: bool) -> list[Delta]:
        deltas = self.scheduler.commit_slow_grammars() + self.scheduler.page_adapters()
        deltas += self.scheduler.end_failed_compressions()
        plan = scheduled = self.scheduler.schedule(may_be_large=not is_shared)
        self.is_blocked = not (plan.chunks or self._launched or self.scheduler.compression_s)
        self.timer.lap("plan")
        if self.speculator:
            speculation = self.speculator.add_drafts(scheduled, is_overlapped=self._launched is not None)
            plan = speculation.plan
            self.timer.lap("draft")

        self.timer.note_chunks(plan.chunks)
        self.last_step_s = self.scheduler.cost_model.predict_s(plan) + self.scheduler.compression_s
        forward_ok = not plan.chunks or self._succeeds(lambda: self._runner.forward(plan))
        if plan.interrupt and plan.interrupt.is_set():
            self.scheduler.give_up(plan)
            return deltas
        deltas += self._commit()  # of the previous step, if steps overlap
        if not (forward_ok and self._launch_sampling(self.scheduler.fill_placeholders(plan))):
            deltas += self._retry(self.scheduler.fill_placeholders(scheduled))
            if self.speculator:  # the retry has overwritten the pass's hidden states
                speculation = speculation._replace(sequences={})
        elif not self.overlaps or (self.speculator and self._launched and self.speculator.awaits(self._launched)):
            deltas += self._commit()

        if self.speculator:
            self.speculator.record_acceptance(speculation)
            self.timer.lap("draft")
        return deltas

    def _launch_sampling(self, plan: StepPlan) -> bool:
        """False if the runner raised, in which case the scheduler's state is unchanged."""
        if not plan.chunks:
            return True
        if not self._succeeds(lambda: self._runner.sample(plan, self.scheduler.grammar_masks(plan))):
            return False
        self._launched = self.scheduler.launch(plan)
        return True

    def _commit(self) -> list[Delta]:
        """Commits the launched step, if there is one."""
        if (launched := self._launched) is None:
            return []
        self._launched = None
        deltas = self.scheduler.commit(launched, result := self._runner.collect())
        if self.speculator:
            self.speculator.record_commit(launched, result)
        self.timer.lap("commit")
        return self._verify_drafts(launched.plan, deltas)

    def _verify_drafts(self, plan: StepPlan, deltas: list[Delta]) -> list[Delta]:
        """After the plan's commit, which gave `deltas`: rows whose drafts are right so far are sampled again."""
        unverified = self.scheduler.unverified_drafts(plan)
        if not unverified.chunks:
            return deltas
        if self._launch_sampling(unverified):
            return _merged(deltas, self._commit())
        logger.error("Sampling failed while drafts were verified; %d requests end", len(unverified.chunks))
        return _merged(deltas, self.scheduler.fail({chunk.row for chunk in unverified.chunks}))

    def _succeeds(self, launch: Callable[[], None]) -> bool:
        """A fault that returns in every step is logged less and less often: the 1st time, the 2nd, the 4th..."""
        try:
            launch()
        except RunnerLost:
            raise
        except Exception:
            self.retried_steps += 1
            if self.retried_steps.bit_count() == 1:
                logger.exception("The model runner failed, and the step is retried (%d so far)", self.retried_steps)
            return False
        return True

    def _retry(self, plan: StepPlan) -> list[Delta]:
        """Runs a step that raised once more, without drafts or overlap. Only the requests at fault fail."""
        if not plan.chunks:
            return []
        result = self._bisect(plan, partial(run_plan, self._runner, masks=self.scheduler.grammar_masks(plan)))
        computed = StepPlan([chunk for chunk in plan.chunks if chunk.row not in result.failed_rows])
        return self.scheduler.fail(result.failed_rows) + self.scheduler.commit(self.scheduler.launch(computed), result)

    def _bisect(self, plan: StepPlan, run: Callable[[StepPlan], StepResult]) -> StepResult:
        try:
            return run(plan)
        except RunnerLost:
            raise
        except Exception:
            self._runner.synchronize()  # raises, and so stops the engine, if the fault is the device's
            if len(plan.chunks) == 1:
                logger.exception("The model runner failed on one request, which is ended")
                return StepResult(failed_rows={plan.chunks[0].row})
        middle = len(plan.chunks) // 2
        first = self._bisect(StepPlan(plan.chunks[:middle]), run)
        second = self._bisect(StepPlan(plan.chunks[middle:]), run)
        return StepResult(
            first.tokens | second.tokens,
            first.failed_rows | second.failed_rows,
            prompt_logprobs=first.prompt_logprobs | second.prompt_logprobs,
            processed=first.processed | second.processed,
        )


def _merged(earlier: list[Delta], later: list[Delta]) -> list[Delta]:
    """One delta for each request. Every request in `later` is in `earlier`."""
    by_id = {delta.request_id: delta for delta in earlier}
    for delta in later:
        first = by_id[delta.request_id]
        by_id[delta.request_id] = replace(first, tokens=[*first.tokens, *delta.tokens], finish=delta.finish)
    return list(by_id.values())
