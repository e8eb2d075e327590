"""Chooses a vision-language pipeline's split, where there are too many to list."""

import numpy as np

from raysearch.cost.costs import Costs
from raysearch.cost.estimator import Estimator
from raysearch.cost.timing import FORWARD
from raysearch.job import Job, Workload
from raysearch.job.layouts import FULL, Floats, Ints, Layouts
from raysearch.job.stages import chunk_ends, stage_sizes, with_stage_ends
from raysearch.search.savers import Savers

_MOST_MOVES = 100
# Up to this many stages, layers may move between any two. Beyond, only from the worst or to a neighbour.
_FEW_STAGES = 4
# A move that only eases one of several slowest stages counts for this much, so that the next can ease
# another.
_EVENNESS = 1e-4


def balanced(estimator: Estimator, job: Job, savers: Savers, x: Layouts) -> Layouts:
    """Layouts that fit, with good splits. With full recompute there is one for each count worth trying."""
    found, x = [x.take(slice(0))], evenly_loaded(estimator, job.workload, x)
    while len(x):
        x = improved(estimator, job.workload, x)
        x = x.take(estimator.fits(job.workload, x))
        found.append(x)
        if "recompute_num_layers" in job.fix:
            break
        # The split and the count depend on each other, so layers move again with fewer of them recomputed.
        least = savers.with_least_recompute(x.with_(recompute_num_layers=0)).recompute_num_layers
        counts = np.where(
            x.recompute_num_layers > 0,
            x.recompute_num_layers,
            stage_sizes(job.workload.model, x)[0].max(1, initial=0),
        )
        fewer = np.where((least > 0) & (least < counts), least, counts - 1)
        x = x.with_(recompute_num_layers=fewer).take((x.recompute == FULL) & (fewer > 0))
    return Layouts.joined(found)


def evenly_loaded(estimator: Estimator, workload: Workload, x: Layouts) -> Layouts:
    """A vision-language job's stages cut where their times are nearest to equal, whatever their memory."""
    if not workload.model.vision or not len(x):
        return x
    weights = estimator.step_time.multipliers_
    return Layouts.joined([_evenly_loaded(costs, weights) for costs in estimator.in_batches(workload, x)])


def _evenly_loaded(costs: Costs, weights: Floats) -> Layouts:
    model, x = costs.workload.model, costs.layouts
    assert model.vision
    pass_s = costs.layers.weighted_seconds(weights[None])[:, :, 0].take(costs.layers.row, -1)
    recomputed = [
        (kind.submodel.layouts(x).recompute == FULL) & (kind.role == "body")
        for kind in costs.description.kinds
    ]
    before_s = (pass_s.sum(1) + recomputed * pass_s[:, FORWARD]).T @ costs.description.before
    seam, layers = model.vision.num_layers, before_s.shape[1] - 1
    ends, start, each = [], np.zeros_like(x.pp), np.arange(len(x))
    for stage in range(int(x.stages.max())):
        own = stage < x.encoder_pp
        goal = np.where(own, seam, layers)
        left = np.maximum(np.where(own, x.encoder_pp, x.stages) - stage, 1)
        done_s = before_s[each, start]
        target_s = done_s + (before_s[each, goal] - done_s) / left
        nearest = np.abs(before_s - target_s[:, None]).argmin(1)
        start = np.where(left > 1, np.clip(nearest, start + 1, goal - left + 1), goal)
        ends.append(start)
    return with_stage_ends(model, x, np.stack(ends, 1))


def improved(estimator: Estimator, workload: Workload, x: Layouts) -> Layouts:
    """Moves layers, first until each layout fits and then while its step gets shorter."""
    model = workload.model
    ends, rows = chunk_ends(model, x), np.flatnonzero((x.pp > 1) | (x.encoder_pp > 1))
    if not len(rows):
        return x
    worst = _judged(estimator, workload, x.take(rows))[2]
    for _ in range(_MOST_MOVES):
        options, origin = _moves(x.take(rows), ends[rows], worst)
        excess, time_s, worst = _judged(
            estimator, workload, with_stage_ends(model, x.take(rows[origin]), options)
        )
        # The sort is stable and each layout's own split comes first, so a tie is no move.
        order = np.lexsort((time_s, excess, origin))
        best = order[np.unique(origin[order], return_index=True)[1]]
        moved = (options[best] != ends[rows]).any(1)
        ends[rows] = options[best]
        rows, worst = rows[moved], worst[best][moved]
        if not len(rows):
            break
    return with_stage_ends(model, x, ends)


def _moves(x: Layouts, ends: Ints, worst: Ints) -> tuple[Ints, Ints]:
    """Each split itself and those in which one stage has handed layers to another, and whose they are."""
    width = ends.shape[1]
    giver, taker = (grid.ravel() for grid in np.mgrid[:width, :width])
    keep = (giver != taker) | (giver == 0)
    # A step of 3 trades several of the encoder's light layers at once.
    giver, taker, step = (
        a.ravel() for a in np.broadcast_arrays(giver[keep, None], taker[keep, None], [1, 3])
    )
    stages, own = x.stages[:, None], x.encoder_pp[:, None]
    tried = (stages <= _FEW_STAGES) | (giver == worst[:, None]) | ((np.abs(giver - taker) <= 1) & (step == 1))
    tried &= (np.maximum(giver, taker) < stages) & ((giver < own) == (taker < own))
    origin, move = np.nonzero(tried & ((giver != taker) | (step == 1)))
    cut = np.arange(width)
    shift = step[:, None] * ((cut >= taker[:, None]).astype(np.int64) - (cut >= giver[:, None]))
    options = ends[origin] + shift[move]
    legal = ((np.diff(options, prepend=0) > 0) | (cut >= stages[origin])).all(1)
    return options[legal], origin[legal]


def _judged(estimator: Estimator, workload: Workload, x: Layouts) -> tuple[Floats, Floats, Ints]:
    """Each layout's bytes beyond the memory, its step time, and its fullest or else slowest stage."""
    found, usable = [], estimator.hardware.usable_bytes()
    for costs in estimator.in_batches(workload, x):
        path, real = estimator.path(costs), costs.stages.repeats
        excess = np.maximum(estimator.peak_bounds(costs) - usable, 0) * real
        stage_s = path.stage_s * real
        time_s = estimator.step_time.predict(estimator.features(path, "bound"))
        time_s += _EVENNESS * np.sqrt((stage_s * path.stage_s).sum(0))
        column = np.where(excess.any(0), excess.argmax(0), path.stage_s.argmax(0))
        worst = costs.stages.index[column, np.arange(len(column))]
        found.append((excess.sum(0), time_s, worst))
    excess, time_s, worst = (np.concatenate(column) for column in zip(*found, strict=True))
    return excess.astype(float), time_s, worst.astype(np.int64)
