"""Turns a ranking into the result."""

import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path

from raysearch.cost.estimator import Estimator
from raysearch.cost.provenance import assumptions
from raysearch.frameworks.flags import framework_args
from raysearch.job import GIB, Job, Layout
from raysearch.job.launch import Launch
from raysearch.job.layouts import Layouts
from raysearch.job.lengths import tokens_per_step
from raysearch.journal.records import Failure, TrainingProbe, TrainingReport
from raysearch.journal.result import Baseline, Basis, Candidate, Measured, Proxy, Result, Source, SpaceSummary
from raysearch.journal.store import log_path
from raysearch.search.agreement import agreements
from raysearch.search.capacity import fitting, nothing_fits
from raysearch.search.confirm import Confirmed
from raysearch.search.contest import TIE_SIGMAS, Contest, within_noise
from raysearch.search.gain import LARGE_GAIN, Gains
from raysearch.search.measured_layers import notes_on_layers
from raysearch.search.ranking import Ranking, Standing
from raysearch.space.dimensions import CHOSEN_TO_FIT
from raysearch.space.fix import allowed_by_fix
from raysearch.space.learned import as_learned
from raysearch.space.legal import Space
from raysearch.workload.description import model_flops

_MOST_TRIED_FOR_A_GAIN, _MOST_NOTES = 20, 5
_WORTH_SAYING = 1.01
# A recorded run gets a note if it ran out of memory although it was expected to need less than this many
# times the limit, or if it was this many times slower, or fuller, than expected.
_NEAR_THE_LIMIT, _MUCH_SLOWER, _MUCH_FULLER = 1.25, 1.25, 1.5


def _measured(standing: Standing, work_dir: Path | None) -> Measured | None:
    if not (run := standing.run):
        return None
    probe, outcome, proxy = run.probe, run.outcome, None
    assert isinstance(probe, TrainingProbe) and run.proposal
    if not run.is_whole:
        alone, shorter = probe.fake_rank is not None, probe.layout.pp < run.proposal.layout.pp
        proxy = Proxy(
            kind="one_rank" if alone else "fewer_stages" if shorter else "fewer_replicas",
            devices=1 if alone else probe.layout.world_size,
            predicted=run.proposal.probe_predicted,
        )
    if isinstance(outcome, Failure):
        log = str(log_path(work_dir, run)) if work_dir else None
        return Measured(status=outcome.status, crop=proxy, fault=outcome.fault, cause=outcome.cause, log=log)
    assert isinstance(outcome, TrainingReport)
    return Measured(
        status="ok",
        step_time_s=(standing.repeats and standing.step_time_s) or outcome.step_time_s,
        runs=1 + standing.repeats,
        peak_allocated_gib=outcome.peak_allocated_gib or None,
        step_time_stdev_s=outcome.step_time_stdev_s,
        step_times_s=outcome.step_times_s,
        peak_allocated_gib_by_rank=tuple(peak / GIB for peak in outcome.peak_bytes),
        loss=outcome.losses[0],
        grad_norm=outcome.grad_norms[0],
        flops=sum(outcome.flops) or None,
        crop=proxy,
    )


def _recorded(standing: Standing) -> Measured | None:
    if not (runs := standing.recorded):
        return None
    if all(run.out_of_memory for run in runs):
        return Measured(status="oom", fault="out_of_memory")
    times_s = [run.step_time_s for run in runs if run.step_time_s]
    peaks_gib = [run.peak_bytes / GIB for run in runs if run.peak_bytes]
    return Measured(
        status="ok",
        step_time_s=statistics.median(times_s) if times_s else None,
        peak_allocated_gib=max(peaks_gib, default=None),
    )


def _candidates(
    estimator: Estimator, job: Job, contest: Contest, standings: Sequence[Standing], work_dir: Path | None
) -> list[Candidate]:
    workload, best = job.workload, standings[0]
    ideal_s = model_flops(workload) / (job.devices * estimator.timing.peak_flops(workload.precision))
    return [
        Candidate(
            layout=standing.layout,
            predicted=standing.predicted,
            measured=_measured(standing, work_dir),
            recorded=_recorded(standing),
            args=tuple(framework_args(job.framework, workload, standing.layout)),
            expected_step_time_s=standing.step_time_s,
            tokens_per_s=standing.step_time_s and tokens_per_step(workload) / standing.step_time_s,
            mfu=None if workload.stack.black_box else standing.step_time_s and ideal_s / standing.step_time_s,
            ties_with_best=standing is not best and contest.ties(standing, best),
        )
        for standing in standings
    ]


def _margin(estimator: Estimator, job: Job, *pair: Standing) -> float:
    """The factor that bounds a 90% interval for one step time over the other."""
    if not any(standing.was_timed for standing in pair):
        costs = estimator.costs(job.workload, Layouts.of(standing.layout for standing in pair))
        return float(estimator.gain_margins(costs)[1])

    def doubt(standing: Standing) -> float:
        if standing.was_timed:
            return TIE_SIGMAS * standing.noise
        now = estimator.estimate(job.workload, standing.layout)
        return math.log(now.step_time_high_s / now.step_time_s)

    return math.exp(math.hypot(*map(doubt, pair)))


def _winner(gains: Gains, own: Standing | None, listed: Sequence[Standing]) -> Standing:
    """The first that surely beats the user's layout. If none does, they keep theirs."""
    if not (own and own.step_time_s and allowed_by_fix(gains.job, own.layout)):
        return listed[0]

    def only_changes_savers(other: Standing) -> bool:
        savers = {name: own.layout.setting(name) for name in CHOSEN_TO_FIT}
        return other.layout.with_settings(savers) == own.layout

    def is_trivial(other: Standing) -> bool:
        """Savers that are known to train are not worth changing for this, unless they may not fit."""
        fits = own.ran_whole or own.predicted.fits
        return fits and only_changes_savers(other) and gains.of(other, own).claimed < _WORTH_SAYING

    if listed[0].run:
        return own if own.run and is_trivial(listed[0]) else listed[0]
    faster = takewhile(lambda each: each is not own, listed[:_MOST_TRIED_FOR_A_GAIN])
    return next((each for each in faster if gains.of(each, own).claimed > 1 and not is_trivial(each)), own)


def _baseline(
    gains: Gains,
    contest: Contest,
    shown: Sequence[Standing],
    own: Standing,
    crashed_rivals: int,
    work_dir: Path | None,
) -> Baseline:
    estimator, job, best = gains.estimator, gains.job, shown[0]
    same = own.layout == best.layout
    candidate = _candidates(estimator, job, contest, [best, best if same else own], work_dir)[1]
    if not (own.step_time_s and best.step_time_s):
        return Baseline(candidate=candidate, crashed_rivals=crashed_rivals)

    predicted, speedup = gains.of(best, own)
    margin = 1 if same else _margin(estimator, job, best, own)
    fastest_s = best.step_time_s if best.run else min(each.step_time_s or math.inf for each in shown)
    most = own.step_time_s / fastest_s
    unclaimed = most if most > max(speedup, 1) * _WORTH_SAYING else None
    return Baseline(
        candidate=candidate,
        speedup=speedup,
        speedup_low=speedup / margin,
        speedup_high=predicted * margin,
        is_best=(speedup <= 1 or within_noise(own, best)) and not crashed_rivals and not unclaimed,
        crashed_rivals=crashed_rivals,
        unclaimed_speedup=unclaimed,
        both_timed=best.was_timed and own.was_timed,
        gain_parts=gains.parts(best.layout, own.layout) if speedup > LARGE_GAIN else (),
    )


def _overruled(estimator: Estimator, job: Job, tried: set[Layout]) -> Iterator[str]:
    """Notes on the recorded runs that were far worse than predicted."""
    for layout, runs in estimator.own_runs(job.workload).by_layout.items():
        if layout in tried or layout.world_size != job.devices:
            continue
        worst = max(runs, key=lambda run: (run.out_of_memory, run.slowdown or 0))
        surprises = worst.out_of_memory and worst.fitted_low_bytes < _NEAR_THE_LIMIT * worst.usable_bytes
        if surprises and estimator.estimate(job.workload, layout).verdict == "too_large":
            yield f"{layout} is ruled out, as it ran out of memory in your runs"
        elif worst.step_time_s and min(run.slowdown or 0 for run in runs) > _MUCH_SLOWER:
            yield (
                f"{layout} took {worst.step_time_s:.3g} s in your runs, where {worst.fitted_s:.3g} s were "
                "expected. It and its variants are ranked by that"
            )
        fullest = max(runs, key=lambda run: run.excess or 0)
        if (fullest.excess or 0) > _MUCH_FULLER:
            yield (
                f"{layout} needed far more memory in your runs than the {fullest.fitted_bytes / GIB:.3g} GiB "
                "expected. If the cause lies in the job, other layouts' peaks are too low as well"
            )


def basis(estimator: Estimator) -> Basis:
    def source(cause: str) -> Source:
        return "measured" if cause in estimator.probed else "preset"

    return Basis(
        operators=source("operators"),
        node_links=source("node"),
        network_links=source("network"),
        timed_runs=estimator.step_time.n_samples_,
        memory_observations=estimator.memory.n_samples_,
    )


def as_result(
    estimator: Estimator,
    space: Space,
    ranking: Ranking,
    top: int,
    confirmed: Confirmed,
    launch: Launch | None = None,
    work_dir: Path | None = None,
) -> Result:
    """The winner is the fastest that was seen to run, if any was. Every run is listed, failed ones last."""
    own, own_layout = ranking.own, ranking.own.layout if ranking.own else None
    space = as_learned(space, estimator.evidence, own_layout)
    job, traced, stack = space.job, confirmed.traced, space.job.workload.stack
    failed = [each for each in ranking.standings if not each.step_time_s]
    usable = [
        each
        for each in ranking.standings
        if each.step_time_s and (each.layout not in traced or traced[each.layout].fits)
    ]
    if not usable and not failed:
        raise nothing_fits(estimator, job)
    ran, unrun = ([each for each in usable if bool(each.run) == was] for was in (True, False))
    rival = None if own and own.layout in traced and not traced[own.layout].fits else own
    gains = Gains(estimator, job, launch)
    first = [_winner(gains, rival, ran + unrun)] if usable else []
    listed = [*first, *(each for each in ran + unrun if each is not first[0])]
    listed = listed[: max(top - len(failed), len(ran), 1)]
    shown = listed[:1] + sorted(listed[1:], key=lambda each: each.step_time_s or 0) + failed
    contest = Contest(estimator, job.workload, [*first, *(x for x in usable if x is not first[0])])
    crashed = sum(each is not own and bool(each.run and not each.run.settled) for each in failed)
    tried = {each.layout for each in (*ranking.standings, own) if each and each.run}
    agreed, (count, is_estimate) = (
        agreements(ranking.runs, own_layout),
        fitting(estimator, space),
    )
    return Result(
        job=job,
        space=SpaceSummary(
            legal=space.count,
            fitting=max(count, sum(each.predicted.fits for each in unrun)),
            fitting_is_estimate=is_estimate,
            refused=tuple(space.refusals),
        ),
        candidates=tuple(
            each.replace(traced=traced.get(each.layout), agreement=agreed.get(each.layout))
            for each in _candidates(estimator, job, contest, shown, work_dir)
        ),
        chance_near_best=contest.chance_near_best(first[0].layout) if first else None,
        basis=basis(estimator),
        black_box=stack.black_box and stack.black_box.reason,
        baseline=own and _baseline(gains, contest, shown, own, crashed, work_dir),
        notes=notes_on_layers(estimator, job, own_layout)
        + tuple(assumptions(estimator, job))
        + confirmed.notes
        + tuple(islice(_overruled(estimator, job, tried), _MOST_NOTES)),
        not_modelled=[flag for each in stack.ignored for flag in each.flags] or stack.unmodelled,
        work_dir=str(work_dir) if work_dir else None,
    )
