"""Puts predictions and real runs together into the result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from raysearch.cost.capacity import nothing_fits
from raysearch.cost.estimator import Estimator
from raysearch.cost.explain import explain
from raysearch.cost.refine import family, refine, shortlist
from raysearch.cost.work import model_flops
from raysearch.job import GIB, Job, Layout
from raysearch.journal.records import Estimate, Failure, Measurement, TrainingProbe, TrainingReport
from raysearch.journal.result import (
    Basis,
    Candidate,
    Crop,
    Measured,
    Refused,
    Result,
    Source,
    SpaceSummary,
    Traced,
)
from raysearch.journal.store import log_path
from raysearch.space.flags import framework_args
from raysearch.space.layouts import Layouts
from raysearch.space.legal import Space

# Two step times differ if they are this many standard errors apart: a two-sided 90% test.
_TIE_SIGMAS = 1.645
_MEDIAN_ERROR = 1.253
# The exact schedule can reorder layouts, so more are looked at than are shown.
_SPARE_LAYOUTS = 10


@dataclass(frozen=True)
class Belief:
    """What is known of one candidate's step time."""

    layout: Layout
    predicted: Estimate
    step_time_s: float | None
    """None if its run failed."""
    noise: float
    """Relative standard error, without what all candidates share."""
    run: Measurement | None = None


def belief_after(estimator: Estimator, run: Measurement) -> Belief:
    proposal, outcome, noise = run.proposal, run.outcome, estimator.run_noise
    assert proposal
    step_time_s = None
    if isinstance(outcome, Failure):
        pass
    elif not run.is_whole:
        step_time_s = estimator.estimate(proposal.workload, proposal.layout).step_time_s
    elif isinstance(outcome, TrainingReport):
        step_time_s = outcome.step_time_s
        scatter = outcome.step_time_stdev_s / step_time_s
        noise = math.hypot(noise, _MEDIAN_ERROR * scatter / math.sqrt(len(outcome.step_times_s)))
    else:
        step_time_s = getattr(outcome, "step_time_s", None)
    return Belief(proposal.layout, proposal.predicted, step_time_s, noise, run)


def _measured(run: Measurement, work_dir: Path | None) -> Measured:
    probe, outcome, crop = run.probe, run.outcome, None
    assert isinstance(probe, TrainingProbe) and run.proposal
    if not run.is_whole:
        alone = probe.fake_rank is not None
        crop = Crop(
            kind="one_rank" if alone else "fewer_replicas",
            devices=1 if alone else probe.layout.world_size,
            predicted=run.proposal.probe_predicted,
        )
    if isinstance(outcome, Failure):
        log = str(log_path(work_dir, run)) if work_dir else None
        return Measured(status=outcome.status, crop=crop, fault=outcome.fault, cause=outcome.cause, log=log)
    assert isinstance(outcome, TrainingReport)
    return Measured(
        status="ok",
        step_time_s=outcome.step_time_s,
        peak_allocated_gib=outcome.peak_allocated_gib,
        step_time_stdev_s=outcome.step_time_stdev_s,
        step_times_s=outcome.step_times_s,
        peak_allocated_gib_by_rank=tuple(peak / GIB for peak in outcome.peak_bytes),
        loss=outcome.losses[0],
        grad_norm=outcome.grad_norms[0],
        flops=sum(outcome.flops),
        crop=crop,
    )


def _candidates(
    estimator: Estimator, job: Job, beliefs: Sequence[Belief], work_dir: Path | None
) -> list[Candidate]:
    workload, best = job.workload, beliefs[0]
    ideal_s = model_flops(workload) / (job.devices * estimator.timing.peak_flops(workload.dtype))

    def ties(belief: Belief) -> bool:
        if belief is best or not (belief.step_time_s and best.step_time_s):
            return False
        gap = abs(math.log(belief.step_time_s / best.step_time_s))
        return gap < _TIE_SIGMAS * math.hypot(belief.noise, best.noise)

    return [
        Candidate(
            layout=belief.layout,
            predicted=belief.predicted,
            measured=_measured(belief.run, work_dir) if belief.run else None,
            args=tuple(framework_args(job.framework, workload, belief.layout)),
            expected_step_time_s=belief.step_time_s,
            tokens_per_s=belief.step_time_s and workload.tokens / belief.step_time_s,
            mfu=belief.step_time_s and ideal_s / belief.step_time_s,
            ties_with_best=ties(belief),
        )
        for belief in beliefs
    ]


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


def rank(
    estimator: Estimator,
    space: Space,
    top: int,
    runs: Sequence[Measurement] = (),
    refined: Mapping[Layout, Layout] | None = None,
    work_dir: Path | None = None,
    confirm: Callable[[Sequence[Layout]], Mapping[Layout, Traced]] | None = None,
) -> Result:
    """The winner is the fastest that was seen to run, if any was. Every run is listed, the failed ones last.

    `refined` holds, by family, the layouts that Tune's trials have refined. Without it they are refined here.
    `confirm` is offered the layouts that have not run whole, the best first.
    """
    job = space.job
    found = shortlist(estimator, space, top + len(runs) + _SPARE_LAYOUTS)
    tried = [belief_after(estimator, run) for run in runs]
    taken = {family(belief.layout) for belief in tried}
    layouts = [layout for layout in found.layouts if family(layout) not in taken]
    if refined is None:
        layouts[:_SPARE_LAYOUTS] = [refine(estimator, job, layout)[0] for layout in layouts[:_SPARE_LAYOUTS]]
    else:
        layouts = [refined.get(family(layout), layout) for layout in layouts]
    estimates = estimator.estimates(estimator.costs(job.workload, Layouts.of(layouts))) if layouts else []
    predicted = [
        Belief(layout, estimate, estimate.step_time_s, estimator.run_noise)
        for layout, estimate in zip(layouts, estimates, strict=True)
        if estimate.fits
    ]
    failed = [belief for belief in tried if not belief.step_time_s]
    usable = sorted((b for b in tried + predicted if b.step_time_s), key=lambda b: b.step_time_s or 0)
    traced = confirm([b.layout for b in usable if not (b.run and b.run.is_whole)]) if confirm else {}
    refuted = [layout for layout, trace in traced.items() if not trace.fits]
    usable = [belief for belief in usable if belief.layout not in refuted]
    if not usable and not failed:
        raise nothing_fits(estimator, job)
    ran, unrun = ([belief for belief in usable if bool(belief.run) == was] for was in (True, False))
    listed = ran + unrun[: max(top - len(tried), not ran)]
    shown = listed[:1] + sorted(listed[1:], key=lambda belief: belief.step_time_s or 0) + failed
    candidates = _candidates(estimator, job, shown, work_dir)
    return Result(
        job=job,
        space=SpaceSummary(
            legal=space.count,
            fitting=found.fitting,
            refused=tuple(Refused(**vars(refusal)) for refusal in space.refusals),
        ),
        candidates=tuple(each.replace(traced=traced.get(each.layout)) for each in candidates),
        basis=basis(estimator),
        notes=tuple(
            f"{layout} was dropped: a shape-only step shows that it does not fit" for layout in refuted
        ),
        work_dir=str(work_dir) if work_dir else None,
    )


def with_comparison(estimator: Estimator, result: Result, layouts: Sequence[Layout]) -> Result:
    """Explain two layouts term by term: one alone is set beside the winner."""
    if len(layouts) == 1:
        layouts = [layouts[0], result.candidates[0].layout]
    return result.replace(comparison=tuple(explain(estimator, result.job.workload, x) for x in layouts))
