"""Runs a draft head with the Triton backend. It has no CUDA graphs, and waits for each run."""

import torch

from fairlane.engine.models.features import Features
from fairlane.engine.models.heads.base import Head
from fairlane.engine.runner.device import Device
from fairlane.engine.runner.device_buffers import BatchShape, DeviceBatch, Download, doubling_sizes, padded
from fairlane.engine.runner.head import BaseHeadRunner
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.runner.staging import StagingRing


class GpuHeadRunner(BaseHeadRunner):
    def __init__(self, head: Head, features: Features, batch: InputBatch, device: Device) -> None:
        super().__init__(head, features, batch)
        self._device = device
        self._staging = StagingRing(device)
        self._batch = DeviceBatch(batch, device, self._staging)
        with device.where:
            self._device_rows = torch.zeros(batch.max_tokens, dtype=torch.int32)
            self._device_scores = self._new_scores()
            self._batch.full_outputs.copy_(torch.arange(len(self._batch.full_outputs)))
        self._device_inputs = self._inputs(self._device_rows)
        pairs = zip(self._scores, self._device_scores, strict=True)
        names = "tokens", "logprobs", "ranks"
        self._download = Download(
            device, *((getattr(host, name), getattr(own, name)) for host, own in pairs for name in names)
        )

    def warm_up(self) -> None:
        """Runs batches that are all padding, to compile every kernel that a run can need. They touch no KV page."""
        host = self._host
        self._fill([])
        for tokens in doubling_sizes(host.max_tokens):
            rows = min(tokens, host.max_rows)
            for longest_chunk in {1, tokens} if tokens == rows else {tokens}:
                self._run_as(BatchShape(tokens, rows, longest_chunk, rows))
        self._device.record_event()()

    def capture(self) -> None:
        pass

    def _launch(self) -> None:
        host = self._host
        self._run_as(BatchShape(host.token_count, host.chunk_count, host.longest_chunk, max(1, host.output_count)))
        if host.output_count:
            self._download.start()
            self._download.finish()

    def _run_as(self, shape: BatchShape) -> None:
        def work() -> None:
            self._batch.set_shape(shape)
            self._batch.full_count = shape.outputs
            self._forward(self._batch, self._device_inputs, self._device_scores)

        self._batch.upload(shape)
        self._staging.upload(self._device_rows, padded(self._host_rows[: self._host.token_count], shape.tokens, 0))
        self._device.run(work)
