"""Verifies a head's drafts on the device, and keeps there all that the next step needs of the outcome.

Every node of every draft is an output of one sampler launch, with its own position's random number and with its path
counted toward the penalties. A node is accepted if each token on its path is the one that was sampled at its parent.
"""

from collections.abc import Sequence
from functools import partial
from typing import Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fairlane.engine.runner.device import Device
from fairlane.engine.runner.device_buffers import DeviceBatch, DeviceSamplingState, DeviceSlotCopier, Download
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.runner.staging import StagingRing
from fairlane.engine.spec_decode.device_head_plan import MAX_DEPTH, RANKS
from fairlane.engine.step_plan import PLACEHOLDER, ROOT, Chunk, StepResult

# Columns of the table. A path has MAX_DEPTH + 1 entries: its root, its nodes, and then its last node again.
_LAST_OUTPUT: Final = 0  # no reference names it, so none is equal to PLACEHOLDER
_ACCEPTED: Final = 1
_SAMPLED: Final = 2
_FEATURE_ROWS: Final = _SAMPLED + MAX_DEPTH + 1
_CANDIDATES: Final = _FEATURE_ROWS + MAX_DEPTH + 1
_COLUMNS: Final = _CANDIDATES + MAX_DEPTH * RANKS

# Columns of an output's description.
_TOKEN, _DEPTH, _PATH = range(3)  # its index in the batch; and the outputs on its path


class DeviceDrafts:
    """A table with a line for each chunk that the last step sampled. A reference is the complement of an index in it.

    A step calls `refer` before its layers, `prepare` and `verify` around its sampler, and later `collect`. Their few
    dozen small kernels have no graph, as the host launches them while the device is busy with a step's layers.
    """

    def __init__(
        self, host: InputBatch, batch: DeviceBatch, sampling: DeviceSamplingState, device: Device, staging: StagingRing
    ) -> None:
        self._host = host
        self._batch = batch
        self._sampling = sampling
        self._device = device
        self._staging = staging
        rows = host.max_rows
        self._host_table = torch.zeros(rows, _COLUMNS, dtype=torch.int32)
        with device.where:
            self._table = torch.zeros(rows, _COLUMNS, dtype=torch.int32)
            self._described = torch.zeros(rows, _PATH + MAX_DEPTH + 1, dtype=torch.int64)
            self._tree_lines = torch.zeros(rows, dtype=torch.int64)
            self._paths = sampling.on_device.paths = torch.zeros(rows, 1 + MAX_DEPTH, dtype=torch.int32)
        self._download = Download(device, (self._host_table, self._table))
        # Of the last step that was sampled.
        self._lines: dict[int, int] = {}  # by row
        self._drafted: dict[int, tuple[Chunk, int]] = {}  # by row: its chunk, and its first node's output
        self._output_paths: list[list[int]] = []  # by output, if the step has drafts

    # References.

    def accepted(self, row: int) -> int:
        return self._reference(self._lines[row], _ACCEPTED)

    def sampled(self, row: int, depth: int = MAX_DEPTH) -> int:
        return self._reference(self._lines[row], _SAMPLED + depth)

    def feature_row(self, row: int, depth: int = MAX_DEPTH) -> int:
        return self._reference(self._lines[row], _FEATURE_ROWS + depth)

    def candidate(self, output: int, depth: int, rank: int) -> int:
        return self._reference(output, _CANDIDATES + depth * RANKS + rank)

    def candidates(self, outputs: int, depth: int) -> Tensor:
        """Where a head writes them: [output, rank]."""
        first = _CANDIDATES + depth * RANKS
        return self._table[:outputs, first : first + RANKS]

    def resolve(self, numbers: Tensor) -> None:
        """On the device: replaces the references among them. A row that has failed has token 0."""
        found = self._table.view(-1)[(~numbers).clamp(min=0)].clamp(min=0)
        numbers.copy_(torch.where(numbers < 0, found, numbers))

    # A step.

    def is_shifted(self, chunk: Chunk) -> bool:
        """Whether it follows drafts that are still being verified."""
        return chunk.tokens[0] == PLACEHOLDER and chunk.row in self._drafted

    def refer(self, chunks: Sequence[Chunk], size: int) -> NDArray[np.int32]:
        """For the batch that the host has just filled: gives shifted chunks their roots, and each token its shift."""
        tokens, shifts = self._host.tokens.numpy(), np.zeros(size, np.int32)
        for chunk, first in zip(chunks, self._host.chunk_starts.tolist(), strict=False):
            if self.is_shifted(chunk):
                tokens[first] = self.sampled(chunk.row)
                shifts[first : first + len(chunk.tokens)] = self.accepted(chunk.row)
        return shifts

    def prepare(self, chunks: Sequence[Chunk]) -> list[int]:
        """Follows the sampling state's, for the chunks that sample. Returns the hidden states of the added outputs."""
        had_drafts = bool(self._output_paths)
        self._lines = {chunk.row: line for line, chunk in enumerate(chunks)}
        self._drafted = {}
        self._output_paths = []
        if not any(chunk.max_accepted for chunk in chunks):
            if had_drafts:
                self._device.run(self._paths.zero_)
            return []
        hidden = [self._host.last_outputs[chunk.row] - chunk.drafts for chunk in chunks]
        paths = self._output_paths = [[line] for line in range(len(chunks))]
        for line, chunk in enumerate(chunks):
            if chunk.drafts:
                first = len(paths)
                self._drafted[chunk.row] = chunk, first
                for node, parent in enumerate(chunk.parents or range(ROOT, chunk.drafts - 1)):
                    paths.append([*paths[line if parent == ROOT else first + parent], first + node])
                    hidden.append(hidden[line] + 1 + node)
                    self._sampling.add_output(chunk.row, chunk.end + len(paths[-1]) - 1)
        described = [
            [token, len(path) - 1, *path, *path[-1:] * (MAX_DEPTH + 1 - len(path))]
            for token, path in zip(self._host.output_indices.numpy()[hidden].tolist(), paths, strict=True)
        ]
        self._staging.upload(self._described, np.array(described, np.int64))
        self._device.run(partial(self._write_paths, len(paths)))
        return hidden[len(chunks) :]

    def verify(self, copier: DeviceSlotCopier) -> None:
        if not self._drafted:
            self._device.run(self._keep_sampled)
            return
        self._device.run(partial(self._walk, len(self._lines), len(self._output_paths)))
        if trees := [self._lines[row] for row, (chunk, _) in self._drafted.items() if chunk.parents]:
            self._staging.upload(self._tree_lines, np.array(trees, np.int64))
            self._device.run(partial(self._move_kv, copier, len(trees)))
        self._download.start()

    def collect(self, result: StepResult) -> None:
        """Follows the sampling state's, which gave each row its first token."""
        self._download.finish()
        last_outputs = self._host_table.numpy()[:, _LAST_OUTPUT]
        for row, (_, first) in self._drafted.items():
            outputs = self._output_paths[last_outputs.item(self._lines[row])][1:]
            result.accepted_nodes[row] = [output - first for output in outputs]
            for output in outputs:
                result.tokens[row].append(self._sampling.take(output, row))

    def _reference(self, line: int, column: int) -> int:
        return ~(line * _COLUMNS + column)

    def _write_paths(self, outputs: int) -> None:
        described = self._described[:outputs]
        self._paths[:outputs, 0].copy_(described[:, _DEPTH])
        self._paths[:outputs, 1:].copy_(self._batch.tokens[described[:, _TOKEN]][described[:, _PATH + 1 :]])

    def _keep_sampled(self) -> None:
        self._table[:, _SAMPLED:_FEATURE_ROWS].copy_(self._sampling.on_device.tokens[:, :1])

    def _walk(self, lines: int, outputs: int) -> None:
        """A node that sampled no token is not accepted. The next step has it as its root, and the row fails there."""
        described, table = self._described[:outputs], self._table[:lines]
        sampled, paths = self._sampling.on_device.tokens[:outputs, 0], described[:, _PATH:]
        agrees = (sampled[paths[:, :-1]] == self._paths[:outputs, 1:]) | (paths[:, :-1] == paths[:, 1:])
        reached = torch.where(agrees.all(1) & (sampled >= 0), paths[:, -1], 0)
        last = paths[:lines, 0].scatter_reduce(0, paths[:, 0], reached, "amax")  # a child's output follows its parent's
        accepted = described[last]
        table[:, _LAST_OUTPUT].copy_(last)
        table[:, _ACCEPTED].copy_(accepted[:, _DEPTH])
        table[:, _SAMPLED:_FEATURE_ROWS].copy_(sampled[accepted[:, _PATH:]])
        table[:, _FEATURE_ROWS:_CANDIDATES].copy_(described[:, _TOKEN][accepted[:, _PATH:]])

    def _move_kv(self, copier: DeviceSlotCopier, trees: int) -> None:
        """A node belongs as many slots after the root's as its position is past the root's."""
        tokens = self._table[self._tree_lines[:trees]][:, _FEATURE_ROWS:_CANDIDATES]
        positions, slots = self._batch.positions[tokens], self._batch.slots
        targets = tokens[:, :1] + positions[:, 1:] - positions[:, :1]
        copier.move(slots[:, tokens[:, 1:]], slots[:, targets])
