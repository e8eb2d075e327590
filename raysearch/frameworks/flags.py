"""A layout as the command-line flags of Megatron-LM or MindSpeed. Each dimension spells its own."""

from raysearch.frameworks.versions import Version, unknown_version
from raysearch.job import Framework, Layout, Model, Workload
from raysearch.job.arguments import Arguments, Flags
from raysearch.job.stages import layers_by_chunk
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES

STAGE_FLAGS = (
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers"),
    *("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split"),
    *("pipeline-model-parallel-layout", "pipeline-num-transformer-layers", "num-layer-list", "noop-layers"),
    *("schedules-method", "dualpipev-dw-detach"),
)
"""The flags that split the layers across the stages."""


def spells_any_interleaving(version: Version, model: Model) -> bool:
    """Whether it has flags for interleaved end chunks of any size."""
    places_mtp = not model.mtp_layers or version.releases[0] >= 14
    return version.accepts("noop-layers") or (
        version.accepts("pipeline-model-parallel-layout") and places_mtp
    )


def _listed_stage_flags(version: Version, model: Model, pp: int, sizes: list[int]) -> Flags:
    """For any split at all, in what notation the framework has."""
    if len(sizes) == pp and version.accepts("num-layer-list"):
        return {"num-layer-list": ",".join(map(str, sizes))}
    # E is the embedding, t a layer, m multi-token prediction and L the loss.
    chunks = "|".join("t" * size for size in sizes)
    return {"pipeline-model-parallel-layout": f"E{chunks}{'m' * model.mtp_layers}L"}


def stage_flags(version: Version, model: Model, layout: Layout) -> Flags:
    sizes = layers_by_chunk(model, layout)
    if layout.language_layers:
        return _listed_stage_flags(version, model, layout.pp, sizes)
    if not layout.first_stage_layers:
        return {"num-layers-per-virtual-pipeline-stage": layout.vpp > 1 and sizes[0]}
    dense = model.experts.leading_dense_layers if model.experts else 0
    if layout.vpp == 1 and version.accepts("num-layer-list"):
        # MindSpeed-LLM wants the mean stage to be more than the dense layers. No-op layers count towards it.
        if model.num_layers // layout.pp > dense:
            return _listed_stage_flags(version, model, layout.pp, sizes)
    elif layout.vpp == 1:
        # Given both for two stages, Megatron 0.12 divides by the zero stages that are left.
        last = layout.pp > 2 and sizes[-1]
        return {"decoder-first-pipeline-num-layers": sizes[0], "decoder-last-pipeline-num-layers": last}
    if not spells_any_interleaving(version, model) and min(sizes) == sizes[1] - 1:
        return {
            "num-layers-per-virtual-pipeline-stage": sizes[1],
            "account-for-embedding-in-pipeline-split": sizes[0] < sizes[1],
            "account-for-loss-in-pipeline-split": sizes[-1] < sizes[1],
        }
    if not version.accepts("noop-layers"):
        return _listed_stage_flags(version, model, layout.pp, sizes)
    # No-op layers fill the end chunks. They count in --num-layers, --first-k-dense-replace and
    # --recompute-num-layers, so they come after their chunk's real layers.
    size = max(sizes)
    padded = size * len(sizes)
    noops = [chunk * size + place for chunk, real in enumerate(sizes) for place in range(real, size)]
    flags: Flags = {
        "num-layers-per-virtual-pipeline-stage": layout.vpp > 1 and size,
        "num-layers": padded,
        "noop-layers": ",".join(map(str, noops)),
    }
    return flags | ({"first-k-dense-replace": dense + size - sizes[0]} if dense > sizes[0] else {})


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
    kept = Layout(features=options.features)
    for feature in KEPT_FEATURES:
        if feature.suits(layout):
            flags |= feature.write(framework, workload, kept, Arguments(()))
    return flags


def framework_args(framework: Framework, workload: Workload, layout: Layout) -> list[str]:
    """The flags that select this layout and keep the global batch as it is."""
    flags: Flags = {}
    for name in filter(DIMENSIONS.__contains__, dict.fromkeys([*Layout.model_fields, *DIMENSIONS])):
        flags |= DIMENSIONS[name].write(framework, workload, layout, Arguments(()))
    flags |= _framework_option_flags(framework, workload, layout)
    if workload.model.vision:
        flags |= multimodal_flags(layout)
    else:
        flags |= stage_flags(unknown_version(framework), workload.model, layout)
    return list(Arguments(()).updated(flags).words)
