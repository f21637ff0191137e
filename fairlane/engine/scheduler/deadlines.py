"""The least time in which a new request could finish.

The estimates count only work that is certain, so a request that they call late really is, at the present speed.
"""

import heapq

from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.sequence import Sequence


def min_latency_s(cost_model: CostModel, cached_tokens: int, prompt_tokens: int, output_tokens: int) -> float:
    """Of a request that has the engine to itself."""
    new_tokens = prompt_tokens - cached_tokens
    prefill_cost = new_tokens + cost_model.attention_cost(cached_tokens, new_tokens)
    return cost_model.step_s + prefill_cost * cost_model.token_s + (output_tokens - 1) * cost_model.decode_s


def min_queue_time_s(cost_model: CostModel, sequence: Sequence, rows: int) -> float:
    """How long a waiting sequence is held up: by its own flow's earlier work, and by other tenants' shares."""
    flow = sequence.flow
    # The choices of one prompt compute it once.
    ahead = [other for other in flow.waiting if other.queue_key < sequence.queue_key]
    prompts = {id(other.request.prompt): other.prefill_estimate_tokens for other in ahead}
    prompts |= {id(other.request.prompt): other.owed_tokens - 1 for other in flow.running if not other.is_receiving}
    prompts.pop(id(sequence.request.prompt), None)
    own_tokens = sum(prompts.values())
    tokens = float(own_tokens)
    for rival in flow.tier.flows:
        if rival is not flow:
            tokens += min(rival.waiting_tokens, own_tokens * rival.weight / flow.weight)

    # At best the flow has every row, and each is free when its sequence has generated the tokens that it must.
    free_after_steps = [other.min_remaining_tokens for other in flow.running] + [0] * (rows - len(flow.running))
    heapq.heapify(free_after_steps)
    for other in ahead:
        heapq.heapreplace(free_after_steps, free_after_steps[0] + other.min_remaining_tokens)
    full_step_s = cost_model.step_s + rows * (cost_model.token_s + cost_model.sample_s)
    return max(tokens * cost_model.token_s, free_after_steps[0] * full_step_s)
