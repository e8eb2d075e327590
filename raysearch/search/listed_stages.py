"""Improves the leading layouts by giving every stage its own number of layers, and its own recompute.

The exact search knows only splits with equal middles, and one count of recomputed layers. Here each stage of
a leader is priced with a few layers more and fewer, at several counts. A stage's price hardly depends on the
others', so the best split for each count can be read off. Those few are then scored in full.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.job import Job, Layout
from raysearch.job.dimension import keeps_to
from raysearch.job.layouts import FULL, NO_RECOMPUTE, Floats, Ints, Layouts
from raysearch.job.stages import SPLIT, across_chunks, layers_by_chunk, with_recomputed, with_sizes
from raysearch.search.hybrid_stages import hybrid_splits
from raysearch.search.savers import cheapest_fits
from raysearch.search.shortlist import family
from raysearch.space.dimensions import CHOSEN_TO_FIT
from raysearch.space.fix import allowed_by_fix
from raysearch.space.legal import Space
from raysearch.space.limits import within_limits
from raysearch.workload.features import LAYER_COUNTS

# A list is harder to read and to keep up than two numbers, so each has to gain this much.
_LIST_PENALTY = 1.005
_LEADERS, _TRIED_OF_A_KIND, _FEW_SPLITS = 8, 2, 60
# The most layers that a stage gains or loses, and that it recomputes more or fewer.
_REACH = 3
_MOVES = np.arange(-_REACH, _REACH + 1)
# These read --recompute-num-layers too, and so cannot go with a count for each chunk.
_SHARE_THE_COUNT = ("recompute_in_advance", "swap_attention", *(each.name for each in LAYER_COUNTS))


class _Neighbourhood:
    """Of one layout. A count here is a stage's, which its chunks share."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self.layout, pp, vpp = layout, layout.pp, layout.vpp
        self._micro_batches = job.workload.micro_batches(layout)
        own = np.array(layers_by_chunk(job.workload.model, layout))
        # Early chunks have the most passes in flight and the last has the loss, so those shrink first.
        turn = np.arange(pp * vpp) // pp
        turn[pp - 1 :: pp] = turn[pp - 1 :: pp][::-1]
        self._sizes = own + (_MOVES[:, None] + turn) // vpp
        """Each chunk's layers after each move of its stage, shape (moves, chunks)."""

        self._lists_recompute = _lists_recompute(job) and not any(map(layout.setting, _SHARE_THE_COUNT))
        self._own_count = (layout.recompute == "full") * (layout.recompute_num_layers or own.max()) * vpp
        step = 1 if self._lists_recompute and vpp <= _REACH + 1 else vpp
        counts = {0, *(self._own_count + step * np.arange(-_REACH - 1, _REACH))}
        if self._lists_recompute:
            counts |= {self._own_count - vpp * n // 4 for n in range(1, 4)}
        self._counts = np.array(sorted(count for count in counts if count >= 0))

        # Neighbours trade layers in pairs, so that one layout prices a move of every stage.
        is_possible, stage = (self._sizes.reshape(-1, vpp, pp) > 0).all(1), np.arange(pp)
        trades = np.zeros((2, len(_MOVES), pp), np.int64)
        for shift, trade in enumerate(trades):
            first, second = (np.roll(stage, -shift)[n : pp - pp % 2 : 2] for n in (0, 1))
            trade[:, first] = _MOVES[:, None] * (is_possible[:, first] & is_possible[::-1, second])
            trade[:, second] = -trade[:, first]
        self._trades = np.unique(trades.reshape(-1, pp), axis=0) + _REACH

    def _sizes_after(self, moves: Ints) -> Ints:
        """`moves` are places in _MOVES, and end in an axis of stages."""
        return np.asarray(self._sizes[np.tile(moves, self.layout.vpp), np.arange(self._sizes.shape[1])])

    def probes(self) -> Layouts:
        """Each trade at each count."""
        layout, sizes = self.layout, self._sizes_after(self._trades).repeat(len(self._counts), 0)
        count = np.tile(self._counts, len(self._trades))
        plain = Layouts.of([layout.replace(first_stage_layers=None, last_stage_layers=None)])
        shared = across_chunks(count[:, None], layout.pp, layout.vpp, sizes)
        return plain.take(0 * count).with_(
            language_layers=sizes,
            recompute=np.where(count, FULL, NO_RECOMPUTE if layout.recompute == "full" else plain.recompute),
            recompute_num_layers=-(-count // layout.vpp),
            recomputed_layers=shared * (count % layout.vpp > 0)[:, None],
        )

    def promising(self, stage_s: Floats) -> list[Layout]:
        """`stage_s` has shape (stages, probes), and is infinite where a stage does not fit."""
        pp, vpp, stage = self.layout.pp, self.layout.vpp, np.arange(self.layout.pp)
        prices = np.full((len(self._counts), len(_MOVES), pp), np.inf)
        prices[:, self._trades, stage] = stage_s[:pp].T.reshape(len(self._trades), -1, pp).swapaxes(0, 1)
        bar_s = self._step_s(prices[np.searchsorted(self._counts, self._own_count), _REACH])
        # No-op layers let a stage stay below the count, and fill all chunks to the largest. Few are allowed.
        lapses = range(_REACH + 1 if self._lists_recompute and vpp == 1 else 1)
        grows = (self._sizes > self._sizes[_REACH].max()).reshape(-1, vpp, pp).any(1)
        tables = (prices, np.where(grows, np.inf, prices)) if self._lists_recompute else (prices,)
        found: list[Layout] = []
        for table, lapse in itertools.product(tables, lapses):
            options = []
            for most, least in enumerate(np.searchsorted(self._counts, self._counts - lapse)):
                own = table[least : most + 1]
                moves = _evenest(own.min(0))
                counts = self._counts[least + own.argmin(0)[moves, stage]]
                options.append((self._step_s(own.min(0)[moves, stage]), moves, counts))
            for step_s, moves, counts in sorted(options, key=itemgetter(0))[:_TRIED_OF_A_KIND]:
                found += [self._layout(moves, counts)] if step_s * _LIST_PENALTY**0.5 < bar_s else []
        return found

    def _step_s(self, stage_s: Floats) -> float:
        vpp = self.layout.vpp
        return float((self._micro_batches - 1 / vpp) * stage_s.max() + stage_s.sum() / vpp)

    def _layout(self, moves: Ints, counts: Ints) -> Layout:
        layout, sizes = self.layout, self._sizes_after(moves)
        if layout.recompute == "full" or counts.any():
            shared = across_chunks(np.tile(counts, layout.vpp), layout.pp, layout.vpp, sizes)
            layout = with_recomputed(layout, sizes.tolist(), shared.tolist())
        return with_sizes(layout, sizes.tolist())


def _evenest(prices: Floats) -> Ints:
    """The moves that keep the model whole and make the slowest stage fastest. `prices` is (moves, stages)."""
    # Every stage starts from its fewest layers, and each further layer goes where it ends soonest.
    is_below = ~np.logical_or.accumulate(np.isfinite(prices))
    rising = np.maximum.accumulate(np.where(is_below, -np.inf, prices))
    rising = np.where(is_below[:-1], -np.inf, rising[1:])
    taken = np.argsort(rising, axis=None, kind="stable")[: _REACH * prices.shape[1]]
    return np.bincount(taken % prices.shape[1], minlength=prices.shape[1])


def _every_split(job: Job, layout: Layout) -> Iterator[Layout]:
    """If they are few."""
    layers, chunks = job.workload.model.num_layers, layout.pp * layout.vpp
    if math.comb(layers - 1, chunks - 1) <= _FEW_SPLITS:
        for cuts in itertools.combinations(range(1, layers), chunks - 1):
            yield with_sizes(layout, np.diff([0, *cuts, layers]).tolist())


def _forbids(job: Job, quantity: str) -> bool:
    return any(limit.quantity == quantity for limit in job.limits)


def _lists_recompute(job: Job) -> bool:
    return job.framework == "mindspeed" and not _forbids(job, "listed_recompute")


def _has_a_choice(job: Job, layout: Layout) -> bool:
    """The two ends say every split of up to three stages."""
    if layout.setting("dualpipev"):
        # A neighbourhood deals the chunks to the stages in turn.
        return False
    may_stagger = layout.pp > 1 and layout.recompute == "full" and _lists_recompute(job)
    return layout.pp * layout.vpp > 3 or may_stagger


def _proposals(estimator: Estimator, job: Job, leaders: Sequence[Layout]) -> dict[Layout, Layout]:
    """Each with the leader that it came from."""
    # Another split may do without the savers.
    unsaved = {name: min(job.fix.get(name, (0,))) for name in CHOSEN_TO_FIT}
    starts = {start: leader for leader in leaders for start in (leader, leader.with_settings(unsaved))}
    around = [_Neighbourhood(job, start) for start in starts]
    probes = [each.probes() for each in around]
    costs = estimator.costs(job.workload, Layouts.joined(probes), all_stages=True)
    fits = estimator.peak_bounds(costs) <= estimator.hardware.usable_bytes()
    stage_s = np.where(fits, estimator.path(costs).stage_s, np.inf)
    parts = np.split(stage_s, np.cumsum(list(map(len, probes)))[:-1], 1)
    found = {
        x: starts[each.layout] for each, part in zip(around, parts, strict=True) for x in each.promising(part)
    }
    found |= {x: leader for leader in leaders for x in _every_split(job, leader)}
    if costs.description.is_hybrid:
        found |= {
            x: leader
            for start, leader in starts.items()
            for x in hybrid_splits(estimator, job.workload, start)
        }
    return {x: leader for x, leader in found.items() if x.language_layers or x.recomputed_layers}


def _fitting(estimator: Estimator, space: Space, x: Layouts) -> Layouts:
    """Where one count of recomputed layers holds for all chunks, it and the savers are chosen again."""
    job = space.job
    listed, counted = (x.take(x.recomputed_layers.any(1) == kind) for kind in (True, False))
    if "recompute_num_layers" not in job.fix:
        counted = counted.with_(recompute_num_layers=0)
    listed = listed.take(keeps_to(space.late_rules, job.workload, listed))
    found = [listed.take(estimator.fits(job.workload, listed))]
    x = Layouts.joined([*found, cheapest_fits(estimator, space, counted)] if len(counted) else found)
    return x.take(within_limits(job, x))


def with_listed_stages(
    estimator: Estimator, space: Space, shortlist: Layouts, without: Collection[Layout] = ()
) -> list[Layout]:
    """The shortlist, in which faster layouts with lists take the places of those of their families.

    None is of a family of `without`. The fastest comes first.
    """
    job, given = space.job, list(shortlist)
    if job.workload.model.vision or job.fix.keys() & set(SPLIT) or _forbids(job, "listed_stages"):
        return given
    leaders = [layout for layout in given[:_LEADERS] if _has_a_choice(job, layout)]
    proposals = _proposals(estimator, job, leaders) if leaders else {}
    proposals = {x: leader for x, leader in proposals.items() if allowed_by_fix(job, x)}
    if not proposals:
        return given
    x = Layouts.of(proposals).with_(leader=np.array([given.index(each) for each in proposals.values()]))
    x = Layouts.joined([shortlist.with_(leader=np.arange(len(given))), _fitting(estimator, space, x)])
    lists = x.lists_stages.astype(int) + x.recomputed_layers.any(1)
    time_s = estimator.step_times_s(job.workload, x, "simulated") * _LIST_PENALTY**lists
    order = np.argsort(time_s, kind="stable")
    best_of_leader = np.unique(x.column("leader")[order], return_index=True)[1]
    kept = order[np.isin(np.arange(len(x)), best_of_leader) | (order < len(given))]
    by_family, barred = dict[Layout, Layout](), set(map(family, without))
    for layout in x.take(kept).without("leader"):
        by_family.setdefault(family(layout), layout)
    return [layout for name, layout in by_family.items() if name not in barred]
