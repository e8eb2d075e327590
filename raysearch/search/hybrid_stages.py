"""Proposes stages for a model that mixes kinds of layer.

The layers are first cut where the chunks' times are nearest to equal. Without interleaving, every stage is
then priced with each of its two cuts moved a few layers either way, at several counts of recomputed layers.
That knows its memory too, and the best cuts for each count can be read off.
"""

from collections.abc import Iterator

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.timing import FORWARD
from raysearch.job import Layout, Workload
from raysearch.job.layouts import FULL, NO_RECOMPUTE, Ints, Layouts
from raysearch.job.stages import chunk_ends, with_sizes
from raysearch.search.cuts import cheapest_path, even_cuts

_SHIFTS = np.arange(-3, 4)
_COUNTS_TRIED = np.arange(-3, 2)


def hybrid_splits(estimator: Estimator, workload: Workload, layout: Layout) -> Iterator[Layout]:
    x = Layouts.of([layout])
    if layout.pp * layout.vpp > workload.model.num_layers:
        return
    even = _evenly_loaded(estimator, workload, x)
    yield with_sizes(layout, np.diff(even).tolist())
    if layout.vpp == 1:
        # Where memory is short, the layout's own cuts are the nearer to the best.
        own = np.append(0, chunk_ends(workload.model, x)[0])
        for around in np.unique([even, own], axis=0):
            yield from _best_nearby(estimator, workload, layout, around)


def _evenly_loaded(estimator: Estimator, workload: Workload, x: Layouts) -> Ints:
    costs = estimator.costs(workload, x)
    description, weights = costs.description, estimator.step_time.multipliers_
    pass_s = costs.layers.weighted_seconds(weights[None])[:, :, 0, 0]
    entry, *_, head = kind_s = pass_s.sum(1)
    layer_s = kind_s + (x.recompute[0] == FULL) * pass_s[:, FORWARD]
    before_s = layer_s[1:-1] @ description.before[1:-1]
    return even_cuts(before_s, (entry, head), int(x.pp[0] * x.vpp[0]))


def _best_nearby(estimator: Estimator, workload: Workload, layout: Layout, around: Ints) -> Iterator[Layout]:
    stage, width = np.arange(layout.pp), len(_SHIFTS)
    choices = around[:, None] + _SHIFTS
    choices[[0, -1]] = around[[0, -1], None]
    choices = choices.clip(0, around[-1])
    # The even cuts move together, and so do the odd ones, so that one layout prices a pair for every stage.
    picked = np.indices((width, width)).reshape(2, -1).T[:, np.arange(layout.pp + 1) % 2]
    wanted = np.take_along_axis(choices.T, picked, 0)
    cuts = np.maximum.accumulate(wanted, 1)
    sizes = np.diff(cuts)
    is_priced = (sizes > 0) & (cuts == wanted)[:, :-1]

    own_count = (layout.recompute == "full") * (layout.recompute_num_layers or np.diff(around).max())
    counts = np.unique(np.append(0, (own_count + _COUNTS_TRIED).clip(0) * (own_count > 0)))
    count = counts.repeat(len(sizes))
    plain = Layouts.of([layout.replace(first_stage_layers=None, last_stage_layers=None)])
    probes = plain.take(0 * count).with_(
        language_layers=np.tile(sizes, (len(counts), 1)),
        recompute=np.where(count, FULL, NO_RECOMPUTE if own_count else plain.recompute),
        recompute_num_layers=count,
    )
    costs = estimator.costs(workload, probes, all_stages=True)
    fits = estimator.peak_bounds(costs) <= estimator.hardware.usable_bytes()
    stage_s = np.where(fits, estimator.path(costs).stage_s, np.inf).T.reshape(len(counts), *sizes.shape)

    for recomputed, own_s in zip(counts.tolist(), stage_s, strict=True):
        prices = np.full((layout.pp, width, width), np.inf)
        prices[stage, picked[:, :-1], picked[:, 1:]] = np.where(is_priced, own_s, np.inf)
        path = cheapest_path(prices)
        if np.isfinite(prices[stage, path[:-1], path[1:]]).all():
            found = with_sizes(layout, np.diff(choices[np.arange(len(path)), path]).tolist())
            if own_count:
                found = found.replace(
                    recompute="full" if recomputed else "none", recompute_num_layers=recomputed or None
                )
            yield found
