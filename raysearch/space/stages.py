"""How layers are dealt to the pp x vpp chunks of a pipeline.

The first and the last chunk, which also carry the embedding and the loss, may have sizes of their own.
The others are equal. Chunk j lies on stage j mod pp.
"""

from dataclasses import replace

import numpy as np

from raysearch.job import Layout
from raysearch.space.layouts import Ints, Layouts


def chunk_sizes(num_layers: int, x: Layouts) -> tuple[Ints, Ints, Ints]:
    """Layers in the first chunk, in each middle one, and in the last."""
    chunks, uneven = x.pp * x.vpp, x.first_stage_layers > 0
    even = num_layers // chunks
    first, last = np.where(uneven, x.first_stage_layers, even), np.where(uneven, x.last_stage_layers, even)
    middle = np.where(chunks > 2, (num_layers - first - last) // np.maximum(chunks - 2, 1), first)
    return first, middle, last


def layers_by_chunk(num_layers: int, layout: Layout) -> list[int]:
    first, middle, last = (int(size[0]) for size in chunk_sizes(num_layers, Layouts.of([layout])))
    return [first] if layout.pp == 1 else [first, *[middle] * (layout.pp * layout.vpp - 2), last]


def splits(num_layers: int, pp: int, vpp: int) -> Ints:
    """Every legal (first, last) pair, shape (n, 2), the most even first. (0, 0) is the even split."""
    if pp == 1:
        return np.zeros((1, 2), np.int64)
    inner = pp * vpp - 2
    middles = np.arange(1, num_layers // inner + 1) if inner else np.ones(1, np.int64)
    first, middle = (grid.ravel() for grid in np.meshgrid(np.arange(1, num_layers), middles))
    last = num_layers - first - inner * middle
    # When interleaving, the ends may only be shorter: that is what no-op layers can express.
    legal = (last > 0) & ((vpp == 1) | (np.maximum(first, last) <= middle))
    sizes = np.stack([first, middle if inner else first, last], 1)[legal]
    # The last chunk also computes the loss, so among equally even splits it gets the fewest layers.
    sizes = sizes[np.lexsort((sizes[:, 2], -sizes.min(1), sizes.max(1)))]
    pairs: Ints = np.where((sizes == sizes[:, :1]).all(1, keepdims=True), 0, sizes[:, ::2])
    return pairs


def with_even_stages(num_layers: int, x: Layouts) -> Layouts:
    """Give each layout its most even legal split, where it has one."""
    rows, inverse = x.distinct("pp", "vpp")
    chosen = np.zeros((len(rows), 2), np.int64)
    for i, (pp, vpp) in enumerate(zip(x.pp[rows].tolist(), x.vpp[rows].tolist(), strict=True)):
        uneven = num_layers % (pp * vpp) and pp * vpp < num_layers
        if uneven and len(legal := splits(num_layers, pp, vpp)):
            chosen[i] = legal[0]
    return replace(x, first_stage_layers=chosen[inverse, 0], last_stage_layers=chosen[inverse, 1])
