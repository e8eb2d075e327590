"""A layout as the command-line flags of Megatron-LM or MindSpeed. Each dimension spells its own."""

from raysearch.frameworks.hybrid import PATTERN, needs_hybrid_stack, pattern_of
from raysearch.frameworks.stage_flags import hybrid_stage_flags, stage_flags
from raysearch.frameworks.versions import unknown_version
from raysearch.job import Framework, Layout, Model, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES


def multimodal_flags(layout: Layout) -> Flags:
    """MindSpeed-MM takes the stages and the recompute from its model JSON."""
    return {"dist-train": layout.encoder_pp > 0} | dict.fromkeys(DIMENSIONS["recompute"].flags)


def _framework_option_flags(framework: Framework, workload: Workload, layout: Layout) -> Flags:
    """What a job without a script was predicted with."""
    experts, options, npu = workload.model.experts, workload.stack, workload.stack.npu_kernels
    overlaps = options.overlap_grad_reduce and layout.dp * layout.cp > 1
    flags: Flags = {
        "global-batch-size": workload.global_batch_size,
        "moe-token-dispatcher-type": experts and "alltoall",
        "moe-grouped-gemm": bool(experts) and (npu.grouped_matmul if npu else options.fused_kernels),
        "overlap-grad-reduce": overlaps,
        "overlap-param-gather": overlaps and options.overlap_param_gather and layout.zero_stage == 1,
    }
    kept = Layout.model_construct(features=options.features)
    for feature in KEPT_FEATURES:
        if feature.suits(layout):
            flags |= feature.write(framework, workload, kept, Arguments(()))
    return flags


def _hybrid_flags(model: Model, layout: Layout) -> Flags:
    """The pattern is the model's own affair, unless its bars split the layers."""
    mtp = [model.mtp_kind] * model.mtp_layers
    pattern = pattern_of(model.layer_kinds, mtp, bool(model.latent_attention))
    pattern, flags = hybrid_stage_flags(pattern, model, layout, has_bars=False)
    bars = len(pattern.chunks) > 1 and str(pattern)
    return flags | {PATTERN: bars, "num-layers-per-virtual-pipeline-stage": None}


def framework_args(framework: Framework, workload: Workload, layout: Layout) -> list[str]:
    """The flags that select this layout and keep the global batch as it is."""
    flags: Flags = {}
    for name in filter(DIMENSIONS.__contains__, dict.fromkeys([*Layout.model_fields, *DIMENSIONS])):
        flags |= DIMENSIONS[name].write(framework, workload, layout, Arguments(()))
    flags |= _framework_option_flags(framework, workload, layout)
    if workload.model.vision:
        flags |= multimodal_flags(layout)
    elif needs_hybrid_stack(workload.model):
        flags |= _hybrid_flags(workload.model, layout)
    else:
        flags |= stage_flags(unknown_version(framework), workload.model, layout)
    return list(Arguments(()).updated(flags).words)
