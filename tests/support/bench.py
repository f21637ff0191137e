"""The real scheduler on a fake runner and a fake clock, with every step checked."""

import math
import random
from collections import defaultdict
from types import MappingProxyType

from fairlane.engine.kv_cache.groups import CacheGroups
from fairlane.engine.kv_cache.offload.store import OffloadStore
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.spec_decode.draft_lengths import FixedLengths
from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import run_plan
from fairlane.engine_api import DEFAULT_MAX_SLOWDOWN
from tests.support.fake_runner import (
    FakeAsyncRunner,
    FakeRunner,
    ScriptedRunner,
    fake_kv_cache,
    hashed_logprob,
    hashed_token,
)
from tests.support.grouped_runner import GroupedAsyncRunner, GroupedRunner
from tests.support.trees import FitfulTrees, TreeDrafter, WholeTrees

STEP_S, TOKEN_S = 0.01, 0.001
# Like a 135M model on two cores.
TRUE_COSTS = {"token_s": 8e-4, "step_s": 8e-3, "sample_s": 2e-4, "pair_s": 4e-7, "read_s": 6e-7}
TRUE_COSTS |= {"score_s": 8e-4, "head_s": 4e-3}  # but with an LM head as large as its layers


def true_step_s(plan, costs=TRUE_COSTS):
    total_s = costs["step_s"]
    if scored_tokens := sum(chunk.scored_tokens for chunk in plan.chunks):
        total_s += costs["head_s"] + costs["score_s"] * scored_tokens
    for chunk in plan.chunks:
        contexts = range(chunk.start + 1, chunk.start + len(chunk.tokens) + 1)
        total_s += costs["token_s"] * len(contexts) + costs["pair_s"] * sum(contexts) + costs["read_s"] * contexts[-1]
        total_s += costs["sample_s"] if chunk.samples else 0
    return total_s


class Bench:
    runner_class = FakeRunner
    stages = 1
    slow_grammar_s = math.inf  # so that no thread makes a run differ from the last
    costs = MappingProxyType({"token_s": TOKEN_S, "step_s": STEP_S})

    def __init__(
        self,
        *,
        pages=64,
        page_tokens=4,
        rows=4,
        budget=16,
        queue_depth=10**6,
        audits=True,
        max_slowdown=DEFAULT_MAX_SLOWDOWN,
        most_budget=0,
        large_step=0,
        adapter_store=None,
        **runner,
    ):
        self.rows, self.budget, self.now_s = rows, max(budget, most_budget, large_step), 1.0
        self.runner = self.runner_class(page_tokens, **runner)
        self.scheduler = Scheduler(
            self.kv_cache(pages, page_tokens),
            rows=rows,
            budget_tokens=budget,
            most_budget_tokens=most_budget,
            large_step_tokens=large_step,
            context_tokens=10**6,
            stages=self.stages,
            queue_depth=queue_depth,
            max_slowdown=max_slowdown,
            slow_grammar_s=self.slow_grammar_s,
            adapter_store=adapter_store,
            cost_model=CostModel(**self.costs),
            clock=lambda: self.now_s,
        )
        self.sequences = self.scheduler._sequences
        self.audits = audits
        self.tokens, self.finishes, self.prompt_logprobs = defaultdict(list), {}, {}

    def kv_cache(self, pages, page_tokens):
        return fake_kv_cache(pages, page_tokens, self.offload())

    def offload(self):
        return None

    def note(self, deltas):
        for delta in deltas:
            assert delta.request_id not in self.finishes, "a delta came after the final one"
            self.tokens[delta.request_id] += [token.id for token in delta.tokens]
            if delta.prompt_logprobs:  # as they are in the first delta
                self.prompt_logprobs.setdefault(delta.request_id, delta.prompt_logprobs.logprobs.tolist())
            if delta.finish:
                self.finishes[delta.request_id] = delta.finish

    def add(self, *requests):
        for request in requests:
            self.note(self.scheduler.add(request))

    def step(self):
        return self.run(self.scheduler.schedule())

    def run(self, plan):
        assert plan.token_count <= self.budget
        if not plan.chunks:  # only the batch tier may be kept waiting, for the pages of a parked live request
            stats = self.scheduler.stats()
            assert stats.kv_live_tokens
            assert (stats.running, stats.waiting) == (0, 0)
        assert all(chunk.tokens for chunk in plan.chunks)
        assert len({chunk.row for chunk in plan.chunks} & set(range(self.rows))) == len(plan.chunks)
        result = run_plan(self.runner, plan, self.scheduler.grammar_masks(plan))
        self.now_s += self.step_s(plan)
        self.note(self.scheduler.commit(self.scheduler.launch(plan), result))
        if self.audits:
            self.scheduler.audit()
        return plan

    def step_s(self, plan):
        return STEP_S + TOKEN_S * plan.token_count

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


class AttentionBench(Bench):
    """Of a real server's size, on a clock by which long contexts are slow. Its runner reads no pages."""

    costs = TRUE_COSTS

    def __init__(self, **given):
        super().__init__(**{"pages": 4000, "page_tokens": 16, "rows": 32, "budget": 96, "audits": False} | given)

    def runner_class(self, page_tokens):
        return ScriptedRunner(lambda output, sampling: 1)

    def step_s(self, plan):
        return true_step_s(plan)


class SteppedBench(Bench):
    """Through the engine's own step loop."""

    def __init__(self, **given):
        super().__init__(**given | {"tokens_a_step": lambda: 1})
        self.step_loop = StepLoop(self.scheduler, self.runner)

    def step(self):
        self.now_s += STEP_S
        self.note(self.step_loop.step())
        self.scheduler.audit()

    @property
    def has_work(self):
        return self.step_loop.has_work


class OverlapBench(SteppedBench):
    runner_class = FakeAsyncRunner


class OffloadBench(SteppedBench):
    def offload(self):
        return OffloadStore(self.runner, 40 * self.runner.page_bytes, None)


class OffloadOverlapBench(OffloadBench, OverlapBench):
    pass


class Oracle:
    """Drafts what the fake runner will say, or now and then something else."""

    step_s = 0.0

    def __init__(self, accuracy):
        self.accuracy, self.rng = accuracy, random.Random(0)

    def propose(self, lengths):
        drafts = {}
        for sequence, count in lengths.items():
            context = list(sequence.tokens)
            for _ in range(count):
                context.append(hashed_token(context, sequence.request.sampling) + (self.rng.random() > self.accuracy))
            drafts[sequence] = Draft(context[len(sequence.tokens) :])
        return drafts


class SpeculativeBench(OffloadBench):
    def __init__(self, accuracy=0.8, **given):
        super().__init__(**given)
        self.drafter = Oracle(accuracy)
        speculator = Speculator(self.scheduler, self.drafter, FixedLengths(), max_outputs=12)
        self.step_loop = StepLoop(self.scheduler, self.runner, speculator)


class TreeBench(OffloadBench):
    lengths_class = WholeTrees

    def __init__(self, **given):
        super().__init__(**given)
        self.drafter = TreeDrafter(lambda s, path: hashed_token([*s.tokens, *path], s.request.sampling), 40)
        speculator = Speculator(self.scheduler, self.drafter, self.lengths_class(), max_outputs=20, takes_trees=True)
        self.step_loop = StepLoop(self.scheduler, self.runner, speculator)


class OverlapTreeBench(TreeBench):
    runner_class, lengths_class = FakeAsyncRunner, FitfulTrees


class GroupedCache:
    """For a bench whose model has sliding windows or recurrent states. `pages` is then for each cache group."""

    windows, has_states, is_async = (None,), False, False

    def runner_class(self, page_tokens, **script):
        runner_class = GroupedAsyncRunner if self.is_async else GroupedRunner
        return runner_class(page_tokens, self.windows, **script)

    def kv_cache(self, pages, page_tokens):
        layout = {"groups": CacheGroups(self.windows), "state_slots": self.rows + 2 if self.has_states else 0}
        return fake_kv_cache(pages * len(self.windows), page_tokens, step_tokens=self.budget, **layout)


class WindowBench(GroupedCache, Bench):
    windows = None, 3, 7


class WindowOverlapBench(GroupedCache, OverlapBench):
    windows, is_async = (5,), True


class WindowSpeculativeBench(GroupedCache, SpeculativeBench):
    windows = None, 1, 8


class WindowTreeBench(GroupedCache, TreeBench):
    windows = None, 1, 8


class RecurrentBench(GroupedCache, Bench):
    has_states = True


class RecurrentOverlapBench(GroupedCache, OverlapBench):
    has_states, is_async = True, True


class RecurrentSpeculativeBench(GroupedCache, SpeculativeBench):
    has_states = True


GROUPED_STEPPED_BENCHES = WindowOverlapBench, WindowSpeculativeBench, RecurrentOverlapBench, RecurrentSpeculativeBench


def scored_alone(request):
    """The prompt logprobs of a request that asks for no top ones."""
    return [hashed_logprob(request.prompt[:end]) for end in range(2, len(request.prompt) + 1)]


def alone(request):
    context, sampling = list(request.prompt), request.sampling
    if not sampling.max_tokens:
        return [], "length"
    while True:
        context.append(hashed_token(context, sampling))
        output = context[len(request.prompt) :]
        if output[-1] in sampling.stop_tokens:
            return output, "stop"
        if len(output) == sampling.max_tokens:
            return output, "length"
