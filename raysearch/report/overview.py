"""The numbers behind the report's charts: the whole space, and a layout's stages and schedule."""

from dataclasses import dataclass

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import seconds_by_use
from raysearch.job import GIB, Layout, Workload
from raysearch.job.layouts import Floats, Layouts, Mask
from raysearch.schedules import schedule_of
from raysearch.schedules.simulation import ChunkTimes, TimedPass, timeline
from raysearch.search.capacity import sample
from raysearch.space.legal import Space


@dataclass(frozen=True)
class ScoredSpace:
    layouts: Layouts
    step_time_s: Floats
    memory_gib: Floats
    """The upper bound on which fitting is judged."""
    fits: Mask

    def best_trade_offs(self) -> list[int]:
        """Rows that fit and are faster than all that need less memory, the leanest first."""
        rows = np.flatnonzero(self.fits)
        rows = rows[np.lexsort((self.step_time_s[rows], self.memory_gib[rows]))]
        before = np.minimum.accumulate(np.append(np.inf, self.step_time_s[rows]))[:-1]
        return [int(row) for row in rows[self.step_time_s[rows] < before]]


def scored_space(estimator: Estimator, space: Space, always: list[Layout]) -> ScoredSpace:
    """`always` come first, and then the space or a sample of it."""
    layouts = Layouts.joined([Layouts.of(always), sample(estimator, space)])
    scores = estimator.score(space.job.workload, layouts)
    return ScoredSpace(layouts, scores.step_time_s, scores.peak_high_bytes / GIB, scores.fits)


@dataclass(frozen=True)
class TimedStep:
    passes: list[TimedPass]
    stages: int
    micro_batches: int
    shown_micro_batches: int
    """Fewer, if the whole step has too many passes to draw."""
    step_end_s: float
    """Reducing gradients and the optimizer, after the last pass."""

    @property
    def pipeline_s(self) -> float:
        return max(each.end_s for each in self.passes)


def timed_step(estimator: Estimator, workload: Workload, layout: Layout, most_passes: int) -> TimedStep:
    """Scaled so that the whole step takes the predicted time. A step of over `most_passes` is shortened."""
    costs = estimator.costs(workload, Layouts.of([layout]))
    path = estimator.path(costs)
    times = path.chunk_times(np.zeros(1, np.int64))
    stages, micro_batches = layout.stages, int(costs.micro_batches[0])
    seconds = seconds_by_use(estimator, workload, layout)
    end_s = seconds["optimizer"] + seconds["dp communication"]
    scale = (sum(seconds.values()) - end_s) / path.pipeline_s("simulated")[0]
    fewest_rounds = 1 + layout.setting("dualpipev")
    shown = min(micro_batches, max(most_passes // (2 * layout.vpp * stages**2), fewest_rounds) * stages)
    scaled = ChunkTimes._make(each * scale for each in times)
    passes = timeline(schedule_of(costs.layouts), scaled, stages, shown)
    return TimedStep(passes, stages, micro_batches, shown, end_s)
