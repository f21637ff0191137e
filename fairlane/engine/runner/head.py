"""Runs a draft head, with the CPU and reference backends."""

from collections.abc import Sequence
from itertools import chain

import torch

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.scoring_buffers import NO_RANK, ScoringBuffers
from fairlane.engine.layers.context import Activations
from fairlane.engine.models.features import Features, HeadInputs
from fairlane.engine.models.heads.base import Head
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.spec_decode.head_plan import CANDIDATES, Candidates, HeadChunk
from fairlane.engine.step_plan import StepPlan


class BaseHeadRunner:
    """A run is one function of fixed buffers: the head, and the scorer, which finds the likeliest tokens."""

    def __init__(self, head: Head, features: Features, batch: InputBatch) -> None:
        self.model = head
        self.first_head_row = features.first_head_row
        self.has_cache = bool(head.config.layers)
        self._features = features
        self._host = batch
        self._columns = 1 + min(CANDIDATES, len(head.token_ids))
        self._feature_rows = torch.zeros(batch.max_tokens, dtype=torch.int32)
        self._host_rows = self._feature_rows.numpy()

    def _new_scores(self) -> list[ScoringBuffers]:
        scores = [ScoringBuffers(self._host.max_rows) for _ in range(self.model.config.depths)]
        for each in scores:
            each.columns.fill_(self._columns)
        return scores

    def _inputs(self, feature_rows: torch.Tensor) -> HeadInputs:
        return HeadInputs(self.model.backend, self._features, self.model.config.hidden_size, feature_rows)

    def _forward(self, batch: BatchLayout, inputs: HeadInputs, scores: list[ScoringBuffers]) -> Activations:
        """Returns the last depth's logits."""
        for logits, own in zip(self.model.forward(batch, inputs), scores, strict=True):
            self.model.backend.score(batch, logits, own)
        return logits

    def _fill(self, chunks: Sequence[HeadChunk]) -> None:
        host = self._host
        host.fill(StepPlan([each.chunk for each in chunks]))
        host.choose_full(list(range(host.output_count)))
        self._host_rows[: host.token_count] = list(chain.from_iterable(each.feature_rows for each in chunks))


class CpuHeadRunner(BaseHeadRunner):
    def __init__(self, head: Head, features: Features, batch: InputBatch) -> None:
        super().__init__(head, features, batch)
        self._scores = self._new_scores()
        self._results = [(each.tokens.numpy(), each.logprobs.numpy(), each.ranks.numpy()) for each in self._scores]
        inputs = self._inputs(self._feature_rows)
        self._captured = head.backend.capture(batch, lambda: self._forward(batch, inputs, self._scores))

    def run(self, chunks: Sequence[HeadChunk]) -> list[list[Candidates]]:
        self._fill(chunks)
        self._captured.run()
        depths = range(len(self._scores))
        return [[self._read(output, depth) for depth in depths] for output in range(self._host.output_count)]

    def _read(self, output: int, depth: int) -> Candidates:
        tokens, logprobs, ranks = self._results[depth]
        if ranks[output] == NO_RANK:
            return Candidates([], [])
        token_ids, top = self.model.token_ids, slice(1, self._columns)
        return Candidates([token_ids[token] for token in tokens[output, top].tolist()], logprobs[output, top].tolist())
