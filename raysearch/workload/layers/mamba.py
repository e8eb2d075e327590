"""Mamba 2, the state-space mixer of Nemotron-H. Its work is linear in the sequence length."""

from typing import NamedTuple

import numpy as np

from raysearch.job.layouts import Num
from raysearch.workload.block import Calls
from raysearch.workload.builder import Builder
from raysearch.workload.layers.recurrence import (
    chunk_size,
    chunks_of_a_sequence,
    convolution,
    input_projection,
    trade_tokens_for_heads,
)
from raysearch.workload.modules import norm, residual, row_linear


class _Scan(NamedTuple):
    """One rank's part. The first four are elements or rows of a micro-batch."""

    inner: Num
    convolved: Num
    projected: Num
    head_rows: Num
    head_chunks: Num
    group_chunks: Num
    chunk: int
    width: int
    state: int

    @property
    def products(self) -> list[tuple[Num, int, int, int]]:
        """Each chunk's state, and the output from within the chunk and from the state before it."""
        chunks, chunk, width, state = self.head_chunks, self.chunk, self.width, self.state
        return [(chunks, width, chunk, state), (chunks, chunk, chunk, width), (chunks, chunk, state, width)]


def mamba(b: Builder) -> None:
    sizes = b.model.mamba
    assert sizes
    # It is no transformer layer, so the savers of those layers' norms pass it by.
    normed = norm(b, "mamba norm", b.own_tokens, b.model.hidden_size)
    input_projection(b, normed, sizes.projection_size)

    # Where tp x cp exceeds the groups, each is repeated for the ranks that have its heads.
    heads, groups = sizes.heads / b.tp, np.maximum(sizes.groups / b.tp, b.x.cp)
    inner, maps = b.tokens * sizes.inner_size / b.tp, 2 * b.tokens * groups * sizes.state_size
    chunk = chunk_size(b, "mamba")
    chunks = chunks_of_a_sequence(b, chunk) * b.x.micro_batch_size / b.x.cp
    scan = _Scan(
        *(inner, inner + maps, 2 * inner + maps + b.tokens * heads, b.tokens * heads),
        *(chunks * heads, chunks * groups, chunk, sizes.head_dim, sizes.state_size),
    )
    b.begin("scan")
    channels = (sizes.inner_size + 2 * sizes.groups * sizes.state_size) / b.tp
    b.weight(channels * sizes.conv_kernel)
    b.weight(channels)
    b.weight(heads, copies=3)
    trade_tokens_for_heads(b, scan.projected, pieces=5)
    # The kernels want the batch first.
    b.elementwise(scan.projected + inner, scan.projected + inner, count=2 * (b.x.micro_batch_size > 1))
    (_scan_in_torch if b.npu else _scan_in_kernels)(b, scan)
    trade_tokens_for_heads(b, inner)

    b.begin("gated norm")
    rows, width = b.tokens * sizes.groups / b.tp, sizes.inner_size // sizes.groups
    b.weight(sizes.inner_size / b.tp)
    b.save(b.tensor("gated norm statistics", rows, "fp32"))
    if b.npu:
        fp32 = inner * 4 / b.element_bytes
        b.elementwise(2 * fp32, 3 * fp32, count=6 if b.npu.rms_norm else 9)
        b.save(b.tensor("gated norm's inputs", (4 if b.npu.rms_norm else 5) * inner, "fp32"))
        b.temporary(3 * fp32 + b.hidden)
    else:
        b.operator("rms_norm", (rows, width))
        b.save(b.tensor("gated norm's inputs", inner))
        b.temporary(2 * inner + b.hidden)
    row_linear(b, "output projection", b.tensor("gated norm", inner), sizes.inner_size / b.tp)
    residual(b)


def _scan_in_kernels(b: Builder, scan: _Scan) -> None:
    """mamba-ssm's kernels keep only their input and their output before the gate. The backward pass runs the
    convolution again, and works out the states again."""
    scores, products = (scan.group_chunks, scan.chunk, scan.state, scan.chunk), scan.products
    convolution(b, scan.convolved, fused=True)
    b.elementwise(0, 2 * scan.convolved)
    for shape in (scores, *products):
        b.activation_product(shape)
    for shape in (scores, products[0]):
        b.operator("batched_matmul", shape, Calls(recompute=1))
    # States pass from chunk to chunk in fp32, and the gate is applied to the output.
    states = scan.head_chunks * scan.width * scan.state * 4 / b.element_bytes
    b.elementwise(2 * states, 5 * states)
    b.elementwise(2 * scan.inner, 5 * scan.inner)
    b.save(b.tensor("mixer input", scan.projected))
    b.save(b.tensor("scan", scan.inner))
    b.temporary(scan.projected + 2 * scan.convolved + 2 * scan.inner + 3 * states + b.hidden)


def _scan_in_torch(b: Builder, scan: _Scan) -> None:
    """MindSpeed-LLM's. It copies the state's two maps for every head, and keeps each chunk's matrices."""
    fp32, rows = 4 / b.element_bytes, scan.head_chunks * scan.chunk
    b.elementwise(2 * scan.convolved, 2 * scan.convolved, count=2)
    b.save(b.tensor("convolution input", scan.convolved))
    convolution(b, scan.convolved, fused=False)
    chunks = chunks_of_a_sequence(b, scan.chunk)
    across_chunks = (scan.head_chunks / chunks, chunks + 1, chunks + 1, scan.width * scan.state)
    for shape in ((scan.head_chunks, scan.chunk, scan.state, scan.chunk), *scan.products, across_chunks):
        b.activation_product(shape)
    maps, square, states = rows * scan.state, rows * scan.chunk, scan.head_chunks * scan.width * scan.state
    for size, kernels in ((maps, 5), (fp32 * square, 6), (square, 2), (states, 4), (scan.inner, 9)):
        b.elementwise(2 * size, 3 * size, count=kernels)
    b.save(b.tensor("decays in fp32", square, "fp32"))
    b.save(b.tensor("scan", 4 * maps + 3 * square + 2 * states + 3 * rows * scan.width))
    b.save(b.tensor("time steps", 5 * scan.head_rows, "fp32"))
    b.temporary(3 * maps + 2 * fp32 * square + b.hidden)
