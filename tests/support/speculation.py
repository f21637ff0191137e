"""A mix of requests whose replies speculation must not change."""

from collections import defaultdict

from tests.support.fake_runner import make_request
from tests.support.matchers import constrained
from tests.support.tiny_models import random_tokens

VOCAB = 12  # so small that lookups find matches, and are sometimes right


def serve(parts, requests):
    """Each request's tokens and usage. Credit comes a few tokens at a time."""
    tokens, finishes = defaultdict(list), {}
    for request in requests:
        assert not parts.scheduler.add(request)
    while len(finishes) < len(requests):
        for request in requests if not parts.step_loop.has_work else ():
            parts.scheduler.grant(request.id, 3)
        for delta in parts.step_loop.step():
            tokens[delta.request_id] += delta.tokens
            finishes |= (
                {delta.request_id: (delta.finish.reason, delta.finish.usage.completion_tokens)} if delta.finish else {}
            )
        parts.scheduler.audit()
    return dict(tokens), finishes


def mixed_requests():
    legal = [[1, 2, 3], [4], [5], range(VOCAB), [6, 7]]
    options = [
        {"temperature": 0},
        {"temperature": 0.3, "top_logprobs": 3},
        {"temperature": 0.2, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"temperature": 0.5, "min_tokens": 9, "stop_tokens": frozenset([3, 4])},
        {"temperature": 0, "credit": 2},
    ]
    plain = [
        make_request(f"p{n}", random_tokens(30, n, VOCAB), max_tokens=45, seed=n, **o) for n, o in enumerate(options)
    ]
    options[3] = {"top_k": 2}
    return plain + [
        constrained(f"g{n}", legal, random_tokens(9, n, VOCAB), vocab_size=VOCAB, max_tokens=40, seed=n, **o)
        for n, o in enumerate(options)
    ]
