"""Heads on the GPU's runner: with plain torch for kernels, which is quick, and with drafts that are often right."""

import random
from copy import copy

import torch
from torch.nn import functional

from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.spec_decode.head_plan import Candidates
from fairlane.engine.startup import gpu
from tests.support.fake_device import FakeDevice

ON_GPU_RUNNER = {"backend": "triton", "dtype": "float32", "max_loras": 0}


class PaddedReference(ReferenceBackend):
    """Takes the GPU runner's padding, and fills it with NaN."""

    def rope_and_cache(self, batch, qkv, attention):
        return _without_padding(super().rope_and_cache, batch, qkv, attention)

    def attend(self, batch, queries, attention):
        return _without_padding(super().attend, batch, queries, attention)

    def delta_rule(self, batch, x, layer):
        return _without_padding(super().delta_rule, batch, x, layer)

    def sample(self, logits, candidate_logits, buffers):
        super().sample(logits, candidate_logits[buffers.output_rows[: len(candidate_logits)] >= 0], buffers)


def _without_padding(operation, batch, x, layer):
    starts, batch = batch.chunk_starts[: batch.chunk_count + 1].unique(), copy(batch)
    batch.chunk_count = len(starts) - 1
    batch.tree_masks = batch.tree_masks if batch.has_trees else torch.zeros_like(batch.tree_masks)
    return functional.pad(operation(batch, x[: starts[-1]], layer), (0, 0, 0, len(x) - starts[-1]), value=torch.nan)


def use_reference_kernels(patch=setattr):
    patch(gpu, "gpu_backend", lambda *_: PaddedReference())


class Tutor:
    """Notes the head's candidates, as `watch_guesses` does, and then puts the right token among most of them.

    It works in the device's order, and so adds no wait to a fake device.
    """

    def __init__(self, parts, expected, seed=0):
        """`expected` has each request's tokens. On a real GPU, reading the candidates waits for them."""
        self.guesses = []
        self._drafter = drafter = parts.step_loop.speculator._drafter
        self._runner = drafter._runner
        self._expected = {name: [token.id for token in tokens] for name, tokens in expected.items()}
        self._vocab_size = parts.runner.model.config.vocab_size
        self._rng = random.Random(seed)
        self._logprobs = {}  # by depth
        self._propose, drafter.propose = drafter.propose, self.propose
        self._launch, self._runner.launch = self._runner.launch, self.launch

    def launch(self, chunks, depth):
        self._launch(chunks, depth)
        scores = self._runner._scores
        self._later(lambda: self._logprobs.update({at: s.logprobs.tolist() for at, s in enumerate(scores, depth)}))

    def propose(self, lengths):
        last_pass = self._drafter._last_pass
        drafts = self._propose(lengths)
        for output, (sequence, draft) in enumerate(drafts.items()):
            shift = self._runner.references.accepted(last_pass[sequence].chunk.row) if sequence.max_accepted else 0
            depths = max(draft.parents) + 2 if draft.parents else len(draft.tokens)
            given = sequence.request, sequence.output_tokens, shift, output, depths
            self._later(lambda given=given: self._correct(*given))
        return drafts

    def _later(self, work):
        if isinstance(device := self._runner._device, FakeDevice):
            device.stream.append(work)
        else:
            work()

    def _correct(self, request, known, shift, output, depths):
        references, reply, path = self._runner.references, self._expected[request.id], []
        known += int(references._table.view(-1)[~shift]) if shift else 0
        for depth in range(depths):
            candidates = references.candidates(output + 1, depth)[output]
            found = Candidates(candidates.tolist(), self._logprobs[depth][output][1 : 1 + len(candidates)])
            self.guesses.append(([*request.prompt, *reply[:known]], list(path), found))
            path.append(found.tokens[0])
            if known + depth < len(reply):
                rank = self._rng.choice([0, 0, 0, 0, 1, 1, 2, 3])
                candidates.copy_((torch.arange(len(candidates)) + reply[known + depth] - rank) % self._vocab_size)


def prefer_wide_trees(patch):
    """A fixed four tokens would mostly be one path."""
    patch("fairlane.engine.spec_decode.draft_lengths._FIXED_TOKENS", 8)


def assert_same_replies(ours, expected):
    (tokens, usage), (expected_tokens, expected_usage) = ours, expected
    assert usage == expected_usage
    for name, own in expected_tokens.items():
        assert [token.id for token in tokens[name]] == [token.id for token in own], name
        for token, wanted in zip(tokens[name], own, strict=True):
            assert abs((token.logprob or 0) - (wanted.logprob or 0)) < 1e-4, (name, token, wanted)
            assert [top for top, _ in token.top_logprobs] == [top for top, _ in wanted.top_logprobs]
