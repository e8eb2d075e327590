"""The answer of `run` and `plan`, as result.json holds it."""

import json
from pathlib import Path
from typing import Literal

from raysearch.errors import InputError
from raysearch.job import Job, Layout, Value
from raysearch.journal.records import FORMAT, Estimate, FailureStatus, Fault, refuse_newer

RESULT_NAME = "result.json"
Source = Literal["preset", "measured"]


class Crop(Value):
    """What ran in place of a candidate that the cluster is too small for."""

    kind: Literal["fewer_replicas", "one_rank"]
    devices: int
    predicted: Estimate
    """For the crop itself, made before its run."""


class Measured(Value):
    status: Literal["ok"] | FailureStatus
    step_time_s: float | None = None
    """The median. With a crop, these figures are all the crop's."""
    peak_allocated_gib: float | None = None
    step_time_stdev_s: float | None = None
    step_times_s: tuple[float, ...] = ()
    peak_allocated_gib_by_rank: tuple[float, ...] = ()
    loss: float | None = None
    """Of the first step, which is the same for every layout."""
    grad_norm: float | None = None
    flops: int | None = None
    """Executed in one step by all the ranks that ran."""
    crop: Crop | None = None
    fault: Fault | None = None
    cause: str | None = None
    log: str | None = None


class Traced(Value):
    """A shape-only step of the built-in trainer, on one rank of the candidate's fullest stage."""

    peak_allocated_gib: float
    described_gib: float
    """What the description of the work says of that same step."""
    fits: bool
    """Whether the candidate still fits when any excess of the first over the second is added."""


class Candidate(Value):
    layout: Layout
    predicted: Estimate
    """If the candidate was run, the prediction made before that."""
    measured: Measured | None
    traced: Traced | None = None
    args: tuple[str, ...]
    expected_step_time_s: float | None
    """What it is ranked by: a whole run's time, or else the latest prediction. Null if its run failed."""
    tokens_per_s: float | None
    mfu: float | None
    ties_with_best: bool


class Refused(Value):
    layouts: int
    example: str


class SpaceSummary(Value):
    legal: int
    fitting: int
    refused: tuple[Refused, ...]


class Basis(Value):
    """What the predictions rest on."""

    operators: Source
    node_links: Source
    network_links: Source
    timed_runs: int
    memory_observations: int


class Explained(Value):
    layout: Layout
    predicted: Estimate
    seconds: dict[str, float]
    """The predicted step time by what it is spent on."""
    memory_gib: dict[str, float]
    """The fullest stage's memory by what it holds."""


class ClusterSize(Value):
    devices: int
    best: Candidate | None
    device_hours_per_billion_tokens: float | None = None
    refused: str | None = None


class Spent(Value):
    wall_s: float
    device_hours: float


class Result(Value):
    format: int = FORMAT
    job: Job
    space: SpaceSummary
    candidates: tuple[Candidate, ...]
    basis: Basis
    notes: tuple[str, ...] = ()
    comparison: tuple[Explained, ...] = ()
    sizes: tuple[ClusterSize, ...] = ()
    spent: Spent | None = None
    work_dir: str | None = None

    @property
    def every_run_failed(self) -> bool:
        statuses = [candidate.measured.status for candidate in self.candidates if candidate.measured]
        return bool(statuses) and "ok" not in statuses


def read_result(path: Path) -> Result:
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer(stored, path)
        return Result.model_validate(stored)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a raysearch result") from error
