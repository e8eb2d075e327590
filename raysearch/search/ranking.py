"""Puts the layouts that were run and the best of the others in order."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from raysearch.cost.estimator import Estimator
from raysearch.cost.own_runs import WholeRun
from raysearch.job import Job, Layout
from raysearch.job.layouts import Layouts
from raysearch.journal.records import Estimate, Failure, Measurement, TrainingReport
from raysearch.search.agreement import diverging
from raysearch.search.capacity import leanest
from raysearch.search.listed_stages import with_listed_stages
from raysearch.search.play_off import heat_runs, timed_in_heats, timed_once
from raysearch.search.shortlist import family, folded, shortlist
from raysearch.space.fix import allowed_by_fix
from raysearch.space.legal import Space
from raysearch.space.limits import within_limits
from raysearch.space.rules import why_illegal

# A shape-only step may refute some finalists.
_SPARE_LAYOUTS = 3


@dataclass(frozen=True)
class Standing:
    """What is known of one candidate's step time, from its run or else its prediction."""

    layout: Layout
    predicted: Estimate
    step_time_s: float | None
    """None if it cannot win: it failed, trains differently, or is too large."""
    noise: float
    """Relative standard error, without what all candidates share."""
    run: Measurement | None = None
    recorded: Sequence[WholeRun] = ()
    """Its runs among the evidence, if it has no `run` of this search."""
    repeats: int = 0
    """Its runs in the play-off, which `step_time_s` rests on too."""

    @property
    def was_timed(self) -> bool:
        return self.ran_whole or any(each.step_time_s for each in self.recorded)

    @property
    def ran_whole(self) -> bool:
        return bool(self.run and self.run.is_whole)


@dataclass(frozen=True)
class Ranking:
    standings: Sequence[Standing]
    """The fastest first, and those that failed last."""
    own: Standing | None
    """The user's own layout. Outside --fix it is only there for comparison, and not among the standings."""
    runs: Sequence[Measurement]

    @property
    def not_run_whole(self) -> list[Layout]:
        return [each.layout for each in self.standings if each.step_time_s and not each.ran_whole]


def standings_after(
    estimator: Estimator, runs: Sequence[Measurement], baseline: Layout | None
) -> list[Standing]:
    """A run that trains differently counts as failed, however fast it is."""
    wrong, standings = diverging(runs, baseline), []
    heats = heat_runs(run for run in estimator.evidence if isinstance(run.outcome, TrainingReport))
    rivals = [run for run in runs if run.probe in heats and isinstance(run.outcome, TrainingReport)]
    times = (
        timed_in_heats([[run, *heats[run.probe]] for run in rivals], estimator.run_noise) if rivals else []
    )
    played_off = {run.probe: timed for run, timed in zip(rivals, times, strict=True)}
    for run in runs:
        proposal, outcome, noise = run.proposal, run.outcome, estimator.run_noise
        assert proposal
        step_time_s = getattr(outcome, "step_time_s", None)
        if isinstance(outcome, Failure) or proposal.layout in wrong:
            step_time_s = None
        elif not run.is_whole:
            step_time_s = estimator.estimate(proposal.workload, proposal.layout).step_time_s
        elif isinstance(outcome, TrainingReport):
            step_time_s, noise = played_off.get(run.probe) or timed_once(outcome, noise)
        repeats = len(heats.get(run.probe, ()))
        standings.append(Standing(proposal.layout, proposal.predicted, step_time_s, noise, run, (), repeats))
    return standings


def predicted_standings(estimator: Estimator, job: Job, layouts: Sequence[Layout]) -> list[Standing]:
    """Where the evidence has runs of a layout, those are its prediction."""
    estimates = estimator.estimates(estimator.costs(job.workload, Layouts.of(layouts))) if layouts else []
    recorded = estimator.own_runs(job.workload).by_layout
    return [
        Standing(
            layout,
            estimate,
            None if estimate.verdict == "too_large" else estimate.step_time_s,
            estimator.run_noise,
            # Running out of memory with other options, or on a smaller device, may say nothing of this job.
            recorded=[run for run in recorded.get(layout, ()) if not (run.out_of_memory and estimate.fits)],
        )
        for layout, estimate in zip(layouts, estimates, strict=True)
    ]


def recorded_layouts(estimator: Estimator, job: Job) -> list[Layout]:
    """Those that the evidence has runs of, and that this job could launch."""
    return [
        layout
        for layout in estimator.own_runs(job.workload).by_layout
        if layout.world_size == job.devices and allowed_by_fix(job, layout)
        if not why_illegal(job.workload, layout) and within_limits(job, Layouts.of([layout]))[0]
    ]


def sort_candidates(
    estimator: Estimator,
    space: Space,
    top: int,
    runs: Sequence[Measurement] = (),
    baseline: Layout | None = None,
    refused: Collection[Layout] = (),
) -> Ranking:
    """Every layout that was run, and more than `top` others if so many fit.

    `baseline` is the user's own, and `refused` are those that their framework turned down.
    """
    job, tried = space.job, standings_after(estimator, runs, baseline)
    own = next((each for each in tried if each.layout == baseline), None)
    taken = {family(each.layout) for each in tried if each is not own}
    failed = [each.layout for each in tried if each is not own and not each.step_time_s]
    count = top + len(runs) + _SPARE_LAYOUTS
    leaders = shortlist(estimator, space, count, without=[*failed, *refused], fold=True)
    found = with_listed_stages(estimator, space, leaders, without=[*failed, *refused])
    recorded = [x for x in recorded_layouts(estimator, job) if x not in refused]
    layouts = [x for x in dict.fromkeys([*found, *recorded]) if family(x) not in taken and x != baseline]
    others = [each for each in predicted_standings(estimator, job, layouts) if each.predicted.fits]

    # The user may run their own layout every day, so it competes unless it is surely too large.
    if baseline and not own:
        (own,) = predicted_standings(estimator, job, [baseline])
        others += [own] if own.step_time_s and allowed_by_fix(job, baseline) else []
    tried = [each for each in tried if each is not own or allowed_by_fix(job, each.layout)]
    if not any(each.step_time_s for each in tried + others):
        others = last_resort(estimator, job, [*failed, *refused, *filter(None, [baseline])])
    standings = sorted(tried + others, key=lambda each: each.step_time_s or math.inf)
    return Ranking(_without_variants(standings), own, runs)


def last_resort(estimator: Estimator, job: Job, without: Collection[Layout] = ()) -> list[Standing]:
    """Where nothing surely fits, the leanest layout still may."""
    layout, _ = leanest(estimator, job)
    layouts = [layout] if layout and layout not in without else []
    return [each for each in predicted_standings(estimator, job, layouts) if each.step_time_s]


def _without_variants(standings: Sequence[Standing]) -> list[Standing]:
    """Measurements may have changed the order since the shortlist was folded. What was run is all kept."""
    sure = [each for each in standings if each.step_time_s and (each.run or each.predicted.fits)]
    peaks = [(each.predicted.peak_allocated_gib, each.predicted.peak_allocated_high_gib) for each in sure]
    are_variants = folded(Layouts.of(each.layout for each in sure), np.reshape(peaks, (-1, 2)).T)
    gone = {each.layout for each in compress(sure, are_variants)}
    return [each for each in standings if each.run or each.was_timed or each.layout not in gone]
