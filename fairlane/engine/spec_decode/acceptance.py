"""How likely the model is to pick each of a draft head's candidates."""

import math
from typing import Final

from fairlane.engine.spec_decode.head_plan import Candidates
from fairlane.engine.step_plan import GREEDY_BELOW, uniform
from fairlane.engine_api import SamplingParams

_GREEDY_TEMPERATURE: Final = 0.8  # at which a head's probabilities are those of being the model's likeliest token
_SHARPNESS: Final = 1.3  # one over the spread of a head's cumulative probabilities around the model's, in log odds
_EDGE: Final = 1e-6
_MAX_FAVOUR: Final = 5  # in log odds
_UNLISTED_LOGPROB: Final = -4.0  # before its favour, of a token that the head ranks low or does not have


def favouring(candidates: Candidates, token: int, matched_tokens: int) -> Candidates:
    """With better odds for the token that followed an earlier match of the text, by a factor of e for each token.

    A small head learns to copy far less well than the model does.
    """
    if not candidates.tokens:
        return candidates
    logprobs = dict(zip(candidates.tokens, candidates.logprobs, strict=True))
    before = math.exp(logprobs.get(token, -math.inf))
    logprobs[token] = max(logprobs.get(token, -math.inf), _UNLISTED_LOGPROB) + min(matched_tokens, _MAX_FAVOUR)
    log_total = math.log(1 - before + math.exp(logprobs[token]))
    tokens = sorted(logprobs, key=logprobs.__getitem__, reverse=True)
    return Candidates(tokens, [logprobs[each] - log_total for each in tokens])


def acceptance(candidates: Candidates, sampling: SamplingParams, position: int) -> list[tuple[float, int]]:
    """Each candidate's chance, and its token, from the likeliest down.

    A sampled token is where the cumulative weights, in id order, pass the position's random number. That number is
    known beforehand, so the best guess is the head's own token for it, and not the head's likeliest.
    """
    if not candidates.tokens:
        return []
    is_greedy = sampling.temperature < GREEDY_BELOW or sampling.top_k == 1
    temperature = _GREEDY_TEMPERATURE if is_greedy else sampling.temperature
    best = candidates.logprobs[0]
    weights = [math.exp((logprob - best) / temperature) for logprob in candidates.logprobs]
    total = sum(weights)
    covered = min(1.0, sum(map(math.exp, candidates.logprobs))) ** min(1.0, temperature)
    if is_greedy:
        return [(covered * weight / total, token) for weight, token in zip(weights, candidates.tokens, strict=True)]
    drawn_odds = _odds(uniform(sampling.seed, sampling.choice, position))
    chances = []
    cumulative = 0.0
    passed = 0.0  # the chance that the model's weights have passed the number
    for token, weight in sorted(zip(candidates.tokens, weights, strict=True)):
        cumulative += weight / total
        before = passed
        passed = 1 / (1 + (drawn_odds / _odds(cumulative)) ** _SHARPNESS)
        chances.append((covered * (passed - before), token))
    return sorted(chances, reverse=True)


def _odds(probability: float) -> float:
    return (probability + _EDGE) / (max(0.0, 1 - probability) + _EDGE)
