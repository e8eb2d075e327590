"""Completes a request into a job, once the hardware is known."""

from raysearch.errors import InputError
from raysearch.inputs.request import Request
from raysearch.inputs.text import validated
from raysearch.job import Hardware, Job, Layout, Stack, Workload
from raysearch.job.presets import preset_for
from raysearch.journal.messages import Ready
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


def _job(request: Request, hardware: Hardware, devices: int, stack: Stack, mtp: bool) -> Job:
    missing = [name for name in ("seq_length", "global_batch_size") if getattr(request, name) is None]
    if missing:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise InputError(f"the input does not say {' or '.join(missing)}. Pass {flags}.")
    workload = {
        "model": request.model if mtp else request.model.replace(mtp_layers=0),
        "seq_length": request.seq_length,
        "global_batch_size": request.global_batch_size,
        "dtype": request.dtype or ("fp32" if hardware.device == "cpu" else "bf16"),
        "stack": stack,
    }
    return Job(
        name=request.name or "job",
        workload=validated(Workload, workload, ""),
        devices=devices,
        hardware=sized(request, hardware),
        framework=request.framework or ("mindspeed" if hardware.device == "npu" else "megatron"),
        fix=request.fix,
    )


def job_to_run(request: Request, hardware: Hardware, devices: int) -> tuple[Job, tuple[str, ...]]:
    """A job for the built-in trainer, with notes on what that trainer leaves out."""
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
    return _job(
        request, hardware, devices, usual.replace(**request.stack.model_dump(exclude_unset=True)), mtp=True
    )


def completed(layout: Layout, workload: Workload, devices: int) -> Layout:
    """Fill in what a user need not spell out: dp, the usual cp method, and the most even stages."""
    if "dp" not in layout.model_fields_set:
        layout = layout.replace(dp=max(devices // layout.world_size, 1))
    if layout.cp > 1 and not layout.cp_method:
        layout = layout.replace(cp_method="ring" if workload.stack.fused_kernels else "all_gather")
    if not (layout.first_stage_layers or layout.last_stage_layers):
        layout = with_even_stages(workload.model.num_layers, Layouts.of([layout]))[0]
    return layout


def layouts_to_compare(request: Request, job: Job) -> list[Layout]:
    given = request.compare or ([request.layout] if request.layout else [])
    layouts = [completed(layout, job.workload, job.devices) for layout in given]
    for layout in layouts:
        reason = why_illegal(job.workload, layout)
        if layout.world_size != job.devices:
            reason = f"it takes {layout.world_size} devices, not {job.devices}"
        if reason:
            raise InputError(f"the layout {layout} is not legal: {reason}")
    return layouts
