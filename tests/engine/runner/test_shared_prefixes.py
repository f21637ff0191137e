"""Groups of decodes that share a prefix."""

import itertools
import random

import pytest

from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.runner.shared_prefixes import find_shared_prefixes
from fairlane.engine.step_plan import Chunk, StepPlan


def prefixes_of(chunks, page_tokens=16):
    batch = InputBatch(max_tokens=1000, max_rows=len(chunks), max_pages=500, page_tokens=page_tokens)
    batch.fill(StepPlan(chunks))
    return find_shared_prefixes(batch)


def decodes(tables):
    return [Chunk(row, 16 * len(pages) - 1, [0], pages, True) for row, pages in enumerate(tables)]


@pytest.mark.parametrize(("rows", "shared_pages"), [(7, 64), (40, 15)])
def test_few_decodes_or_a_short_prefix_make_no_group(rows, shared_pages):
    assert prefixes_of(decodes([[*range(shared_pages), *[100 + row] * 9] for row in range(rows)])) is None


def test_interleaved_decodes_are_grouped_with_those_that_share_the_most():
    tables = [[*range(20), *range(100 + row % 2 * 100, 180 + row % 2 * 100), 500 + row] for row in range(64)]
    groups, lens = prefixes_of(decodes(tables))
    assert [sorted(group) for group in groups.tolist()] == [list(range(0, 64, 2)), list(range(1, 64, 2))]
    assert set(lens) == {1600}


@pytest.mark.parametrize("seed", range(20))
def test_a_group_shares_every_page_of_its_prefix_and_writes_to_none(seed):
    rng, fresh, chunks = random.Random(seed), itertools.count(), []
    page_tokens = rng.choice([5, 16, 128])
    stems = [[next(fresh) for _ in range(1500 // page_tokens)] for _ in range(2)]
    for row in range(120):
        pages = [*rng.choice(stems)[: rng.randrange(200, 1500) // page_tokens], next(fresh)]
        if rng.random() < 0.02:
            pages[rng.randrange(len(pages))] = next(fresh)
        tokens = [0] * rng.choice([1, 1, 1, 3])
        chunks.append(Chunk(row, len(pages) * page_tokens - rng.randint(3, page_tokens), tokens, pages, True))
    rng.shuffle(chunks)
    groups, lens = prefixes_of(chunks, page_tokens)
    assert sorted(groups[groups >= 0]) == list(lens.nonzero()[0])
    assert len(groups) <= len(chunks) // 8
    for group in groups:
        (length,) = set(lens[group[group >= 0]])
        members = [chunks[index] for index in group if index >= 0]
        assert len({tuple(chunk.pages[: -(-length // page_tokens)]) for chunk in members}) == 1
        assert all(len(chunk.tokens) == 1 and chunk.start >= length for chunk in members)
