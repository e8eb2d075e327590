"""A log's run as a probe and its outcome."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from raysearch.cost.estimator import Estimator
from raysearch.cost.own_runs import job_key
from raysearch.errors import InputError
from raysearch.frameworks.log_arguments import is_excerpt, is_on_ascend
from raysearch.frameworks.log_runs import LATER_STEP, LoggedRun
from raysearch.inputs.jobs import job_to_plan
from raysearch.inputs.layouts import own_layout
from raysearch.inputs.logs import fields_of, says_its_job, what_to_add
from raysearch.inputs.request import Request
from raysearch.job import GIB, Hardware, Layout, Workload
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.journal.records import Failure, RecordedRun, TrainingProbe
from raysearch.text_files import validated

# The memory that devices of one kind report differs by less than this factor.
_SAME_MEMORY = 1.1


def probe_of(
    run: LoggedRun, beside: Mapping[str, Any], hardware: Hardware, is_measured: bool = True
) -> TrainingProbe:
    """What ran. Raises InputError where that is not known, or `is_measured` cannot hold of this hardware."""
    on_ascend = True if run.out_of_memory and run.out_of_memory.on_ascend else is_on_ascend(run.block)
    if is_measured and on_ascend is not None and on_ascend != (hardware.device == "npu"):
        ran = "MindSpeed, on Ascend" if on_ascend else "Megatron-LM without MindSpeed"
        raise InputError(f"it is a log of {ran}, so it was not measured on {hardware.name}")
    if says_its_job(run) and is_excerpt(run.block) and beside.get("launch"):
        # The script has the lines that were left out, unless it is another job's or they clash with the rest.
        with suppress(InputError):
            fields = _fields(run, beside, beside["launch"])
            completed = _probe(run, {**fields, "features": beside.get("features", ())}, hardware)
            if job_key(completed.workload) == job_key(_probe(LoggedRun(), beside, hardware).workload):
                return completed
    if features := beside.get("features"):
        try:
            return _probe(run, {**_fields(run, beside), "features": features}, hardware)
        except InputError:
            # A measured log may be of another job, which these words then contradict.
            if not is_measured:
                raise
    return _probe(run, _fields(run, beside), hardware)


def _probe(run: LoggedRun, fields: Mapping[str, Any], hardware: Hardware) -> TrainingProbe:
    request = validated(Request, fields, "")
    if not (devices := run.world_size or next(iter(request.devices), None)):
        raise InputError("it does not show its world size. Add its world_size line, or give plan --devices")
    job = job_to_plan(request, hardware, devices)
    layout, notes = own_layout(request, job)
    if not layout:
        raise InputError(f"its layout is not one that raysearch describes: {notes[0].partition(': ')[2]}")
    for name, size in run.degrees.items():
        if not says_its_job(run) and size != getattr(layout, name):
            raise InputError(f"it ran with {name}={size}, and has no arguments to say how else it differs")
    workload = _at_its_batch(run, request, job.workload, layout)
    return TrainingProbe(workload=workload, layout=layout, devices_per_node=job.hardware.devices_per_node)


def _fields(run: LoggedRun, beside: Mapping[str, Any], script: Launch | None = None) -> Mapping[str, Any]:
    if not says_its_job(run):
        if not ((run.has_evidence or run.has_block_start) and beside.get("layout")):
            raise InputError(what_to_add(run))
        return beside
    fields, _ = fields_of(run, {}, script)
    if "vocab_size" in fields["unsaid"] and "model" in beside:
        fields, _ = fields_of(run, {"vocab_size": validated(Request, beside, "").model.vocab_size}, script)
    return fields | {"devices": fields.get("devices") or beside.get("devices", ())}


def _at_its_batch(run: LoggedRun, request: Request, workload: Workload, layout: Layout) -> Workload:
    """A log may end during a ramp-up of the batch."""
    batch = run.global_batch_size or workload.global_batch_size
    if batch == workload.global_batch_size:
        return workload
    args = Arguments(request.launch.args if request.launch else ())
    grows = args.has("rampup-batch-size", "step-batch-size-schedule")
    if not grows or batch > workload.global_batch_size or batch % (layout.dp * layout.micro_batch_size):
        raise InputError(f"its steps have a global batch of {batch}, and not {workload.global_batch_size}")
    return workload.replace(global_batch_size=batch)


def outcome_of(
    run: LoggedRun, probe: TrainingProbe, hardware: Hardware
) -> tuple[RecordedRun | Failure, str | None]:
    """With the reason if its memory lines were not used. Raises InputError if it measured nothing."""
    if failure := run.out_of_memory:
        if (failure.capacity_gib or hardware.memory_gib) * _SAME_MEMORY < hardware.memory_gib:
            raise InputError(
                f"it ran out of memory on a device of {failure.capacity_gib:g} GiB, "
                f"and the job's has {hardware.memory_gib:g}"
            )
        return Failure(status="oom", cause="it ran out of memory in a training log"), None
    peak_gib, doubt = max(run.peak_bytes.values(), default=0) / GIB, _why_the_peak_is_low(run, probe.layout)
    if peak_gib and doubt:
        # It is then a lower bound, which says something only if it is above the prediction.
        predicted = Estimator(hardware, probe.workload.dtype).estimate_probe(probe).peak_allocated_gib
        doubt = f"{doubt}, so {peak_gib:.1f} GiB may not be the run's peak" if peak_gib < predicted else None
    unused = doubt if peak_gib else None
    outcome = RecordedRun(
        step_time_s=run.step_time_s, peak_allocated_gib=None if unused else peak_gib or None
    )
    if not (outcome.step_time_s or outcome.peak_allocated_gib):
        if run.last_step:
            raise InputError("it has no steady step: its iteration lines include the start-up")
        raise InputError("it has no iteration lines. The last node prints them, so add its log")
    return outcome, unused


def _why_the_peak_is_low(run: LoggedRun, layout: Layout) -> str | None:
    if not (ranks := {rank for when, rank in run.peak_bytes if when == LATER_STEP}):
        return "they are of the first step, before the optimizer has its state"
    ends = {0, layout.stages - 1}
    if unseen := [stage for stage in sorted(ends) if ranks.isdisjoint(layout.ranks_of(stage))]:
        return f"none is of stage {unseen[0]}" if layout.stages > 1 else None
    return None
