"""How much faster a layout is than the user's, without what an ignored feature may already give them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_use, seconds_by_uses
from raysearch.frameworks.not_modelled import ignored_in_script
from raysearch.frameworks.rewrite import args_for
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import Ignored
from raysearch.job.launch import Launch
from raysearch.job.layouts import Layouts
from raysearch.job.lengths import at_extreme_lengths
from raysearch.journal.result import GainPart, Source
from raysearch.search.ranking import Standing

# Narrower numbers or frozen weights still leave about half of the arithmetic. Anything else can be hidden.
_LEAST_LEFT = {"compute": 0.5}
_WORTH_NAMING = 0.1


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
        """The uses of time that give most of a gain."""
        before, after = (seconds_by_use(self.estimator, self.job.workload, layout) for layout in (own, other))
        saved_s = {use: before[use] - after[use] for use in before}
        least_s = _WORTH_NAMING * (sum(before.values()) - sum(after.values()))
        return [
            GainPart(use=use, own_s=before[use], winner_s=after[use], source=self._source(use))
            for use in sorted(saved_s, key=saved_s.__getitem__, reverse=True)
            if saved_s[use] > least_s
        ]

    def _source(self, use: str) -> Source:
        if use.endswith("communication"):
            crosses_nodes = self.job.devices > self.job.hardware.devices_per_node
            needed = {"node", "network"} if crosses_nodes else {"node"}
        else:
            # No probe times the host, a swap, or what an overlap costs.
            needed = {"operators" if use in ("compute", "recompute", "bubble", "optimizer") else use}
        return "measured" if needed <= self.estimator.probed else "preset"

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
