"""Benches whose runner is the first of several pipeline stages."""

from collections import deque

from fairlane.engine.pipeline_step import PipelineLoop
from fairlane.engine.step_plan import PLACEHOLDER
from tests.support.bench import (
    AttentionBench,
    GroupedCache,
    OffloadBench,
    SpeculativeBench,
    true_step_s,
)


class Stages:
    """Makes a fake runner a pipeline's. As in a real one, the sampler learns of a row's request only in `sample`."""

    is_async = False

    def __init__(self, runner):
        self.collect, self.synchronize = runner.collect, runner.synchronize
        self._runner, self._in_flight, self._requests = runner, deque(), {}

    def begin_forward(self, plan):
        assert all(PLACEHOLDER not in chunk.tokens for chunk in plan.chunks)
        self._runner.forward(plan)
        self._in_flight.append({chunk.row: self._runner._contexts[chunk.row] for chunk in plan.chunks})

    def end_forward(self):
        self._contexts = self._in_flight.popleft()

    def sample(self, plan, masks):
        runner = self._runner
        self._requests |= {chunk.row: chunk.new_request for chunk in plan.chunks if chunk.new_request}
        latest = runner._contexts, runner._requests
        runner._contexts, runner._requests = self._contexts, self._requests
        try:
            runner.sample(plan, masks)
        finally:
            runner._contexts, runner._requests = latest


class Pipelined:
    stages = 2

    def __init__(self, **given):
        super().__init__(**given)
        self.step_loop = PipelineLoop(
            self.scheduler, Stages(self.runner), self.step_loop.speculator, clock=lambda: self.now_s
        )


class PipelineBench(Pipelined, OffloadBench):
    stages = 3


class PipelineSpeculativeBench(Pipelined, SpeculativeBench):
    pass


class PipelineWindowBench(GroupedCache, PipelineSpeculativeBench):
    windows = None, 1, 8


class PipelineRecurrentBench(GroupedCache, PipelineSpeculativeBench):
    has_states, stages = True, 3


class TimedStages(Stages):
    """On the bench's clock, each stage takes an equal part of a step's time, and works on one step at a time."""

    def __init__(self, bench):
        super().__init__(bench.runner)
        self._bench, self._free_at_s, self._ends_s = bench, [0.0] * bench.stages, deque()

    def begin_forward(self, plan):
        super().begin_forward(plan)
        at_s = self._bench.now_s
        for stage, free_at_s in enumerate(self._free_at_s):
            at_s = self._free_at_s[stage] = max(at_s, free_at_s) + true_step_s(plan) / self._bench.stages
        self._bench.now_s = self._free_at_s[0]
        self._ends_s.append(at_s)

    def end_forward(self):
        super().end_forward()
        self._bench.now_s = max(self._bench.now_s, self._ends_s.popleft())


class TimedPipelineBench(AttentionBench):
    def __init__(self, stages=2, **given):
        self.stages = stages
        super().__init__(**given)
        self.step_loop = PipelineLoop(self.scheduler, TimedStages(self), clock=lambda: self.now_s)

    def step(self):
        self.note(self.step_loop.step())

    @property
    def has_work(self):
        return self.step_loop.has_work
