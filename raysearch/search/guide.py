"""Decides which layout is worth a real run next, and learns from each."""

from collections.abc import Sequence

import numpy as np
import scipy

from raysearch.cost.estimator import Estimator
from raysearch.job import Layout
from raysearch.job.layout import WORDS
from raysearch.job.layouts import Layouts
from raysearch.journal.records import Failure, Measurement, TrainingProbe
from raysearch.search.agreement import diverging, without_diverging
from raysearch.search.listed_stages import with_listed_stages
from raysearch.search.ranking import last_resort, predicted_standings, recorded_layouts, standings_after
from raysearch.search.shortlist import family, shortlist
from raysearch.space.fix import allowed_by_fix
from raysearch.space.learned import as_learned
from raysearch.space.legal import Space

_CONSIDERED = 64


class Guide:
    stop_below = 0.1
    """The search stops when no layout has this chance of beating the best run by more than the noise."""

    def __init__(
        self,
        estimator: Estimator,
        space: Space,
        evidence: Sequence[Measurement] = (),
        baseline: Layout | None = None,
        program: str | None = None,
    ) -> None:
        """`estimator` is fitted to `evidence`, in which earlier validations of this job count as done."""
        self.estimator, self.job, self.program = estimator, space.job, program
        self._space = as_learned(space, evidence, baseline)
        self.baseline = baseline
        """The user's own layout, which runs first and as it is."""
        self._evidence = list(evidence)
        earlier = {m.proposal.layout: m for m in evidence if m.proposal and self._validates_this_job(m)}
        self.runs = list(earlier.values())
        if diverging(self.runs, baseline):
            self._refit()

    def _validates_this_job(self, run: Measurement) -> bool:
        job, proposal, probe = self.job, run.proposal, run.probe
        assert proposal and isinstance(probe, TrainingProbe)
        if (
            not _stands_for_its_layout(run)
            or not run.settled
            or proposal.workload != job.workload
            or proposal.hardware != job.hardware
        ):
            return False
        allowed = allowed_by_fix(job, proposal.layout) and proposal.layout.world_size == job.devices
        return allowed or proposal.layout == self.baseline

    @property
    def baseline_is_untried(self) -> bool:
        return all(run.proposal and run.proposal.layout != self.baseline for run in self.runs)

    @property
    def has_trained(self) -> bool:
        """Whether any proxy run or trial has come as far as using the devices' memory."""
        return any(m.settled and isinstance(m.probe, TrainingProbe) for m in self._evidence)

    def observe(self, *runs: Measurement) -> None:
        for run in filter(_stands_for_its_layout, runs):
            replaced = run.probe if run.heat else None
            self.runs = [*(each for each in self.runs if each.probe != replaced), run]
        self._evidence += runs
        self._space = as_learned(self._space, self._evidence, self.baseline)
        self._refit()

    def _refit(self) -> None:
        sound = without_diverging(self._evidence, self.runs, self.baseline)
        self.estimator = self.estimator.refitted(sound)

    def best_layouts(self, count: int) -> list[Layout]:
        """The shortlist, and those that the user has run. Where none of them fits, one that may."""
        estimator, job = self.estimator, self.job
        recorded = predicted_standings(estimator, job, recorded_layouts(estimator, job))
        best = with_listed_stages(estimator, self._space, shortlist(estimator, self._space, count))
        found = [*best, *(x.layout for x in recorded if x.predicted.fits)]
        return list(dict.fromkeys(found)) or [each.layout for each in last_resort(estimator, job)]

    def propose(self, skip: Sequence[Layout] = (), pending: Sequence[Layout] = ()) -> Layout | None:
        """The next layout to run while `pending` are running. None if no run would change the answer."""
        skip = [*skip, *pending]
        tried = standings_after(self.estimator, self.runs, self.baseline)
        if self.baseline and self.baseline not in (*skip, *(each.layout for each in tried)):
            return self.baseline
        tried = [each for each in tried if allowed_by_fix(self.job, each.layout)]
        failed = {family(each.layout) for each in tried if not each.step_time_s}
        fitting = self.best_layouts(_CONSIDERED + len(tried) + len(skip))
        workable = set(map(family, fitting)) - failed
        done = {family(x) for x in [*skip, *(each.layout for each in tried)] if x != self.baseline}
        fitting = [layout for layout in fitting if layout != self.baseline]
        open_layouts = [
            x for x in fitting if family(x) not in done and not _recomputes_needlessly(x, workable)
        ]
        if not open_layouts:
            return None
        estimator = self.estimator
        costs = estimator.costs(self.job.workload, Layouts.of(open_layouts))
        log_s = np.log([each.step_time_s for each in estimator.estimates(costs)])
        sigma = estimator.step_time.predict_log_std(estimator.features(estimator.path(costs), "simulated"))
        times_s = [each.step_time_s for each in tried if each.step_time_s]
        bar = np.log(min(times_s, default=np.inf)) - self.job.hardware.run_noise
        # Exploring does not pay in so few runs: a slow one already counts against all that are like it.
        chance = scipy.special.ndtr((bar - log_s) / sigma).max()
        return open_layouts[int(log_s.argmin())] if chance >= self.stop_below else None


def fit_predictors(
    space: Space, evidence: Sequence[Measurement], program: str | None, baseline: Layout | None
) -> Guide:
    job = space.job
    return Guide(
        Estimator(job.hardware, job.workload.precision, evidence), space, evidence, baseline, program
    )


def _recomputes_needlessly(layout: Layout, workable: set[Layout]) -> bool:
    """The same layout with less recompute also fits, and cannot be slower."""
    lighter = WORDS["recompute"][: WORDS["recompute"].index(layout.recompute)]
    return any(family(layout).replace(recompute=mode) in workable for mode in lighter)


def _stands_for_its_layout(run: Measurement) -> bool:
    """Its first run does, unless it runs out of memory in a heat: then it would in training too."""
    return not run.heat or (isinstance(run.outcome, Failure) and run.settled)
