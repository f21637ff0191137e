"""Both configurations' next-token distributions at each token of the base's answers.

The base's go through a file, as its likeliest tokens and their logprobs. All other tokens count as one, which can only
lower the KL divergence.
"""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Final

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from fairlane.compare.records import Answer
from fairlane.engine.kv_cache.pool import PageOwner
from fairlane.engine.startup.build import EngineParts
from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StepPlan
from fairlane.engine_api import SamplingParams

TOP_TOKENS: Final = 256
_MIN_LOGPROB: Final = -80.0  # so that a damaged model's divergence is large, and still a number
_ROW_BYTES: Final = 2 * TOP_TOKENS * 4


def forced_logits(parts: EngineParts, prompt: Sequence[int], answer: Sequence[int]) -> Iterator[Tensor]:
    """The logits from which each of the answer's tokens would be chosen, some rows at a time, as far as they fit.

    The engine's thread must not be running.
    """
    cache, runner = parts.scheduler.kv_cache, parts.runner
    tokens, first = [*prompt, *answer[:-1]][: parts.context_tokens], len(prompt) - 1
    table = cache.new_table(PageOwner(), ("forced",), tokens)
    cache.want_logits_from(table, first)
    setup: NewRequestData | None = NewRequestData(SamplingParams(max_tokens=1), [0], ())
    while answer and table.computed_tokens < len(tokens):
        has_room = cache.allocate(table, cache.find_prefix(table))
        assert has_room, "the context is no longer than the pool"
        start, (end, state) = table.computed_tokens, cache.plan_chunk(table, runner.max_tokens)
        scoring = Scoring(max(0, first - start), [0] * (end - max(first, start)), 0) if end > first else None
        plan = StepPlan([Chunk(0, start, tokens[start:end], table.pages, False, setup, scoring=scoring, state=state)])
        runner.forward(plan)
        yield from runner.scored_logits(plan)
        cache.set_computed(table, end, state)
        setup = None
    cache.free(table, 0)


def save_base(parts: EngineParts, answers: Sequence[Answer], file: BinaryIO, progress: "tqdm[Any]") -> None:
    for answer in answers:
        for choice in answer.choices:
            for logits in forced_logits(parts, choice.prompt, choice.tokens):
                logprobs, tokens = _logprobs(logits, TOP_TOKENS).topk(TOP_TOKENS)
                file.write(torch.cat([logprobs.view(torch.int32), tokens.int()], 1).numpy().tobytes())
        progress.update()


def score_candidate(
    parts: EngineParts, answers: Sequence[Answer], base: Sequence[Answer], file: BinaryIO, progress: "tqdm[Any]"
) -> None:
    """After its own form of each prompt, as another model may have another chat template."""
    row = 0
    for answer, theirs in zip(answers, base, strict=True):
        for index, choice in enumerate(theirs.choices):
            file.seek(row * _ROW_BYTES)
            row += len(choice.tokens)
            for logits in forced_logits(parts, answer.choices[index].prompt, choice.tokens) if answer.choices else ():
                saved = torch.frombuffer(bytearray(file.read(len(logits) * _ROW_BYTES)), dtype=torch.int32)
                logprobs, tokens = saved.view(len(logits), 2, TOP_TOKENS).unbind(1)
                agreed, divergences = _differences(logprobs.view(torch.float32), tokens.long(), logits)
                answer.agreed_tokens += agreed
                answer.divergences.extend(divergences)
        progress.update()


def _logprobs(logits: Tensor, min_width: int) -> Tensor:
    """Models of one family may pad their vocabularies to different sizes."""
    logprobs = logits.log_softmax(1).nan_to_num(_MIN_LOGPROB).clamp(min=_MIN_LOGPROB)
    return functional.pad(logprobs, (0, max(0, min_width - logits.shape[1])), value=_MIN_LOGPROB)


def _differences(base_logprobs: Tensor, base_tokens: Tensor, logits: Tensor) -> tuple[int, list[float]]:
    """How many rows' likeliest token is one of the base's likeliest, and each row's KL divergence from the base."""
    logprobs = _logprobs(logits, int(base_tokens.max()) + 1)
    own = logprobs.gather(1, base_tokens)
    peaks = logprobs.amax(1, keepdim=True)
    agreed = ((base_logprobs == base_logprobs[:, :1]) & (own == peaks) & (peaks > _MIN_LOGPROB)).any(1)
    p, q = _with_rest(base_logprobs), _with_rest(own)
    return int(agreed.sum()), (p.exp() * (p - q)).sum(1).clamp(min=0).tolist()


def _with_rest(logprobs: Tensor) -> Tensor:
    """The floor is what float32's rounding may leave of the rest."""
    rest = (1 - logprobs.double().exp().sum(1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([logprobs.double(), rest.log()], 1)
