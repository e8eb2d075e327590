"""The commands as functions. Each imports only what it needs, so that this module loads at once.

Options are named as the job file's keys. Progress goes to standard error, and errors are raised.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, get_args

from typing_extensions import Unpack

from raysearch.errors import ClusterError, InputError, NothingFitsError, RaysearchError

if TYPE_CHECKING:
    from raysearch.inputs.request import Request
    from raysearch.journal.checks import CheckReport
    from raysearch.journal.result import Result
    from raysearch.progress import Progress

__all__ = [
    "ClusterError",
    "InputError",
    "NothingFitsError",
    "Options",
    "RaysearchError",
    "check",
    "dry_run",
    "inspect",
    "job_schema",
    "plan",
    "predict",
    "report",
    "run",
    "trace",
]

Location = str | os.PathLike[str]
Source = Location | Sequence[Location]
"""A job file, a model config or hub name, a script with its arguments, the words of a command, or logs."""
Price = float | str | Mapping[str, float] | Sequence[float | str]
"""Of a device-hour: 2.5, or one for each hardware, as {"h100": 2.5, "gb200": 6} or [2.5, 6]."""


class Options(TypedDict, total=False):
    devices: int | Sequence[int]
    devices_per_node: int
    hardware: Location | Mapping[str, Any] | Sequence[Location | Mapping[str, Any]]
    memory_gib: float
    seq_length: int
    global_batch_size: int
    dtype: str
    precision: str
    framework: str
    features: str | Sequence[str]
    """As "lora packed" or ["lora", "packed"]."""
    fix: Mapping[str, object] | Sequence[str]
    """As {"tp": [2, 4]} or ["tp=2,4"]."""
    layout: Mapping[str, object]
    compare: Sequence[str]
    stack: Mapping[str, object]
    measured: Sequence[Location]
    tokens: float | str
    price: Price
    validate: int
    check: bool
    black_box: bool
    confirm: int
    top: int
    work_dir: Location
    name: str
    budget: str
    max_nodes: int
    resource: str
    stall_timeout_s: float
    node_timeout_s: float
    env: Mapping[str, str] | Sequence[str]
    vocab_size: int
    python: Location
    setup: str
    real_data: bool
    profile_ranks: Sequence[int]
    profile_steps: Sequence[int]
    images_per_sample: int
    image_size: int | str
    image_tokens: int
    freeze: str | Sequence[str]


def run(source: Source | None = None, **options: Unpack[Options]) -> "Result":
    """Profile this cluster, fit the predictors, search, and really run the best candidates."""
    progress = _progress()
    request, notes = _request(source or _default_input(progress), options, trains=True)
    with _without_rays_output():
        from raysearch.run import run

        return run(request, notes, progress)


def dry_run(source: Source | None = None, **options: Unpack[Options]) -> dict[str, Any]:
    """What `run` would start, and about how many device-hours that takes."""
    request, notes = _request(source or _default_input(_progress()), options, trains=True)
    from raysearch.commands.dry_run import dry_run

    return dry_run(request, notes)


def plan(source: Source, **options: Unpack[Options]) -> "Result":
    """Rank layouts with no cluster, from a preset and whatever `measured` adds."""
    request, notes = _request(source, options)
    from raysearch.commands.plan import plan

    return plan(request, notes)


def predict(
    table: Location,
    *,
    hardware: Location | Mapping[str, Any] | None = None,
    measured: Sequence[Location] = (),
    devices_per_node: int | None = None,
    memory_gib: float | None = None,
    features: str | Sequence[str] = (),
    precision: str | None = None,
    tokens: float | str | None = None,
    price: Price | None = None,
) -> list[dict[str, Any]]:
    """Time and memory for each row of a run table, or each run of a log or a folder of logs."""
    from raysearch.commands.predict import predict
    from raysearch.inputs.features import read_words
    from raysearch.inputs.request import ONLY_PLAN_COMPARES, read_compared_hardware
    from raysearch.job.planning import Planning, named_prices
    from raysearch.job.precision import JobPrecision
    from raysearch.text_files import validated
    from raysearch.workload.sharding import one_of

    for name, value in (("memory_gib", memory_gib), ("devices_per_node", devices_per_node)):
        if value is not None and not 0 < value < 1e9:
            raise InputError(f"--{name.replace('_', '-')} is {value}: should be a positive number")
    device, *others = read_compared_hardware(_plain(hardware)) if hardware else (None,)
    if others:
        raise InputError(ONLY_PLAN_COMPARES)
    planning = validated(Planning, {"tokens": tokens, "price": None if price == [] else price}, "")
    planning = planning.replace(price=named_prices(planning.price, [device.name] if device else []))
    sources = list(map(Path, _listed(measured or ())))
    words = read_words(features)
    if precision is not None:
        words += (f"precision={one_of(get_args(JobPrecision), precision, '--precision')}",)
    answer = predict(Path(table), device, sources, devices_per_node, memory_gib, words, planning)
    for note in answer.notes:
        _progress().say(note)
    for each in answer.set_aside:
        _progress().say(f"Set aside {each.name}: {each.reason}")
    return answer.rows


def inspect(source: Source, **options: Unpack[Options]) -> dict[str, Any]:
    """What was understood of an input."""
    request, notes = _request(source, options)
    from raysearch.commands.inspect import inspect

    return inspect(request, notes)


def trace(path: Location, *, step: int | None = None) -> dict[str, Any]:
    """Where a profiled step's time and memory went, and what is wrong."""
    from raysearch.commands.trace import trace

    return trace(Path(path), step, _progress())


def check(
    source: Source | None = None,
    *,
    cases: Sequence[Location] = (),
    earlier: Location | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> "CheckReport":
    """Whether every device is right and at full speed. `earlier` is a work directory to compare with."""
    from raysearch.checks.user_cases import is_case_file
    from raysearch.inputs.request import default_input

    progress = _progress()
    alone = [Path(word) for word in _listed(source or ())[:1] if is_case_file(Path(word))]
    if alone:
        progress.say(f"Running only the cases of {alone[0]}")
    job = default_input()[0] if alone else source or _default_input(progress)
    request, _ = _request(job, options, trains=True)
    files = [*alone, *map(Path, _listed(cases))]
    with _without_rays_output():
        from raysearch.commands.check import check

        return check(request, progress, files, Path(earlier) if earlier else None, seed, with_job=not alone)


def report(work_dir: Location) -> str:
    """Write report.html again from the work directory, and return where it is."""
    from raysearch.commands.report import report

    return report(os.fspath(work_dir))


def job_schema() -> dict[str, Any]:
    """The JSON Schema of the job file."""
    from raysearch.inputs.schema import job_schema

    return job_schema()


def _plain(value: object) -> Any:
    """As a YAML file would give it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple | range) else value


def _listed(words: Source) -> list[str]:
    plain = _plain(words)
    return plain if isinstance(plain, list) else [plain]


def _request(source: Source, options: Options, trains: bool = False) -> tuple["Request", tuple[str, ...]]:
    from raysearch.inputs.logs import is_logged
    from raysearch.inputs.request import for_training, read_request

    flags = _plain(options)
    fix, compare = flags.pop("fix", None) or [], flags.pop("compare", None) or []
    if isinstance(fix, dict):
        fix = [f"{name}={','.join(map(str, _listed(values)))}" for name, values in fix.items()]
    if not (words := _listed(source)):
        raise InputError("no input was given")
    request, notes = read_request(words, flags, _listed(fix), _listed(compare))
    if trains:
        return for_training(request, notes)
    if is_logged(request.launch) and (request.python or request.setup):
        raise InputError("--python and --setup start your code, which a log does not name. Give its script")
    return request, notes


def _progress() -> "Progress":
    from raysearch.progress import Progress

    return Progress()


def _default_input(progress: "Progress") -> str:
    from raysearch.inputs.request import default_input

    source, which = default_input()
    progress.say(which)
    return source


@contextmanager
def _without_rays_output() -> Iterator[None]:
    """Ray prints pages about a node that dies, and of that raysearch says what matters in a line."""
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        yield
