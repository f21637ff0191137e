"""The LM head for a few candidate tokens."""

from typing import Any, Final, NamedTuple

from fairlane.engine.backends import sampling_buffers as sampling
from fairlane.engine.backends.cpu.compiler import Floats, Ints, kernel
from fairlane.engine.backends.cpu.encodings import COMPRESSED_INDEX, PANEL
from fairlane.engine.backends.cpu.gemm_inputs import encode_row
from fairlane.engine.backends.cpu.gemm_panels import (
    INPUTS,
    SPARE,
    Matrix,
    enter_group,
    matrix_arguments,
    scratch_floats,
)
from fairlane.engine.backends.cpu.gemm_tiles import multiply_row
from fairlane.engine.backends.cpu.packing import Packed
from fairlane.engine.backends.cpu.program import Activations, Program

_PARTS: Final = 4  # tasks for each output, so that one row with many candidates still uses several threads


class _Candidates(NamedTuple):
    head: Matrix
    x: Floats
    x_stride: int
    counts: Ints
    tokens: Ints
    out: Floats
    out_stride: int


@kernel(_Candidates)
def _candidates(a: Any, task: int, scratch: Any) -> None:
    """Bound by reading the panels that hold a candidate. The logits are bit-identical to the full LM head's."""
    m = a.head
    output, part = divmod(task, _PARTS)
    count, tokens, out = a.counts[output], a.tokens + output * sampling.MAX_CANDIDATES, a.out + output * a.out_stride
    i, end = count * part // _PARTS, count * (part + 1) // _PARTS
    sums, block_bytes = scratch + SPARE, m.lines * m.line_bytes
    encoding = COMPRESSED_INDEX if m.is_compressed else m.encoding
    while i < end:
        if enter_group(m, output, scratch):
            encode_row(m, a.x + output * a.x_stride, m.inputs, scratch + INPUTS, m.row_words, scratch + SPARE)
        panel, stop = tokens[i] // PANEL, i + 1
        while stop < end and tokens[stop] // PANEL == panel:
            stop += 1
        next_panel = tokens[min(stop, end - 1)] // PANEL
        for block in range(m.blocks):
            index = panel * m.blocks + block
            ahead = m.weights + (index + 1 if block + 1 < m.blocks else next_panel * m.blocks) * block_bytes
            multiply_row(
                encoding, 1, scratch + (INPUTS + block * m.row_words), m.lines, m.weights + index * block_bytes,
                m.plane_bytes, m.scales + index * PANEL, sums if block else m.bias + panel * PANEL, 0, sums, 0,
                ahead, m.plane_bytes, m.line_bytes, 0, 0,
            )  # fmt: skip
        for each in range(i, stop):
            out[each] = sums[tokens[each] % PANEL]
        i = stop


def candidate_logits(program: Program, x: Activations, head: Packed, buffers: sampling.SamplingBuffers) -> Activations:
    out = program.buffer(sampling.MAX_CANDIDATES, x.extent)
    arguments = _Candidates(
        matrix_arguments(head), x.data, x.stride, buffers.candidate_counts, buffers.candidates, out.data, out.stride
    )
    program.launch(_candidates, arguments, x.extent, tasks_across=_PARTS, scratch_floats=scratch_floats(head, 1))
    return out
