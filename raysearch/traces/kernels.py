"""What a kernel or a host operator computes, in the terms of `cost.operators`."""

import math
import re
from typing import NamedTuple

from raysearch.job.presets import PRESETS
from raysearch.traces.events import Operation
from raysearch.traces.shapes import Shape, dtypes_in, element_bytes, shapes_in
from raysearch.workload.operators import KINDS

_ELEMENTWISE = re.compile(
    r"Add|Sub|Mul|Muls|RealDiv|Cast|Exp|TensorMove|ConcatD|(SwiGlu|Gelu|RotaryPositionEmbedding|RotaryMul)(Grad)?"
)
_NORMS = (("RmsNorm", "rms_norm"), ("LayerNorm", "layer_norm"), ("aten::layer_norm", "layer_norm"))
_MATMULS = re.compile(r"aten::(mm|addmm|bmm|baddbmm|matmul|linear)")
_ATTENTION = re.compile(r"aten::_?scaled_dot_product\w*attention\w*")
NARROW_TYPES = ("fp8", "fp4")


class Work(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: str
    backward: bool = False

    @property
    def flops(self) -> float:
        """Attention is taken to be causal, which no profiler records."""
        return float(KINDS[self.op].demand(PRESETS["cpu"], 2, *self.shape)[self.backward].flops)


def _valid(work: Work | None) -> Work | None:
    return work if work and min(work.shape) > 0 and max(work.shape) < 2**44 else None


def _matmul(batch: int, m: int, k: int, n: int, dtype: str) -> Work:
    return Work("linear", (m, k, n), dtype) if batch == 1 else Work("batched_matmul", (batch, m, k, n), dtype)


def _norm(name: str, x: Shape, dtype: str) -> Work | None:
    op = next((op for start, op in _NORMS if name.startswith(start) and "Beta" not in name), None)
    return Work(op, (math.prod(x[:-1]), x[-1]), dtype, "Grad" in name or "Backprop" in name) if op else None


def of_kernel(kernel: Operation) -> Work | None:
    """From a row of Ascend's kernel table."""
    inputs = shapes_in(kernel.shapes)
    outputs = shapes_in(kernel.output_shapes)
    dtypes = dtypes_in(kernel.dtypes)
    if not (inputs and dtypes and inputs[0] and min(inputs[0])):
        return None
    first, dtype, out = inputs[0], dtypes[0], (*outputs, ())[0]
    if re.fullmatch(r"(Batch)?MatMul(V\d)?", kernel.type) and len(out) > 1 and min(out):
        # In the fractal format a matrix is (columns / 16, rows / 16, 16, 16).
        tiled = len(out) >= 4 and out[-2:] == (16, 16)
        *batch, m, n = (*out[:-4], 16 * out[-3], 16 * out[-4]) if tiled else out
        return _valid(_matmul(math.prod(batch), m, math.prod(first) // (math.prod(batch) * m), n, dtype))
    if kernel.type in ("FlashAttentionScore", "FlashAttentionScoreGrad") and len(inputs) > 1:
        # The softmax's row maxima have one shape, whatever the layout of the inputs.
        maxima = next((s for s in (*outputs, *inputs) if len(s) == 4 and s[3] == 8 and min(s)), None)
        if maxima and (width := math.prod(first) // math.prod(maxima[:3])):
            batch_size, heads, queries = maxima[:3]
            kv_heads = math.prod(inputs[1]) // (batch_size * queries * width)
            shape = (batch_size, heads, kv_heads, queries, queries, width)
            return _valid(Work("attention", shape, dtype, kernel.type.endswith("Grad")))
    is_narrow_cast = not set(NARROW_TYPES).isdisjoint((*dtypes, *dtypes_in(kernel.output_dtypes)))
    if _ELEMENTWISE.fullmatch(kernel.type) and outputs and not is_narrow_cast:
        tensors = (
            *zip(inputs, dtypes, strict=False),
            *zip(outputs, dtypes_in(kernel.output_dtypes), strict=False),
        )
        return _valid(Work("stream", (sum(math.prod(s) * element_bytes(t) for s, t in tensors if s),), ""))
    return _valid(_norm(kernel.type, first, dtype))


def of_operator(name: str, shapes: str | bytes, types: str | bytes) -> Work | None:
    """From a top-level operator of torch and its recorded inputs."""
    inputs, dtype = shapes_in(shapes), (*dtypes_in(types), "")[0]
    if _MATMULS.fullmatch(name):
        # The first input of addmm and baddbmm is the bias.
        a, b, *_ = *(inputs[1:] if "add" in name else inputs), (), ()
        if len(a) < 2 or len(b) < 2:
            return None
        if len(b) == 2:
            n = b[0] if name == "aten::linear" else b[1]
            return _valid(_matmul(1, math.prod(a[:-1]), a[-1], n, dtype))
        return _valid(_matmul(max(math.prod(a[:-2]), math.prod(b[:-2])), a[-2], a[-1], b[-1], dtype))
    if _ATTENTION.fullmatch(name):
        backward = name.endswith("backward")
        query, key, *_ = *(inputs[1:] if backward else inputs), (), ()
        if len(query) == len(key) == 4 and query[2] <= key[2]:
            shape = (query[0], query[1], key[1], query[2], key[2], query[3])
            return _valid(Work("attention", shape, dtype, backward))
    return _valid(_norm(name, inputs[0], dtype)) if inputs and inputs[0] else None
