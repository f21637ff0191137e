"""The figures of a comparison. `--json` prints a `Report` as it is."""

import math
import statistics
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from msgspec import Struct

from fairlane.compare.records import Answer, Run

_LENGTH_STARTS: Final = (1, 128, 512, 2048, 8192, 32_768, 131_072)  # of the classes of prompts, in tokens

_Pair = tuple[Answer, Answer]  # the base's and the candidate's


class Agreement(Struct, kw_only=True):
    """The figures are None if the two have different tokenizers."""

    requests: int
    changed_answers: int
    tokens: int  # of the base's answers
    top1_agreement: float | None
    kl_mean: float | None  # in nats
    kl_p99: float | None


class Speed(Struct):
    """Medians over the requests of one class."""

    first_token_s: float | None
    tokens_per_s: float | None  # of one request, after its first token
    kv_bytes: int | None


class LengthClass(Agreement, kw_only=True):
    min_prompt_tokens: int
    max_prompt_tokens: int | None
    base: Speed
    candidate: Speed


class Configuration(Struct):
    model: str
    weights: str
    kv_cache_dtype: str
    failed_requests: int
    output_tokens_per_s: float
    weight_bytes: int
    kv_bytes_per_token: float
    kv_capacity_tokens: int
    peak_host_bytes: int
    peak_gpu_bytes: int


class Change(Struct):
    line: int
    custom_id: str
    prompt_tokens: int
    kl_mean: float | None
    base: str
    candidate: str


class Failure(Struct):
    line: int
    custom_id: str
    base: str | None
    candidate: str | None


class Report(Agreement, kw_only=True):
    base: Configuration
    candidate: Configuration
    by_prompt_length: list[LengthClass]
    changes: list[Change]  # the most divergent first
    failures: list[Failure]


def build_report(base: Run, candidate: Run, *, shares_tokenizer: bool) -> Report:
    pairs = list(zip(base.answers, candidate.answers, strict=True))
    classes: defaultdict[int, list[_Pair]] = defaultdict(list)
    for pair in pairs:
        if tokens := pair[0].prompt_tokens:
            classes[bisect_right(_LENGTH_STARTS, tokens) - 1].append(pair)
    lengths = [
        LengthClass(
            **_agreement(own, shares_tokenizer),
            min_prompt_tokens=_LENGTH_STARTS[index],
            max_prompt_tokens=_LENGTH_STARTS[index + 1] - 1 if index + 1 < len(_LENGTH_STARTS) else None,
            base=_speed([first for first, _ in own], base),
            candidate=_speed([second for _, second in own], candidate),
        )
        for index, own in sorted(classes.items())
    ]
    changes = [
        Change(first.line, first.custom_id, first.prompt_tokens, _mean(second.divergences), first.text, second.text)
        for first, second in pairs
        if _has_changed(first, second)
    ]
    return Report(
        **_agreement(pairs, shares_tokenizer),
        base=_configuration(base),
        candidate=_configuration(candidate),
        by_prompt_length=lengths,
        changes=sorted(changes, key=lambda change: -math.inf if change.kl_mean is None else -change.kl_mean),
        failures=[Failure(a.line, a.custom_id, a.error, b.error) for a, b in pairs if a.error or b.error],
    )


def _has_changed(base: Answer, candidate: Answer) -> bool:
    return base.text != candidate.text and not (base.error and candidate.error)


def _agreement(pairs: Sequence[_Pair], shares_tokenizer: bool) -> dict[str, Any]:
    tokens = sum(first.output_tokens for first, _ in pairs)
    divergences = np.concatenate([np.array(second.divergences) for _, second in pairs])
    return {
        "requests": len(pairs),
        "changed_answers": sum(_has_changed(*pair) for pair in pairs),
        "tokens": tokens,
        "top1_agreement": sum(each.agreed_tokens for _, each in pairs) / tokens
        if shares_tokenizer and tokens
        else None,
        "kl_mean": float(divergences.mean(dtype=np.float64)) if len(divergences) else None,
        "kl_p99": float(np.quantile(divergences, 0.99)) if len(divergences) else None,
    }


def _speed(answers: Sequence[Answer], run: Run) -> Speed:
    answers = [answer for answer in answers if answer.choices]
    longest = [max(len(choice.tokens) for choice in answer.choices) for answer in answers]
    rates = [
        (tokens - 1) / (each.total_s - each.first_token_s)
        for each, tokens in zip(answers, longest, strict=True)
        if tokens > 1 and each.total_s > each.first_token_s
    ]
    kv_tokens = _median([answer.prompt_tokens + answer.output_tokens for answer in answers])
    kv_bytes = None if kv_tokens is None else round(kv_tokens * run.kv_bytes_per_token)
    return Speed(_median([answer.first_token_s for answer in answers]), _median(rates), kv_bytes)


def _configuration(run: Run) -> Configuration:
    return Configuration(
        model=run.model,
        weights=run.weights,
        kv_cache_dtype=run.kv_cache_dtype,
        failed_requests=sum(answer.error is not None for answer in run.answers),
        output_tokens_per_s=sum(answer.output_tokens for answer in run.answers) / run.answering_s,
        weight_bytes=run.weight_bytes,
        kv_bytes_per_token=run.kv_bytes_per_token,
        kv_capacity_tokens=run.kv_capacity_tokens,
        peak_host_bytes=run.peak_host_bytes,
        peak_gpu_bytes=run.peak_gpu_bytes,
    )


def _mean(numbers: Sequence[float]) -> float | None:
    return statistics.fmean(numbers) if numbers else None


def _median(numbers: Sequence[float]) -> float | None:
    return statistics.median(numbers) if numbers else None
