"""How much faster a layout is than the user's, without what an ignored feature may already give them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_uses, terms_by_uses
from raysearch.cost.provenance import probed_terms
from raysearch.cost.terms import TERMS
from raysearch.frameworks.not_modelled import ignored_in_script
from raysearch.frameworks.rewrite import args_for
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import Ignored
from raysearch.job.launch import Launch
from raysearch.job.layouts import Floats, Layouts
from raysearch.job.lengths import at_extreme_lengths
from raysearch.journal.result import GainPart
from raysearch.search.ranking import Standing

# Narrower numbers or frozen weights still leave about half of the arithmetic. Anything else can be hidden.
_LEAST_LEFT = {"compute": 0.5}
_WORTH_NAMING = 0.1
LARGE_GAIN = 1.3
"""One above this is explained."""
# A part of a gain is called measured if less than this of it lies in terms that no probe timed.
_LEFT_UNMEASURED = 0.2
# Every layout does the same arithmetic, so "compute" would explain nothing. By use and term.
_FINER = {
    **dict.fromkeys((("compute", "matmul"), ("compute", "narrow matmul")), "matrix products"),
    **dict.fromkeys(
        (("compute", "memory"), ("compute", "kernel"), ("compute", "cast")), "memory-bound kernels"
    ),
    ("compute", "attention"): "attention",
    ("compute", "loss"): "logits and loss",
    ("optimizer", "optimizer swap"): "swapping the optimizer",
}


class Speedup(NamedTuple):
    predicted: float
    claimed: float
    """The least that is left, whatever time the ignored features take away."""


@dataclass(frozen=True)
class Gains:
    estimator: Estimator
    job: Job
    launch: Launch | None

    def of(self, other: Standing, own: Standing) -> Speedup:
        """Real runs of both settle it."""
        assert own.step_time_s and other.step_time_s
        speedup = own.step_time_s / other.step_time_s
        if other.layout == own.layout or (other.was_timed and own.was_timed):
            return Speedup(speedup, speedup)
        layouts = other.layout, own.layout
        return Speedup(speedup, speedup * self._sure_part(*layouts) * self._at_any_length(*layouts))

    def parts(self, other: Layout, own: Layout) -> list[GainPart]:
        """The uses of time that give most of a gain, the largest first."""
        before, after = self._terms_by_use(own), self._terms_by_use(other)
        saved = {use: before[use] - after[use] for use in before}
        least_s = _WORTH_NAMING * sum(terms.sum() for terms in saved.values())
        is_probed = probed_terms(self.estimator, self.job)

        def part(use: str) -> GainPart:
            own_s, winner_s = (max(float(terms[use].sum()), 0) for terms in (before, after))
            is_measured = np.abs(saved[use][~is_probed]).sum() < _LEFT_UNMEASURED * saved[use].sum()
            return GainPart(
                use=use, own_s=own_s, winner_s=winner_s, source="measured" if is_measured else "preset"
            )

        in_order = sorted(saved, key=lambda use: saved[use].sum(), reverse=True)
        return [part(use) for use in in_order if saved[use].sum() > least_s]

    def _terms_by_use(self, layout: Layout) -> dict[str, Floats]:
        found = defaultdict[str, Floats](lambda: np.zeros(len(TERMS)))
        for (use, *_), terms in terms_by_uses(self.estimator, self.job.workload, layout).items():
            for index, name in enumerate(TERMS):
                found[_FINER.get((use, name), use)][index] += terms[index]
        return found

    def _at_any_length(self, other: Layout, own: Layout) -> float:
        """The part of a speedup that is left however long the data's documents are."""
        workload, both = self.job.workload, Layouts.of([own, other])
        if not (extremes := at_extreme_lengths(workload)):
            return 1
        times_s = [self.estimator.step_times_s(each, both, "simulated") for each in (workload, *extremes)]
        speedups = [own_s / other_s for own_s, other_s in times_s]
        return float(min(speedups) / speedups[0])

    def _sure_part(self, other: Layout, own: Layout) -> float:
        workload = self.job.workload
        if not (shrunk := _shrunk_by(workload.stack.ignored)):
            return 1
        before, after = (seconds_by_uses(self.estimator, workload, layout) for layout in (own, other))
        left = [(_LEAST_LEFT.get(uses[0], 0), 1) if shrunk & set(uses) else (1,) for uses in before]
        # A ratio of two sums is least at a corner.
        corners = np.array(list(itertools.product(*left)))
        kept = self._still_shrunk_in(other)
        in_other = np.where([bool(kept & set(uses)) for uses in after], corners, 1)
        speedups = (corners @ list(before.values())) / (in_other @ list(after.values()))
        return sum(after.values()) / sum(before.values()) * float(speedups.min())

    def _still_shrunk_in(self, layout: Layout) -> set[str]:
        """A flag that only speeds some layouts up is left out of the others, which then pay in full."""
        job = self.job
        if not self.launch:
            return _shrunk_by(job.workload.stack.ignored)
        args = Arguments(args_for(self.launch, job.framework, job.workload, layout), self.launch.unknowns)
        return _shrunk_by(ignored_in_script(args, job.framework))


def _shrunk_by(features: Iterable[Ignored]) -> set[str]:
    return {use for each in features for use in each.shrinks}
