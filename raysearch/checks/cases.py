"""The job's own cases, made from its probes."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

from raysearch.job import DTYPE_BYTES, Dtype, Hardware, Workload
from raysearch.job.presets import PRESETS
from raysearch.journal.records import CollectiveProbe, OperatorProbe
from raysearch.worker.protocol import Case
from raysearch.workload.operators import KINDS

Shape = tuple[int, ...]

# Along these an operator's results are independent of each other, so a part can stand alone.
_SEPARABLE = {
    "full_attention": ("batch", "heads"),
    "linear": ("rows", "out"),
    "batched_matmul": ("batch", "rows", "out"),
    "grouped_matmul": ("groups", "rows", "out"),
    "embedding": ("width",),
    "stream": ("bytes",),
    "adam": ("elements",),
}
# The FLOPs and bytes of a forward pass that the CPU computes again: about a second's work in fp64.
_REFERENCE = (2**31, 2**26)
_QUICK_REFERENCE = (2**27, 2**22)
_QUICK_FORWARD_S = 1e-3
_ALWAYS_FP32 = ("stream", "adam")


def _size(op: str, shape: Shape) -> tuple[float, float]:
    """FLOPs and bytes of the forward pass, with the large tensors that it holds and does not move."""
    forward, _ = KINDS[op].demand(PRESETS["cpu"], 4, *map(float, shape))
    named = dict(zip(KINDS[op].shape, shape, strict=True))
    held = {"attention": ("batch", "heads", "queries", "keys"), "embedding": ("vocab", "width")}.get(op)
    return forward.flops, forward.moved_bytes + (4 * math.prod(named[name] for name in held) if held else 0)


def _halved(op: str, shape: Shape) -> Shape:
    named = dict(zip(KINDS[op].shape, shape, strict=True))
    if op == "attention":
        name = next((name for name in ("batch", "kv_heads", "heads") if named[name] > 1), "queries")
    else:
        name = max(_SEPARABLE.get(op, KINDS[op].shape[:1]), key=named.__getitem__)
    half = -(-named[name] // 2)
    if name == "kv_heads":
        named["heads"] = named["heads"] // named[name] * half
    return tuple((named | {name: half}).values())


def _cut(op: str, shape: Shape, most: tuple[float, float]) -> Shape:
    while any(size > limit for size, limit in zip(_size(op, shape), most, strict=True)):
        if (half := _halved(op, shape)) == shape:
            break
        shape = half
    return shape


def operator_case(op: str, shape: Shape, dtype: Dtype | None, quick: bool = False) -> Case:
    sample = _cut(op, shape, _QUICK_REFERENCE if quick else _REFERENCE)
    name = f"{op} {'x'.join(map(str, shape))} {'fp32' if op in _ALWAYS_FP32 else dtype or 'as saved'}"
    return Case(name=name, op=op, dtype=dtype, shape=shape, sample=sample if sample != shape else ())


def _wide(probes: Sequence[OperatorProbe]) -> list[OperatorProbe]:
    """Narrow products have no reference to be checked against."""
    return [probe for probe in probes if probe.dtype in DTYPE_BYTES]


def _quick_probes(probes: Sequence[OperatorProbe], hardware: Hardware) -> list[OperatorProbe]:
    """The largest of each kind, cut down to about a millisecond."""
    by_size = sorted(_wide(probes), key=lambda probe: (_size(probe.op, probe.shape), probe.shape))
    moved_bytes = _QUICK_FORWARD_S * hardware.memory_gb_per_s * 1e9
    quick = []
    for probe in {probe.op: probe for probe in by_size}.values():
        flops = _QUICK_FORWARD_S * hardware.peak_flops(probe.dtype)
        quick.append(probe.replace(shape=_cut(probe.op, probe.shape, (flops, moved_bytes))))
    return quick


def quick_cases(probes: Sequence[OperatorProbe], hardware: Hardware) -> list[Case]:
    return [
        operator_case(p.op, p.shape, cast(Dtype, p.dtype), quick=True)
        for p in _quick_probes(probes, hardware)
    ]


def job_cases(
    operators: Sequence[OperatorProbe],
    collectives: Iterable[CollectiveProbe],
    workload: Workload,
    hardware: Hardware,
) -> list[Case]:
    """They include the quick cases, so that a check can be compared with an earlier `run`."""
    probes = sorted({*_wide(operators), *_quick_probes(operators, hardware)}, key=lambda p: (p.op, p.shape))
    cases = [operator_case(probe.op, probe.shape, cast(Dtype, probe.dtype)) for probe in probes]
    for probe in collectives:
        of_gradients = probe.op in ("all_reduce", "reduce_scatter")
        dtypes: list[Dtype] = [workload.dtype]
        if of_gradients and workload.grad_bytes > DTYPE_BYTES[workload.dtype]:
            dtypes.append("fp32")
        where = f"{probe.group_size} ranks" + (f" in {probe.nodes} nodes" if probe.nodes > 1 else "")
        cases += [
            Case(
                name=f"{probe.op} {probe.payload_bytes} bytes {dtype}, {where}",
                op=probe.op,
                dtype=dtype,
                shape=(probe.payload_bytes, probe.group_size, probe.per_node),
                collective=True,
            )
            for dtype in dtypes
        ]
    return list(dict.fromkeys(cases))
