"""Decides which layout is worth a real run next, and learns from each."""

from collections.abc import Sequence

from raysearch.cost.estimator import Estimator
from raysearch.job import Layout
from raysearch.job.layout import WORDS
from raysearch.journal.records import Failure, Measurement, TrainingProbe
from raysearch.search.agreement import diverging, without_diverging
from raysearch.search.contest import Contest
from raysearch.search.listed_stages import with_listed_stages
from raysearch.search.ranking import last_resort, predicted_standings, recorded_layouts, standings_after
from raysearch.search.shortlist import family, shortlist
from raysearch.space.fix import allowed_by_fix
from raysearch.space.learned import as_learned
from raysearch.space.legal import Space

_CONSIDERED = 64


class Guide:
    stop_below = 0.1
    """The search stops when no layout has this chance of beating the best run by more than 2%."""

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
        finished = [each.layout for each in tried]
        running = [x for x in pending if x not in finished and allowed_by_fix(self.job, x)]
        standings = predicted_standings(self.estimator, self.job, [*open_layouts, *running])
        if not (untried := [x.layout for x in standings[: len(open_layouts)] if x.step_time_s]):
            return None
        contest = Contest(self.estimator, self.job.workload, [*tried, *standings])
        # A run that is under way may yet fail, so it is no reason to stop.
        if contest.chance_of_an_upset(untried, finished) < self.stop_below:
            return None
        return contest.most_promising(untried, [*finished, *running])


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
