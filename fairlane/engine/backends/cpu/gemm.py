"""GEMM on packed weights. Fused in are the norm and encoding of its inputs, the bias, and a gate or a residual add."""

from typing import Any, Final, NamedTuple

import torch

from fairlane.engine.backends.cpu.compiler import Floats, Ints, inlined, kernel, native
from fairlane.engine.backends.cpu.elementwise import GateArguments, apply_gate
from fairlane.engine.backends.cpu.encodings import AMX_ROWS, PANEL
from fairlane.engine.backends.cpu.gemm_inputs import arrange_row, encode_row
from fairlane.engine.backends.cpu.gemm_panels import (
    GROUP_ROWS,
    INPUTS,
    NEXT_PANEL,
    SPARE,
    SUMS,
    Matrix,
    enter_group,
    matrix_arguments,
    multiply_one_row,
    multiply_panel,
    plan_tiles,
    scratch_floats,
)
from fairlane.engine.backends.cpu.lora_expand import (
    RUN_SIZE,
    Expansion,
    ExpansionArguments,
    add_deltas,
    expansion_arguments,
    list_prefetches,
    list_runs,
)
from fairlane.engine.backends.cpu.norm import (
    Addition,
    AdditionArguments,
    Norm,
    NormArguments,
    add_update,
    addition_arguments,
    norm_arguments,
    norm_row,
)
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.processor import LANES
from fairlane.engine.backends.cpu.program import Activations, Program
from fairlane.engine.backends.cpu.simd import as_ints, as_longs, copy, load, store

# A list of groups is their number, and then for each its expert, its first row and its number of rows.
GROUP_SIZE: Final = 3

# With adapters, a thread's scratch ends with int64s: the group's runs and the addresses to prefetch during a panel.
_RUN_LONGS: Final = 1 + GROUP_ROWS * RUN_SIZE
_MAX_LISTED: Final = 1024


class _Gemm(NamedTuple):
    matrix: Matrix
    x: Floats
    x_stride: int
    span: Ints
    groups: Ints  # for experts; otherwise the rows are divided evenly
    has_groups: int
    out: Floats
    out_stride: int
    gate: GateArguments
    heads: int  # if over 1, each has its own expert and its own columns
    outputs: int  # of each
    norm: NormArguments  # of x
    addition: AdditionArguments  # of the result
    lora: ExpansionArguments
    runs_at: int  # in the scratch


@native
def _encode_rows(a: Any, expert: int, x: Any, rows: int, scratch: Any) -> None:
    m = a.matrix
    normed = scratch + (INPUTS + (m.blocks * GROUP_ROWS + AMX_ROWS) * m.row_words)
    for r in range(rows):
        row = x + r * a.x_stride
        if a.norm.width:
            norm_row(a.norm, row, normed, m.inputs)
            row = normed
        row, inputs = arrange_row(m.groups, expert, row, m.inputs, normed + m.blocks * m.block_inputs)
        encode_row(m, row, inputs, scratch + (INPUTS + r * m.row_words), rows * m.row_words, scratch + SPARE)


@inlined
def _finish_panel(a: Any, panel: int, first: int, rows: int, head: int, scratch: Any) -> None:
    m, sums = a.matrix, scratch + SUMS
    width = LANES if m.gated else PANEL
    out = a.out + (first * a.out_stride + panel * width)
    if m.gated:
        for r in range(rows):
            gate, up = load(sums + r * PANEL), load(sums + (r * PANEL + LANES))
            store(out + r * a.out_stride, apply_gate(a.gate, gate, up))
    elif a.heads > 1:  # a whole panel could run into the next head's columns
        for r in range(rows):
            copy(sums + r * PANEL, out + (r * a.out_stride + head * a.outputs), min(PANEL, a.outputs - panel * PANEL))
    if a.addition.is_wanted:
        for r in range(rows):
            at = (first + r) * a.out_stride + panel * width
            add_update(a.addition, at, a.out + at, width)


@inlined
def _multiply_group(a: Any, group: int, first_panel: int, stop_panel: int, scratch: Any) -> None:
    m = a.matrix
    if a.has_groups:
        entry = a.groups + (1 + group * GROUP_SIZE)
        expert, first, rows = entry[0], entry[1], entry[2]
    else:
        groups, (nth, expert) = -(-a.span[1] // GROUP_ROWS), divmod(group, a.heads)
        first = a.span[1] * nth // groups
        rows = a.span[1] * (nth + 1) // groups - first
    head = expert if a.heads > 1 else 0
    has_adapters, runs = a.lora.is_wanted != 0 and a.lora.segment_count[0] != 0, as_longs(scratch + a.runs_at)
    if enter_group(m, group, scratch):
        if has_adapters:
            list_runs(a.lora, first, rows, runs)
            as_ints(scratch)[NEXT_PANEL] = -1
        _encode_rows(a, expert, a.x + (first * a.x_stride + head * m.inputs), rows, scratch)
    if a.norm.width and not first_panel:  # for its other readers
        for r in range(first, first + rows):
            norm_row(a.norm, a.x + r * a.x_stride, a.norm.out + r * a.x_stride, m.inputs)
    out, out_stride, step = a.out + first * a.out_stride, a.out_stride, PANEL
    if m.gated or a.heads > 1:
        out, out_stride, step = scratch + SUMS, PANEL, 0
    if rows == 1 and not has_adapters and not m.groups.stored_inputs:
        for panel in range(first_panel, stop_panel):
            multiply_one_row(m, expert * m.panels + panel, out + panel * step, scratch)
            _finish_panel(a, panel, first, 1, head, scratch)
        return
    tiling, listed, count = plan_tiles(m, rows), runs + _RUN_LONGS, 0
    for panel in range(first_panel, stop_panel):
        if has_adapters:
            room = min(_MAX_LISTED, m.blocks * -(-rows // m.tile_rows) * m.lines)  # a tile takes one for each line
            is_foreseen = as_ints(scratch)[NEXT_PANEL] == panel
            count = list_prefetches(a.lora, runs, panel, m.panels, is_foreseen, listed, room)
            as_ints(scratch)[NEXT_PANEL] = panel + 1
        multiply_panel(m, expert * m.panels + panel, tiling, out + panel * step, out_stride, listed, count, scratch)
        if has_adapters:
            add_deltas(a.lora, runs, panel, first, out + panel * step, out_stride)
        _finish_panel(a, panel, first, rows, head, scratch)


@kernel(_Gemm, takes_range=True)
def _gemm(a: Any, first: int, stop: int, scratch: Any) -> None:
    """A task is one panel times a group of rows. Memory bandwidth bounds it up to about 8 rows, multiply-adds beyond.

    Memory idles while a call sets itself up, so one takes several panels.
    """
    while first < stop:
        group, panel = divmod(first, a.matrix.panels)
        panels = min(stop - first, a.matrix.panels - panel)
        _multiply_group(a, group, panel, panel + panels, scratch)
        first += panels


class Product(NamedTuple):
    x: Activations
    matrix: Packed
    out: Activations
    norm: Norm | None = None  # of which x is the result
    addition: Addition | None = None  # of which `out` is the update
    expansion: Expansion | None = None

    @property
    def source(self) -> Activations:
        """What the stage reads."""
        return self.norm.x if self.norm else self.x


def multiply(program: Program, product: Product, groups: torch.Tensor | None = None, *, heads: int = 1) -> None:
    """With experts, x has several rows for each token, sorted by expert as `groups` says."""
    x, matrix, out = product.source, product.matrix, product.out
    runs_at = scratch_floats(matrix, GROUP_ROWS)
    arguments = _Gemm(
        matrix_arguments(matrix), x.data, x.stride, program.span(x.extent), groups, groups is not None,
        out.data, out.stride, GateArguments(*matrix.gate), heads, matrix.outputs,
        norm_arguments(product.norm), addition_arguments(product.addition), expansion_arguments(product.expansion),
        runs_at,
    )  # fmt: skip
    program.launch(
        _gemm,
        arguments,
        x.extent,
        rows_per_task=GROUP_ROWS,
        tasks_across=heads * matrix.panels,
        count=groups,
        scratch_floats=runs_at + 2 * (_RUN_LONGS + _MAX_LISTED),
        planes=matrix.planes if groups is None else None,
        operation=product if groups is None and heads == 1 else None,
    )
