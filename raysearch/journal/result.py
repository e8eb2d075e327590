"""The answer of `run` and `plan`, as result.json holds it."""

import json
from pathlib import Path
from typing import Any, Literal

from raysearch.errors import InputError
from raysearch.job import Job, Layout, Value
from raysearch.journal.checks import Agreement
from raysearch.journal.records import FORMAT, Estimate, FailureStatus, Fault, Setup, refuse_newer

RESULT_NAME = "result.json"
Source = Literal["preset", "measured"]


class Proxy(Value):
    """What ran in place of a candidate that the cluster is too small for."""

    kind: Literal["fewer_replicas", "fewer_stages", "one_rank"]
    devices: int
    predicted: Estimate
    """For the proxy run itself, made before its run."""


class Measured(Value):
    status: Literal["ok"] | FailureStatus
    step_time_s: float | None = None
    """The median, or what all its `runs` give. With a proxy run, these figures are all the proxy run's."""
    runs: int = 1
    """More if it was in the play-off. The other figures are then those of its first run."""
    peak_allocated_gib: float | None = None
    step_time_stdev_s: float | None = None
    step_times_s: tuple[float, ...] = ()
    peak_allocated_gib_by_rank: tuple[float, ...] = ()
    loss: float | None = None
    """Of the first step, which is the same for every layout."""
    grad_norm: float | None = None
    flops: int | None = None
    """Executed in one step by all the ranks that ran."""
    crop: Proxy | None = None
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


class DaysAndCost(Value):
    """Of training on --tokens at --price, and null without them. Low and high bound a 90% interval."""

    days: float | None = None
    days_low: float | None = None
    days_high: float | None = None
    cost: float | None = None
    cost_low: float | None = None
    cost_high: float | None = None


class Candidate(DaysAndCost):
    layout: Layout
    predicted: Estimate
    """If the candidate was run, the prediction made before that."""
    measured: Measured | None
    """Its run in this search."""
    recorded: Measured | None = None
    """Without one, its runs in a log, a run table or a journal."""
    traced: Traced | None = None
    agreement: Agreement | None = None
    args: tuple[str, ...]
    expected_step_time_s: float | None
    """What it is ranked by: a whole run's time, else the latest prediction. Null if it cannot win."""
    tokens_per_s: float | None
    mfu: float | None
    ties_with_best: bool

    @property
    def seen(self) -> Measured | None:
        return self.measured or self.recorded


class GainPart(Value):
    """One use of a step's time that the winner spends less on."""

    use: str
    own_s: float
    winner_s: float
    source: Source
    """`measured` if probes on this cluster timed what it is made of."""


class Baseline(Value):
    """The user's own layout, beside the winner."""

    candidate: Candidate
    speedup: float | None = None
    """The winner's, over it, with a 90% interval. Null if either failed, or it is too large to run."""
    speedup_low: float | None = None
    speedup_high: float | None = None
    is_best: bool = False
    """Whether it is the winner, or ties with it, and no rival crashed."""
    crashed_rivals: int = 0
    """Runs of other layouts that failed for a reason other than memory."""
    unclaimed_speedup: float | None = None
    """A larger one that is predicted, but that features which are not modelled may already give the user."""
    gain_parts: tuple[GainPart, ...] = ()
    """Where a speedup above 1.3 comes from, the largest part first."""
    both_timed: bool = False
    """Whether the speedup is between real runs of the two layouts."""


class Script(Value):
    """What the winner changes in the user's launch script."""

    removed: tuple[str, ...]
    added: tuple[str, ...]
    """Each flag with its values, quoted for a shell."""
    checkpoint_warning: str | None = None
    command: str
    """It launches the winner, as best.sh does. Secrets stand in it as variables."""
    diff: str = ""
    """From the user's script to best.sh, as a unified diff."""
    by_hand: tuple[str, ...] = ()
    """What best.sh could not change, each with its line and what to write there."""


class Split(Value):
    """The best pipeline of a vision-language model, beside the same with the even split."""

    layout: Layout
    predicted: Estimate
    even: Layout
    """With the encoder on the first stage, and as many of the language model's layers on each."""
    even_predicted: Estimate
    speedup: float
    gain_parts: tuple[GainPart, ...] = ()
    """Where a speedup above 1.3 comes from. `own_s` is the even split's."""


class Refused(Value):
    layouts: int
    example: str


class SpaceSummary(Value):
    legal: int
    fitting: int
    fitting_is_estimate: bool = False
    """Whether it was counted in a random sample of a large space."""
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


class ClusterSize(DaysAndCost):
    """One of the clusters that `plan` compares, with the days and cost of its best layout."""

    hardware: str | None = None
    devices: int
    best: Candidate | None
    price: float | None = None
    basis: Basis | None = None
    device_hours_per_billion_tokens: float | None = None
    refused: str | None = None


class TraceFinding(Value):
    kind: str
    message: str
    cost_us: float
    source: str
    """The profile's path, or the trial that it is of."""


class ProxyFailure(Value):
    """A shallow run of the model that failed, and so taught the predictors nothing."""

    what: str
    status: FailureStatus
    fault: Fault
    cause: str
    log: str


class SetAside(Value):
    """Evidence that was not used."""

    name: str
    """The file, and the row, run or rank in it."""
    reason: str


class Skipped(Value):
    """Why no candidate was run, though some were asked for."""

    cause: str
    by_fault: bool
    """False where the budget or the size of the cluster ruled it out."""


class Spent(Value):
    wall_s: float
    device_hours: float


class Result(Value):
    format: int = FORMAT
    job: Job
    space: SpaceSummary
    candidates: tuple[Candidate, ...]
    chance_near_best: float | None = None
    """The probability that the winner's step time is within 2% of the best layout's."""
    basis: Basis
    black_box: str | None = None
    """Why the job was measured as a black box."""
    baseline: Baseline | None = None
    script: Script | None = None
    split: Split | None = None
    mm_model: dict[str, Any] | None = None
    """What the winner sets in MindSpeed-MM's model JSON."""
    notes: tuple[str, ...] = ()
    not_modelled: tuple[str, ...] = ()
    """Flags that change time or memory and were not counted."""
    set_aside: tuple[SetAside, ...] = ()
    comparison: tuple[Explained, ...] = ()
    sizes: tuple[ClusterSize, ...] = ()
    tokens: int | None = None
    price: float | None = None
    """Of a device-hour of the job's hardware."""
    findings: tuple[TraceFinding, ...] = ()
    failed_proxy_runs: tuple[ProxyFailure, ...] = ()
    validation_skipped: Skipped | None = None
    spent: Spent | None = None
    setup: Setup | None = None
    program: str | None = None
    """With `setup`, which of the journal's measurements it rests on."""
    learned: int = 0
    """How many more came from --measured."""
    work_dir: str | None = None

    @property
    def every_run_failed(self) -> bool:
        statuses = [candidate.measured.status for candidate in self.candidates if candidate.measured]
        return bool(statuses) and "ok" not in statuses

    @property
    def has_winner(self) -> bool:
        """A prediction alone does not count once every real run has failed."""
        return bool(self.candidates[0].expected_step_time_s) and not self.every_run_failed


def read_result(path: Path) -> Result:
    try:
        stored = json.loads(path.read_bytes())
        refuse_newer(stored, path)
        return Result.model_validate(stored)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a raysearch result") from error
