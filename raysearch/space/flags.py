"""A layout as the command-line flags of Megatron-LM or MindSpeed."""

from raysearch.job import Framework, Layout, Model, Workload
from raysearch.space.stages import layers_by_chunk

Flags = dict[str, object]
"""Flag names with their values: True for a switch, and False or None to leave one out."""


def pipeline_layout_text(model: Model, layout: Layout) -> str:
    """Megatron's notation: E embedding, t layer, m multi-token prediction, L loss, | between chunks."""
    chunks = "|".join("t" * size for size in layers_by_chunk(model.num_layers, layout))
    return f"E{chunks}{'m' * model.mtp_layers}L"


def _common(workload: Workload, layout: Layout) -> Flags:
    experts, stack, full = workload.model.experts, workload.stack, layout.recompute == "full"
    overlaps = stack.overlap_grad_reduce and layout.dp * layout.cp > 1
    return {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        "context-parallel-size": layout.cp,
        "expert-model-parallel-size": experts and layout.ep,
        "expert-tensor-parallel-size": layout.etp,
        "moe-token-dispatcher-type": experts and "alltoall",
        "moe-grouped-gemm": bool(experts) and stack.fused_kernels,
        "micro-batch-size": layout.micro_batch_size,
        "global-batch-size": workload.global_batch_size,
        "sequence-parallel": layout.sequence_parallel,
        "use-distributed-optimizer": layout.zero_stage == 1,
        "overlap-grad-reduce": overlaps,
        "overlap-param-gather": overlaps and stack.overlap_param_gather and layout.zero_stage == 1,
        "recompute-granularity": layout.recompute != "none" and layout.recompute,
        "recompute-method": full and ("block" if layout.recompute_num_layers else "uniform"),
        "recompute-num-layers": full and (layout.recompute_num_layers or 1),
    }


def _megatron(model: Model, layout: Layout) -> Flags:
    methods = {"all_gather": "all_gather", "ring": "p2p", "ulysses": "a2a", None: None}
    flags: Flags = {
        "cp-comm-type": methods[layout.cp_method],
        "tp-comm-overlap": layout.tp_overlap,
        "moe-permute-fusion": layout.fused_permute,
    }
    if layout.vpp == 1:
        flags["decoder-first-pipeline-num-layers"] = layout.first_stage_layers
        flags["decoder-last-pipeline-num-layers"] = layout.last_stage_layers
    elif layout.first_stage_layers:
        flags["pipeline-model-parallel-layout"] = pipeline_layout_text(model, layout)
    else:
        flags["num-layers-per-virtual-pipeline-stage"] = model.num_layers // (layout.pp * layout.vpp)
    return flags


def _mindspeed(model: Model, layout: Layout) -> Flags:
    methods = {"all_gather": "kvallgather", "ring": "megatron", "ulysses": "ulysses"}
    flags: Flags = {
        "context-parallel-algo": layout.cp_method and f"{methods[layout.cp_method]}_cp_algo",
        "use-ascend-mc2": layout.tp_overlap,
        "use-fused-moe-token-permute-and-unpermute": layout.fused_permute,
    }
    sizes = layers_by_chunk(model.num_layers, layout)
    if layout.vpp == 1:
        flags["num-layer-list"] = layout.first_stage_layers and ",".join(map(str, sizes))
        return flags
    flags["num-layers-per-virtual-pipeline-stage"] = size = sizes[1]
    if layout.first_stage_layers:
        # No-op layers fill the end chunks, and count in --num-layers.
        flags["num-layers"] = padded = size * len(sizes)
        noops = [*range(size - sizes[0]), *range(padded - size + sizes[-1], padded)]
        flags["noop-layers"] = ",".join(map(str, noops))
    return flags


def framework_args(framework: Framework, workload: Workload, layout: Layout) -> list[str]:
    """The flags that select this layout and keep the global batch as it is."""
    dialect = _mindspeed if framework == "mindspeed" else _megatron
    words = []
    for name, value in (_common(workload, layout) | dialect(workload.model, layout)).items():
        if value:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words
