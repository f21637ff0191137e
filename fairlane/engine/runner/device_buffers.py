"""Device copies of the input batch and the sampling and scoring states. The host uploads what changed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairlane.engine.backends.batch_layout import MAX_PREFIX_GROUP, MIN_PREFIX_GROUP, BatchLayout
from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.sampling_buffers import ADJUSTED, SamplingBuffers
from fairlane.engine.backends.scoring_buffers import ScoringBuffers
from fairlane.engine.models.cache import ModelCache
from fairlane.engine.runner.device import Device
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.runner.sampling_state import SamplingState
from fairlane.engine.runner.scoring_state import ScoringState
from fairlane.engine.runner.shared_prefixes import SharedPrefixes
from fairlane.engine.runner.slot_copier import SlotCopier, SlotCopy
from fairlane.engine.runner.staging import StagingRing
from fairlane.engine.step_plan import Chunk, NewRequestData, StepResult, uniform
from fairlane.engine_api import Token

_SMALL_DECODE_BUCKETS: Final = (1, 2, 4, 8, 16, 24, 32, 48)  # in rows; then every 32
_PREFILL_BUCKETS: Final = (16, 32, 64, 128, 192, 256, 384, 512)  # in tokens; a larger step hides its launch time


def padded(values: Any, size: int, filler: int) -> NDArray[np.int32]:
    result = np.full(size, filler, np.int32)
    result[: len(values)] = values
    return result


def doubling_sizes(largest: int) -> list[int]:
    """A kernel's variant changes at most once as its input doubles."""
    return sorted({largest, *(1 << power for power in range(largest.bit_length()))})


class BatchShape(NamedTuple):
    """All that the forward pass's kernel launches depend on."""

    tokens: int
    chunks: int
    longest_chunk: int
    outputs: int
    prefix_groups: int = 0
    has_adapters: bool = False
    has_trees: bool = False

    def with_trees(self) -> "BatchShape":
        return self._replace(has_trees=True)

    def with_adapters(self) -> "BatchShape":
        return self._replace(has_adapters=True)

    def with_prefixes(self) -> "BatchShape":
        """With room for as many groups as its chunks could form."""
        return self._replace(prefix_groups=self.chunks // MIN_PREFIX_GROUP)


class Buckets:
    """The shapes that have CUDA graphs."""

    def __init__(self, batch: BatchLayout) -> None:
        self.max_rows = rows = min(batch.max_rows, batch.max_tokens)
        self.rows = [*(size for size in (*_SMALL_DECODE_BUCKETS, *range(64, rows, 32)) if size < rows), rows]
        self.shapes = [
            *(BatchShape(size, size, 1, size) for size in self.rows),
            *(self.prefill_shape(size) for size in _PREFILL_BUCKETS if size <= batch.max_tokens),
        ]

    def prefill_shape(self, tokens: int) -> BatchShape:
        return BatchShape(tokens, min(tokens, self.max_rows), tokens, min(tokens, self.max_rows))

    def fit(self, batch: BatchLayout) -> BatchShape:
        """The first that holds the batch, or else the batch's own shape."""
        exact = BatchShape(batch.token_count, batch.chunk_count, batch.longest_chunk, max(1, batch.output_count))
        fits = (b for b in self.shapes if b.tokens >= exact.tokens and b.longest_chunk >= exact.longest_chunk)
        return next(fits, exact) if exact.outputs <= self.max_rows else exact


class Download:
    """Copies results from the device to the host's buffers, through pinned ones."""

    def __init__(self, device: Device, *pairs: tuple[Tensor, Tensor]) -> None:
        """Each pair is a buffer on the host and its twin on the device."""
        self._device = device
        self._buffers = [
            (on_host, on_device, device.pinned(on_host.nbytes).view(on_host.dtype).view(on_host.shape))
            for on_host, on_device in pairs
        ]
        self._wait: Callable[[], None] | None = None

    def start(self) -> None:
        for _, on_device, pinned in self._buffers:
            self._device.copy(pinned, on_device)
        self._wait = self._device.record_event()

    def finish(self) -> None:
        """Waits for the download, if one was started."""
        if self._wait:
            self._wait()
            self._wait = None
            for on_host, _, pinned in self._buffers:
                on_host.numpy()[:] = pinned.numpy()


class DeviceBatch(BatchLayout):
    def __init__(self, host: InputBatch, device: Device, staging: StagingRing) -> None:
        with device.where:
            super().__init__(
                max_tokens=host.max_tokens,
                max_rows=host.max_rows,
                max_pages=host.page_tables.shape[2],
                groups=len(host.page_tables),
                max_drafts=host.max_outputs - host.max_rows,
            )
        self.prefix_groups.fill_(-1)
        self._host = host
        self._staging = staging

    def set_shape(self, shape: BatchShape) -> None:
        self.token_count, self.chunk_count, self.longest_chunk, self.output_count, self.prefix_group_count = shape[:5]
        self.has_adapters = shape.has_adapters
        self.has_trees = shape.has_trees

    def upload(self, shape: BatchShape) -> None:
        """Padding tokens have slot -1, and are in no chunk."""
        host = self._host
        for target, source, count, size, filler in (
            (self.tokens, host.tokens, host.token_count, shape.tokens, 0),
            (self.positions, host.positions, host.token_count, shape.tokens, 0),
            *(
                (own, given, host.token_count, shape.tokens, -1)
                for own, given in zip(self.slots, host.slots, strict=True)
            ),
            (self.context_lens, host.context_lens, host.token_count, shape.tokens, 0),
            (self.token_rows, host.token_rows, host.token_count, shape.tokens, 0),
            (self.chunk_starts, host.chunk_starts, host.chunk_count + 1, shape.chunks + 1, host.token_count),
            (self.output_indices, host.output_indices, host.output_count, shape.outputs, 0),
        ):
            self._staging.upload(target, padded(source.numpy()[:count], size, filler))
        if shape.has_trees:
            self._staging.upload(self.tree_masks, host.tree_masks.numpy()[: shape.tokens])
        page_tables = host.page_tables.numpy()
        for row, span in host.stale_pages.items():
            for group, tables in enumerate(page_tables):
                self._staging.upload(self.page_tables[group, row, span], tables[row, span])
        host.stale_pages.clear()

    def shift(self, shifts: Tensor) -> None:
        """On the device: moves each token so many places on in its sequence. Padding is not to be moved."""
        count, page_tokens = len(shifts), self._host.page_tokens
        slots, context_lens = self.slots[:, :count], self.context_lens[:count]
        self.positions[:count].add_(shifts)
        indices = (context_lens.add_(shifts) - 1).clamp(min=0)
        pages = self.page_tables[:, self.token_rows[:count], indices // page_tokens]
        slots.copy_(torch.where(slots < 0, slots, pages * page_tokens + indices % page_tokens))

    def upload_segments(self) -> None:
        host = self._host
        for own, given, rows in (
            (self.token_segments, host.token_segments, host.token_count),
            (self.output_segments, host.output_segments, host.output_count),
        ):
            self._staging.upload(own.count, count := given.count.numpy())
            self._staging.upload(own.table, given.table.numpy()[: count[0]])
            self._staging.upload(own.order, given.order.numpy()[:rows])

    def upload_states(self) -> None:
        self._staging.upload(self.states, self._host.states.numpy()[: self._host.chunk_count])

    def upload_prefixes(self, shape: BatchShape, prefixes: SharedPrefixes) -> None:
        self._staging.upload(
            self.prefix_groups, padded(prefixes.groups.ravel(), shape.prefix_groups * MAX_PREFIX_GROUP, -1)
        )
        self._staging.upload(self.prefix_lens, padded(prefixes.lens, shape.chunks, 0))


class DeviceSlotCopier(SlotCopier):
    def __init__(self, cache: ModelCache, max_copies: int, device: Device, staging: StagingRing) -> None:
        """`max_copies` is for each cache group."""
        super().__init__(cache)
        self._device = device
        self._staging = staging
        self._indices = torch.zeros(max_copies, 2, 3, dtype=torch.int64, device=device.where)  # sources and targets

    def launch(self, copies: Sequence[SlotCopy]) -> None:
        for group in self.views:
            indices = [(self.index(copy.source), self.index(copy.target)) for copy in copies if copy.group == group]
            self._staging.upload(self._indices, np.array(indices, np.int64))
            self._device.run(partial(self._copy, group, len(indices)))

    def move(self, sources: Tensor, targets: Tensor) -> None:
        """On the device, for slots that only it knows, by cache group. All are read before any is written."""
        size = self._page_tokens
        for group, views in self.views.items():
            source, target = ((slots[group] // size, slots[group] % size) for slots in (sources, targets))
            for view in views:
                view[target] = view[source]

    def _copy(self, group: int, count: int) -> None:
        sources, targets = (each.unbind(1) for each in self._indices[:count].unbind(1))
        for view in self.views[group]:
            view[targets] = view[sources]


class DeviceScoringState(ScoringState):
    """Mirrors itself in `on_device`."""

    def __init__(self, batch: InputBatch, vocab_size: int, device: Device, staging: StagingRing) -> None:
        super().__init__(batch, vocab_size)
        self._staging = staging
        with device.where:
            self.on_device = buffers = ScoringBuffers(batch.max_tokens)
        self.download = Download(
            device, (self.tokens, buffers.tokens), (self.logprobs, buffers.logprobs), (self.ranks, buffers.ranks)
        )

    def upload(self) -> None:
        """Follows `prepare`."""
        self._staging.upload(self.on_device.columns, self._columns[: self._batch.output_count])
        self._staging.upload(self.on_device.tokens, self._tokens[: self._batch.output_count])


class DeviceSamplingState(SamplingState):
    """Mirrors itself in `on_device`. A row's bias and counts are uploaded whole only when it gets a new sequence."""

    def __init__(
        self, rows: int, vocab_size: int, device: Device, staging: StagingRing, head_costs: HeadCosts | None
    ) -> None:
        super().__init__(rows, vocab_size, head_costs)
        self._device = device
        self._staging = staging
        with device.where:
            self.on_device = SamplingBuffers(rows, vocab_size)
            self._seen_indices = torch.zeros(rows, dtype=torch.int64)
            self._seen_values = torch.zeros(rows, dtype=torch.int32)
        self.download = Download(device, (self.tokens, self.on_device.tokens), (self.logprobs, self.on_device.logprobs))
        self._added_outputs = 0
        self._new_rows: set[int] = set()
        self._biased_rows: set[int] = set()
        self._changed_seen: set[int] = set()  # indices into `seen`, flattened

    def add_output(self, row: int, position: int) -> None:
        """Follows `prepare`: one more for a row that samples, which only `take` reads."""
        sampling, output = self._sampling[row], len(self._sampled_rows)
        self._uniforms[output] = uniform(sampling.seed, sampling.choice, position)
        self._sampled_rows.append(row)
        self._added_outputs += 1

    def take(self, output: int, row: int) -> Token:
        """Follows `collect`: reads an added output, and counts it toward the penalties."""
        token = self._read(output, self._sampling[row].top_logprobs)
        self._count(row, token.id)
        return token

    def prepare(self, chunks: Sequence[Chunk]) -> None:
        self._added_outputs = 0
        super().prepare(chunks)

    def collect(self) -> StepResult:
        del self._sampled_rows[len(self._sampled_rows) - self._added_outputs :]
        return super().collect()

    def upload(self, outputs: int) -> None:
        """Follows `constrain`. Padding outputs have row -1."""
        upload = self._staging.upload
        buffers = self.on_device
        self._upload_rows()
        upload(buffers.output_rows, padded(self._sampled_rows, outputs, -1))
        upload(buffers.uniforms, self._uniforms[:outputs])
        upload(buffers.full_rows, self._full_rows[:outputs])
        self._upload_flagged(buffers.masked, self._masked[:outputs], buffers.masks, self._masks)
        self._upload_flagged(
            buffers.candidate_counts, self._candidate_counts[:outputs], buffers.candidates, self._candidates
        )

    def _upload_flagged(self, flags: Tensor, host_flags: NDArray[Any], rows: Tensor, host_rows: NDArray[Any]) -> None:
        self._staging.upload(flags, host_flags)
        if len(flagged := host_flags.nonzero()[0]):
            self._staging.upload(rows[int(flagged[0]) :], host_rows[flagged[0] : flagged[-1] + 1])

    def _upload_rows(self) -> None:
        upload = self._staging.upload
        buffers = self.on_device
        if self._new_rows:
            upload(buffers.settings, self._settings)
        for row in self._new_rows:
            if self._settings[row, ADJUSTED]:
                upload(buffers.seen[row], self._seen[row])
        for row in self._biased_rows:
            upload(buffers.bias[row], self._bias[row])
        indices = np.fromiter(self._changed_seen, np.int64)
        for first in range(0, len(indices), len(self._seen_indices)):
            self._upload_counts(indices[first : first + len(self._seen_indices)])
        self._new_rows.clear()
        self._biased_rows.clear()
        self._changed_seen.clear()

    def _upload_counts(self, indices: NDArray[np.int64]) -> None:
        self._staging.upload(self._seen_indices, indices)
        self._staging.upload(self._seen_values, self._seen.reshape(-1)[indices])
        size = len(indices)
        self._device.run(
            lambda: self.on_device.seen.view(-1).index_copy_(0, self._seen_indices[:size], self._seen_values[:size])
        )

    def _init_row(self, row: int, new_request: NewRequestData) -> None:
        super()._init_row(row, new_request)
        self._new_rows.add(row)

    def _write_bias(self, row: int) -> None:
        super()._write_bias(row)
        self._biased_rows.add(row)

    def _count(self, row: int, token: int) -> None:
        super()._count(row, token)
        if self._settings[row, ADJUSTED]:
            self._changed_seen.add(row * self.vocab_size + token)
