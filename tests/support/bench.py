"""The real scheduler on a fake runner and a fake clock, with every step checked."""

from collections import defaultdict

from fairlane.engine.forecast import Speed
from fairlane.engine.pages import PagePool
from fairlane.engine.scheduler import Scheduler
from fairlane.engine.stepping import LookAhead
from tests.support.fake_runner import FakeAheadRunner, FakeRunner, hashed_token

STEP_S, TOKEN_S = 0.01, 0.001


class Bench:
    runner_class = FakeRunner

    def __init__(self, *, pages=64, page_tokens=4, rows=4, budget=16, queue_depth=10**6, audits=True, **runner):
        self.rows, self.budget, self.now_s = rows, budget, 1.0
        self.scheduler = Scheduler(
            PagePool(pages, page_tokens),
            rows=rows,
            budget_tokens=budget,
            context_tokens=10**6,
            queue_depth=queue_depth,
            speed=Speed(TOKEN_S, STEP_S),
            clock=lambda: self.now_s,
        )
        self.audits = audits
        self.runner = self.runner_class(page_tokens, **runner)
        self.tokens, self.finishes = defaultdict(list), {}

    def note(self, deltas):
        for delta in deltas:
            assert delta.request_id not in self.finishes, "a delta came after the final one"
            self.tokens[delta.request_id] += [token.id for token in delta.tokens]
            if delta.finish:
                self.finishes[delta.request_id] = delta.finish

    def add(self, *requests):
        for request in requests:
            self.note(self.scheduler.add(request))

    def step(self):
        plan = self.scheduler.plan()
        assert 0 < sum(len(chunk.tokens) for chunk in plan.chunks) <= self.budget
        assert len({chunk.row for chunk in plan.chunks} & set(range(self.rows))) == len(plan.chunks)
        self.runner.forward(plan)
        self.now_s += max(STEP_S, TOKEN_S * sum(len(chunk.tokens) for chunk in plan.chunks))
        self.note(self.scheduler.commit(plan, self.runner.sample(self.scheduler.masks(plan))))
        if self.audits:
            self.scheduler.audit()
        return plan

    def steps_until(self, condition, most=100_000):
        for count in range(most):
            if condition():
                return count
            self.step()
        raise AssertionError("the condition never held")

    def drain(self):
        while self.has_work:
            self.step()

    @property
    def has_work(self):
        return self.scheduler.has_work


class AheadBench(Bench):
    runner_class = FakeAheadRunner

    def __init__(self, **given):
        super().__init__(**given)
        self.runner.tokens_a_step = lambda: 1
        self.stepper = LookAhead(self.scheduler, self.runner)

    def step(self):
        self.now_s += STEP_S
        self.note(self.stepper.step())
        self.scheduler.audit()

    @property
    def has_work(self):
        return self.stepper.has_work


def alone(request):
    context, sampling = list(request.prompt), request.sampling
    while True:
        context.append(hashed_token(context, sampling))
        output = context[len(request.prompt) :]
        if output[-1] in sampling.stop_tokens:
            return output, "stop"
        if len(output) == sampling.max_tokens:
            return output, "length"
