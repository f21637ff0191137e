"""The asynchronous runner, for the Triton backend. It launches work without waiting; only `collect` waits."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fairlane.engine.lora.store import SlotStore
from fairlane.engine.models.base import CausalLM
from fairlane.engine.runner.device import Device, Work
from fairlane.engine.runner.device_buffers import (
    BatchShape,
    Buckets,
    DeviceBatch,
    DeviceSamplingState,
    DeviceScoringState,
    DeviceSlotCopier,
    doubling_sizes,
    padded,
)
from fairlane.engine.runner.device_drafts import DeviceDrafts
from fairlane.engine.runner.input_batch import InputBatch, OutputLayout
from fairlane.engine.runner.processor_step import ProcessorStep, Workspace
from fairlane.engine.runner.query_recorder import DeviceQueryRecorder
from fairlane.engine.runner.shared_prefixes import find_shared_prefixes
from fairlane.engine.runner.staging import StagingRing
from fairlane.engine.step_plan import PLACEHOLDER, Masks, StepPlan, StepResult
from fairlane.engine.step_timer import StepTimer


class GpuRunner:
    """A step is padded to a bucket, and is then two CUDA graphs: the forward pass, and the LM head with the sampler.

    Prompts are scored between the two, with no graph. Nor has the forward pass one with more outputs than rows.
    A step with logits processors runs them between the LM head and the sampler, so those have no graph either.
    With several ranks, the forward pass's graph holds its collectives. Every rank picks the same one, from the plan.
    With a draft head, `drafts` completes the batch before the first graph, and verifies after the second.
    """

    is_async = True

    def __init__(
        self, model: CausalLM, batch: InputBatch, device: Device, dtype: torch.dtype, *, pruning: bool
    ) -> None:
        self.model = model
        self.use_cuda_graphs = True
        self.max_tokens = batch.max_tokens
        self.max_outputs = batch.max_rows
        self.takes_trees = model.takes_trees
        self.timer = StepTimer()
        self._device = device
        self._staging = StagingRing(device)
        self.adapter_store = None
        if model.adapters.slots:
            self.adapter_store = SlotStore(model.adapters, model.weight_bytes, self._staging.upload)
        self._query_recorder = None
        if model.cache.queries is not None:
            self._query_recorder = DeviceQueryRecorder(model.cache, self._staging.upload, device.run)
        self._host = batch
        self._batch = DeviceBatch(batch, device, self._staging)
        vocab_size = 1 if model.lm_head is None else model.config.vocab_size  # only rank 0 samples
        head_costs = model.backend.head_costs if pruning else None
        self._sampling = DeviceSamplingState(batch.max_rows, vocab_size, device, self._staging, head_costs)
        self._scoring = DeviceScoringState(batch, vocab_size, device, self._staging)
        with device.where:
            self._hidden = torch.zeros(batch.max_tokens, model.config.hidden_size, dtype=dtype)
            shard = model.communicator.shard
            self._free_inboxes = deque(
                torch.zeros_like(self._hidden) for _ in range(shard.stages if shard.awaits_outputs else 0)
            )
            self._token_sources = torch.zeros(batch.max_tokens, dtype=torch.int32)  # see `_upload_batch`
            self._shifts = torch.zeros(batch.max_tokens, dtype=torch.int32)
        self.drafts = None
        if model.features:
            self.drafts = DeviceDrafts(batch, self._batch, self._sampling, device, self._staging)
        self._buckets = Buckets(batch)
        self._in_flight: deque[tuple[OutputLayout, Tensor, int, Callable[[], object]]] = deque()
        self._graphs: dict[tuple[int, ...], Callable[[], None]] = {}
        self._sampled_outputs: dict[int, int] = {}  # by row, in the last step that was sampled
        self._processors: ProcessorStep | None = None  # of that step
        self._workspace = Workspace()

    def warm_up(self) -> None:
        """Runs steps that are all padding, to compile every kernel that a step can need. They touch no KV page."""
        largest = self._host.max_tokens
        self._host.fill(StepPlan([]))
        self._sampling.prepare([])
        self._upload_batch(self._buckets.prefill_shape(largest), [])
        self._batch.upload_segments()
        self._upload_sampling(self._buckets.max_rows, [], {})
        for shape in self._variants(
            self._buckets.prefill_shape(size)._replace(outputs=size) for size in doubling_sizes(largest)
        ):
            self._device.run(partial(self._forward_pass, shape))
        for size in doubling_sizes(min(largest, self._host.max_outputs)) if self.model.lm_head else ():
            self._device.run(partial(self._score, size))
        for _, work in self._graph_work():
            self._device.run(work)
        self._return_outputs(1)
        if self._in_flight:
            self.end_forward()
        self.synchronize()

    def capture(self) -> None:
        """Follows `warm_up`, as no kernel may compile during a capture. The largest goes first, to size the pool."""
        for key, work in sorted(self._graph_work(), key=lambda entry: entry[0], reverse=True):
            self._graphs[key] = self._device.capture(work)

    def capture_trees(self) -> None:
        """Between steps, if drafts will be trees. Without it, their steps compile as they come, and have no graph."""
        largest = self._buckets.prefill_shape(self.max_tokens)
        self._host.fill(StepPlan([]))
        self._upload_batch(largest.with_trees(), [])
        self._batch.upload_segments()
        buckets = [shape for shape in self._buckets.shapes if shape.longest_chunk > 1]
        shapes = [shape.with_trees() for shape in self._variants(reversed(buckets)) if not shape.prefix_groups]
        for shape in (largest.with_trees(), *shapes):
            self._device.run(partial(self._forward_pass, shape))
        self.synchronize()
        for shape in shapes:
            self._graphs[shape] = self._device.capture(partial(self._forward_pass, shape))

    def forward(self, plan: StepPlan) -> None:
        self.begin_forward(plan)
        if self._in_flight:
            self.end_forward()

    def begin_forward(self, plan: StepPlan) -> None:
        if not self.use_cuda_graphs:
            plan = replace(plan, is_eager=True)
        if self.drafts and any(map(self.drafts.is_shifted, plan.chunks)):
            plan = replace(plan, is_shifted=True)
        with self.model.communicator.broadcast_plan(plan):
            self._launch_forward(plan)

    def end_forward(self) -> None:
        layout, inbox, size, wait = self._in_flight.popleft()
        with self.model.communicator.collective():
            self._device.run(wait)  # the stream waits, and not the host
        self._device.run(lambda: self._hidden[:size].copy_(inbox[:size]))
        self._free_inboxes.append(inbox)
        self._host.restore_outputs(layout)

    def _return_outputs(self, size: int) -> None:
        """From the last stage to rank 0. No graph has this, as rank 0 runs later steps before it waits for them."""
        communicator = self.model.communicator
        if send := communicator.send_outputs:
            self._device.run(partial(send, self._hidden[:size]))
        if communicator.shard.awaits_outputs:
            inbox, layout = self._free_inboxes.popleft(), self._host.save_outputs()
            self._device.run(
                lambda: self._in_flight.append((layout, inbox, size, communicator.recv_outputs(inbox[:size])))
            )

    def _launch_forward(self, plan: StepPlan) -> None:
        host = self._host
        host.fill(plan)
        shape = self._buckets.fit(host)
        if host.has_trees:
            shape = shape.with_trees()
        if host.has_adapters:
            shape = shape.with_adapters()
            self._batch.upload_segments()
        elif not host.has_trees and (prefixes := find_shared_prefixes(host)):
            shape = shape.with_prefixes()
            self._batch.upload_prefixes(shape, prefixes)
        shifts = self.drafts.refer(plan.chunks, shape.tokens) if self.drafts and plan.is_shifted else None
        (placeholders,) = np.nonzero(host.tokens.numpy()[: host.token_count] == PLACEHOLDER)
        rows = host.token_rows.numpy()[placeholders].tolist()
        sources = [self._sampled_outputs[row] for row in rows]
        self._upload_batch(shape, list(zip(placeholders.tolist(), sources, strict=True)))
        if shifts is not None:
            self._staging.upload(self._shifts, shifts)
        if plan.is_shifted or (self.drafts and any(chunk.max_accepted for chunk in plan.chunks)):
            self._device.run(partial(self._complete_batch, shape.tokens, is_shifted=plan.is_shifted))
        self._launch(shape, partial(self._forward_pass, shape), is_eager=plan.is_eager)
        if self._query_recorder:
            self._query_recorder.store(plan.chunks)
        self._return_outputs(max(1, host.output_count))
        self.timer.lap("prepare")

    def sample(self, plan: StepPlan, masks: Masks) -> None:
        if plan.verifies_drafts and (copies := self._host.accepted_copies(plan.chunks)):
            self._slot_copier.launch(copies)
        if slices := self._scoring.prepare(plan.chunks):
            self._launch_scoring(slices)
        self._sampling.prepare(plan.chunks)
        sampling = [chunk for chunk in plan.chunks if chunk.samples]
        self._sampled_outputs = {chunk.row: output for output, chunk in enumerate(sampling)}
        outputs = [self._host.last_outputs[chunk.row] - chunk.drafts for chunk in sampling]
        outputs += self.drafts.prepare(sampling) if self.drafts else []
        size = next(size for size in self._buckets.rows if size >= len(outputs))
        self._upload_sampling(size, outputs, masks)
        self._processors = None
        if processed := self._sampling.processed_outputs():
            self._processors = ProcessorStep(processed, self._sampling.on_device, self._workspace, self._device.timed)
            self._sample_with_processors(size, self._processors)
        elif sampling:
            key = size, size if self._host.full_count else 0
            self._launch(key, partial(self._lm_head_and_sampler, *key), is_eager=not self.use_cuda_graphs)
        if self.drafts:
            self.drafts.verify(self._slot_copier)
        self._sampling.download.start()
        self.timer.lap("prepare")

    def collect(self) -> StepResult:
        self._scoring.download.finish()
        self._sampling.download.finish()
        self.timer.lap("forward")  # the host can measure only how long it waited
        result = self._sampling.collect()
        if self.drafts:
            self.drafts.collect(result)
        if self._processors:
            self._processors.collect(result)
        return self._scoring.collect(result)

    def synchronize(self) -> None:
        self._device.record_event()()

    def logits(self) -> Tensor:
        """What the last `sample` sampled from, computed again: [output that was not pruned, vocabulary]."""
        size, full = len(self._sampled_outputs), self._host.full_count
        return self._read(lambda: self._full_logits(self._sampled_hidden(size), full))

    def scored_logits(self, plan: StepPlan) -> Iterator[Tensor]:
        """In place of `sample`: the logits of the tokens that the plan scores, some at a time."""
        for outputs in self._scoring.prepare(plan.chunks):
            self._staging.upload(self._batch.full_outputs, np.array(outputs, np.int32))
            yield self._read(partial(self._full_logits, self._hidden, len(outputs)))
        self.synchronize()

    @cached_property
    def _slot_copier(self) -> DeviceSlotCopier:
        """Made when first needed, as the KV pool is replaced after the warm-up."""
        return DeviceSlotCopier(self.model.cache, self.max_outputs, self._device, self._staging)

    def _read(self, compute: Callable[[], Tensor]) -> Tensor:
        results: list[Tensor] = []
        self._device.run(lambda: results.append(compute()))
        self.synchronize()
        return self.model.backend.read(results[0])

    def _variants(self, shapes: Iterable[BatchShape]) -> list[BatchShape]:
        """Each plain, with shared prefixes and with adapters, so that a step launches nothing for what it lacks."""
        variants = [variant for shape in shapes for variant in (shape, shape.with_prefixes(), shape.with_adapters())]
        return list(dict.fromkeys(variant for variant in variants if self.adapter_store or not variant.has_adapters))

    def _graph_work(self) -> Iterator[tuple[tuple[int, ...], Work]]:
        for shape in self._variants(self._buckets.shapes):
            yield shape, partial(self._forward_pass, shape)
        for size in () if self.model.lm_head is None else self._buckets.rows:
            for full in (size, 0):
                yield (size, full), partial(self._lm_head_and_sampler, size, full)

    def _launch(self, key: tuple[int, ...], work: Work, *, is_eager: bool) -> None:
        if not is_eager and (replay := self._graphs.get(key)):
            replay()
        else:
            self._device.run(work)

    def _launch_scoring(self, slices: list[list[int]]) -> None:
        self._scoring.upload()
        for outputs in slices:
            self._staging.upload(self._batch.full_outputs, np.array(outputs, np.int32))
            self._device.run(partial(self._score, len(outputs)))
        self._scoring.download.start()

    def _upload_batch(self, shape: BatchShape, placeholders: list[tuple[int, int]]) -> None:
        """`placeholders` pairs each token that is still being sampled with its output in the previous step.

        A token's source indexes the previous step's sampled tokens, followed by this batch's own tokens.
        """
        self._batch.upload(shape)
        if self.model.cache.layout.recurrent:
            self._batch.upload_states()
        sources = np.arange(shape.tokens, dtype=np.int32) + self._host.max_rows
        for token, output in placeholders:
            sources[token] = output
        self._staging.upload(self._token_sources, sources)

    def _upload_sampling(self, size: int, outputs: list[int], masks: Masks) -> None:
        self._host.choose_full(full := self._sampling.constrain(masks))
        self._sampling.upload(size)
        self._staging.upload(self._batch.sampled_outputs, padded(outputs, size, 0))
        self._staging.upload(self._batch.full_outputs, padded(full, size, 0))

    def _complete_batch(self, size: int, *, is_shifted: bool) -> None:
        """With what only rank 0's device knows yet: the head's candidates, and the outcome of the last step's."""
        if self.drafts:
            self.drafts.resolve(self._batch.tokens[:size])
        if is_shifted:
            shifts = self._shifts[:size]
            if self.drafts:
                self.drafts.resolve(shifts)
            if broadcast := self.model.communicator.recv:  # a model with a head has one stage
                broadcast(shifts)
            self._batch.shift(shifts)

    def _forward_pass(self, shape: BatchShape) -> None:
        self._batch.set_shape(shape)
        tokens = self._batch.tokens[: shape.tokens]
        known = torch.cat([self._sampling.on_device.tokens[:, 0], tokens])
        tokens.copy_(known.index_select(0, self._token_sources[: shape.tokens]).clamp(min=0))  # a failed row has -1
        hidden = self.model.forward(self._batch)
        if self.model.communicator.shard.is_last_stage:
            self._hidden[: shape.outputs].copy_(hidden)

    def _score(self, size: int) -> None:
        self.model.backend.score(self._batch, self._full_logits(self._hidden, size), self._scoring.on_device)

    def _lm_head_and_sampler(self, size: int, full: int) -> None:
        self.model.backend.sample(*self._lm_head(size, full), self._sampling.on_device)

    def _sample_with_processors(self, size: int, processors: ProcessorStep) -> None:
        heads: list[tuple[Tensor, Tensor]] = []
        self._device.run(lambda: heads.append(self._lm_head(size, size)))
        logits, candidate_logits = heads[0]
        processors.launch(logits)
        self._device.run(lambda: self.model.backend.sample(logits, candidate_logits, self._sampling.on_device))

    def _lm_head(self, size: int, full: int) -> tuple[Tensor, Tensor]:
        """The full outputs' logits, and the pruned ones' candidates'."""
        assert self.model.lm_head
        hidden = self._sampled_hidden(size)
        return self._full_logits(hidden, full), self.model.lm_head.candidate_logits(hidden, self._sampling.on_device)

    def _sampled_hidden(self, size: int) -> Tensor:
        self._batch.sampled_count = size
        hidden: Tensor = self.model.backend.select_sampled(self._batch, self._hidden)
        return hidden

    def _full_logits(self, hidden: Tensor, full: int) -> Tensor:
        self._batch.full_count = full
        assert self.model.lm_head
        logits: Tensor = self.model.lm_head(self._batch, self.model.backend.select_full(self._batch, hidden))
        return logits
