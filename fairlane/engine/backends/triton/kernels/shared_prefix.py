"""Attention of a group of decodes over the prefix whose pages they share, as in Hydragen and FlashInfer's cascade.

The group's queries fill prefill tiles, so the prefix is read once and the tensor cores bound it. Each split of it
leaves a part for every decode, which is merged with the parts of that decode's own keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fairlane.engine.backends.triton.kernels.softmax import load_tails, online_softmax


class Prefixes(NamedTuple):
    groups: Tensor  # [group, nth]: a chunk of one token, or -1 after the group's last
    lens: Tensor  # [chunk]: the keys that it shares with its group, a multiple of a tile's; or 0


@triton.jit(do_not_specialize=["table_stride", "first_part", "splits", "part_rows"])
def attend_prefix(
    queries: tl.tensor, pool: tl.tensor, tables: tl.tensor, starts: tl.tensor, token_rows: tl.tensor,
    groups: tl.tensor, prefix_lens: tl.tensor, parts: tl.tensor, part_totals: tl.tensor,
    table_stride: tl.tensor, first_part: tl.tensor, splits: tl.tensor, part_rows: tl.tensor, scale: tl.tensor,
    PAGE: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, ENTRY: tl.constexpr, STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    MEMBERS: tl.constexpr, NATIVE: tl.constexpr, ROWS: tl.constexpr, DIMS: tl.constexpr, KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is [KV head, (tile, split), group]. A chunk's parts begin at `first_part + chunk * splits`."""
    kv_head, tile, split = tl.program_id(0), tl.program_id(1) // splits, tl.program_id(1) % splits
    members = groups + tl.program_id(2) * MEMBERS
    leader = tl.load(members + tile * ROWS // GROUP)
    if leader < 0:
        return
    length = tl.load(prefix_lens + leader)
    row, dim = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    chunk = tl.load(members + row // GROUP, row < MEMBERS * GROUP, -1)
    inside = (chunk >= 0)[:, None] & (dim < HEAD)
    head = (tl.load(starts + chunk, chunk >= 0, 0) * KV_HEADS + kv_head) * GROUP + row % GROUP
    acc, totals = online_softmax(
        tl.load(queries + head[:, None] * (HEAD + TAIL) + dim, inside, 0.0),
        load_tails(queries, head, chunk >= 0, HEAD, TAIL) if TAIL > 0 else None,
        tl.zeros([ROWS], tl.int32) + (length - 1), None,
        pool + kv_head * ENTRY, tables + tl.load(token_rows + tl.load(starts + leader)).to(tl.int64) * table_stride,
        length // KEYS * split // splits * KEYS, length // KEYS * (split + 1) // splits * KEYS,
        length, scale, PAGE, HEAD, TAIL, STRIDE, NATIVE, False, KEYS, STAGES,
    )  # fmt: skip
    chunk = tl.load(members + row // GROUP, row < MEMBERS * GROUP, -1, volatile=True)  # again, to spare registers
    part = ((first_part + chunk * splits + split) * KV_HEADS + kv_head) * part_rows + row % GROUP
    tl.store(parts + part.to(tl.int64)[:, None] * HEAD + dim, acc, (chunk >= 0)[:, None] & (dim < HEAD))
    tl.store(part_totals + part, totals, chunk >= 0)
