"""Divides the decodes between the steps that a pipeline has in flight, which are its micro-batches.

Sequences that decode in one step get their tokens together, and so would share the next step too, while the other
stages idle. Once they have been parted, they stay apart.
"""

from collections import Counter
from collections.abc import Iterable

from fairlane.engine.scheduler.fair_queue import TenantState
from fairlane.engine.scheduler.partial_plan import PartialPlan
from fairlane.engine.scheduler.sequence import Sequence


def surplus_decodes(ready: Iterable[Sequence], in_flight: int, stages: int) -> list[Sequence]:
    """Those that wait for the next micro-batch. They come from the tenants with the most, and have waited least."""
    counts = Counter[TenantState[Sequence]]()
    places = {}
    for sequence in sorted(ready, key=lambda s: s.last_step):
        counts[sequence.flow.tenant] += 1
        places[sequence] = counts[sequence.flow.tenant]
    share = -(-(len(places) + in_flight) // stages)
    return sorted(places, key=places.__getitem__)[share:]


def charge_bursts(plan: PartialPlan, stages: int) -> None:
    """One long micro-batch holds up all that are in flight, so what a tenant takes beyond its rate counts for each."""
    for allowance in plan.allowances.values():
        if allowance.is_paced:
            allowance.spent += (stages - 1) * max(0, allowance.spent - allowance.rate)
