"""`raysearch plan`: rank layouts with no cluster, from a preset and whatever was measured before."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from raysearch.cost.estimator import Estimator
from raysearch.errors import InputError, NothingFitsError, RaysearchError
from raysearch.inputs.features import flags_to_print
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import given_layouts, own_layout
from raysearch.inputs.measured import Learned, learned_from, read_measured
from raysearch.inputs.request import Request
from raysearch.inputs.work_dir import discard_best_script, earlier_result
from raysearch.job import Hardware, Job
from raysearch.job.arguments import Arguments
from raysearch.job.planning import Planning
from raysearch.job.presets import PRESETS
from raysearch.job.settings import RankSettings
from raysearch.journal.result import Candidate, ClusterSize, DaysAndCost, Result
from raysearch.journal.store import Journal, local_path, open_journal
from raysearch.report.publish import publish
from raysearch.search.acceptance import Acceptance
from raysearch.search.confirm import confirm_memory
from raysearch.search.days import no_price, with_days
from raysearch.search.measured_layers import require_runs_to_plan
from raysearch.search.results import as_result
from raysearch.space.legal import require_space


class _Planned(NamedTuple):
    """One hardware and device count on which a layout fits, with all that publishing it needs."""

    result: Result
    request: Request
    estimator: Estimator
    learned: Learned


_Cluster = tuple[Hardware, int]
_Answers = dict[_Cluster, _Planned | RaysearchError]


def plan(request: Request, notes: tuple[str, ...] = ()) -> Result:
    """With several hardware or device counts, the result is that of the first pair on which a layout fits."""
    if not request.hardware:
        raise InputError(f"`plan` needs --hardware: one of {', '.join(PRESETS)}, or a YAML file")
    if not request.devices:
        raise InputError(request.unsaid.get("devices", "`plan` needs --devices"))
    with _no_best_script_if_it_fails(request):
        answers = _plan_each(request)
        result, asked, estimator, learned = _first_that_fits(answers)
        notes += learned.notes + result.notes + tuple(_comparison_notes(request, answers))
        sizes = [_size(*cluster, answer) for cluster, answer in answers.items() if len(answers) > 1]
        result = result.replace(notes=tuple(dict.fromkeys(notes)), sizes=sizes)
        compared = given_layouts(asked, result.job).compared
    with _cleared_work_dir(request) if request.work_dir else nullcontext() as journal:
        return publish(result, estimator, learned, compared, request.launch, journal)


def _plan_each(request: Request) -> _Answers:
    """The first hardware that can run the job is the user's own, and is planned as it would be alone."""
    answers: _Answers = {}
    records, is_own = read_measured(request.measured), True
    # Nothing of the user's runs unless they say how, and then only for the pair that best.sh is for.
    ranks = request.part(RankSettings) if request.python or request.setup else RankSettings()
    for hardware in request.compared_hardware:
        try:
            jobs = _jobs_on(request, hardware, is_own)
        except InputError as error:
            answers |= {(hardware, devices): error for devices in request.devices}
            continue
        learned = learned_from(records, jobs[0].hardware, jobs[0].workload, only_named=not is_own)
        estimator = Estimator(jobs[0].hardware, jobs[0].workload.precision, learned.measurements)
        is_own = False
        for job, asked in zip(jobs, _with_a_legal_layout(request, jobs), strict=True):
            try:
                result = _ranked(job, estimator, asked, ranks)
            except (InputError, NothingFitsError) as error:
                answers[hardware, job.devices] = error
                continue
            result = with_days(result, estimator, request.part(Planning), request.launch)
            answers[hardware, job.devices], ranks = (
                _Planned(result, asked, estimator, learned),
                RankSettings(),
            )
    return answers


def _jobs_on(request: Request, hardware: Hardware, is_own: bool) -> list[Job]:
    """One for each device count. Raises InputError if this hardware cannot run the job."""
    if request.other_hardware and request.framework == "mindspeed" and hardware.device == "cuda":
        raise InputError(
            "the job is MindSpeed's, which runs only on Ascend. To compare with GPUs, give the model's "
            "config, and no `framework`"
        )
    if not is_own:
        request = request.model_copy(update={"memory_gib": None, "devices_per_node": None})
    return [job_to_plan(request, hardware, devices) for devices in request.devices]


def _with_a_legal_layout(request: Request, jobs: Sequence[Job]) -> list[Request]:
    """For each job. Where the user's layout suits only some device counts, the others have no baseline."""
    suits = set()
    for job in jobs:
        with suppress(InputError):
            own_layout(request, job)
            suits.add(job.devices)
    without = request.model_copy(update={"layout": None})
    return [request if job.devices in suits or not suits else without for job in jobs]


def _first_that_fits(answers: _Answers) -> _Planned:
    """If none does, the error has each hardware's last refusal."""
    last: dict[str, RaysearchError] = {}
    for (hardware, _), answer in answers.items():
        if isinstance(answer, _Planned):
            return answer
        last[hardware.name] = answer
    if len({str(error) for error in last.values()}) == 1:
        raise last.popitem()[1]
    is_too_large = any(isinstance(error, NothingFitsError) for error in last.values())
    reasons = "".join(f"\n  {name}: {error}" for name, error in last.items())
    raise (NothingFitsError if is_too_large else InputError)(f"no hardware can run the job.{reasons}")


def _comparison_notes(request: Request, answers: _Answers) -> Iterator[str]:
    """On what the user gave once, and may have meant for one hardware or for all."""
    planned = [answer for answer in answers.values() if isinstance(answer, _Planned)]
    if request.layout and not planned[0].request.layout:
        yield f"there is no baseline, as your layout is not legal on {planned[0].result.job.devices} devices"
    if not request.other_hardware:
        return
    if isinstance(request.price, float):
        each = ",".join(f"{hardware.name}=X" for hardware in request.compared_hardware)
        yield f"one price, {request.price:g}, is taken for every hardware. For one each: --price {each}"
    for answer in planned:
        hardware = answer.result.job.hardware
        yield from no_price(request.part(Planning), hardware)
        for name in ("memory_gib", "devices_per_node"):
            if (given := getattr(request, name)) and given != getattr(hardware, name):
                yield (
                    f"{name} of {given:g} is taken for the first hardware only: "
                    f"{hardware.name} keeps its {getattr(hardware, name):g}"
                )
    if request.measured:
        taught = dict.fromkeys(each.result.job.hardware.name for each in planned if each.learned.measurements)
        yield (
            "measurements count for the hardware that they name, and logs for the first that can run the "
            f"job. These count for {', '.join(taught) or 'none'}"
        )


def _ranked(job: Job, estimator: Estimator, request: Request, ranks: RankSettings) -> Result:
    require_runs_to_plan(job, estimator.evidence, request.launch, request.black_box)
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


def _size(hardware: Hardware, devices: int, answer: _Planned | RaysearchError) -> ClusterSize:
    if not isinstance(answer, _Planned):
        return ClusterSize(hardware=hardware.name, devices=devices, best=None, refused=str(answer))
    best = answer.result.candidates[0]
    return ClusterSize(
        hardware=hardware.name,
        devices=devices,
        best=best,
        price=answer.result.price,
        basis=answer.result.basis,
        device_hours_per_billion_tokens=best.tokens_per_s and devices * 1e9 / best.tokens_per_s / 3600,
        **{name: getattr(best, name) for name in DaysAndCost.model_fields},
    )
