"""The open pooling requests: their places in the fair queue, their progress, and a decoder's KV pages."""

import heapq
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from fairlane.engine.pooling.pooler import Partials
from fairlane.engine.scheduler.fair_queue import FairQueue, Flow
from fairlane.engine_api import PoolingRequest

_SERIAL_BITS: Final = 48


@dataclass(eq=False, slots=True)
class Job:
    """A request, whose inputs are computed in order. It is in the fair queue until its last piece is in a step."""

    request: PoolingRequest
    flow: "Flow[Job]"
    queue_key: tuple[float, int]
    prefill_estimate_tokens: int  # of all its inputs
    cost: float  # of what has yet to be planned
    is_queued: bool = True
    next_input: int = 0
    next_position: int = 0  # in that input
    pages: list[int] = field(default_factory=list)  # of that input, if it has begun
    partials: Partials = field(default_factory=dict)
    computed_tokens: int = 0
    scheduled_at_s: float | None = None

    @property
    def may_be_shed(self) -> bool:
        return self.scheduled_at_s is None


class JobTable:
    def __init__(self) -> None:
        self.by_id: dict[str, Job] = {}
        self.queue = FairQueue[Job]()
        self.planned_tokens = 0
        self._serials = itertools.count()

    def open(self, request: PoolingRequest, cost: float) -> Job:
        """Within a flow the earliest deadline goes first, and then the request that would end first if it began on
        arrival. So a tenant's search query passes its own bulk requests, but cannot starve them.
        """
        tokens = sum(len(each.tokens) for each in request.inputs)
        order = (self.planned_tokens + tokens) << _SERIAL_BITS | next(self._serials)
        flow = self.queue.open_request(request.tenant, request.tier, request.weight)
        job = self.by_id[request.id] = Job(request, flow, (request.deadline_s or math.inf, order), tokens, cost)
        self.queue.push(flow, job)
        return job

    def dequeue(self, job: Job) -> None:
        if job.is_queued:
            job.is_queued = False
            self.queue.remove(job.flow, job)

    def close(self, job: Job) -> None:
        self.dequeue(job)
        self.queue.close_request(job.flow)
        del self.by_id[job.request.id]


class ScratchPages:
    """KV pages that an input holds only while it is computed. The lowest go first, so that the rest stay untouched."""

    def __init__(self, count: int, page_tokens: int) -> None:
        self.count = count
        self._page_tokens = page_tokens
        self._free = list(range(count))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def has_room(self, tokens: int) -> bool:
        return tokens <= len(self._free) * self._page_tokens

    def take(self, tokens: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(0, tokens, self._page_tokens)]

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)
