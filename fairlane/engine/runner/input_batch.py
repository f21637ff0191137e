"""Lays a step plan out in the batch buffers that backends read."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.runner.adapter_rows import AdapterRows
from fairlane.engine.runner.slot_copier import SlotCopy
from fairlane.engine.step_plan import Chunk, StepPlan


class OutputLayout(NamedTuple):
    """All that sampling needs of a batch, kept while later steps fill it."""

    size: int
    last_outputs: dict[int, int]
    first_scored_outputs: dict[int, int]


class InputBatch(BatchLayout):
    """A batch in host memory. This is the one place that derives a token's position, KV slot and context."""

    def __init__(
        self,
        *,
        max_tokens: int,
        max_rows: int,
        max_pages: int,
        page_tokens: int,
        max_drafts: int = 0,
        groups: int = 1,
    ) -> None:
        super().__init__(
            max_tokens=max_tokens, max_rows=max_rows, max_pages=max_pages, max_drafts=max_drafts, groups=groups
        )
        self._groups = groups
        self.stale_pages: dict[int, slice] = {}  # by row: page table entries that changed since the last upload
        self.last_outputs: dict[int, int] = {}  # by row. A row has one more output for each draft token, before this
        self.first_scored_outputs: dict[int, int] = {}  # by row. Its other scored tokens' outputs follow
        self.page_tokens = page_tokens
        self._known_pages = [0] * max_rows
        self._evicted = [0] * max_rows  # as of each row's known pages
        self._adapter_rows = AdapterRows(self.token_segments, self.output_segments)
        # Small writes through numpy cost a tenth of what they cost through torch, and keep the GIL.
        self._tokens = self.tokens.numpy()
        self._positions = self.positions.numpy()
        self._slots = self.slots.numpy()
        self._context_lens = self.context_lens.numpy()
        self._tree_masks = self.tree_masks.numpy()
        self._token_rows = self.token_rows.numpy()
        self._chunk_starts = self.chunk_starts.numpy()
        self._output_indices = self.output_indices.numpy()
        self._full_outputs = self.full_outputs.numpy()
        self._sampled_outputs = self.sampled_outputs.numpy()
        self._page_tables = self.page_tables.numpy()
        self._states = self.states.numpy()

    def fill(self, plan: StepPlan) -> None:
        self.token_count = self.output_count = 0
        if self.has_trees:
            self._tree_masks[:] = 0
            self.has_trees = False
        for index, chunk in enumerate(plan.chunks):
            if chunk.new_request:
                self._adapter_rows.set_row(chunk.row, chunk.new_request.adapter_slot)
            if chunk.state:
                self._states[index] = chunk.state
            self._extend_page_table(chunk)
            self._append_tokens(chunk)
            if chunk.parents:
                self._mask_tree(chunk.parents)
            if chunk.scoring:
                self._append_scored_outputs(chunk, chunk.scoring.offset)
            if chunk.samples:
                self._append_outputs(chunk.row, 1 + chunk.drafts)
        lengths = [len(chunk.tokens) for chunk in plan.chunks]
        self._chunk_starts[1 : len(lengths) + 1] = list(accumulate(lengths))
        self.chunk_count = len(lengths)
        self.longest_chunk = max(lengths, default=0)
        self.has_adapters = self._adapter_rows.fill(plan.chunks)

    def accepted_copies(self, chunks: Iterable[Chunk]) -> list[SlotCopy]:
        """For chunks that verify this batch's drafts: what puts their accepted tokens' KV in their own slots."""
        copies: list[SlotCopy] = []
        for chunk in chunks:
            if parents := chunk.parents:
                first_token = self._output_indices.item(self.last_outputs[chunk.row]) + 1 - len(parents)
                path = [len(parents) - chunk.drafts - 1]
                while len(path) < len(chunk.tokens) - chunk.drafts:
                    path.append(parents[path[-1]])
                for token in (first_token + node for node in reversed(path)):
                    if skipped := self._tree_masks.item(token).bit_count():
                        slots = self._slots[:, token].tolist(), self._slots[:, token - skipped].tolist()
                        copies += map(SlotCopy, range(self._groups), *slots)
        return copies

    def save_outputs(self) -> OutputLayout:
        return OutputLayout(self.output_count, dict(self.last_outputs), dict(self.first_scored_outputs))

    def restore_outputs(self, layout: OutputLayout) -> None:
        self.output_count, self.last_outputs, self.first_scored_outputs = layout

    def choose_full(self, outputs: list[int]) -> None:
        self.full_count = len(outputs)
        self._full_outputs[: len(outputs)] = outputs

    def choose_sampled(self, outputs: list[int]) -> None:
        self.sampled_count = len(outputs)
        self._sampled_outputs[: len(outputs)] = outputs

    def _extend_page_table(self, chunk: Chunk) -> None:
        known = 0 if chunk.new_request or chunk.evicted != self._evicted[chunk.row] else self._known_pages[chunk.row]
        if known < (blocks := len(chunk.pages) // self._groups):
            pages = np.maximum(chunk.pages[known * self._groups :], 0)  # in place of NO_PAGE
            self._page_tables[:, chunk.row, known:blocks] = pages.reshape(-1, self._groups).T
            self._known_pages[chunk.row] = blocks
            self._evicted[chunk.row] = chunk.evicted
            self.stale_pages[chunk.row] = slice(0 if chunk.row in self.stale_pages else known, blocks)

    def _append_tokens(self, chunk: Chunk) -> None:
        """Causal attention: all three follow from the index in the sequence, and from how many have been evicted."""
        first = chunk.start - chunk.evicted
        begin = self.token_count
        self.token_count = begin + len(chunk.tokens)
        if len(chunk.tokens) == 1:  # a decode: scalar writes take a fraction of the time of array ones
            page, offset = divmod(first, self.page_tokens)
            self._tokens[begin] = chunk.tokens[0]
            self._token_rows[begin] = chunk.row
            self._positions[begin] = chunk.start
            for group in range(self._groups):
                self._slots[group, begin] = chunk.pages[page * self._groups + group] * self.page_tokens + offset
            self._context_lens[begin] = first + 1
            return
        span = slice(begin, self.token_count)
        indices = np.arange(first, first + len(chunk.tokens))
        pages, offsets = np.divmod(indices, self.page_tokens)
        self._tokens[span] = chunk.tokens
        self._token_rows[span] = chunk.row
        self._positions[span] = indices + chunk.evicted
        self._slots[:, span] = self._page_tables[:, chunk.row, pages] * self.page_tokens + offsets
        self._context_lens[span] = indices + 1

    def _mask_tree(self, parents: Sequence[int]) -> None:
        """For the last tokens that were appended. A node masks all back to its parent, and what that one masks."""
        masks = [0]  # the root's comes first
        for node, parent in enumerate(parents):
            gap = node - parent
            masks.append(masks[parent + 1] << gap | (1 << gap) - 2)
        span = slice(self.token_count - len(masks), self.token_count)
        self._tree_masks[span] = masks
        self._positions[span] -= np.bitwise_count(self._tree_masks[span])
        self.has_trees = True

    def _append_scored_outputs(self, chunk: Chunk, offset: int) -> None:
        first_token = self.token_count - len(chunk.tokens) + offset
        first = self.first_scored_outputs[chunk.row] = self.output_count
        self.output_count += chunk.scored_tokens
        self._output_indices[first : self.output_count] = np.arange(first_token, first_token + chunk.scored_tokens)

    def _append_outputs(self, row: int, count: int) -> None:
        """Asks for the hidden states of the last `count` tokens that were appended."""
        for token in range(self.token_count - count, self.token_count):
            self._output_indices[self.output_count] = token
            self.output_count += 1
        self.last_outputs[row] = self.output_count - 1
