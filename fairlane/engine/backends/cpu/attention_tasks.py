"""Groups a step's tokens into attention tasks, so that rows which share a prefix read its pages together."""

import math
from typing import Any, Final, NamedTuple

import torch

from fairlane.engine.backends.base import AttentionParams
from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.cpu.attention_tiles import BLOCK_KEYS, MAX_ROWS, TILE_ROWS
from fairlane.engine.backends.cpu.compiler import Ints, kernel, native
from fairlane.engine.backends.cpu.program import Extent, Program
from fairlane.engine.backends.cpu.simd import as_ints

# A list of groups is their number, and then each: its number of tokens, the length of the prefix whose pages they all
# share, whether it is only a part of a chunk, and the tokens.
COUNT, COMMON, IS_SPLIT, TOKENS = range(4)
GROUP_SIZE: Final = TOKENS + MAX_ROWS
# A list of tasks is their number, and then each: a group, its first KV head and its number of KV heads.
TASK_SIZE: Final = 3

_TASKS_PER_THREAD: Final = 6  # at least, where tasks can be made smaller, so that the threads end together
_RUN_BYTES: Final = 16 << 10  # scattered runs of this length are read a quarter faster than those of 4 KiB


class AttentionTasks(NamedTuple):
    groups: torch.Tensor
    tasks: torch.Tensor
    split_tokens: torch.Tensor  # their number, and then those whose keys another group reads in the same step


class _Grouping(NamedTuple):
    span: Ints
    token_rows: Ints
    context_lens: Ints
    page_tables: Ints
    table_stride: int
    page_tokens: int
    unit_tokens: int  # whose heads fill whole tiles
    max_tokens: int  # of a group
    kv_heads: int
    run_heads: int  # whose entries make a run
    min_tasks: int
    groups: Ints
    tasks: Ints
    split_tokens: Ints


@native
def group_at(groups: Any, number: int) -> Any:
    return groups + (1 + number * GROUP_SIZE)


@native
def task_at(tasks: Any, number: int) -> Any:
    return tasks + (1 + number * TASK_SIZE)


@native
def _common_tokens(a: Any, token: int, other: int) -> int:
    """The length of two tokens' shared prefix, in whole blocks of pages that neither is writing to."""
    ours, theirs = (
        a.page_tables + a.token_rows[token] * a.table_stride,
        a.page_tables + a.token_rows[other] * a.table_stride,
    )
    pages, longest = 0, (min(a.context_lens[token], a.context_lens[other]) - 1) // a.page_tokens
    while pages < longest and ours[pages] == theirs[pages]:
        pages += 1
    common: int = pages * a.page_tokens // BLOCK_KEYS * BLOCK_KEYS
    return common


@native
def _gather_decodes(a: Any, group: Any, decodes: Any, count: int, max_tokens: int) -> None:
    """Moves into a group the `decodes` that share the longest prefix with its token, and sets them to -1."""
    while group[COUNT] < max_tokens:
        best, longest = -1, 0
        for i in range(count):
            common = _common_tokens(a, group[TOKENS], decodes[i]) if decodes[i] >= 0 else 0
            if common > longest:
                best, longest = i, common
            if 4 * longest > 3 * (a.context_lens[group[TOKENS]] - BLOCK_KEYS):  # good enough, and it ends the search
                break
        if best < 0 or 2 * longest < group[COMMON]:
            return
        group[COMMON] = min(group[COMMON], longest) if group[COUNT] > 1 else longest
        group[TOKENS + group[COUNT]], decodes[best] = decodes[best], -1
        group[COUNT] += 1


@native
def _new_group(a: Any, token: int, count: int, is_split: bool) -> Any:
    group = group_at(a.groups, a.groups[0])
    group[COUNT], group[COMMON], group[IS_SPLIT] = count, 0, is_split
    for i in range(count):
        group[TOKENS + i] = token + i
        if is_split:
            a.split_tokens[0] += 1
            a.split_tokens[a.split_tokens[0]] = token + i
    a.groups[0] += 1
    return group


@native
def _list_tasks(a: Any) -> None:
    """A group of few tokens is bound by memory, so its tasks take several KV heads, whose entries are adjacent."""
    most_heads = max(1, min(a.run_heads, a.groups[0] * a.kv_heads // a.min_tasks))
    a.tasks[0] = 0
    for kv_head in range(a.kv_heads):
        for number in range(a.groups[0]):
            heads = min(most_heads, a.max_tokens // group_at(a.groups, number)[COUNT])
            if kv_head % heads == 0:
                task = task_at(a.tasks, a.tasks[0])
                task[0], task[1], task[2] = number, kv_head, min(heads, a.kv_heads - kv_head)
                a.tasks[0] += 1


@kernel(_Grouping)
def _group(a: Any, _: int, scratch: Any) -> None:
    """Serial, and small beside attention."""
    decodes, count, token, tokens = as_ints(scratch), 0, 0, a.span[1]
    min_groups = -(-a.min_tasks // a.kv_heads)
    max_tokens = min(a.max_tokens, max(1, tokens // (min_groups * a.unit_tokens)) * a.unit_tokens)
    a.groups[0] = a.split_tokens[0] = 0
    while token < tokens:
        stop = token + 1
        while stop < tokens and a.token_rows[stop] == a.token_rows[token]:
            stop += 1
        if stop == token + 1:
            decodes[count] = token
            count += 1
        for first in range(token, stop if stop > token + 1 else token, max_tokens):
            _new_group(a, first, min(max_tokens, stop - first), stop - token > max_tokens)
        token = stop
    for i in range(count):
        if decodes[i] >= 0:
            _gather_decodes(a, _new_group(a, decodes[i], 1, False), decodes + (i + 1), count - i - 1, max_tokens)
    _list_tasks(a)


def group_tokens(program: Program, batch: BatchLayout, layer: AttentionParams, threads: int) -> AttentionTasks:
    layout, group_size = layer.layout, layer.heads // layer.layout.kv_heads
    sizes = GROUP_SIZE, layout.kv_heads * TASK_SIZE, 1
    lists = AttentionTasks(*(torch.zeros(1 + batch.max_tokens * size, dtype=torch.int32) for size in sizes))
    arguments = _Grouping(
        span=program.span(Extent.TOKENS),
        token_rows=batch.token_rows,
        context_lens=batch.context_lens,
        page_tables=batch.page_tables[layer.cache_group],
        table_stride=batch.page_tables.stride(1),
        page_tokens=layout.page_tokens,
        unit_tokens=math.lcm(group_size, TILE_ROWS) // group_size,
        max_tokens=max(1, MAX_ROWS // group_size),
        kv_heads=layout.kv_heads,
        run_heads=-(-_RUN_BYTES * layout.kv_heads // layout.page_bytes),
        min_tasks=_TASKS_PER_THREAD * threads,
        **lists._asdict(),
    )
    program.launch(_group, arguments, Extent.TOKENS, rows_per_task=batch.max_tokens, scratch_floats=batch.max_tokens)
    return lists
