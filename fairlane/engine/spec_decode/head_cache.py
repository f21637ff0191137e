"""Which of a sequence's pages hold a draft head's keys and values.

The head's pool has the page numbers of the model's first cache group. Its entries need the model's hidden states, which
last one step, so a page that the head missed cannot be made up for. It is left out of the head's page table.
"""

from array import array
from collections.abc import Sequence as Tokens
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fairlane.engine.scheduler.sequence import Sequence
from fairlane.engine.spec_decode.head_plan import HeadChunk
from fairlane.engine.step_plan import Chunk, NewRequestData
from fairlane.engine_api import SamplingParams

_NEW_ROW = NewRequestData(SamplingParams(max_tokens=1), (), ())


@dataclass(eq=False)
class _Table:
    times_freed: int  # the sequence's page table's count, when this was made
    pages: "array[int]"
    skipped_blocks: int
    end: int  # the position of its next entry
    unverified: int = 0  # entries after those, of which only a GPU knows yet how many are for accepted tokens


class HeadCache:
    def __init__(self, page_tokens: int, target_groups: int) -> None:
        self._page_tokens = page_tokens
        self._target_groups = target_groups
        self._tables: WeakKeyDictionary[Sequence, _Table] = WeakKeyDictionary()
        self._row_tables: dict[int, _Table] = {}  # as the runner knows them
        self._block_hashes: dict[int, bytes] = {}  # of the pages that are full in the head's pool

    def extend(
        self, sequence: Sequence, start: int, feature_rows: Tokens[int], *, samples: bool, sampled: Tokens[int] = ()
    ) -> HeadChunk | None:
        """For the features of the tokens from `start`. After a gap, entries begin again with the next page.

        `sampled` stands for the last tokens, if they are still on a GPU. All but its first are unverified.
        """
        table = self._tables.get(sequence)
        if table is None or table.times_freed != sequence.kv.times_freed or table.end + table.unverified < start:
            table = self._tables[sequence] = self._new_table(sequence, -(-start // self._page_tokens))
        unverified = max(0, len(sampled) - 1)
        first, end = max(table.end, start), start + len(feature_rows) - unverified
        if first >= end:
            return None
        tokens = [*sequence.tokens[first + 1 : end if sampled else end + 1], *sampled]
        table.unverified = unverified
        chunk = self._chunk(sequence, first, tokens, feature_rows[first - start :], samples)
        filled = range(table.end // self._page_tokens, end // self._page_tokens)
        table.end = end
        if filled:
            pages = (table.pages[block - table.skipped_blocks] for block in filled)
            self._block_hashes |= zip(pages, sequence.kv.block_hashes(filled.start, filled.stop), strict=True)
        return chunk

    def guess(self, sequence: Sequence, depth: int, token: int, feature_row: int) -> HeadChunk:
        """For a draft token, whose entry a later `extend` overwrites."""
        return self._chunk(sequence, self._tables[sequence].end + depth, [token], [feature_row], samples=True)

    def _new_table(self, sequence: Sequence, blocks: int) -> _Table:
        hashes = sequence.kv.block_hashes(0, min(blocks, sequence.kv.computed_tokens // self._page_tokens))
        known = zip(sequence.kv.pages[:: self._target_groups], hashes, strict=False)
        pages = array("i", [page for page, block_hash in known if self._block_hashes.get(page) == block_hash])
        return _Table(sequence.kv.times_freed, pages, blocks - len(pages), blocks * self._page_tokens)

    def _chunk(
        self, sequence: Sequence, start: int, tokens: list[int], feature_rows: Tokens[int], samples: bool
    ) -> HeadChunk:
        table, row = self._tables[sequence], sequence.row
        assert row is not None
        end = min(start + len(tokens) + table.unverified, sequence.kv.slots)  # as the device may shift the chunk
        for block in range(len(table.pages) + table.skipped_blocks, -(-end // self._page_tokens)):
            table.pages.append(sequence.kv.pages[block * self._target_groups])
            self._block_hashes.pop(table.pages[-1], None)
        new_row = None if self._row_tables.get(row) is table else _NEW_ROW
        self._row_tables[row] = table
        skipped_tokens = table.skipped_blocks * self._page_tokens
        return HeadChunk(Chunk(row, start, tokens, table.pages, samples, new_row, evicted=skipped_tokens), feature_rows)
