"""Gives a layout its ways to fit: each legal set of savers, on the fewest layers that are enough.

A saver never shortens a step, so a layout with none bounds the time of all its ways, and one with all of
them bounds their memory. The search lists the ways of only those layouts that these bounds leave a chance.
A costly saver would make the bounds useless, so the sets that have it are a branch with bounds of its own.
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.job.dimension import keeps_to
from raysearch.job.layouts import FULL, Ints, Layouts, Mask, Num
from raysearch.job.stages import largest_chunk
from raysearch.search.layer_counts import RECOMPUTED, ROWS_FOR_FREE, with_fewest
from raysearch.space.legal import Space
from raysearch.workload.features import LAYER_COUNTS

_ALL_COUNTS = frozenset({RECOMPUTED, *(each.name for each in LAYER_COUNTS)})
# A saver that makes a step this many times longer is costly. That decides only how quick the search is.
_COSTLY = 1.04
_FEWEST_LEAN_LAYOUTS = 20


class Savers:
    """The methods keep any further columns that the layouts have."""

    def __init__(self, estimator: Estimator, space: Space) -> None:
        self._estimator, self._job, self._workload = estimator, space.job, space.job.workload
        self._sets, rules = space.saver_sets, space.late_rules
        self._counts = [each for each in LAYER_COUNTS if each.is_tried and each.name not in self._job.fix]
        self._set_rules = {rule: names for rule, names in rules.items() if not names & _ALL_COUNTS}
        self._has_legal_counts = partial(keeps_to, rules.keys() - self._set_rules.keys(), self._workload)
        self._fits = partial(estimator.fits, self._workload)
        self._may_fit = partial(self._fits, without_temporaries=True)
        self._example = Layouts(0)

    def without_savers(self, x: Layouts) -> tuple[Layouts, Layouts]:
        """Each one's way to fit with the smallest set, if any, and those for which savers may do better.

        The latter come with the least recompute that their mode allows.
        """
        model, x = self._workload.model, x.with_(place=np.arange(len(x)))
        legal, smallest = (
            self._legal_sets(x),
            {name: column[0] for name, column in self._sets.columns.items()},
        )
        plain = self.with_least_recompute(x.take(legal[:, 0]).with_(**smallest))
        is_counted = self._counted(plain).any(0)
        is_open = np.asarray(legal[:, 1:].any(1) | is_counted.any())
        whole = np.where(plain.recompute_num_layers, plain.recompute_num_layers, largest_chunk(model, plain))
        is_cheapest = ((whole == 1) | (self._may_recompute_fewer(plain) == 0)) & ~is_counted
        is_open[plain.column("place")[is_cheapest]] = False
        x = x.take(is_open).without("place")
        fewest = np.where(self._may_recompute_fewer(x), 1, x.recompute_num_layers)
        return plain.without("place"), x.with_(recompute_num_layers=fewest)

    def ways_to_fit(self, x: Layouts) -> Layouts:
        """Of `branches`. Whole layers cost the most, so their count is cut first. Each other count then
        has its turn to be the next."""
        names = [each.name for each in self._counts]
        x = x.with_(**{name: 0 for name in (RECOMPUTED, *names) if name not in self._job.fix})
        x = self._with_fewest_recomputed(self._with_each_set(x).without("branch"))
        counted, found, turns = self._counted(x), [x.take(slice(0))], np.zeros((0, len(names)), np.int64)
        for own in np.unique(counted, axis=1).T if len(x) else ():
            rows, order = x.take((own == counted.T).all(1)), np.flatnonzero(own) + 1
            for shift in range(max(len(order), 1)):
                found.append(rows)
                padded = np.pad(np.roll(order, shift), (0, len(names) - len(order)))
                turns = np.vstack([turns, np.tile(padded, (len(rows), 1))])
        x = Layouts.joined(found)
        for turn in turns.T:
            x = with_fewest(self._workload.model, x, names, turn, self._fits, self._has_legal_counts)
        return x.take(self._has_legal_counts(x))

    def with_least_recompute(self, x: Layouts) -> Layouts:
        """Those that can fit with the savers that they have."""
        x = self._with_fewest_recomputed(x)
        return x.take(self._has_legal_counts(x))

    def with_largest_set(self, x: Layouts) -> Layouts:
        legal = self._legal_sets(x)
        return x.with_(**self._sets.take(legal.shape[1] - 1 - legal[:, ::-1].argmax(1)).columns)

    def leanest(self, x: Layouts) -> Layouts:
        """Those that may need the least memory, with each legal set that their hosts have room for."""
        estimator, x = self._estimator, x.take(self._legal_sets(x).any(1))
        if len(self._sets) > 1:
            peaks = estimator.peak_high_bytes(self._workload, self._with_extreme(x, np.max))
            count = max(ROWS_FOR_FREE // len(self._sets), _FEWEST_LEAN_LAYOUTS)
            x = x.take(np.argsort(peaks, kind="stable")[:count])
        x = self._with_each_set(x)
        on_host = np.concatenate([[], *map(estimator.host_bytes, estimator.in_batches(self._workload, x))])
        return x.take(self._has_legal_counts(x) & (on_host <= estimator.swappable_bytes))

    def branches(self, x: Layouts) -> Layouts:
        """Each once for each `branch` that may fit, with no more savers or recompute than any of its ways."""
        if not len(x):
            return x
        x = x if RECOMPUTED in self._job.fix else x.with_(recompute_num_layers=0)
        self._example = self._example or x.take([0])
        x = x.times(branch=np.unique(self._branch_of_set))
        x = x.take(self._legal_sets(x).any(1))
        lean = self._with_extreme(x, np.max)
        lean = lean.take(self._may_fit(lean))
        least = self._with_extreme(lean, np.min)
        # Each count is at least what it would be with all the others at their most.
        model, is_whole = self._workload.model, lean.recompute == FULL
        fewest = with_fewest(model, lean, [RECOMPUTED], self._may_recompute_fewer(lean), self._may_fit)
        counts = {RECOMPUTED: fewest.recompute_num_layers}
        for each, is_counted in zip(self._counts, self._counted(least), strict=True):
            fewest = with_fewest(model, lean, [each.name], 1 * (is_counted & ~is_whole), self._may_fit)
            counts[each.name] = np.where(is_counted & is_whole, 1, fewest.column(each.name))
        return least.with_(**counts)

    @cached_property
    def _branch_of_set(self) -> Ints:
        """From 1. The sets of one branch have the same costly savers."""
        sets = self._sets.columns
        settings = [(name, value) for name, column in sets.items() for value in np.unique(column[column > 0])]
        x = self._example.with_(recompute=0, recompute_num_layers=0).take([0] * (1 + len(settings)))
        x = x.with_(**{name: np.array([0, *(v * (n == name) for n, v in settings)]) for name in sets})
        plain_s, *times_s = self._estimator.step_times_s(self._workload, x, "formula")
        costly = {name: 0 * column for name, column in sets.items()}
        for (name, value), time_s in zip(settings, times_s, strict=True):
            costly[name] += value * (sets[name] == value) * (time_s > _COSTLY * plain_s)
        return Layouts(len(self._sets), costly).distinct(*costly)[1] + 1

    def _with_fewest_recomputed(self, x: Layouts) -> Layouts:
        x = x.take(self._fits(x))
        which = self._may_recompute_fewer(x)
        return with_fewest(self._workload.model, x, [RECOMPUTED], which, self._fits, self._has_legal_counts)

    def _may_recompute_fewer(self, x: Layouts) -> Ints:
        return np.asarray((x.recompute == FULL) & (RECOMPUTED not in self._job.fix), np.int64)

    def _counted(self, x: Layouts) -> Mask:
        """Which counts each layout's savers have, shape (counts, layouts)."""
        found = [x.column(each.of) > each.otherwise for each in self._counts]
        return np.array(found, bool).reshape(len(found), len(x))

    def _with_each_set(self, x: Layouts) -> Layouts:
        row, chosen = np.nonzero(self._legal_sets(x))
        return x.take(row).with_(**self._sets.take(chosen).columns)

    def _with_extreme(self, x: Layouts, extreme: Callable[..., Num]) -> Layouts:
        """Each saver's least or greatest legal value, though they may not be legal together."""
        legal, row = self._distinct_legal_sets(x)
        found = {
            name: extreme(np.ma.array(legal * c, mask=~legal), 1) for name, c in self._sets.columns.items()
        }
        return x.with_(**{name: values.filled(0)[row] for name, values in found.items()})

    def _legal_sets(self, x: Layouts) -> Mask:
        """As far as the counts do not decide it, and within any `branch`: shape (layouts, sets)."""
        legal, row = self._distinct_legal_sets(x)
        return legal[row]

    def _distinct_legal_sets(self, x: Layouts) -> tuple[Mask, Ints]:
        names = set().union(*self._set_rules.values()) - set(self._sets.columns)
        rows, row = x.distinct(*sorted(names), "branch")
        pairs = x.take(rows.repeat(len(self._sets)))
        pairs = pairs.with_(**{name: np.tile(c, len(rows)) for name, c in self._sets.columns.items()})
        legal = keeps_to(self._set_rules, self._workload, pairs).reshape(len(rows), len(self._sets))
        if x.may_have("branch"):
            legal &= x.column("branch")[rows, None] == self._branch_of_set
        return legal, row


def cheapest_fits(estimator: Estimator, space: Space, x: Layouts) -> Layouts:
    """Each layout that can fit, in their order, with the savers and recomputed layers that cost it least."""
    savers = Savers(estimator, space)
    done, still_open = savers.without_savers(x.with_(origin=np.arange(len(x))))
    x = Layouts.joined([done, savers.ways_to_fit(savers.branches(still_open))])
    origin = x.column("origin")
    order = np.lexsort((estimator.step_times_s(space.job.workload, x, "simulated"), origin))
    return x.take(order[np.unique(origin[order], return_index=True)[1]]).without("origin")
