"""Completes a request into a job, once the hardware is known."""

from raysearch.errors import InputError
from raysearch.frameworks.allocator import fragmentation
from raysearch.frameworks.black_box import as_black_box, why_measured_alone
from raysearch.frameworks.lengths import with_length_doubts
from raysearch.frameworks.limits import limits
from raysearch.frameworks.options import options_of
from raysearch.frameworks.release_defaults import with_release_defaults
from raysearch.frameworks.validation.check import before, since
from raysearch.frameworks.versions import Version
from raysearch.inputs.built_in import require_built_in
from raysearch.inputs.features import read_features, why_not_built_in
from raysearch.inputs.layouts import given_layouts
from raysearch.inputs.request import Request
from raysearch.job import Framework, FrameworkOptions, Hardware, Job, Model, Workload
from raysearch.job.framework_options import NpuKernels
from raysearch.job.job import default_dtype
from raysearch.job.layouts import coded
from raysearch.job.precision import require_precision
from raysearch.job.presets import PRESETS, preset_for
from raysearch.journal.messages import Ready
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES
from raysearch.space.legal import require_space
from raysearch.text_files import nearest, validated
from raysearch.workload.features.precision import PRECISION_FLAGS

# They are searched. Stored job files have them where the kept features are, which holds them on.
_HELD_IN_STACK_FEATURES = ("delay-wgrad-compute", "moe-allgather-overlap-comm")
_SPLIT_QUERY_GROUPS = since(16)
_USUAL_OPTIONS = FrameworkOptions(fused_kernels=True, overlap_grad_reduce=True, overlap_param_gather=True)
# Nothing is timed on it, and it refuses no precision.
_NOT_YET_SEEN = PRESETS["cpu"].replace(fp8_tflops=1, fp4_tflops=1)


def _framework(request: Request, hardware: Hardware) -> Framework:
    return request.framework or ("mindspeed" if hardware.device == "npu" else "megatron")


def _job(
    request: Request,
    hardware: Hardware,
    devices: int,
    model: Model,
    options: FrameworkOptions,
    releases: range | None = None,
) -> Job:
    if "vocab_size" in request.unsaid:
        raise InputError(request.unsaid["vocab_size"])
    missing = [name for name in ("seq_length", "global_batch_size") if getattr(request, name) is None]
    if missing:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in missing)
        raise InputError(f"the input does not say {' or '.join(missing)}. Pass {flags}.")
    held = tuple(word for word in options.features if word in _HELD_IN_STACK_FEATURES)
    options = options.replace(features=tuple(word for word in options.features if word not in held))
    known = [feature.name.replace("_", "-") for feature in KEPT_FEATURES]
    for word in (word for word in options.features if word.partition("=")[0] not in known):
        if word.partition("=")[0].replace("-", "_") in DIMENSIONS:
            raise InputError(f"stack.features: {word} is searched. To hold it on, write `features: {word}`")
        raise InputError(
            f"stack.features: {word!r} is not a feature that is modelled. {nearest(word, known)}"
        )
    fields = {
        "model": model,
        "seq_length": request.seq_length,
        "global_batch_size": request.global_batch_size,
        "dtype": request.dtype or default_dtype(hardware.device),
        "stack": options,
    }
    framework: Framework = "mindspeed" if model.vision else _framework(request, hardware)
    features = read_features(
        (*request.words, *held), framework, validated(Workload, fields, ""), request.launch
    )
    precision = features.workload.precision
    if request.precision not in (None, precision.split()[-1]):
        raise InputError(f"--precision {request.precision} contradicts the features, which say {precision}")
    if features.flags.has(*PRECISION_FLAGS) and not features.workload.is_narrow:
        raise InputError("features: a recipe or a narrow gather of the weights needs --precision")
    require_precision(hardware, precision)
    job = Job(
        name=request.name or "job",
        workload=with_length_doubts(features.workload),
        devices=devices,
        hardware=hardware.replace(
            memory_gib=request.memory_gib or hardware.memory_gib,
            devices_per_node=request.devices_per_node or hardware.devices_per_node,
            fragmentation=fragmentation(hardware, request.launch),
        ),
        framework=framework,
        fix={name: (coded(name, value),) for name, value in features.held.items()} | request.fix,
    )
    version = Version(job.framework, tuple(releases)) if releases else None
    job = job.replace(limits=limits(job, request.launch, request.layout, version, features.flags.words))
    reason = why_measured_alone(request.launch, request.black_box)
    return as_black_box(job, request.launch, reason) if request.launch and reason else job


def job_to_run(
    request: Request, hardware: Hardware, devices: int, releases: range = _SPLIT_QUERY_GROUPS
) -> tuple[Job, tuple[str, ...]]:
    """A job for the user's own program, or else for the built-in trainer, with notes on what that omits.

    `releases` are those of megatron-core that the built-in trainer may run on.
    """
    if request.launch:
        return job_to_plan(request, hardware, devices), ()
    model, notes = request.model, []
    require_built_in(model, has_gates=_SPLIT_QUERY_GROUPS.start in releases)
    if request.stack.model_fields_set:
        notes.append("`stack` applies to `plan`; `run` measures the built-in trainer")
    if model.mtp_layers:
        notes.append("the built-in trainer leaves out multi-token prediction; `plan` includes it")
    options = FrameworkOptions(npu_kernels=NpuKernels() if hardware.device == "npu" else None)
    model = model.replace(mtp_layers=0)
    if request.words:
        plain = _job(
            request.model_copy(update={"features": (), "precision": None}), hardware, devices, model, options
        )
        if reason := why_not_built_in(request.words, plain.framework, plain.workload):
            raise InputError(reason)
    return _job(request, hardware, devices, model, options, releases), tuple(notes)


def job_to_plan(request: Request, hardware: Hardware, devices: int) -> Job:
    """A job for the framework as people set it up on an accelerator, or for the built-in trainer on a CPU."""
    usual = FrameworkOptions() if hardware.device == "cpu" else _USUAL_OPTIONS
    if launch := request.launch:
        framework = _framework(request, hardware)
        usual = options_of(with_release_defaults(launch, framework), framework)
    elif hardware.device == "npu":
        usual = usual.replace(npu_kernels=NpuKernels())
    options = usual.replace(**request.stack.model_dump(exclude_unset=True))
    return _job(request, hardware, devices, request.model, options)


def provisional_job(request: Request) -> Job:
    """The job as far as it is known without a cluster, so that whatever can be refused is refused at once."""
    if len(request.devices) > 1:
        raise InputError("give one device count; only `plan` compares several")
    job, _ = job_to_run(request, request.hardware or _NOT_YET_SEEN, (*request.devices, 1)[0])
    if request.devices:
        require_space(job)
        given_layouts(request, job)
    return job


def job_on(
    request: Request, device: Ready, per_node: int | None, devices: int
) -> tuple[Job, tuple[str, ...]]:
    """The job on what the first ranks found, and notes. `per_node` is None where the preset's should hold."""
    name = device.setup.device_name
    preset, exact = preset_for(device.setup.device, name)
    found = preset.replace(memory_gib=device.memory_gib, devices_per_node=per_node or preset.devices_per_node)
    if not (exact or found.fp8_tflops) and found.device == "cuda":
        # It may be of a later generation than its nearest preset.
        found = found.replace(fp8_tflops=2 * found.half_tflops)
    releases = _SPLIT_QUERY_GROUPS if device.tp_above_query_groups else before(_SPLIT_QUERY_GROUPS.start)
    job, notes = job_to_run(request, request.hardware or found, devices, releases)
    if not (exact or request.hardware):
        notes += (f"there is no preset for {name}, so MFU and all that was not probed assume {preset.name}",)
    return job, notes
