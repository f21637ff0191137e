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

# A list of tasks is their number, and then each: its number of tokens, the length of the prefix whose pages they all
# share, and the tokens.
COUNT, COMMON, TOKENS = range(3)
TASK_SIZE: Final = TOKENS + MAX_ROWS

_TASKS_PER_THREAD: Final = 6  # at least, where tasks can be made smaller, so that the threads end together


class _Grouping(NamedTuple):
    span: Ints
    token_rows: Ints
    context_lens: Ints
    page_tables: Ints
    table_stride: int
    page_tokens: int
    unit_tokens: int  # whose heads fill whole tiles
    max_tokens: int  # of a task
    min_tasks: int  # for each KV head
    tasks: Ints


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
def _gather_decodes(a: Any, task: Any, decodes: Any, count: int, max_tokens: int) -> None:
    """Moves into a task the `decodes` that share the longest prefix with its token, and sets them to -1."""
    while task[COUNT] < max_tokens:
        best, longest = -1, 0
        for i in range(count):
            common = _common_tokens(a, task[TOKENS], decodes[i]) if decodes[i] >= 0 else 0
            if common > longest:
                best, longest = i, common
            if 4 * longest > 3 * (a.context_lens[task[TOKENS]] - BLOCK_KEYS):  # good enough, and it ends the search
                break
        if best < 0 or 2 * longest < task[COMMON]:
            return
        task[COMMON] = min(task[COMMON], longest) if task[COUNT] > 1 else longest
        task[TOKENS + task[COUNT]], decodes[best] = decodes[best], -1
        task[COUNT] += 1


@native
def _new_task(a: Any, token: int) -> Any:
    task = task_at(a.tasks, a.tasks[0])
    task[COUNT], task[COMMON], task[TOKENS] = 1, 0, token
    a.tasks[0] += 1
    return task


@kernel(_Grouping)
def _group(arguments: Any, _: int, scratch: Any) -> None:
    """Serial, and small beside attention."""
    a = arguments[0]
    decodes, count, token, tokens = as_ints(scratch), 0, 0, a.span[1]
    max_tokens = min(a.max_tokens, max(1, tokens // (a.min_tasks * a.unit_tokens)) * a.unit_tokens)
    a.tasks[0] = 0
    while token < tokens:
        stop = token + 1
        while stop < tokens and a.token_rows[stop] == a.token_rows[token]:
            stop += 1
        if stop == token + 1:
            decodes[count] = token
            count += 1
        for first in range(token, stop if stop > token + 1 else token, max_tokens):
            task = _new_task(a, first)
            task[COUNT] = min(max_tokens, stop - first)
            for i in range(task[COUNT]):
                task[TOKENS + i] = first + i
        token = stop
    for i in range(count):
        if decodes[i] >= 0:
            _gather_decodes(a, _new_task(a, decodes[i]), decodes + (i + 1), count - i - 1, max_tokens)


def group_tokens(program: Program, batch: BatchLayout, layer: AttentionParams, threads: int) -> torch.Tensor:
    group_size = layer.heads // layer.layout.kv_heads
    tasks = torch.zeros(1 + batch.max_tokens * TASK_SIZE, dtype=torch.int32)
    arguments = _Grouping(
        span=program.span(Extent.TOKENS),
        token_rows=batch.token_rows,
        context_lens=batch.context_lens,
        page_tables=batch.page_tables[layer.cache_group],
        table_stride=batch.page_tables.stride(1),
        page_tokens=layer.layout.page_tokens,
        unit_tokens=math.lcm(group_size, TILE_ROWS) // group_size,
        max_tokens=max(1, MAX_ROWS // group_size),
        min_tasks=-(-_TASKS_PER_THREAD * threads // layer.layout.kv_heads),
        tasks=tasks,
    )
    program.launch(_group, arguments, Extent.TOKENS, rows_per_task=batch.max_tokens, scratch_floats=batch.max_tokens)
    return tasks
