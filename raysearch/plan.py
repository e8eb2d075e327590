"""`raysearch plan`: rank layouts with no cluster, from a preset and whatever was measured before."""

from functools import partial

from raysearch.cost.estimator import Estimator
from raysearch.cost.ranking import rank, with_comparison
from raysearch.errors import InputError, NothingFitsError, RaysearchError
from raysearch.inputs.jobs import job_to_plan, layouts_to_compare
from raysearch.inputs.measured import read_measured
from raysearch.inputs.request import Request
from raysearch.job.presets import PRESETS
from raysearch.journal.result import ClusterSize, Result
from raysearch.journal.store import open_journal
from raysearch.search.confirm import confirm_memory
from raysearch.space.legal import require_space


def plan(request: Request, notes: tuple[str, ...] = ()) -> Result:
    """With several device counts, the result is that of the first on which a layout fits."""
    if not request.hardware:
        raise InputError(f"`plan` needs --hardware: one of {', '.join(PRESETS)}, or a YAML file")
    if not request.devices:
        raise InputError("`plan` needs --devices")
    jobs = [job_to_plan(request, request.hardware, devices) for devices in request.devices]
    evidence, left_out = read_measured(request.measured, jobs[0].hardware)
    estimator = Estimator(jobs[0].hardware, jobs[0].workload.dtype, evidence)

    answers: list[Result | RaysearchError] = []
    for job in jobs:
        try:
            confirm = partial(confirm_memory, estimator, job, request.confirm or 0)
            answers.append(rank(estimator, require_space(job), request.top, confirm=confirm))
        except (InputError, NothingFitsError) as error:
            answers.append(error)
    result = next((answer for answer in answers if isinstance(answer, Result)), answers[-1])
    if not isinstance(result, Result):
        raise result

    sizes = [_size(job.devices, answer) for job, answer in zip(jobs, answers, strict=True) if len(jobs) > 1]
    result = with_comparison(estimator, result, layouts_to_compare(request, result.job))
    result = result.replace(notes=notes + left_out + result.notes, sizes=sizes)
    if request.work_dir:
        with open_journal(request.work_dir) as journal:
            return journal.publish(result)
    return result


def _size(devices: int, answer: Result | RaysearchError) -> ClusterSize:
    if not isinstance(answer, Result):
        return ClusterSize(devices=devices, best=None, refused=str(answer))
    best = answer.candidates[0]
    hours = best.tokens_per_s and devices * 1e9 / best.tokens_per_s / 3600
    return ClusterSize(devices=devices, best=best, device_hours_per_billion_tokens=hours)
