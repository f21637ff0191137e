"""Finds the decodes whose page tables begin alike, so that a GPU reads those pages once for a whole group."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairlane.engine.backends.batch_layout import MAX_PREFIX_GROUP, MIN_PREFIX_GROUP, PREFIX_UNIT_TOKENS
from fairlane.engine.runner.input_batch import InputBatch

MIN_PREFIX_TOKENS: Final = 256  # a shorter one is not worth another launch in every layer


class SharedPrefixes(NamedTuple):
    """As `BatchLayout` has them."""

    groups: NDArray[np.int32]
    lens: NDArray[np.int32]


def find_shared_prefixes(batch: InputBatch) -> SharedPrefixes | None:
    starts = batch.chunk_starts.numpy()[: batch.chunk_count + 1]
    whole_pages = (batch.context_lens.numpy()[starts[:-1]] - 1) // batch.page_tokens  # that are not being written
    min_pages = -(-MIN_PREFIX_TOKENS // batch.page_tokens)
    (chunks,) = np.nonzero((np.diff(starts) == 1) & (whole_pages >= min_pages))
    if len(chunks) < MIN_PREFIX_GROUP:
        return None
    tables, rows = batch.page_tables.numpy()[0], batch.token_rows.numpy()[starts[:-1]]
    groups, lens = [], np.zeros(batch.chunk_count, np.int32)
    for group in _likely_groups(tables, rows, chunks, min_pages, int(whole_pages[chunks].max())):
        own = tables[rows[group], : whole_pages[group].min()]
        common_pages = int(np.argmin(np.append((own == own[0]).all(0), False)))
        if common_pages >= min_pages:
            lens[group] = common_pages * batch.page_tokens // PREFIX_UNIT_TOKENS * PREFIX_UNIT_TOKENS
            groups.append(np.pad(group, (0, MAX_PREFIX_GROUP - len(group)), constant_values=-1))
    return SharedPrefixes(np.array(groups, np.int32), lens) if groups else None


def _likely_groups(
    tables: NDArray[np.int32], rows: NDArray[np.int32], chunks: NDArray[np.intp], min_pages: int, max_pages: int
) -> list[NDArray[np.intp]]:
    """Sorts by the pages at doubling depths, so that those which share the most are neighbours."""
    depths = [(min_pages << power) - 1 for power in range((max_pages // min_pages).bit_length())]
    probes = tables[rows[chunks, None], depths]
    order = np.lexsort(probes.T[::-1])
    (changes,) = np.nonzero(np.diff(probes[order, 0]))
    runs = [run for run in np.split(chunks[order], changes + 1) if len(run) >= MIN_PREFIX_GROUP]
    return [group for run in runs for group in np.array_split(run, -(-len(run) // MAX_PREFIX_GROUP))]
