"""`raysearch run`: profile, fit, search, validate."""

import sys
from dataclasses import replace
from functools import partial

if __name__ == "__main__":
    # Before the imports below, so that --help and mistakes in the input are answered at once.
    from raysearch.cli import main

    sys.exit(main(["run", *sys.argv[1:]]))

from raysearch.cluster.meter import Meter
from raysearch.cluster.metrics import Metrics
from raysearch.cluster.pool import Pool, find_pool
from raysearch.cluster.start import ray_session
from raysearch.cost.capacity import leanest, nothing_fits
from raysearch.cost.estimator import Estimator
from raysearch.cost.ranking import rank, with_comparison
from raysearch.errors import InputError
from raysearch.inputs.jobs import detected_hardware, job_to_run, layouts_to_compare
from raysearch.inputs.measured import read_measured
from raysearch.inputs.request import Request
from raysearch.inputs.work_dir import lasting_work_dir
from raysearch.job.presets import PRESETS
from raysearch.journal.result import Result, Spent
from raysearch.journal.store import open_journal
from raysearch.report.progress import Progress
from raysearch.search.confirm import confirm_memory
from raysearch.search.guide import Guide
from raysearch.search.ledger import Ledger
from raysearch.search.probes import choose_probes
from raysearch.search.profile import profiler_on
from raysearch.search.tuning import search
from raysearch.space.legal import require_space


def run(request: Request, notes: tuple[str, ...], progress: Progress) -> Result:
    _check_before_starting(request)
    meter = Meter(request.budget)
    with (
        open_journal(lasting_work_dir(request.work_dir, request.name)) as journal,
        ray_session() as which_ray,
        Metrics(request.name or "job").exported() as metrics,
    ):
        progress.say(f"Results go to {journal.shown(str(journal.work_dir))}")
        ledger = Ledger(journal, progress, metrics, meter)
        pool, devices = pool_for(request)
        progress.say(f"Starting ranks on {pool} of {which_ray}")

        with profiler_on(pool, ledger) as profiler:
            device = profiler.device
            hardware, guessed = detected_hardware(device, pool.per_node if pool.devices >= devices else None)
            job, left_out = job_to_run(request, request.hardware or hardware, devices)
            space, compared = require_space(job), layouts_to_compare(request, job)
            past, skipped = read_measured(request.measured, job.hardware, device.setup)
            prior = Estimator(job.hardware, job.workload.dtype)
            # Probes can correct the preset's memory by a little, and never by this much.
            if leanest(prior, job)[1] > 1.25 * job.hardware.usable_bytes():
                raise nothing_fits(prior, job)
            probes = choose_probes(prior, space, profiler.pool, device.memory_gib)
            profiler.run(probes, prior, budget_share=0.5 if request.validations else 0.9)

        evidence = [*past, *journal.on(device.setup)]
        guide = Guide(Estimator(job.hardware, job.workload.dtype, evidence), space, evidence)
        if not request.validations:
            guide.runs.clear()
        searcher = search(guide, request.validations, request.top, profiler.pool, device, ledger)

        # Shape-only steps take minutes on a large model, so under a budget they must be asked for.
        confirm = partial(
            confirm_memory, guide.estimator, job, request.confirm or (0 if meter.limited else request.confirm)
        )
        result = rank(
            guide.estimator, space, request.top, guide.runs, searcher.refined, journal.work_dir, confirm
        )
        notes += left_out + skipped + (() if request.hardware else guessed) + profiler.notes + searcher.notes
        result = with_comparison(guide.estimator, result, compared)
        spent = Spent(wall_s=meter.wall_s, device_hours=meter.device_hours)
        return journal.publish(result.replace(notes=notes + result.notes, spent=spent))


def pool_for(request: Request) -> tuple[Pool, int]:
    """The part of the cluster that the job may use, and the job's own device count."""
    kind = request.hardware.device if request.hardware else None
    cluster = find_pool(
        kind, request.stall_timeout_s, request.resource, request.max_nodes, request.devices_per_node
    )
    devices = request.devices[0] if request.devices else cluster.default_devices()
    return replace(
        cluster.trimmed(devices, request.devices_per_node), node_timeout_s=request.node_timeout_s
    ), devices


def _check_before_starting(request: Request) -> None:
    """Whatever can be refused without a cluster."""
    if len(request.devices) > 1:
        raise InputError("`run` takes one device count; `plan` compares several")
    job, _ = job_to_run(request, request.hardware or PRESETS["cpu"], (*request.devices, 1)[0])
    if request.devices:
        require_space(job)
        layouts_to_compare(request, job)
    read_measured(request.measured, job.hardware)
