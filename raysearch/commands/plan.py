"""`raysearch plan`: rank layouts with no cluster, from a preset and whatever was measured before."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError, NothingFitsError, RaysearchError
from raysearch.inputs.features import flags_to_print
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import given_layouts, own_layout
from raysearch.inputs.measured import learned_from, read_measured
from raysearch.inputs.request import Request
from raysearch.inputs.work_dir import discard_best_script, earlier_result
from raysearch.job import Job
from raysearch.job.arguments import Arguments
from raysearch.job.presets import PRESETS
from raysearch.job.settings import RankSettings
from raysearch.journal.result import Candidate, ClusterSize, Result
from raysearch.journal.store import Journal, local_path, open_journal
from raysearch.report.publish import publish
from raysearch.search.acceptance import Acceptance
from raysearch.search.confirm import confirm_memory
from raysearch.search.results import as_result
from raysearch.space.legal import require_space


def plan(request: Request, notes: tuple[str, ...] = ()) -> Result:
    """With several device counts, the result is that of the first on which a layout fits."""
    if not request.hardware:
        raise InputError(f"`plan` needs --hardware: one of {', '.join(PRESETS)}, or a YAML file")
    if not request.devices:
        raise InputError(request.unsaid.get("devices", "`plan` needs --devices"))
    jobs = [job_to_plan(request, request.hardware, devices) for devices in request.devices]
    learned = learned_from(read_measured(request.measured), jobs[0].hardware, jobs[0].workload)
    estimator = Estimator(jobs[0].hardware, jobs[0].workload.precision, learned.measurements)

    with _no_best_script_if_it_fails(request):
        result = _best_of(jobs, estimator, request)
        result = result.replace(notes=notes + learned.notes + result.notes)
        compared = given_layouts(request, result.job).compared
    with _cleared_work_dir(request) if request.work_dir else nullcontext() as journal:
        return publish(result, estimator, learned, compared, request.launch, journal)


def _best_of(jobs: Sequence[Job], estimator: Estimator, request: Request) -> Result:
    answers: list[Result | RaysearchError] = []
    # Nothing of the user's runs unless they say how, and then only for the size that best.sh is for.
    ranks = request.part(RankSettings) if request.python or request.setup else RankSettings()
    for job in jobs:
        try:
            answers.append(_ranked(job, estimator, request, ranks))
            ranks = RankSettings()
        except (InputError, NothingFitsError) as error:
            answers.append(error)
    result = next((answer for answer in answers if isinstance(answer, Result)), answers[-1])
    if not isinstance(result, Result):
        raise result
    sizes = [_size(job.devices, answer) for job, answer in zip(jobs, answers, strict=True) if len(jobs) > 1]
    return result.replace(sizes=sizes)


def _ranked(job: Job, estimator: Estimator, request: Request, ranks: RankSettings) -> Result:
    space, (baseline, remarks) = require_space(job), own_layout(request, job)
    acceptance = Acceptance(ranks, space, request.top)
    ranking = acceptance.sort_candidates(estimator, baseline=baseline)
    confirmed = confirm_memory(estimator, job, request.confirm or 0, ranking.not_run_whole)
    result = as_result(estimator, space, ranking, request.top, confirmed, request.launch)
    if request.features and not request.launch:
        result = _with_flags(result, flags_to_print(request.features, job.framework))
    return result.replace(notes=remarks + acceptance.notes(result) + result.notes)


def _with_flags(result: Result, flags: Arguments) -> Result:
    def extended(candidate: Candidate) -> Candidate:
        return candidate.replace(args=(*Arguments(candidate.args).without(*flags).words, *flags.words))

    baseline = result.baseline and result.baseline.replace(candidate=extended(result.baseline.candidate))
    return result.replace(candidates=tuple(map(extended, result.candidates)), baseline=baseline)


@contextmanager
def _cleared_work_dir(request: Request) -> Iterator[Journal]:
    assert request.work_dir
    with open_journal(request.work_dir) as journal:
        if (earlier := earlier_result(journal)) and earlier.spent:
            raise InputError(
                f"{journal.shown(str(journal.work_dir))} holds the result of a `run`, which a plan "
                "would replace. Pass another --work-dir, and this one as --measured."
            )
        discard_best_script(journal, request)
        yield journal


@contextmanager
def _no_best_script_if_it_fails(request: Request) -> Iterator[None]:
    """Input that is refused costs no earlier result."""
    try:
        yield
    except InputError:
        raise
    except BaseException:
        if request.work_dir and ((path := local_path(request.work_dir)) is None or path.is_dir()):
            with suppress(RaysearchError), _cleared_work_dir(request):
                pass
        raise


def _size(devices: int, answer: Result | RaysearchError) -> ClusterSize:
    if not isinstance(answer, Result):
        return ClusterSize(devices=devices, best=None, refused=str(answer))
    best = answer.candidates[0]
    hours = best.tokens_per_s and devices * 1e9 / best.tokens_per_s / 3600
    return ClusterSize(devices=devices, best=best, device_hours_per_billion_tokens=hours)
