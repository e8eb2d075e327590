"""Completes a request into a job, once the hardware is known."""

from raysearch.errors import InputError
from raysearch.inputs.request import Request
from raysearch.inputs.text import validated
from raysearch.job import Framework, Hardware, Job, Layout, Stack, Workload
from raysearch.job.job import default_dtype
from raysearch.job.presets import preset_for
from raysearch.journal.messages import Ready
from raysearch.scripts.arguments import Arguments
from raysearch.scripts.demands import limits
from raysearch.scripts.dialect import stack_of
from raysearch.scripts.own_layout import as_searched, is_approximate, why_refused
from raysearch.space.layouts import Layouts
from raysearch.space.rules import why_illegal
from raysearch.space.stages import with_even_stages

_FRAMEWORK_STACK = Stack(fused_kernels=True, overlap_grad_reduce=True, overlap_param_gather=True)


def sized(request: Request, hardware: Hardware) -> Hardware:
    """With the memory and the node size that the user gave."""
    return hardware.replace(
        memory_gib=request.memory_gib or hardware.memory_gib,
        devices_per_node=request.devices_per_node or hardware.devices_per_node,
    )


def detected_hardware(device: Ready, per_node: int | None) -> tuple[Hardware, tuple[str, ...]]:
    """The preset for what the ranks found, with notes. `per_node` is None where the preset's should hold."""
    setup = device.setup
    preset, exact = preset_for(setup.device, setup.device_name)
    hardware = preset.replace(
        memory_gib=device.memory_gib, devices_per_node=per_node or preset.devices_per_node
    )
    note = (
        f"there is no preset for {setup.device_name}, so MFU and all that was not probed assume {preset.name}"
    )
    return hardware, () if exact else (note,)


def _framework(request: Request, hardware: Hardware) -> Framework:
    return request.framework or ("mindspeed" if hardware.device == "npu" else "megatron")


def _job(request: Request, hardware: Hardware, devices: int, stack: Stack, mtp: bool) -> Job:
    if "vocab_size" in request.unsaid:
        raise InputError(request.unsaid["vocab_size"])
    missing = [name for name in ("seq_length", "global_batch_size") if getattr(request, name) is None]
    if missing:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise InputError(f"the input does not say {' or '.join(missing)}. Pass {flags}.")
    framework = _framework(request, hardware)
    fields = {
        "model": request.model if mtp else request.model.replace(mtp_layers=0),
        "seq_length": request.seq_length,
        "global_batch_size": request.global_batch_size,
        "dtype": request.dtype or default_dtype(hardware.device),
        "stack": stack,
    }
    workload = validated(Workload, fields, "")
    return Job(
        name=request.name or "job",
        workload=workload,
        devices=devices,
        hardware=sized(request, hardware),
        framework="mindspeed" if workload.model.vision else framework,
        fix=request.fix,
        limits=limits(request.launch, framework, workload) if request.launch else (),
    )


def job_to_run(request: Request, hardware: Hardware, devices: int) -> tuple[Job, tuple[str, ...]]:
    """A job for the user's own program, or else for the built-in trainer,
    with notes on what that leaves out."""
    if request.launch:
        return job_to_plan(request, hardware, devices), ()
    model, notes = request.model, []
    if model.experts and (model.activation != "swiglu" or model.linear_bias):
        raise InputError("the built-in trainer runs experts only with swiglu and without linear_bias")
    if request.stack.model_fields_set:
        notes.append("`stack` applies to `plan`; `run` measures the built-in trainer")
    if model.mtp_layers:
        notes.append("the built-in trainer leaves out multi-token prediction; `plan` includes it")
    return _job(request, hardware, devices, Stack(), mtp=False), tuple(notes)


def job_to_plan(request: Request, hardware: Hardware, devices: int) -> Job:
    """A job for the framework as people set it up on an accelerator, or for the built-in trainer on a CPU."""
    usual = Stack() if hardware.device == "cpu" else _FRAMEWORK_STACK
    if launch := request.launch:
        usual = stack_of(Arguments(launch.args, launch.unknowns), _framework(request, hardware))
    return _job(
        request, hardware, devices, usual.replace(**request.stack.model_dump(exclude_unset=True)), mtp=True
    )


def completed(layout: Layout, workload: Workload, devices: int) -> Layout:
    """Fill in what a user need not spell out: dp, the usual cp method, and the most even stages."""
    if "dp" not in layout.model_fields_set:
        layout = layout.replace(
            dp=max((devices - layout.encoder_devices) // (layout.world_size - layout.encoder_devices), 1)
        )
    if layout.cp > 1 and not layout.cp_method:
        layout = layout.replace(cp_method="ring" if workload.stack.fused_kernels else "all_gather")
    if not (layout.first_stage_layers or layout.last_stage_layers or workload.model.vision):
        layout = with_even_stages(workload.model.num_layers, Layouts.of([layout]))[0]
    return layout


def _checked(layout: Layout, job: Job) -> Layout:
    layout = completed(layout, job.workload, job.devices)
    reason = why_illegal(job.workload, layout)
    if layout.world_size != job.devices:
        reason = f"it takes {layout.world_size} devices, not {job.devices}"
    if reason:
        raise InputError(f"the layout {layout} is not legal: {reason}")
    return layout


def own_layout(request: Request, job: Job) -> tuple[Layout | None, tuple[str, ...]]:
    """The baseline, with notes. A script's need not be legal on the job's devices."""
    if not request.launch:
        return request.layout and _checked(request.layout, job), ()
    args = Arguments(request.launch.args, request.launch.unknowns)
    if job.workload.model.vision and (layout := request.layout):
        if not layout.encoder_pp:
            layout = layout.replace(dp=max(job.devices // (layout.world_size // layout.dp), 1))
        layout = layout.replace(zero_stage=layout.zero_stage * (max(layout.dp, layout.encoder_dp or 1) > 1))
        why = why_illegal(job.workload, layout) or f"it takes {layout.world_size}" * (
            layout.world_size != job.devices
        )
        return (None, (f"there is no baseline on {job.devices} devices: {why}",)) if why else (layout, ())
    if reason := why_refused(args, job.workload, job.devices):
        return None, (
            f"there is no baseline, as the script's layout is illegal on {job.devices} devices: {reason}",
        )
    layout = as_searched(args, job.devices)
    note = f"the script's stages are predicted as those of {layout}, and run as they are"
    return layout, (note,) * is_approximate(args, layout)


def layouts_to_compare(request: Request, job: Job) -> list[Layout]:
    return [_checked(layout, job) for layout in request.compare] or [
        *filter(None, own_layout(request, job)[:1])
    ]
