"""Finds the fewest layers that have to be recomputed, or given a saver, for layouts to fit."""

from collections.abc import Callable, Sequence

import numpy as np

from raysearch.job import Model
from raysearch.job.layouts import FULL, Ints, Layouts, Mask
from raysearch.job.stages import largest_chunk
from raysearch.space.legal import ranges

RECOMPUTED = "recompute_num_layers"
ROWS_FOR_FREE = 2_000
"""Estimating one layout takes about as long as estimating this many."""

Test = Callable[[Layouts], Mask]


def with_fewest(
    model: Model, x: Layouts, names: Sequence[str], which: Ints, fits: Test, is_legal: Test | None = None
) -> Layouts:
    """Layouts that fit with a count of 0, which is all layers, get the least count that fits.

    `which` of the names each layout has cut is numbered from 1. With 0 it stays as it is.
    """
    if not which.any():
        return x
    most = largest_chunk(model, x)
    if RECOMPUTED not in names:
        recomputed = np.where(x.recompute_num_layers > 0, x.recompute_num_layers, most) * (
            x.recompute == FULL
        )
        most = np.maximum(most - recomputed, 0)

    def counted(rows: Ints, counts: Ints) -> Layouts:
        own, counts = x.take(rows), np.where(counts == most[rows], 0, counts)
        cut = {name: which[rows] == n for n, name in enumerate(names, 1)}
        return own.with_(**{name: np.where(cut[name], counts, own.column(name)) for name in names})

    too_few, enough = np.where(which > 0, 0, most), most.copy()
    while (rows := np.flatnonzero(enough - too_few > 1)).size:
        gaps = (enough - too_few)[rows, None]
        parts = int(np.clip(ROWS_FOR_FREE // len(rows), 2, gaps.max()))
        tried = too_few[rows, None] + np.maximum(gaps * np.arange(1, parts) // parts, 1)
        fitting = fits(counted(rows.repeat(parts - 1), tried.ravel())).reshape(tried.shape)
        enough[rows] = np.where(fitting, tried, enough[rows, None]).min(1)
        too_few[rows] = np.where(tried < enough[rows, None], tried, too_few[rows, None]).max(1)

    if is_legal and (rows := np.flatnonzero(enough < most)).size:
        owner, count = ranges(enough[rows], (most - enough)[rows])
        legal, enough = is_legal(counted(rows[owner], count)), most.copy()
        np.minimum.at(enough, rows[owner[legal]], count[legal])
    return counted(np.arange(len(x)), enough)
