"""`raysearch run`. Each step below is a box of the diagram in docs/architecture.md."""

import runpy
import sys

if __name__ == "__main__":
    # `python -m raysearch.run` is `python -m raysearch run`. It comes before the imports below, so that
    # --help and mistakes in the input are answered at once.
    sys.argv.insert(1, "run")
    runpy.run_module("raysearch", run_name="__main__")

from raysearch.cluster.pool import pool_for
from raysearch.inputs.jobs import job_on, provisional_job
from raysearch.inputs.layouts import given_layouts
from raysearch.inputs.measured import learned_from, read_measured
from raysearch.inputs.request import Request
from raysearch.inputs.work_dir import lasting_work_dir, without_best_script
from raysearch.job.planning import Planning
from raysearch.job.settings import ClusterSettings, RankSettings
from raysearch.journal.records import Measurement
from raysearch.journal.result import Result
from raysearch.profiling.probes import choose_probes
from raysearch.profiling.profiler import profiler_on
from raysearch.profiling.recorder import recording
from raysearch.profiling.script_trainer import trainer_for
from raysearch.progress import Progress
from raysearch.report.publish import publish
from raysearch.search import durations as steps
from raysearch.search.capacity import likely_layouts, prior_if_it_may_fit
from raysearch.search.confirm import confirm_memory
from raysearch.search.days import with_days
from raysearch.search.guide import Guide, fit_predictors
from raysearch.search.measured_layers import require_runs
from raysearch.search.results import as_result
from raysearch.search.tuning import acceptance_on, try_baseline, tune_layouts
from raysearch.search.unused import unused_in
from raysearch.space.learned import is_refused
from raysearch.space.legal import require_space


def run(request: Request, notes: tuple[str, ...], progress: Progress) -> Result:
    # Input. What is bad is refused, and large files are read, before any device is held.
    ranks, cluster = request.part(RankSettings), request.part(ClusterSettings)
    trainer, records = trainer_for(ranks, provisional_job(request)), read_measured(request.measured)
    work_dir, validations = lasting_work_dir(request.work_dir, request.name), request.validations
    # Shape-only steps can take minutes, so under a budget they must be asked for.
    finalists = (request.confirm or 0) if request.budget else request.confirm

    with (
        without_best_script(work_dir, request) as journal,
        progress.shown(steps.JOINING),
        recording(journal, request.name or "job", request.budget, progress) as recorder,
    ):
        pool, devices = pool_for(cluster, request.hardware, request.devices, request.trials_at_once)
        progress.keep_within(lambda: recorder.meter.left_s(pool.devices))
        progress.begin(steps.STARTING)
        with profiler_on(pool, recorder, trainer.ranks) as profiler:
            # Job, now that the first ranks have said what the devices are.
            progress.begin(steps.CHOOSING)
            device = profiler.device
            job, job_notes = job_on(request, device, pool.per_node_of(devices), devices)
            given, trainer = given_layouts(request, job), trainer_for(ranks, job).identified(device)
            learned = learned_from(records, job.hardware, job.workload, device.setup)

            def evidence() -> list[Measurement]:
                return [*learned.measurements, *journal.evidence(device.setup, trainer.program)]

            # Legal layouts.
            space, prior = require_space(job), prior_if_it_may_fit(job)

            # Probes.
            likely = likely_layouts(prior, space)
            probes = choose_probes(
                prior,
                job,
                likely,
                profiler.pool,
                device.memory_gib,
                trainer.program,
                validations > 0,
                given.baseline,
            )

            share = 0.5 if validations else 0.9
            work = steps.work_left(
                Guide(prior, space, evidence(), given.baseline, trainer.program),
                likely[0],
                validations,
                profiler.pool,
                profiler.missing(list(probes)),
                share * recorder.meter.left_s(pool.devices),
                check=request.check,
                may_confirm=finalists != 0,
            )

            # Ray actors, which write to the journal.
            if request.check:
                progress.begin(steps.CHECKING, work.steps_s(prior, progress.took_s))
                profiler.check_devices(probes, job.hardware)
            if profiler.device_fault:
                validations = 0
            if validations and trainer.program and given.baseline:
                progress.begin(steps.OWN_LAYOUT, work.steps_s(prior, progress.took_s))
                guide = fit_predictors(space, evidence(), trainer.program, given.baseline)
                try_baseline(guide, profiler, trainer, recorder)
            progress.begin(steps.PROFILING, work.steps_s(prior, progress.took_s), work.probes_most_s)
            profiler.run(
                probes, prior, trainer, share, lambda x: is_refused(job, evidence(), given.baseline, x)
            )

        # Fit predictors. The guide scores every layout with them.
        progress.begin(steps.FITTING)
        require_runs(job, evidence(), profiler.failed_proxy_runs)
        guide = fit_predictors(space, evidence(), trainer.program, given.baseline)

        # The user's own code validates the fastest, and the guide keeps to what it accepts.
        acceptance = acceptance_on(profiler.pool, ranks, space, request.top, recorder)
        accepted = acceptance.accepted_space(guide.estimator, given.baseline)
        guide = Guide(guide.estimator, accepted, evidence(), given.baseline, trainer.program)

        # Ray Tune makes the real runs, and the guide refits after each.
        progress.begin(steps.SEARCHING, work.steps_s(guide.estimator, progress.took_s))
        tuned = tune_layouts(guide, validations, profiler.pool, device, trainer, recorder, acceptance)

        # Result.
        progress.begin(steps.CLOSING)
        estimator, runs = guide.estimator, guide.runs if validations else ()
        ranking = acceptance.sort_candidates(estimator, runs, given.baseline)
        confirmed = confirm_memory(estimator, job, finalists, ranking.not_run_whole)
        result = as_result(estimator, space, ranking, request.top, confirmed, ranks.launch, journal.work_dir)
        notes += job_notes + given.notes + learned.notes + trainer.notes + profiler.notes + tuned.notes
        result = result.replace(
            notes=notes + acceptance.notes(result) + result.notes,
            set_aside=result.set_aside + unused_in(journal, device.setup, guide),
            spent=recorder.spent,
            setup=device.setup,
            program=trainer.program,
            failed_proxy_runs=profiler.failed_proxy_runs,
            validation_skipped=(profiler.device_fault or tuned.skipped) if request.validations else None,
        )

        # Report.
        result = with_days(result, estimator, request.part(Planning), ranks.launch)
        return publish(result, estimator, learned, given.compared, ranks.launch, journal, trainer.python)
