"""The default --max-num-batched-tokens, from the runner's speed as measured at start.

A new request waits for the running step, so the budget bounds what one tenant's prompts can cost another. That wait
matters relative to the request's own latency, so a faster machine gets shorter steps, not just more tokens in each.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fairlane.config import Settings
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.step_budget import MAX_STEP_S
from fairlane.engine.step_plan import (
    NO_STATE,
    Chunk,
    ModelRunner,
    NewRequestData,
    StateSlots,
    StepPlan,
    Turns,
    run_plan,
)
from fairlane.engine_api import SamplingParams
from fairlane.errors import StartupError

_MAX_BUDGET_TOKENS = 2048
_MIN_PREFILL_TOKENS = 16  # left for prompts in a step in which every row decodes
_LARGE_STEP_BUDGETS = 4
_MAX_LARGE_STEP_S = 2.0  # the tenant's own commands, such as an abort, wait for it
_MAX_SHORT_PROMPTS = 1.5  # a step takes at most as long as this many steps of one short prompt each
_SHORT_PROMPT_TOKENS = 64
_SAMPLE_COST = 0.25  # of the LM head and the sampler for one row, in prompt tokens
_SOFTMAX_COST = 0.1  # of a scored token's logprobs, once it has its logits
_DRAFT_PREFILL_S = 0.025  # the time that a draft model's prefill may add to a step
_LARGE_STEP_TOKENS = {"cpu": 64, "cuda": 2048}  # enough that a step's time is mostly its tokens'
_GRANULARITY_TOKENS = {"cpu": 1, "cuda": 128}  # a GPU pads a step to a CUDA graph's size, and its GEMMs to whole tiles


@dataclass(frozen=True)
class Timing:
    """All 0 if the runner was not timed."""

    token_s: float = 0.0  # a large step's time, over its tokens
    marginal_token_s: float = 0.0  # what one more token adds to it
    decode_s: float = 0.0  # of a step of one token
    short_prompt_s: float = 0.0

    def cost_model(self, attention_tokens: float, kv_share_of_weights: float, head_to_layers: float) -> CostModel:
        """First guesses at the terms that were not timed come from the model's shape, and are soon learned better.

        `kv_share_of_weights` is the size of one token's keys and values, over the size of the weights.
        `head_to_layers` is the LM head's work for a token, over the layers'.
        """
        token_s = self.marginal_token_s
        step_s = max(self.decode_s - (1 + _SAMPLE_COST) * token_s, self.decode_s / 4)
        return CostModel(
            token_s=token_s,
            step_s=step_s,
            sample_s=_SAMPLE_COST * token_s,
            pair_s=token_s / attention_tokens,
            read_s=step_s * kv_share_of_weights,
            score_s=(head_to_layers + _SOFTMAX_COST) * token_s,
            head_s=step_s * head_to_layers / (1 + head_to_layers),
        )


def min_budget_tokens(settings: Settings) -> int:
    assert settings.max_num_seqs
    return settings.max_num_seqs + _MIN_PREFILL_TOKENS


def max_budget_tokens(settings: Settings) -> int:
    return settings.max_num_batched_tokens or max(_MAX_BUDGET_TOKENS, min_budget_tokens(settings))


def pages_needed(settings: Settings, groups: int) -> int:
    return groups * -(-max(_SHORT_PROMPT_TOKENS, _LARGE_STEP_TOKENS[settings.device]) // settings.block_size)


def measure(
    runner: ModelRunner,
    settings: Settings,
    pages: Sequence[int],
    in_turn: Turns,
    *,
    max_tokens: int,
    vocab_size: int,
    groups: int = 1,
) -> Timing:
    """Writes to `pages`. Other models take steps between the timed ones."""
    short, large = (min(tokens, max_tokens) for tokens in (_SHORT_PROMPT_TOKENS, _LARGE_STEP_TOKENS[settings.device]))
    pages = pages[: groups * -(-max(short, large) // settings.block_size)]
    times_s = {
        tokens: _time_step(runner, pages, tokens, vocab_size, in_turn)
        for tokens in sorted({large, short, 1}, reverse=True)
    }
    token_s = times_s[large] / large
    marginal_token_s = max(token_s - times_s[1] / large, token_s / 4)
    return Timing(token_s, marginal_token_s, times_s[1], times_s[short] * _SHORT_PROMPT_TOKENS / short)


def step_budget(settings: Settings, timing: Timing, max_tokens: int) -> int:
    return _tokens_in(min(MAX_STEP_S, _MAX_SHORT_PROMPTS * timing.short_prompt_s), settings, timing, max_tokens)


def growth(settings: Settings, timing: Timing, max_tokens: int) -> tuple[int, int]:
    """The most that the budget may become, and a large step's. Only the CPU backend on one rank can be interrupted."""
    if settings.max_num_batched_tokens or settings.backend != "cpu":
        return 0, 0
    most_tokens = _tokens_in(_MAX_SHORT_PROMPTS * timing.short_prompt_s, settings, timing, max_tokens)
    large_tokens = min(_LARGE_STEP_BUDGETS * most_tokens, _tokens_in(_MAX_LARGE_STEP_S, settings, timing, max_tokens))
    return most_tokens, large_tokens if settings.ranks == 1 else 0


def draft_budget(settings: Settings, timing: Timing, max_tokens: int) -> int:
    return _tokens_in(_DRAFT_PREFILL_S, settings, timing, max_tokens)


def _tokens_in(step_s: float, settings: Settings, timing: Timing, max_tokens: int) -> int:
    granularity, token_s = _GRANULARITY_TOKENS[settings.device], timing.token_s
    in_time = granularity * round(step_s / token_s / granularity) if token_s else max_tokens
    return settings.max_num_batched_tokens or min(max_tokens, max(min_budget_tokens(settings), in_time))


def _time_step(runner: ModelRunner, pages: Sequence[int], tokens: int, vocab_size: int, in_turn: Turns) -> float:
    """Runs a prefill a few times, and returns its best time in seconds."""
    prompt = [token % vocab_size for token in range(tokens)]
    new_request = NewRequestData(SamplingParams(max_tokens=1), prompt, ())
    plan = StepPlan(
        [Chunk(0, 0, prompt, pages, samples=True, new_request=new_request, state=StateSlots(NO_STATE, 0, 0))]
    )

    def run() -> float:
        began = time.perf_counter()
        if run_plan(runner, plan).failed_rows:
            raise StartupError("the model's logits are not finite: its weights are damaged, or overflow --dtype")
        return time.perf_counter() - began

    times_s: list[float] = []
    while len(times_s) < 3 and sum(times_s) < 2:
        times_s.append(in_turn(run))
    return min(times_s)
