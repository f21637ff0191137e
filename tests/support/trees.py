"""Random draft trees, in which the right tokens are on any branch."""

import random

from fairlane.engine.spec_decode.drafter import Draft
from fairlane.engine_api import MAX_DRAFT_TOKENS


def random_parents(rng, count):
    return [rng.choice([node - 1, rng.randrange(-1, node), rng.randrange(-1, node)]) for node in range(count)]


def paths_of(parents):
    """For each node, its ancestors and itself."""
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    return paths


class TreeDrafter:
    """`next_token(sequence, drafted tokens)` is the right one after those. A node has it more often than not."""

    step_s = 0.0

    def __init__(self, next_token, vocab_size):
        self.next_token, self.vocab_size, self.rng = next_token, vocab_size, random.Random(0)

    def propose(self, lengths):
        return {sequence: self._tree(sequence, count) for sequence, count in lengths.items()}

    def _tree(self, sequence, count):
        tokens, parents = [], random_parents(self.rng, count)
        for node, path in enumerate(paths_of(parents)):
            siblings = {tokens[other] for other in range(node) if parents[other] == parents[node]}
            token = self.next_token(sequence, [tokens[ancestor] for ancestor in path[:-1]])
            if token in siblings or self.rng.random() < 0.4:
                token = self.rng.choice(sorted(set(range(self.vocab_size)) - siblings))
            tokens.append(token)
        return Draft(tokens, parents)


def replaying(replies, vocab_size):
    """A drafter that knows each request's tokens, by its id."""

    def next_token(sequence, drafted):
        reply = replies[sequence.request.id]
        return reply[min(sequence.output_tokens + len(drafted), len(reply) - 1)].id

    return TreeDrafter(next_token, vocab_size)


class WholeTrees:
    """Draft lengths that are as large as fits."""

    def choose(self, limits, rows, max_tokens):
        lengths = {}
        for sequence, limit in limits.items():
            lengths[sequence] = min(limit, MAX_DRAFT_TOKENS, max_tokens)
            max_tokens -= lengths[sequence]
        return lengths

    def observe(self, sequence, accepted, *, rejected):
        pass


class FitfulTrees(WholeTrees):
    """They back off to nothing now and then, as under load."""

    def __init__(self):
        self.rng, self.is_on = random.Random(0), True

    def choose(self, limits, rows, max_tokens):
        self.is_on ^= self.rng.random() < 0.25
        return super().choose(limits, rows, max_tokens) if self.is_on else {}
