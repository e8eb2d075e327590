"""Megatron's all-to-all overlap and MindSpeed's forward-backward overlap, which have the same order.

A stage warms up with one more forward pass. After that each forward pass runs layer by layer with a backward
pass, which frees as much as the other saves, so no more chunks are in flight. `cost.pairing` works out what
a pair hides.
"""

import numpy as np

from raysearch.job.layouts import Layouts, Mask
from raysearch.schedules.interleaved import Interleaved
from raysearch.schedules.one_f_one_b import OneFOneB

PAIRINGS = ("a2a_overlap", "moe_fb_overlap")


def has_pairs(x: Layouts) -> Mask:
    return np.asarray(np.logical_or(*map(x.column, PAIRINGS)))


class PairedAlone(OneFOneB):
    """Without a pipeline."""

    pairs = True

    def runs(self, x: Layouts) -> Mask:
        return has_pairs(x) & np.equal(x.pp, 1)


class PairedInterleaved(Interleaved):
    pairs = True

    def runs(self, x: Layouts) -> Mask:
        return has_pairs(x) & super().runs(x)
