"""Attention to only the latest tokens. It changes what flash attention computes, not what it keeps."""

from dataclasses import dataclass

import numpy as np

from raysearch.workload.block import Block
from raysearch.workload.builder import Builder, Describe


@dataclass(frozen=True)
class Windowed:
    attention: Describe

    def __call__(self, b: Builder) -> None:
        b.window = b.model.sliding_window
        self.attention(b)


def narrow_to_window(block: Block, window: int) -> None:
    """The band is cut into pieces of the window's length, which see as many keys as it does.

    This comes after the features, since context parallelism and packing decide how long a kernel's rows are.
    """
    for kernel in (operator for operator in block.operators if operator.kind == "attention"):
        batch, heads, kv_heads, queries, keys, width = kernel.shape
        reach = np.minimum(window, keys)
        seen = np.minimum(keys - queries / 2, reach * (1 - reach / (2 * keys)))
        pieces = np.ceil(queries / reach)
        queries = np.ceil(queries / pieces)
        kernel.shape = (batch * pieces, heads, kv_heads, queries, np.ceil(seen + queries / 2), width)
