"""Runs a draft head with the Triton backend. A run is one CUDA graph, and its candidates stay on the device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from fairlane.engine.models.features import Features
from fairlane.engine.models.heads.base import Head
from fairlane.engine.runner.device import Device
from fairlane.engine.runner.device_buffers import BatchShape, Buckets, DeviceBatch, doubling_sizes
from fairlane.engine.runner.device_drafts import DeviceDrafts
from fairlane.engine.runner.head import BaseHeadRunner
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.runner.staging import StagingRing
from fairlane.engine.spec_decode.device_head_plan import MAX_DEPTH, RANKS, DeviceHeadChunk

_FEATURE_ROW, _SHIFT, _ACCEPTED = range(3)  # columns of what may be references: two by token, and one by output


class GpuHeadRunner(BaseHeadRunner):
    def __init__(
        self, head: Head, features: Features, batch: InputBatch, device: Device, references: DeviceDrafts
    ) -> None:
        super().__init__(head, features, batch)
        self.references = references
        self.max_depth = MAX_DEPTH if self.has_cache else min(MAX_DEPTH, head.config.depths)
        self._device = device
        self._staging = StagingRing(device)
        self._batch = DeviceBatch(batch, device, self._staging)
        self._buckets = Buckets(batch)
        self._graphs: dict[BatchShape, Callable[[], None]] = {}
        with device.where:
            self._numbers = torch.zeros(batch.max_tokens, 3, dtype=torch.int32)
            self._token_ids = torch.tensor(list(head.token_ids), dtype=torch.int32)
            self._scores = self._new_scores()
            self._batch.full_outputs.copy_(torch.arange(len(self._batch.full_outputs)))
        for scores in self._scores:
            scores.columns.clamp_(max=1 + RANKS)
        self._device_inputs = self._inputs(self._numbers[:, _FEATURE_ROW])

    def warm_up(self) -> None:
        """Runs batches that are all padding, to compile every kernel that a run can need. They touch no KV page."""
        largest = self._host.max_tokens
        self._fill([])
        self._upload(self._buckets.prefill_shape(largest), [])
        for shape in dict.fromkeys([*map(self._buckets.prefill_shape, doubling_sizes(largest)), *self._buckets.shapes]):
            self._device.run(partial(self._run, shape))
        self._device.record_event()()

    def capture(self) -> None:
        """Follows `warm_up`. The largest goes first, to size the pool."""
        for shape in sorted(self._buckets.shapes, reverse=True):
            self._graphs[shape] = self._device.capture(partial(self._run, shape))

    def launch(self, chunks: Sequence[DeviceHeadChunk], depth: int) -> None:
        self._fill([each.head_chunk for each in chunks])
        self._upload(shape := self._buckets.fit(self._host), chunks)
        if replay := self._graphs.get(shape):
            replay()
        else:
            self._device.run(partial(self._run, shape))
        if outputs := self._host.output_count:
            self._device.run(partial(self._keep_candidates, outputs, depth))

    def _upload(self, shape: BatchShape, chunks: Sequence[DeviceHeadChunk]) -> None:
        host = self._host
        numbers = np.zeros((shape.tokens, 3), np.int32)
        numbers[: host.token_count, _FEATURE_ROW] = self._host_rows[: host.token_count]
        lengths = [len(each.head_chunk.feature_rows) for each in chunks]
        numbers[: host.token_count, _SHIFT] = np.repeat([each.shift for each in chunks], lengths)
        sampling = [each for each in chunks if each.head_chunk.chunk.samples]
        numbers[: len(sampling), _ACCEPTED] = [each.accepted for each in sampling]
        host.output_indices.numpy()[: len(sampling)] -= np.array([each.max_accepted for each in sampling], np.int32)
        self._batch.upload(shape)
        self._staging.upload(self._numbers, numbers)

    def _run(self, shape: BatchShape) -> None:
        batch, numbers = self._batch, self._numbers[: shape.tokens]
        batch.set_shape(shape)
        batch.full_count = shape.outputs
        self.references.resolve(numbers)
        if self.has_cache:
            self.references.resolve(batch.tokens[: shape.tokens])
            batch.shift(numbers[:, _SHIFT])
            batch.output_indices[: shape.outputs].add_(numbers[: shape.outputs, _ACCEPTED])
        self._forward(batch, self._device_inputs, self._scores)

    def _keep_candidates(self, outputs: int, first_depth: int) -> None:
        """Logits that are not finite give some token or other, which costs only time."""
        for depth, scores in enumerate(self._scores[: self.max_depth], first_depth):
            likeliest = scores.tokens[:outputs, 1 : 1 + RANKS].clamp(0, len(self._token_ids) - 1)
            self.references.candidates(outputs, depth).copy_(self._token_ids[likeliest])
