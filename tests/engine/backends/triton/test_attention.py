"""The cache write and attention against the reference: ragged chunks, shuffled pages, and NaN wherever nothing is."""

import random
from dataclasses import replace

import pytest
import torch

from fairlane.engine.backends import fp8
from fairlane.engine.backends.base import AttentionParams, NormParams
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.layers.rope import RopeConfig, cos_sin_cache
from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.runner.shared_prefixes import find_shared_prefixes
from fairlane.engine.step_plan import Chunk, StepPlan
from tests.support.fp8_cases import HARD_NUMBERS
from tests.support.gpu import DEVICE, DTYPES, TOLERANCES, assert_close, batch_on_device
from tests.support.trees import random_parents

KV_DTYPES = [*DTYPES, fp8.CODES]
REFERENCE, TRITON = ReferenceBackend(), TritonBackend(torch.float32, DEVICE.where, DEVICE.chip)
# (tokens already there, new tokens): decodes at and around page edges, a draft verification, and prefills.
RAGGED = [(0, 1), (15, 1), (16, 1), (63, 1), (64, 1), (126, 4), (0, 37), (29, 6), (70, 45)]


class Case:
    """One layer and one batch, for both backends."""

    def __init__(
        self,
        spans,
        kv_dtype,
        *,
        head_dim=64,
        heads=6,
        kv_heads=2,
        page_tokens=16,
        window=None,
        normed=False,
        trees=None,
    ):
        """`trees` has the parents of a row's last tokens."""
        torch.manual_seed(0)
        layout, longest = KvLayout(page_tokens, kv_heads, head_dim, kv_dtype), max(map(sum, spans))
        each = -(-longest // page_tokens)
        pages = random.Random(0).sample(range(1, each * len(spans) + 1), each * len(spans))
        pool = REFERENCE.allocate_cache(layout.shape(len(pages) + 1), kv_dtype)
        pool.fill_(0xFF if layout.scaled else torch.nan)  # such bytes are NaN as codes and as scales
        chunks = []
        for row, (old, new) in enumerate(spans):
            own, at = pages[row * each :][: -(-(old + new) // page_tokens)], torch.arange(old)
            earlier = torch.randn(2, old, kv_heads, head_dim) * torch.rand(2, old, kv_heads, 1).mul(2)
            layout.write(pool, torch.tensor(own)[at // page_tokens], at % page_tokens, *earlier)
            parents = (trees or {}).get(row)
            chunks.append(Chunk(row, old, [0] * new, own, True, drafts=len(parents or ()), parents=parents))
        self.batch = InputBatch(
            max_tokens=sum(new for _, new in spans), max_rows=len(spans), max_pages=each, page_tokens=page_tokens
        )
        self.batch.fill(StepPlan(chunks[::-1]))
        norms = [NormParams(torch.randn(head_dim), 1e-6) if normed else None for _ in range(2)]
        angles = cos_sin_cache(RopeConfig("default", longest), head_dim, longest)
        self.layer = AttentionParams(heads, head_dim**-0.5, window, angles, *norms, layout, pool)
        self.qkv = torch.randn(self.batch.token_count, (heads + 2 * kv_heads) * head_dim)
        self.tolerance = TOLERANCES[torch.float16 if layout.scaled else kv_dtype]

    def on_device(self):
        layer, to_device = self.layer, lambda tensor: tensor.to(DEVICE.where, copy=True)
        norms = {
            name: norm and NormParams(to_device(norm.weight), norm.eps)
            for name, norm in vars(layer).items()
            if name.endswith("_norm")
        }
        return batch_on_device(self.batch), replace(
            layer,
            cos_sin_cache=to_device(layer.cos_sin_cache),
            pages=to_device(layer.pages),
            sinks=None if layer.sinks is None else to_device(layer.sinks),
            **norms,
        )

    def check_attention(self):
        dtype = torch.float16 if self.layer.layout.scaled else self.layer.layout.dtype
        queries = REFERENCE.rope_and_cache(self.batch, self.qkv, self.layer).to(dtype)
        batch, layer = self.on_device()
        ours = TRITON.attend(batch, queries.to(DEVICE.where), layer)
        assert_close(ours, REFERENCE.attend(self.batch, queries.float(), self.layer), self.tolerance)


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("head_dim", [30, 64, 96, 128])
def test_a_ragged_batch_matches_the_reference(kv_dtype, head_dim):
    Case(RAGGED, kv_dtype, head_dim=head_dim).check_attention()


@pytest.mark.parametrize("kv_dtype", [torch.float32, fp8.CODES])
@pytest.mark.parametrize(
    "shape",
    [
        {"window": 1},
        {"window": 21},
        {"page_tokens": 1, "heads": 2},
        {"page_tokens": 5, "heads": 7, "kv_heads": 1, "head_dim": 10},
        {"page_tokens": 128, "heads": 20, "kv_heads": 1},
    ],
    ids=str,
)
def test_windows_and_odd_shapes_match_the_reference(kv_dtype, shape):
    Case(RAGGED, kv_dtype, **shape).check_attention()


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize(
    ("spans", "window"),
    [([(1500, 1)], None), ([(254, 4), (3, 1), (700, 1), (300, 9)], None), ([(894, 5), (200, 1)], 385)],
    ids=["alone", "a-draft-across-a-split", "window"],
)
def test_long_contexts_are_split_and_merged(kv_dtype, spans, window):
    Case(spans, kv_dtype, window=window).check_attention()


@pytest.mark.parametrize(
    ("kv_dtype", "shape"),
    [
        (torch.float32, {"heads": 2}),
        (fp8.CODES, {}),
        (torch.float32, {"window": 3}),
        (torch.float32, {"window": 40, "heads": 14}),
    ],
    ids=str,
)
def test_a_trees_nodes_see_only_their_paths(kv_dtype, shape):
    """In decode tiles, across a split, and in prefill tiles that begin inside a tree."""
    rng, spans = random.Random(0), [(0, 4), (254, 5), (25, 17), (40, 1), (61, 17), (90, 9), (7, 20)]
    trees = {row: random_parents(rng, spans[row][1] - 1) for row in (0, 1, 2, 5)} | {4: [-1] * 15 + [0]}
    Case(spans, kv_dtype, head_dim=16, trees=trees, **shape).check_attention()


def test_a_sink_is_counted_once_whether_or_not_the_context_is_split():
    case = Case([(900, 1), (0, 1), (20, 30)], torch.float32, head_dim=16)
    case.layer = replace(case.layer, sinks=torch.linspace(-2, 9, 6))
    case.check_attention()


@pytest.mark.parametrize("kv_dtype", [torch.float32, fp8.CODES])
def test_pages_that_have_left_the_window_may_hold_anything(kv_dtype):
    case = Case([(126, 1), (61, 20)], kv_dtype, window=5, page_tokens=4)
    case.batch.page_tables[0, 0, :30] = case.batch.page_tables[0, 1, :14] = 0
    case.check_attention()


@pytest.mark.parametrize("seed", range(3))
def test_splits_cover_any_mix_of_contexts_once(seed):
    rng = random.Random(seed)
    spans = [(int(1400 ** rng.random()), rng.choice([1, 1, 3, 8, 9])) for _ in range(17)] + [(1400, 2)]
    rng.shuffle(spans)
    Case(spans, torch.float32, heads=4, head_dim=16, window=[None, 700, 190][seed]).check_attention()


@pytest.mark.parametrize(
    ("kv_dtype", "shape"),
    [
        *((dtype, {"heads": 2, "kv_heads": 2}) for dtype in KV_DTYPES),
        (torch.float32, {"heads": 7, "kv_heads": 1, "page_tokens": 5, "head_dim": 10}),
        (torch.float32, {"heads": 1, "kv_heads": 1, "window": 60}),
    ],
    ids=str,
)
def test_decodes_that_share_a_prefix_match_the_reference(kv_dtype, shape):
    case = Case([*[(320, 1)] * 7, (700, 1), (330, 3), *[(290, 1)] * 9, (40, 20), (300, 1)], kv_dtype, **shape)
    batch, page_tokens = case.batch, case.layer.layout.page_tokens
    batch.page_tables[0, :9, : 320 // page_tokens] = batch.page_tables[0, 0, : 320 // page_tokens].clone()
    batch.page_tables[0, 9:18, : 275 // page_tokens] = batch.page_tables[0, 9, : 275 // page_tokens].clone()
    groups, lens = find_shared_prefixes(batch)
    assert sorted(lens) == [0] * 3 + [256] * 9 + [320] * 8
    batch.prefix_groups[:], batch.prefix_lens[:] = torch.from_numpy(groups), torch.from_numpy(lens)
    batch.prefix_group_count = len(groups)
    case.check_attention()


@pytest.mark.long
def test_a_long_context_among_hundreds_of_chunks_matches_the_reference():
    spans = [*[(2, 1)] * 258, (2100, 1), (0, 20)]
    Case(spans, torch.float32, heads=1, kv_heads=1, head_dim=16, page_tokens=64).check_attention()


@pytest.mark.parametrize("size", [1e-4, 1e3])
def test_fp8_values_keep_their_precision_at_any_size(size):
    case = Case([(0, 90)], fp8.CODES)
    case.qkv[:, 8 * 64 :] *= size
    case.check_attention()


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
@pytest.mark.parametrize("shape", [{"head_dim": 128}, {"head_dim": 96, "normed": True, "page_tokens": 5}], ids=str)
def test_rope_and_the_cache_write_touch_only_their_own_slots(kv_dtype, shape):
    case = Case(RAGGED, kv_dtype, **shape)
    (batch, layer), layout = case.on_device(), case.layer.layout
    queries = TRITON.rope_and_cache(batch, case.qkv.to(DEVICE.where), layer)
    assert_close(queries, REFERENCE.rope_and_cache(case.batch, case.qkv, case.layer), case.tolerance)
    everywhere = torch.cartesian_prod(torch.arange(len(layer.pages)), torch.arange(layout.page_tokens)).T
    (keys, values), expected = (layout.read(pool, *everywhere) for pool in (layer.pages.cpu(), case.layer.pages))
    torch.testing.assert_close(values, expected[1], atol=0, rtol=0, equal_nan=True)
    # A key's last bit depends on the order of a sum, and may then round the other way.
    close = torch.isclose(keys, expected[0], atol=1e-5, rtol=1e-5, equal_nan=True)
    assert close[~keys.isnan()].float().mean() > 0.995
    step = 1 / 7 if layout.scaled else case.tolerance
    torch.testing.assert_close(keys, expected[0], atol=1e-4, rtol=step, equal_nan=True)


def test_fp8_pages_are_the_references_byte_for_byte():
    case = Case([(0, 1)] * 25, fp8.CODES, heads=1, kv_heads=1)  # at position 0, rope changes nothing
    numbers = torch.cat([HARD_NUMBERS, torch.zeros(25 * 63 - len(HARD_NUMBERS))]).view(25, 63)
    case.qkv = torch.cat([numbers, torch.full((25, 1), 448)], 1).repeat(1, 3)
    case.qkv[:, 64:128] = case.qkv[:, 64:128].abs() * 0.37
    batch, layer = case.on_device()
    TRITON.rope_and_cache(batch, case.qkv.to(DEVICE.where), layer)
    REFERENCE.rope_and_cache(case.batch, case.qkv, case.layer)
    assert torch.equal(layer.pages.cpu(), case.layer.pages)


def test_positions_and_slots_are_read_apart_from_the_context():
    case = Case(RAGGED, torch.float32)
    case.batch.positions[:] = case.batch.positions.flip(0)
    case.batch.slots[:] = case.batch.slots.roll(1)
    batch, layer = case.on_device()
    queries = TRITON.rope_and_cache(batch, case.qkv.to(DEVICE.where), layer)
    assert_close(queries, REFERENCE.rope_and_cache(case.batch, case.qkv, case.layer), case.tolerance)
    torch.testing.assert_close(layer.pages.cpu(), case.layer.pages, atol=1e-5, rtol=0, equal_nan=True)
    case.check_attention()


def test_padding_writes_to_no_page():
    case = Case([(3, 2)], torch.float16)
    case.batch.slots[:] = -1
    batch, layer = case.on_device()
    TRITON.rope_and_cache(batch, case.qkv.to(DEVICE.where), layer)
    assert torch.equal(layer.pages.cpu().view(torch.int16), case.layer.pages.view(torch.int16))
