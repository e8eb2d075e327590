"""`raysearch run`: profile, fit, search, validate."""

import sys
from functools import partial

if __name__ == "__main__":
    # Before the imports below, so that --help and mistakes in the input are answered at once.
    from raysearch.cli import main

    sys.exit(main(["run", *sys.argv[1:]]))

from raysearch.cluster.pool import find_pool
from raysearch.cluster.start import ray_session
from raysearch.cost.capacity import leanest, nothing_fits
from raysearch.cost.estimator import Estimator
from raysearch.cost.ranking import rank, with_comparison
from raysearch.errors import InputError
from raysearch.inputs.jobs import default_work_dir, detected_hardware, job_to_run, layouts_to_compare
from raysearch.inputs.measured import read_measured
from raysearch.inputs.request import Request
from raysearch.job.presets import PRESETS
from raysearch.journal.result import Result
from raysearch.journal.store import open_journal
from raysearch.report.progress import Progress
from raysearch.search.confirm import confirm_memory
from raysearch.search.guide import Guide
from raysearch.search.probes import choose_probes
from raysearch.search.profile import profiler_on
from raysearch.search.tuning import search
from raysearch.space.legal import require_space


def run(request: Request, notes: tuple[str, ...], progress: Progress) -> Result:
    _check_before_starting(request)
    work_dir = (request.work_dir or default_work_dir(request.name or "job")).absolute()
    with open_journal(work_dir) as journal, ray_session() as which_ray:
        cluster = find_pool(request.hardware.device if request.hardware else None, request.stall_timeout_s)
        devices = request.devices[0] if request.devices else cluster.devices
        pool = cluster.trimmed(devices, request.devices_per_node)
        progress.say(f"Starting ranks on {pool} of {which_ray}")

        with profiler_on(pool) as profiler:
            device = profiler.device
            hardware, guessed = detected_hardware(device, pool.per_node if pool.devices >= devices else None)
            job, left_out = job_to_run(request, request.hardware or hardware, devices)
            space, compared = require_space(job), layouts_to_compare(request, job)
            past, skipped = read_measured(request.measured, job.hardware, device.setup)
            prior = Estimator(job.hardware, job.workload.dtype)
            # Probes can correct the preset's memory by a little, and never by this much.
            if leanest(prior, job)[1] > 1.25 * job.hardware.usable_bytes():
                raise nothing_fits(prior, job)
            profiler.run(choose_probes(prior, space, pool, device.memory_gib), prior, journal, progress)

        evidence = [*past, *journal.on(device.setup)]
        guide = Guide(Estimator(job.hardware, job.workload.dtype, evidence), space, evidence)
        if not request.validations:
            guide.runs.clear()
        searcher = search(guide, request.validations, request.top, pool, device, journal, progress)

        confirm = partial(confirm_memory, guide.estimator, job, request.confirm)
        result = rank(guide.estimator, space, request.top, guide.runs, searcher.refined, work_dir, confirm)
        notes += left_out + skipped + (() if request.hardware else guessed) + searcher.notes + result.notes
        result = with_comparison(guide.estimator, result, compared).replace(notes=notes)
        result.write(work_dir)
        return result


def _check_before_starting(request: Request) -> None:
    """Whatever can be refused without a cluster."""
    if len(request.devices) > 1:
        raise InputError("`run` takes one device count; `plan` compares several")
    job, _ = job_to_run(request, request.hardware or PRESETS["cpu"], (*request.devices, 1)[0])
    if request.devices:
        require_space(job)
        layouts_to_compare(request, job)
    read_measured(request.measured, job.hardware)
