"""Gives a layout its ways to fit: each legal set of savers, on the fewest layers that are enough.

A saver never shortens a step, so a layout with none bounds the time of all its ways, and one with all of
them bounds their memory. The search lists the ways of only those layouts that these bounds leave a chance.
"""

from collections.abc import Callable, Sequence

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.job.dimension import keeps_to
from raysearch.job.layouts import FULL, Ints, Layouts, Mask
from raysearch.job.stages import chunk_sizes, stage_sizes
from raysearch.space.legal import Space, ranges
from raysearch.workload.features import LAYER_COUNTS

_RECOMPUTED = "recompute_num_layers"
_COUNTS = frozenset({_RECOMPUTED, *(each.name for each in LAYER_COUNTS)})
# Estimating one layout takes about as long as estimating this many.
_ROWS_FOR_FREE = 2_000


class Savers:
    """The methods keep any further columns that the layouts have."""

    def __init__(self, estimator: Estimator, space: Space) -> None:
        self._estimator, self._job, self._workload = estimator, space.job, space.job.workload
        self._rules = space.late_rules
        self._sets = space.saver_sets
        self._counts = [each for each in LAYER_COUNTS if each.name not in self._job.fix]
        self._early_rules = {rule: names for rule, names in self._rules.items() if not names & _COUNTS}
        self._count_rules = self._rules.keys() - self._early_rules.keys()

    def sorted_out(self, x: Layouts) -> tuple[Layouts, Layouts]:
        """Those that cannot fit more cheaply than they are given here, and those whose ways are still open.

        The latter come with no more savers or recomputed layers than any of their ways has.
        """
        x = x.take(self._legal_sets(x).any(1))
        plain = x.with_(**{name: column.min() for name, column in self._sets.columns.items()})
        has_choice = len(self._sets) > 1 or any(plain.may_have(each.of) for each in self._counts)
        if not has_choice:
            return self.with_least_recompute(plain), x.take(slice(0))
        lean = self._with_least_recompute(self._with_all_that_is_legal(x), self._may_fit, is_bound=True)
        x = lean.with_(**{name: column.min() for name, column in self._sets.columns.items()})
        done = self._fits(x) & self._is_legal(x)
        for count in self._counts:
            done &= x.column(count.of) <= count.otherwise
        return x.take(done), x.take(~done)

    def with_least_recompute(self, x: Layouts) -> Layouts:
        """Those that can fit with the savers that they have."""
        return self._legal(self._with_least_recompute(x, self._fits))

    def ways_to_fit(self, x: Layouts) -> Layouts:
        """Whole layers cost the most to recompute, so their count is cut first. Then the others are, and each
        of them gets to be the next."""
        if _RECOMPUTED not in self._job.fix:
            x = x.with_(recompute_num_layers=0)
        x = self._with_least_recompute(self.with_each_legal_set(x), self._fits)
        is_on = np.array([x.column(each.of) > each.otherwise for each in self._counts]).reshape(
            len(self._counts), len(x)
        )
        found, places = [x.take(slice(0))], np.zeros((0, len(self._counts)), np.int64)
        for own in np.unique(is_on, axis=1).T if len(x) else ():
            rows = x.take((own == is_on.T).all(1))
            for shift in range(max(own.sum(), 1)):
                order = np.roll(np.flatnonzero(own) + 1, shift)
                found.append(rows)
                places = np.vstack(
                    [places, np.tile([*order, *[0] * (len(own) - len(order))], (len(rows), 1))]
                )
        x = Layouts.joined(found)
        for turn in filter(np.any, places.T.astype(np.int64)):
            x = self._with_fewest(x, [each.name for each in self._counts], turn, self._fits)
        return self._legal(x)

    def with_each_legal_set(self, x: Layouts) -> Layouts:
        """Each layout's sets follow each other, the smallest first."""
        row, chosen = np.nonzero(self._legal_sets(x))
        return x.take(row).with_(**self._sets.take(chosen).columns)

    def leanest(self, x: Layouts) -> Layouts:
        """Those that may need the least memory, with each legal set that their hosts have room for."""
        if len(self._sets) > 1:
            peaks = self._estimator.peak_high_bytes(self._workload, self._with_all_that_is_legal(x))
            x = x.take(np.argsort(peaks, kind="stable")[: max(_ROWS_FOR_FREE // len(self._sets), 20)])
        x = self.with_each_legal_set(x)
        x = x.take(keeps_to(self._rules, self._workload, x))
        on_host = [self._estimator.host_bytes(c) for c in self._estimator.in_batches(self._workload, x)]
        return x.take(np.concatenate([[], *on_host]) <= self._estimator.swappable_bytes)

    def with_largest_set(self, x: Layouts) -> Layouts:
        legal = self._legal_sets(x)
        return x.with_(**self._sets.take(legal.shape[1] - 1 - legal[:, ::-1].argmax(1)).columns)

    def _with_all_that_is_legal(self, x: Layouts) -> Layouts:
        """Though not all together."""
        legal = self._legal_sets(x)
        return x.with_(**{name: (legal * column).max(1) for name, column in self._sets.columns.items()})

    def _legal_sets(self, x: Layouts) -> Mask:
        """As far as the counts do not decide it, shape (layouts, sets)."""
        rows, row = x.distinct(*set().union(*self._early_rules.values()))
        pairs = x.take(rows.repeat(len(self._sets)))
        pairs = pairs.with_(**{name: np.tile(c, len(rows)) for name, c in self._sets.columns.items()})
        return keeps_to(self._early_rules, self._workload, pairs).reshape(len(rows), len(self._sets))[row]

    def _is_legal(self, x: Layouts) -> Mask:
        return keeps_to(self._rules, self._workload, x)

    def _legal(self, x: Layouts) -> Layouts:
        return x.take(self._is_legal(x))

    def _fits(self, x: Layouts) -> Mask:
        return self._estimator.fits(self._workload, x)

    def _may_fit(self, x: Layouts) -> Mask:
        return self._estimator.fits(self._workload, x, without_temporaries=True)

    def _with_least_recompute(
        self, x: Layouts, fits: Callable[[Layouts], Mask], is_bound: bool = False
    ) -> Layouts:
        """Those that can fit."""
        x = x.take(fits(x))
        is_open = (x.recompute == FULL) & (_RECOMPUTED not in self._job.fix)
        return self._with_fewest(x, [_RECOMPUTED], is_open.astype(np.int64), fits, is_bound)

    def _with_fewest(
        self,
        x: Layouts,
        names: Sequence[str],
        which: Ints,
        fits: Callable[[Layouts], Mask],
        is_bound: bool = False,
    ) -> Layouts:
        """Each layout fits with all layers counted. `which` of the names it cuts is from 1; 0 is none."""
        model = self._workload.model
        most = np.max(stage_sizes(model, x)[0].T if model.vision else chunk_sizes(model.num_layers, x), 0)
        if _RECOMPUTED not in names:
            most = np.where((x.recompute == FULL) & (x.recompute_num_layers == 0), 0, most)
            most = np.maximum(most - x.recompute_num_layers, 0)

        def counted(rows: Ints, counts: Ints) -> Layouts:
            own, counts = x.take(rows), np.where(counts == most[rows], 0, counts)
            return own.with_(
                **{
                    name: np.where(which[rows] == n, counts, own.column(name))
                    for n, name in enumerate(names, 1)
                }
            )

        too_few, enough = np.where(which > 0, 0, most), most.copy()
        while (rows := np.flatnonzero(enough - too_few > 1)).size:
            gaps = (enough - too_few)[rows, None]
            parts = int(np.clip(_ROWS_FOR_FREE // len(rows), 2, gaps.max()))
            tried = too_few[rows, None] + np.maximum(gaps * np.arange(1, parts) // parts, 1)
            fitting = fits(counted(rows.repeat(parts - 1), tried.ravel())).reshape(tried.shape)
            enough[rows] = np.where(fitting, tried, enough[rows, None]).min(1)
            too_few[rows] = np.where(tried < enough[rows, None], tried, too_few[rows, None]).max(1)
        if not is_bound and (rows := np.flatnonzero(enough < most)).size:
            # Not every count is legal.
            owner, count = ranges(enough[rows], (most - enough)[rows])
            legal = keeps_to(self._count_rules, self._workload, counted(rows[owner], count))
            enough = most.copy()
            np.minimum.at(enough, rows[owner[legal]], count[legal])
        return counted(np.arange(len(x)), enough)


def cheapest_fits(estimator: Estimator, space: Space, x: Layouts) -> Layouts:
    """Each layout that can fit, in their order, with the savers and recomputed layers that cost it least."""
    savers = Savers(estimator, space)
    done, still_open = savers.sorted_out(x.with_(origin=np.arange(len(x))))
    x = Layouts.joined([done, savers.ways_to_fit(still_open)])
    origin = x.column("origin")
    order = np.lexsort((estimator.step_times_s(space.job.workload, x, "simulated"), origin))
    return x.take(order[np.unique(origin[order], return_index=True)[1]]).without("origin")
