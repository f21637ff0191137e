"""Runs step plans through a decoder."""

from typing import Any

import torch

from fairlane.engine.batch import HostBatch
from fairlane.engine.models.decoder import Decoder
from fairlane.engine.plan import Masks, StepPlan, StepResult
from fairlane.engine.sampling import SamplingTable


class Runner:
    """A step is two captured functions of fixed buffers: the layers, then the output head with the sampler."""

    def __init__(self, decoder: Decoder[Any, Any], batch: HostBatch, *, pruning: bool = True) -> None:
        backend = decoder.backend
        self.decoder = decoder
        self.max_tokens = batch.max_tokens
        self._batch = batch
        self._table = SamplingTable(batch.max_rows, decoder.spec.vocab_size, pruning=pruning)
        self._layers = backend.capture(batch, lambda: decoder.forward(batch))

        def head() -> object:
            states = self._layers.output
            logits = decoder.logits(backend.select_full(batch, states))
            backend.sample(logits, backend.candidate_logits(states, decoder.head, self._table), self._table)
            return logits

        self._head = backend.capture(batch, head)

    def forward(self, plan: StepPlan) -> None:
        self._batch.fill(plan)
        self._table.prepare(plan.chunks)
        self._layers.run()

    def sample(self, masks: Masks | None = None) -> StepResult:
        self._batch.choose_full(self._table.constrain(masks or {}))
        if self._batch.output_count:
            self._head.run()
        return self._table.collect()

    def logits(self) -> torch.Tensor:
        """A copy of what the last `sample` sampled from: [output that was not pruned, vocabulary]."""
        return self.decoder.backend.read(self._head.output)
