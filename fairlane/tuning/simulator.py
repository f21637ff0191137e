"""The engine's own step loop, scheduler and KV cache manager, on a simulated clock and with no model."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Final

from fairlane.bench.client import RequestResult
from fairlane.engine.kv_cache.eviction import recompute_cost
from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.offload.store import OffloadStore
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.startup.token_budget import max_budget_tokens
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import Masks, StepPlan, StepResult
from fairlane.engine_api import Delta, EngineRequest, SamplingParams, Token
from fairlane.tuning.replica import Candidate, Replica
from fairlane.tuning.requests import Prompts, Request, cache_fillers
from fairlane.tuning.step_times import StepTimes

_SAMPLED: Final = [Token(0)]
_REST_S: Final = 1.0  # between filling the prefix cache and the first request


@dataclasses.dataclass(frozen=True)
class Machine:
    """All that was measured."""

    replica: Replica
    step_times: StepTimes
    gateway_s: float = 0.0  # that a request's first token takes outside the engine


class Simulation:
    """One server, from its start. It is its own step loop's model runner."""

    def __init__(
        self,
        machine: Machine,
        candidate: Candidate,
        offload: OffloadStore | None = None,
        prompts: Prompts | None = None,
    ) -> None:
        replica = machine.replica
        settings = replica.settings_with(candidate)
        budgets = replica.budgets(candidate)
        pool = PagePool(replica.pages, settings.block_size, recompute_cost(replica.attention_tokens))
        layout = {"step_tokens": max_budget_tokens(settings), "state_slots": replica.state_slots}
        self.now_s = 0.0
        self.is_async = replica.overlaps
        self.scheduler = Scheduler(
            KVCacheManager(pool, offload, groups=replica.groups, **layout),
            rows=replica.rows(candidate),
            budget_tokens=budgets.least_tokens,
            most_budget_tokens=budgets.most_tokens,
            large_step_tokens=budgets.large_tokens,
            context_tokens=replica.context_tokens,
            max_slowdown=settings.max_slowdown,
            cost_model=dataclasses.replace(replica.cost_model),
            clock=lambda: self.now_s,
        )
        self._machine = machine
        self._loop = StepLoop(self.scheduler, self)
        self._prompts = prompts or Prompts(replica.vocab_size)
        self._ids = map(str, itertools.count())
        self._coming: deque[Request] = deque()
        self._open: dict[str, tuple[Request, RequestResult]] = {}
        self._device_free_at_s = 0.0
        self._result_at_s = 0.0
        self._result = StepResult()

    @property
    def has_work(self) -> bool:
        return self._loop.has_work

    def play(self, requests: Sequence[Request]) -> Iterator[tuple[Request, RequestResult]]:
        """Sends each at its time, with their shared prefixes cached. Yields each as it ends."""
        for filler in cache_fillers(requests):
            self.add(filler)
            while self.has_work:
                self.step()
        began_s = self.now_s + _REST_S
        self._coming.extend(request._replace(at_s=began_s + request.at_s) for request in requests)
        while self._coming or self.has_work:
            if not self.has_work:
                self.now_s = max(self.now_s, self._coming[0].at_s)
            while self._coming and self._coming[0].at_s <= self.now_s:
                yield from self.add(self._coming.popleft())
            yield from self.step()

    def add(self, request: Request) -> list[tuple[Request, RequestResult]]:
        """Returns what has ended, as `step` does."""
        request_id = next(self._ids)
        tenant = str(request.tenant)
        self._open[request_id] = request, RequestResult(request.at_s - self._machine.gateway_s)
        sampling = SamplingParams(request.output_tokens)
        prompt = self._prompts.make(request)
        return self._deliver(
            self._loop.add(EngineRequest(request_id, tenant, prompt, sampling, (tenant,), request.output_tokens))
        )

    def step(self) -> list[tuple[Request, RequestResult]]:
        return self._deliver(self._loop.step())

    def _deliver(self, deltas: list[Delta]) -> list[tuple[Request, RequestResult]]:
        ended = []
        for delta in deltas:
            result = self._open[delta.request_id][1]
            if delta.tokens:
                result.arrivals_s.append(self.now_s)
            if finish := delta.finish:
                result.ended_s = self.now_s
                result.prompt_tokens = finish.usage.prompt_tokens
                result.cached_tokens = finish.usage.cached_tokens
                result.output_tokens = finish.usage.completion_tokens
                result.error = None if finish.reason == "length" else finish.reason
                ended.append(self._open.pop(delta.request_id))
        return ended

    # As a model runner.

    def forward(self, plan: StepPlan) -> None:
        ends_at_s = max(self.now_s, self._device_free_at_s) + self._machine.step_times.of(plan)
        if plan.interrupt:
            for request in itertools.takewhile(lambda request: request.at_s < ends_at_s, self._coming):
                self._loop.announce(str(request.tenant), "default", is_own=True)
                if plan.interrupt.is_set():
                    self.now_s = max(self.now_s, request.at_s)
                    return
        self._device_free_at_s = ends_at_s

    def sample(self, plan: StepPlan, masks: Masks) -> None:
        self._result = StepResult({chunk.row: _SAMPLED for chunk in plan.chunks if chunk.samples})
        self._result_at_s = self._device_free_at_s

    def collect(self) -> StepResult:
        self.now_s = max(self.now_s, self._result_at_s)
        return self._result

    def synchronize(self) -> None:
        self.now_s = max(self.now_s, self._device_free_at_s)


def simulate(machine: Machine, candidate: Candidate, requests: Sequence[Request]) -> list[RequestResult]:
    """In the order in which they end."""
    return [result for _, result in Simulation(machine, candidate).play(requests)]
