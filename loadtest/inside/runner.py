"""A model runner and a KV cache with no model."""

import time

from fairlane.engine.kv_cache.manager import KVCacheManager
from fairlane.engine.kv_cache.pool import PagePool
from fairlane.engine.step_plan import Masks, StepPlan, StepResult
from fairlane.engine_api import Token


class EmptyRunner:
    """Every sampled token is the same one, and a step takes `step_s`."""

    is_async = False

    def __init__(self, token: int = 0, step_s: float = 0) -> None:
        self._tokens = [Token(token)]
        self._step_s = step_s

    def forward(self, plan: StepPlan) -> None:
        if self._step_s:
            time.sleep(self._step_s)

    def sample(self, plan: StepPlan, masks: Masks) -> None:
        self._result = StepResult({chunk.row: self._tokens for chunk in plan.chunks if chunk.samples})

    def collect(self) -> StepResult:
        return self._result

    def synchronize(self) -> None:
        pass


def empty_kv_cache(pages: int, page_tokens: int) -> KVCacheManager:
    return KVCacheManager(PagePool(pages, page_tokens))
