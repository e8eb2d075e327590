"""The physics of each kind of operator: FLOPs, bytes and kernels, from its shape."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from raysearch.job import Hardware
from raysearch.job.layouts import Num
from raysearch.workload.block import Calls

_TILE = 128
# Rows, columns, and the cost of an element beside that in the largest tile.
_TILES = ((256, 128, 1.0), (128, 256, 1.0), (128, 128, 1.15), (64, 64, 2.2))
# Libraries win most of the waste back, by splitting the inner dimension and with tiles of other sizes.
_WASTE_THAT_REMAINS = 0.125


class Demand(NamedTuple):
    """What one pass of an operator asks of the device."""

    flops: Num = 0
    idle_flops: Num = 0
    """What the cores could have done in the padding of tiles and in the last, partly empty wave."""
    moved_bytes: Num = 0
    kernels: Num = 1


_NOTHING = Demand(kernels=0)


@dataclass(frozen=True)
class Kind:
    shape: tuple[str, ...]
    demand: Callable[..., tuple[Demand, Demand]]
    """Forward and backward, from the hardware, the bytes of an element, and the shape."""
    weight_share: float = 0
    """The part of its backward form that computes the weight's gradient. Probes time the two together."""
    has_backward: bool = True
    """If not, the same kernel runs in every phase."""

    def backward_calls(self, calls: Calls) -> Num:
        return (1 - self.weight_share) * calls.input_gradient + self.weight_share * calls.weight_gradient


def _product(hardware: Hardware, e: float, m: Num, k: Num, n: Num, batch: Num = 1) -> Demand:
    flops, idle = 2.0 * batch * m * k * n, 0
    if hardware.cores > 1:
        # The output is cut into tiles, which run in waves of one to a core. The library takes the best cut.
        waves = (
            np.ceil(batch * np.ceil(m / rows) * np.ceil(n / columns) / hardware.cores)
            * (rows * columns * cost)
            for rows, columns, cost in _TILES
        )
        idle = _WASTE_THAT_REMAINS * (2.0 * hardware.cores * k * functools.reduce(np.minimum, waves) - flops)
    return Demand(flops, idle, e * batch * (m * k + k * n + m * n))


def _matmul(hardware: Hardware, e: float, batch: Num, m: Num, k: Num, n: Num) -> tuple[Demand, Demand]:
    to_input = _product(hardware, e, m, n, k, batch)
    to_weight = _product(hardware, e, k, m, n, batch)
    backward = Demand(*(a + b for a, b in zip(to_input, to_weight, strict=True)))
    return _product(hardware, e, m, k, n, batch), backward


def _attention(
    hardware: Hardware, e: float, batch: Num, heads: Num, kv_heads: Num, queries: Num, keys: Num, width: Num
) -> tuple[Demand, Demand]:
    # The causal mask spares a triangle, except for the tiles on its edge.
    seen, timed_width = keys - queries / 2, np.maximum(width, hardware.attention_least_width)
    flops = 4.0 * batch * heads * width * queries * seen
    edge = np.minimum(hardware.attention_tile, np.maximum(queries / 2, _TILE))
    last_wave = (hardware.cores - 1) / 2 * _TILE * seen
    idle = 4.0 * timed_width * (batch * heads * queries * (seen + edge) + last_wave) - flops
    moved = 2 * e * batch * width * (heads * queries + kv_heads * keys)
    return Demand(flops, idle, moved), Demand(2.5 * flops, 2.5 * idle, 3 * moved, 3)


def _full_attention(
    hardware: Hardware, e: float, batch: Num, heads: Num, length: Num, width: Num
) -> tuple[Demand, Demand]:
    flops = 4.0 * batch * heads * width * length * length
    idle = flops * (np.ceil(length / _TILE) * _TILE / length - 1) * (hardware.cores > 1)
    idle = idle + 4.0 * (hardware.cores - 1) / 2 * width * _TILE * length
    idle = idle + (flops + idle) * np.maximum(hardware.attention_least_width / width - 1, 0)
    moved = 4 * e * batch * width * heads * length
    return Demand(flops, idle, moved), Demand(2.5 * flops, 2.5 * idle, 3 * moved, 3)


def _elementwise(
    forward: tuple[float, int], backward: tuple[float, int]
) -> Callable[..., tuple[Demand, Demand]]:
    """A memory-bound operator. Each pass is (times that it moves a tensor of its shape, kernels)."""

    def demand(hardware: Hardware, e: float, *shape: Num) -> tuple[Demand, Demand]:
        size = e * math.prod(shape)
        return Demand(0, 0, forward[0] * size, forward[1]), Demand(0, 0, backward[0] * size, backward[1])

    return demand


def _embedding(hardware: Hardware, e: float, rows: Num, vocab: Num, width: Num) -> tuple[Demand, Demand]:
    # Its gradient is as large as the whole table.
    return Demand(0, 0, 2 * e * rows * width), Demand(0, 0, e * (vocab + 3 * rows) * width, 8)


def _cross_entropy(hardware: Hardware, e: float, rows: Num, vocab: Num) -> tuple[Demand, Demand]:
    cast = 0 if e == 4 else 4 + e
    return Demand(0, 0, (32 + cast) * rows * vocab, 20), Demand(0, 0, (8 + cast) * rows * vocab, 8)


def _route(
    hardware: Hardware, e: float, rows: Num, experts: Num, topk: Num, width: Num
) -> tuple[Demand, Demand]:
    moved = 6 * e * rows * topk * width / hardware.indexed_efficiency + 40 * rows * experts
    return Demand(0, 0, moved, 20), Demand(0, 0, moved, 10)


def _adam(hardware: Hardware, e: float, elements: Num) -> tuple[Demand, Demand]:
    """The gradient norm, clipping, Adam, and the copy back to half precision."""
    return Demand(0, 0, (48 + 6 * (e < 4)) * elements, 4), _NOTHING


KINDS = MappingProxyType(
    {
        "linear": Kind(("rows", "in", "out"), lambda h, e, *shape: _matmul(h, e, 1, *shape), 0.5),
        "batched_matmul": Kind(("batch", "rows", "in", "out"), _matmul, 0.5),
        "grouped_matmul": Kind(("groups", "rows", "in", "out"), _matmul, 0.5),
        "attention": Kind(("batch", "heads", "kv_heads", "queries", "keys", "width"), _attention),
        # An encoder's, with no mask.
        "full_attention": Kind(("batch", "heads", "length", "width"), _full_attention),
        "rms_norm": Kind(("rows", "width"), _elementwise((2, 1), (5, 2))),
        # A chain of elementwise kernels in fp32.
        "unfused_rms_norm": Kind(("rows", "width"), _elementwise((18, 8), (45, 14))),
        "layer_norm": Kind(("rows", "width"), _elementwise((2, 1), (5, 2))),
        "gelu": Kind(("rows", "width"), _elementwise((2, 1), (3, 1))),
        "swiglu": Kind(("rows", "width"), _elementwise((5, 2), (30, 12))),
        "fused_swiglu": Kind(("rows", "width"), _elementwise((3, 1), (5, 1))),
        "geglu": Kind(("rows", "width"), _elementwise((22, 10), (60, 25))),
        "rope": Kind(("rows", "heads", "width"), _elementwise((12, 12), (16, 10))),
        "fused_rope": Kind(("rows", "heads", "width"), _elementwise((2, 1), (2, 1))),
        "embedding": Kind(("rows", "vocab", "width"), _embedding, 1),
        "cross_entropy": Kind(("rows", "vocab"), _cross_entropy),
        "route": Kind(("rows", "experts", "topk", "width"), _route),
        # Any elementwise kernel: an add, a copy, a fill, a fused activation. Journals know it by this name.
        "stream": Kind(("bytes",), lambda h, e, size: (Demand(0, 0, size), _NOTHING), has_backward=False),
        "adam": Kind(("elements",), _adam, has_backward=False),
    }
)
