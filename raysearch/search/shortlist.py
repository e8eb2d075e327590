"""Finds the fastest layouts that fit, each with its best split of the layers and its cheapest way to fit.

It is a branch-and-bound search. A ceiling on the step time rises in steps. Whatever `pruning` cannot keep
above it gets its memory and a tight bound on its time worked out, and is simulated if that is low enough.
Only then, if it needs savers, are its ways to fit listed.
"""

import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np

from raysearch.cost.critical_path import Pipeline
from raysearch.cost.estimator import Estimator
from raysearch.cost.stages import Stages
from raysearch.job import Job, Layout
from raysearch.job.layout import DEGREES, PASSES
from raysearch.job.layouts import Floats, Ints, Layouts, Mask, Num
from raysearch.job.stages import SPLIT, with_stage_ends
from raysearch.search.pruning import Pruner, Rows
from raysearch.search.savers import Savers
from raysearch.search.stage_balancing import balanced
from raysearch.space.dimensions import CHOSEN_TO_FIT
from raysearch.space.fix import allowed_splits
from raysearch.space.legal import Space, ranges

# Uneven stages need other flags and another checkpoint, so they have to gain something.
_UNEVEN_PENALTY = 1.001
# A vision-language pipeline with more splits than this gets them from `stage_balancing`.
_MOST_LISTED_SPLITS = 300
_FIRST_ROWS, _LEAST_BATCH, _SIMULATED_AT_ONCE, _COMPARED_AT_ONCE = 500, 2_000, 100, 4_000_000
_MOST_UNTRIED, _FITTED_AT_ONCE = 50_000, 25_000
# How many listed splits cost as much as balancing one layout.
_BALANCING_COST = 50
# A slower variant with the same passes is listed if it needs under this part of the memory.
_WORTHWHILE_MEMORY = 0.9
# Savers cost most of a search's time, and nobody wants them for a layout that is this much slower anyway.
_NEAR_THE_FASTEST = 1.1


def family(layout: Layout) -> Layout:
    """A layout without its split, its savers and its counts of layers. A shortlist has one of each family."""
    chosen = (*SPLIT, "recompute_num_layers", *CHOSEN_TO_FIT)
    return layout.with_settings({name: Layout().setting(name) for name in chosen})


def folded(fastest_first: Layouts, peaks: Floats) -> Mask:
    """Which layouts differ only in details from a faster one, and save little or no memory over it.

    `peaks` are their peaks and the upper bounds of those, shape (2, layouts).
    """
    found = np.zeros(len(fastest_first), bool)
    for shared, part in ((DEGREES, 1), (PASSES, _WORTHWHILE_MEMORY)):
        for rows in fastest_first.groups(*shared):
            leanest = np.minimum.accumulate(peaks[:, rows[:-1]], axis=1)
            found[rows[1:]] |= (peaks[:, rows[1:]] >= part * leanest).any(0)
    return found


def shortlist(
    estimator: Estimator, space: Space, count: int, without: Collection[Layout] = (), fold: bool = False
) -> Layouts:
    """Up to `count` layouts, the fastest first, and none of the families of `without`.

    `fold` leaves out each variant of a faster layout that saves little or no memory. It has a layout that
    needs savers only if that is near the fastest, and the fastest with its degrees.
    """
    pruner, found = Pruner(estimator, space), _Found(estimator, space, count, without, fold)
    floors_s = [pruner.floor_s(rows) for rows in pruner.groups]
    waiting, last_s, added_to_s = list[Layouts](), 0.0, 0.0
    for step_s in _ceilings(np.concatenate([[], *floors_s])):
        # The bar can rise again, when a newcomer folds several layouts away.
        while last_s < (ceiling_s := min(step_s, found.bar_s)):
            for rows, floor_s in zip(pruner.groups, floors_s, strict=True):
                rows = rows.take(np.flatnonzero(floor_s <= ceiling_s))
                rows = rows.take(pruner.can_reach(rows, ceiling_s))
                waiting += _newly_within(pruner, space, rows, last_s, ceiling_s) if len(rows.cell) else []
            last_s = ceiling_s
            work = sum(len(x) + _BALANCING_COST * x.column("to_balance").sum() for x in waiting)
            if waiting and (work >= _LEAST_BATCH or ceiling_s == found.bar_s):
                found.add(waiting, added_to_s)
                waiting, added_to_s = [], ceiling_s
            if found.bar_s <= last_s or ceiling_s == np.inf or found.untried > _MOST_UNTRIED:
                found.try_savers()
        if found.bar_s <= last_s:
            break
    return found.best()


def _ceilings(floors_s: Floats) -> Iterator[float]:
    """Each lets in about half as many rows again as the last."""
    floors_s, rows = np.sort(floors_s), _FIRST_ROWS
    while rows < len(floors_s):
        yield floors_s[rows]
        rows += rows // 2
    yield from (floors_s.max(initial=0) * factor for factor in (1, 1.1, 1.25, 1.5, 2, 4))
    yield np.inf


def _splits_of(job: Job, pipeline: Layouts) -> Layouts | None:
    """The pipeline with each split of the layers. None if there are too many to list."""
    model, stages, own = job.workload.model, int(pipeline.stages[0]), int(pipeline.encoder_pp[0])
    if not model.vision:
        return allowed_splits(job, pipeline)
    seam, layers = model.vision.num_layers, model.vision.num_layers + model.num_layers
    spans = [(0, seam, own), (seam, layers, stages - own)] if own else [(0, layers, stages)]
    if math.prod(math.comb(end - start - 1, parts - 1) for start, end, parts in spans) > _MOST_LISTED_SPLITS:
        return None
    cuts = [
        [(*c, end) for c in itertools.combinations(range(start + 1, end), parts - 1)]
        for start, end, parts in spans
    ]
    ends = np.array([sum(each, ()) for each in itertools.product(*cuts)])
    return with_stage_ends(model, pipeline.take(np.zeros(len(ends), np.int64)), ends)


def _newly_within(pruner: Pruner, space: Space, rows: Rows, last_s: float, ceiling_s: float) -> list[Layouts]:
    """The layouts, with their splits, that may be within this ceiling and could not be within the last."""

    def layouts(own: Ints) -> tuple[Ints, Layouts]:
        owner, numbers = ranges(rows.first_layout[own], rows.layouts[own])
        return owner, space.take(numbers).with_(family=numbers)

    had_chance = (pruner.floor_s(rows) <= last_s) & pruner.can_reach(rows, last_s)
    if (options := _splits_of(space.job, rows.pipeline)) is None:
        return [layouts(np.flatnonzero(~had_chance))[1].with_(to_balance=1)]
    if not len(options):
        return []
    stages = Stages(pruner.description, options)
    found = []
    for own in np.array_split(
        np.arange(len(had_chance)), 1 + had_chance.size * stages.index.size // _COMPARED_AT_ONCE
    ):
        now, before = (pruner.admits(rows.take(own), step_s, stages) for step_s in (ceiling_s, last_s))
        split, row = np.nonzero(now & ~(before & had_chance[own]))
        owner, x = layouts(own[row])
        found.append(
            x.with_(**{name: c[split[owner]] for name, c in options.columns.items() if name in SPLIT})
        )
    return found


class _Found:
    """The best layout so far of each family, and those that have not been worth simulating yet."""

    def __init__(
        self, estimator: Estimator, space: Space, count: int, without: Collection[Layout], fold: bool
    ) -> None:
        self._estimator, self._job, self._count, self._fold = estimator, space.job, count, fold
        self._space, self._savers = space, Savers(estimator, space)
        self._without = set(map(family, without))
        self._layouts, self._time_s, self._peak_bytes = Layouts(0), np.zeros(0), np.zeros((2, 0))
        self._listed = np.zeros(0, np.int64)
        self._pending, self._bound_s, self._untried = Layouts(0), np.zeros(0), list[Layouts]()

    @property
    def bar_s(self) -> float:
        """What a layout has to beat."""
        return float(self._time_s[self._listed[-1]]) if len(self._listed) == self._count else np.inf

    def best(self) -> Layouts:
        return _plain(self._layouts.take(self._listed))

    def add(self, parts: list[Layouts], least_s: float) -> None:
        """None of them is as fast as `least_s`. It uses up the list."""
        still_open = []
        for x in _in_batches(parts):
            x = x.take(self._space.allows_split(x))
            open_split = x.column("to_balance") > 0
            plain, x, unlisted = *self._savers.without_savers(x.take(~open_split)), x.take(open_split)
            self._queue(Layouts.joined([plain, balanced(self._estimator, self._job, self._savers, unlisted)]))
            still_open.append(x.take(self._savers_rival_s(x) > least_s))
        self._work_off()
        self._untried += [x.take(self._savers_rival_s(x) > least_s) for x in still_open]

    @property
    def untried(self) -> int:
        """How many layouts wait for `try_savers`. The later that comes, the more of them rivals rule out."""
        return sum(map(len, self._untried))

    def try_savers(self) -> None:
        if not self.untried:
            return
        for x in _in_batches(self._untried):
            if self._fold:
                x = x.take(self._savers_rival_s(x) >= self._estimator.busiest_stage_s(self._job.workload, x))
                # The list may drop a family's best way to fit, and then has its way without savers.
                x = x.with_(family=x.column("family") + self._space.count)
            if len(x := self._savers.branches(x)):
                self._queue(x.with_(needs_savers=1, is_open=1))
        self._work_off()

    def _work_off(self) -> None:
        size = max(_SIMULATED_AT_ONCE, 2 * self._count)
        while len(x := self._most_promising(size)):
            time_s, is_open = self._time_s_of(x, "simulated"), x.column("is_open") > 0
            self._record(x.take(~is_open), time_s[~is_open])
            is_open &= time_s <= self._rival_s(x)
            # What is known of a layout's time holds for all its ways to fit.
            late, now = is_open & (time_s > self.bar_s), is_open & (time_s <= self.bar_s)
            self._queue(x.take(late), time_s[late])
            if now.any():
                ways = self._savers.ways_to_fit(x.take(now).with_(is_open=0, origin=np.flatnonzero(now)))
                self._queue(ways.without("origin"), time_s[ways.column("origin")])
            size *= 4

    def _time_s_of(self, x: Layouts, how: Pipeline) -> Floats:
        return self._estimator.step_times_s(self._job.workload, x, how) * _penalty(x)

    def _queue(self, x: Layouts, least_s: Num = 0) -> None:
        self._pending = Layouts.joined([self._pending, x])
        self._bound_s = np.append(self._bound_s, np.maximum(self._time_s_of(x, "bound"), least_s))

    def _most_promising(self, most: int) -> Layouts:
        """Takes them from the queue, and drops from it what a rival has beaten."""
        x, bound_s, order = self._pending, self._bound_s, np.argsort(self._bound_s, kind="stable")
        order = order[bound_s[order] <= self._rival_s(x)[order]]
        now, left = np.split(order, [min(most, int((bound_s[order] <= self.bar_s).sum()))])
        self._pending, self._bound_s = x.take(left), bound_s[left]
        return x.take(now)

    def _rival_s(self, x: Layouts) -> Floats:
        """The time beyond which each is of no use, however few layouts there are."""
        with_savers_s = np.where(x.column("needs_savers"), self._savers_rival_s(x), np.inf)
        return np.asarray(np.minimum(self._best_s(x, "family"), with_savers_s))

    def _savers_rival_s(self, x: Layouts) -> Floats:
        if not self._fold:
            return np.full(len(x), np.inf)
        return self._best_s(x, *DEGREES).clip(max=_NEAR_THE_FASTEST * self._time_s.min(initial=np.inf))

    def _best_s(self, x: Layouts, *names: str) -> Floats:
        """For each, the best time so far among the layouts that agree with it in these."""
        columns = {name: np.append(self._layouts.column(name), x.column(name)) for name in names}
        rows, group = Layouts(len(self._layouts) + len(x), columns).distinct(*names)
        best_s = np.full(len(rows), np.inf)
        np.minimum.at(best_s, group[: len(self._layouts)], self._time_s)
        return best_s[group[len(self._layouts) :]]

    def _record(self, x: Layouts, time_s: Floats) -> None:
        estimator, workload = self._estimator, self._job.workload
        if self._without:
            wanted = np.array([family(layout) not in self._without for layout in _plain(x)], bool)
            x, time_s = x.take(wanted), time_s[wanted]
        time_s = np.append(self._time_s, time_s)
        new, x = x, Layouts.joined([self._layouts, x])
        # Rounded, so that the order of equally fast layouts does not depend on what was scored beside them.
        savers = sum((x.column(name) > 0 for name in CHOSEN_TO_FIT), np.zeros(len(x)))
        order = np.lexsort((savers, x.first_stage_layers, x.column("family"), np.round(np.log(time_s), 10)))
        order = order[np.sort(np.unique(x.column("family")[order], return_index=True)[1])]
        self._layouts, self._time_s, shown = x.take(order), time_s[order], np.ones(len(order), bool)
        if self._fold:
            self._peak_bytes = np.hstack([self._peak_bytes, estimator.peak_ranges(workload, new)])[:, order]
            is_first = np.isin(np.arange(len(order)), [rows[0] for rows in self._layouts.groups(*DEGREES)])
            is_near = self._time_s <= _NEAR_THE_FASTEST * self._time_s.min(initial=np.inf)
            shown = (is_first & is_near) | (self._layouts.column("needs_savers") == 0)
            shown[shown] = ~folded(self._layouts.take(shown), self._peak_bytes[:, shown])
        self._listed = np.flatnonzero(shown)[: self._count]


def _in_batches(parts: list[Layouts]) -> Iterator[Layouts]:
    """Empties the list as it goes, so that only one batch is ever held twice."""
    while parts:
        count = np.searchsorted(np.cumsum([len(x) for x in parts]), _FITTED_AT_ONCE) + 1
        x, parts[:count] = parts[0] if count == 1 else Layouts.joined(parts[:count]), []
        if len(x) > _FITTED_AT_ONCE:
            parts.insert(0, x.take(slice(_FITTED_AT_ONCE, None)))
        yield x.take(slice(_FITTED_AT_ONCE))


def _plain(x: Layouts) -> Layouts:
    """Without the search's own columns."""
    return x.without("family", "to_balance", "needs_savers", "is_open", "branch")


def _penalty(x: Layouts) -> Floats:
    return np.where(x.first_stage_layers > 0, _UNEVEN_PENALTY, 1)
