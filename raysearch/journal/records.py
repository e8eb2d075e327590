"""Measurements. A probe says what to measure, an outcome what was seen, a setup on what."""

import hashlib
import statistics
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, model_validator

from raysearch.errors import InputError
from raysearch.job import GIB, DeviceKind, Dtype, Hardware, Layout, Value, Workload
from raysearch.job.precision import NARROW_BYTES, Narrow
from raysearch.job.value import omit_when_unset
from raysearch.journal.checks import Readings

FORMAT = 1
BUILT_IN = "built-in"
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]
Verdict = Literal["fits", "tight", "too_large", "unknown"]
FailureStatus = Literal["oom", "error", "timeout"]
Infrastructure = Literal["port_clash", "collective_timeout", "stall", "killed", "node_lost"]
"""Faults that say nothing of the layout, and may not happen a second time."""
Fault = Literal["out_of_memory", "illegal_layout", "disk_full", "budget", "other"] | Infrastructure


def refuse_newer(stored: object, source: object) -> None:
    written = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(written, int) and written > FORMAT:
        raise InputError(
            f"{source} has format {written} and this raysearch reads up to {FORMAT}. Upgrade raysearch."
        )


class Setup(Value):
    """A measurement holds only where all of this is the same."""

    device: DeviceKind
    device_name: str
    software: str
    """Versions of torch, megatron-core and the measuring code."""
    busy_devices: int
    """Devices at work in a node while it was taken: neighbours slow each other."""

    def __str__(self) -> str:
        return f"{self.busy_devices} x {self.device_name} with {self.software}"


class OperatorProbe(Value):
    kind: Literal["operator"] = "operator"
    op: str
    """A key of `workload.operators.KINDS`, which names the parts of the shape."""
    shape: tuple[int, ...]
    dtype: Dtype | Narrow

    def __str__(self) -> str:
        narrow = f" in {self.dtype}" if self.dtype in NARROW_BYTES else ""
        return f"{self.op} {'x'.join(map(str, self.shape))}{narrow}"


class CollectiveProbe(Value):
    kind: Literal["collective"] = "collective"
    op: CollectiveKind
    payload_bytes: int
    """The whole buffer: the output of an all-gather, the input of the others."""
    group_size: int
    per_node: int
    """Members of the group in each node. Fewer than group_size means that it crosses the network."""
    beyond: int = 0
    """No two of its nodes share a tier of this many devices. Otherwise they are as close as they can be."""

    _serialize = omit_when_unset("beyond")

    @property
    def nodes(self) -> int:
        return self.group_size // self.per_node

    def __str__(self) -> str:
        where = f"{self.nodes} node(s)" + (f", each in another tier of {self.beyond}" if self.beyond else "")
        return f"{self.op} of {self.payload_bytes} bytes, {self.group_size} ranks in {where}"


class TrainingProbe(Value):
    """Real training steps: of the whole job, or of a proxy run of it."""

    kind: Literal["training"] = "training"
    workload: Workload
    layout: Layout
    devices_per_node: int
    memory_gib: float | None = None
    """The limit that the ranks run under; null for all that the device has."""
    fake_rank: int | None = None
    """Run only this rank, under torch's fake process group, which moves no data."""
    program: str | None = None
    """A digest of the user's code, libraries and other flags; null for the built-in trainer."""

    @property
    def fake_stage(self) -> int | None:
        return None if self.fake_rank is None else self.layout.stage_of(self.fake_rank)

    def __str__(self) -> str:
        return f"{self.workload.model.num_layers} layers, {self.layout}"


class OperatorTiming(Value):
    kind: Literal["operator"] = "operator"
    forward_s: float
    """0 for a narrow product that the device's software could not run."""
    backward_s: float
    """0 for an operator with no backward pass."""


class CollectiveTiming(Value):
    kind: Literal["collective"] = "collective"
    time_s: float
    """The mean, since a step pays for the slow calls too."""


class Traffic(Value):
    """The collectives of one kind and purpose in a layer's two passes."""

    kind: CollectiveKind
    purpose: Literal["tp", "cp", "ep", "pp", "dp", "other"]
    calls: int
    total_bytes: int


class LayerReport(Value):
    """One layer of the user's model on one rank, for one micro-batch. Null is what could not be watched."""

    kind: int = 0
    """A checksum of its parameters' names."""
    parameters: int
    """Apart from the routed experts'."""
    expert_parameters: int
    frozen_parameters: int
    frozen_expert_parameters: int
    saved_bytes: float | None = None
    peak_bytes: float | None = None
    """The most that it has alive at once, in either pass."""
    forward_s: float | None = None
    backward_s: float | None = None
    collectives: tuple[Traffic, ...] = ()


class TrainingReport(Value):
    kind: Literal["training"] = "training"
    step_times_s: tuple[float, ...]
    """Each step after the warm-up, on its slowest rank."""
    peak_bytes: tuple[int, ...]
    """Each rank's steady peak of live tensors; 0 where it is not known."""
    flops: tuple[int, ...]
    """Each rank's executed matrix and attention FLOPs in one step; 0 where they were not counted."""
    losses: tuple[float | None, ...]
    """Of every step from the first; null where it is not finite or no data moved."""
    grad_norms: tuple[float | None, ...]
    layers: tuple[LayerReport, ...] = ()
    """Of a user's program, in the model's order."""
    head: LayerReport | None = None
    """What follows the layers, with all the parameters outside them. Null with a pipeline."""

    _serialize = omit_when_unset("layers", "head")

    @property
    def step_time_s(self) -> float:
        return statistics.median(self.step_times_s)

    @property
    def step_time_stdev_s(self) -> float:
        return statistics.stdev(self.step_times_s)

    @property
    def peak_allocated_gib(self) -> float:
        return max(self.peak_bytes) / GIB


class RecordedRun(Value):
    """A finished run from a run table. Memory is the worst rank's, and null is unknown."""

    kind: Literal["recorded"] = "recorded"
    step_time_s: float | None = None
    peak_allocated_gib: float | None = None
    peak_reserved_gib: float | None = None


class RecordedStage(Value):
    """One rank of a profiled step. The probe's `fake_rank` says which stage."""

    kind: Literal["stage"] = "stage"
    compute_s: float
    """The time of its kernels, without communication or the gaps that the host leaves."""
    peak_bytes: float | None = None


class Failure(Value):
    kind: Literal["failure"] = "failure"
    status: FailureStatus
    fault: Fault = "other"
    """Its class; by default the one that goes with the status."""
    cause: str
    log: str = ""
    """The end of every rank's output."""

    @model_validator(mode="before")
    @classmethod
    def _default_fault(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        usual = {"oom": "out_of_memory", "timeout": "stall"}.get(str(fields.get("status")), "other")
        return {"fault": usual, **fields}

    @property
    def worth_retrying(self) -> bool:
        return self.fault in get_args(Infrastructure)

    @property
    def attempts(self) -> int:
        """How often a run tries a probe that fails in this way. Each stall costs a whole time-out."""
        return 1 if not self.worth_retrying else 2 if self.status == "timeout" else 3


class Estimate(Value):
    """A prediction. Low and high bound a 90% interval; memory is the worst rank's."""

    step_time_s: float
    step_time_low_s: float
    step_time_high_s: float
    peak_allocated_gib: float
    peak_allocated_high_gib: float
    """The upper bound on which `fits` is judged."""
    fits: bool
    verdict: Verdict
    """`tight` probably fits. `unknown` depends on a feature that is not modelled."""
    peak_allocated_low_gib: float | None = None
    """The peak if such features save all that they may, on which `too_large` is judged."""
    limit_gib: float | None = None
    """What the bounds are held to: the device's memory, less the allocator's and the runtime's."""
    host_memory_gib: float | None = None
    """What the fullest node keeps in its host's memory, if anything is swapped out."""

    @model_validator(mode="before")
    @classmethod
    def _default_verdict(cls, fields: Any) -> Any:
        """Stored results and journals may have none."""
        if not isinstance(fields, dict):
            return fields
        return {"verdict": "fits" if fields.get("fits") else "too_large", **fields}


class Proposal(Value):
    """Why a training probe was run: to validate this candidate."""

    workload: Workload
    hardware: Hardware
    layout: Layout
    predicted: Estimate
    """For the candidate, made before the run."""
    probe_predicted: Estimate
    """For what really ran, which may be a proxy run."""
    heat: int = 0
    """Of a run that is repeated in the play-off. The runs of one heat took turns on the same devices."""

    _serialize = omit_when_unset("heat")


Probe = Annotated[OperatorProbe | CollectiveProbe | TrainingProbe, Field(discriminator="kind")]
Outcome = Annotated[
    OperatorTiming | CollectiveTiming | TrainingReport | RecordedRun | RecordedStage | Readings | Failure,
    Field(discriminator="kind"),
]


class Measurement(Value):
    """One line of the journal."""

    format: int = FORMAT
    setup: Setup
    probe: Probe
    outcome: Outcome
    proposal: Proposal | None = None
    traced_in: str | None = None
    """The `program` in whose profile it was found, or BUILT_IN. Null if it was probed by itself."""

    @property
    def settled(self) -> bool:
        """Whether measuring again would teach nothing. An error or a stall may be the cluster's fault."""
        return not isinstance(self.outcome, Failure) or self.outcome.status == "oom"

    @property
    def is_whole(self) -> bool:
        """Whether it is a candidate's run at full size, and not a proxy run."""
        probe, proposal = self.probe, self.proposal
        if not proposal or not isinstance(probe, TrainingProbe):
            return False
        return probe.fake_rank is None and probe.layout == proposal.layout

    @property
    def heat(self) -> int:
        return self.proposal.heat if self.proposal else 0

    def holds_for(self, program: str | None) -> bool:
        """Another program's runs and kernels say little of this one's."""
        if isinstance(self.probe, TrainingProbe):
            return self.probe.program == program
        return self.traced_in in (None, program or BUILT_IN)

    @property
    def key(self) -> str:
        text = self.setup.model_dump_json() + self.probe.model_dump_json()
        return hashlib.sha256(text.encode()).hexdigest()[:12]
