"""The limits of a job's search: what the framework would refuse, and what has to stay as the user has it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from raysearch.frameworks.hybrid import needs_hybrid_stack
from raysearch.frameworks.kind_limits import (
    PIPELINE_FIELDS,
    hybrid_limits,
    numbering_limits,
    runs_hybrid_stack,
)
from raysearch.frameworks.layers import recomputes_wasted
from raysearch.frameworks.mm_model import DIST_TRAIN_MODEL
from raysearch.frameworks.overlap_limits import overlap_limits
from raysearch.frameworks.own_layout import own_training, why_stages_refused
from raysearch.frameworks.stage_flags import list_limits, spells_any_interleaving
from raysearch.frameworks.switches import switched_on
from raysearch.frameworks.validation import checks, proven
from raysearch.frameworks.validation.check import (
    NOT_INTERLEAVED,
    PIPELINE,
    SP,
    ULYSSES,
    Training,
    condition,
    pinned,
)
from raysearch.frameworks.validation.megatron import uses_cuda_graphs
from raysearch.frameworks.versions import Version, unknown_version
from raysearch.job import Job, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.launch import Launch
from raysearch.job.layout import feature_settings
from raysearch.job.limit import Limit
from raysearch.space.dimensions import DIMENSIONS, KEPT_FEATURES
from raysearch.space.limits import dense_layers_first

_USUAL_PADDING = 8
_WINDOWS = ("sliding-window", "interleave-sliding-window")
# Flags that other files or settings of the user's are made for, or that change the training with the layout.
_PINS = {
    "hybrid-context-parallel": ("cp",),
    "tp-2d": ("tp", "cp"),
    "tensor-parallel-num-weight-shards": ("tp", "pp", "cp", "ep", "etp", "micro_batch_size"),
    "deepspeed": ("micro_batch_size", "zero_stage", "vpp", "cp"),
    "lu-lora-final-layer-index": ("tp", "pp", "vpp"),
    "lora-load": ("tp", "pp", "vpp"),
    "reset-attention-mask": ("cp", "cp_method"),
    "variable-seq-lengths": ("cp", "cp_method"),
    "no-pad-to-seq-lengths": ("cp", "cp_method"),
    "recompute-in-bubble": ("recompute",),
    # Which tokens are dropped depends on how many are routed together.
    "moe-expert-capacity-factor": ("tp", "cp", "micro_batch_size"),
}


def _without(name: str, because: str, most: int = 1) -> Limit:
    return Limit(quantity=name, most=most, because=f"{because} excludes {name.replace('_', ' ')}")


def _of_flags(t: Training, launch: Launch) -> Iterator[Limit]:
    args, own, length = t.args, t.layout, t.workload.seq_length
    for flag in filter(args.has, _PINS):
        if t.workload.model.experts or not flag.startswith("moe-"):
            yield from pinned(own, f"--{flag}", *_PINS[flag])
    if args.has("use-megatron-fsdp") or "muon" in (args.get("optimizer") or ""):
        # ZeRO-1's flag means something else to these, or nothing.
        yield from pinned(own, "this optimizer", "zero_stage")
    if args.get("pipeline-model-parallel-comm-backend") == "ucc" and own.tp * own.cp == 1:
        # It forbids the one CUDA connection that they need.
        yield from pinned(own, "the UCC backend", "tp", "cp")
    window = any(0 < t.count(flag) < length or args.unknown_in(flag) for flag in _WINDOWS)
    if window or switched_on(args, "window-size position-embedding-type=alibi softmax-type!=vanilla"):
        # Each works with only some kinds of context parallelism, so only the script's own is trusted.
        if own.cp == 1:
            yield _without("cp", "a sliding window, a sink or ALiBi")
        for method in ("ring", "ulysses"):
            if own.cp_method not in (None, method):
                yield _without(method, "a sliding window, a sink or ALiBi", 0)
    if uses_cuda_graphs(t):
        # What may be recomputed depends on the graph's scope and on dropout, in each release differently.
        yield from (
            _without(kind, "a CUDA graph", 0) for kind in ("selective", "full") if kind != own.recompute
        )
    if launch.mm_model and not args.has("dist-train") and "internvit" not in launch.mm_model.lower():
        yield Limit(quantity="encoder_pp", most=0, because=f"dist_train accepts only {DIST_TRAIN_MODEL}")
    is_local = t.version.framework == "megatron" and not t.workload.stack.fused_kernels
    if is_local and not own.sequence_parallel:
        # Without Apex the local layers' norm refuses it, and nothing shows whether Apex is there.
        yield _without("sequence_parallel", "--transformer-impl local", 0)


def _of_attention_without_script(t: Training) -> Iterator[Limit]:
    model = t.workload.model
    has_window = (model.sliding_window or t.workload.seq_length) < t.workload.seq_length
    if t.version.runs_mindspeed_llm and (has_window or model.positions == "alibi"):
        yield _without("cp", "a sliding window or ALiBi")
    elif t.version.framework == "megatron" and (has_window or model.attention_sinks):
        yield _without("ring", "a sliding window or a sink", 0)


def _of_experts(t: Training) -> Iterator[Limit]:
    dispatcher = t.args.get("moe-token-dispatcher-type", "allgather")
    if dispatcher == "flex":
        yield Limit(quantity="ep", least=min(t.layout.ep, 2), because="the flex dispatcher needs ep above 1")
    if t.args.get("moe-router-load-balancing-type") == "group_limited_greedy":
        yield from pinned(t.layout, "routing that is limited by device", "ep")
    if t.version.framework == "mindspeed" and dispatcher == "allgather":
        yield from pinned(t.layout, "the allgather dispatcher", "etp")
    if t.args.values("lora-target-modules") and t.args.has("moe-grouped-gemm"):
        # Half of each adapter is reduced over all replicas, so ep decides which experts share it.
        yield from pinned(t.layout, "LoRA on grouped experts", "ep")


def _of_mindspeed(t: Training) -> Iterator[Limit]:
    if not t.workload.stack.flash_attention:
        # MindSpeed would switch flash attention on, and run another job than the one that is scored.
        yield _without("cp", "attention without --use-flash-attn")
    groups, own = t.workload.model.kv_heads, t.layout
    if own.cp_method != "ulysses" or own.tp * own.cp <= groups:
        because = f"Ulysses keeps to the {groups} query groups, as the script does not repeat them"
        yield Limit(quantity="tp_cp", divides=groups, where=(ULYSSES,), because=because)
    if t.args.has("no-pad-to-seq-lengths"):
        multiple = t.count("pad-to-multiple-of") or _USUAL_PADDING
        because = f"sequence parallelism has to split lengths that are padded to a multiple of {multiple}"
        as_it_is = tuple(pinned(own, "the script", "tp", "sequence_parallel"))
        yield Limit(quantity="tp_cp", divides=multiple, where=(SP,), unless=as_it_is, because=because)
    exchanges_shapes = t.args.has("no-pad-to-seq-lengths", "variable-seq-lengths")
    if t.args.get("stage") == "dpo" and own.pp == 1 and not exchanges_shapes:
        # A stage sends four sequences for each sample, and the next would expect one.
        yield _without("pp", "DPO without --no-pad-to-seq-lengths")
    if "minimax" in (t.args.get("spec") or ""):
        yield _without("tp", "the MiniMax layer")


def _of_stage_flags(t: Training, has_script: bool) -> Iterator[Limit]:
    """What the flags that are written for a split can say. The script's own split keeps the script's."""
    args, model, own = t.args, t.workload.model, tuple[Limit, ...]()
    if has_script and not (t.layout.language_layers or why_stages_refused(args, t.version)):
        moves_no_ops = recomputes_wasted(args, t.layout.pp, 1)
        own = () if moves_no_ops else tuple(pinned(t.layout, "the script", *PIPELINE_FIELDS))
    if not spells_any_interleaving(t.version, model):
        release = 14 if model.mtp_layers else 13
        because = f"before megatron-core 0.{release}, an interleaved end chunk can be only one layer short"
        yield Limit(quantity="end_chunk_shortfall", most=1, unless=own, because=because)
    if t.version.runs_mindspeed_llm and t.count("moe-zero-memory-num-layers") > 1:
        # While that is checked, --num-layer-list makes every stage seem to have one layer.
        because = "--moe-zero-memory-num-layers needs even stages, or interleaving"
        yield Limit(
            quantity="first_stage_layers", most=0, where=(NOT_INTERLEAVED,), unless=own, because=because
        )
    counts_dense = t.count("first-k-dense-replace") if has_script else t.version.runs_mindspeed_llm
    if counts_dense and (dense := dense_layers_first(model)):
        because = f"--first-k-dense-replace needs more layers on a stage than the {dense} dense ones"
        yield Limit(quantity="stage_beyond_dense", least=1, where=(PIPELINE,), unless=own, because=because)
        because = f"a first stage of fewer than the {dense} dense layers would turn the rest into experts"
        yield Limit(quantity="dense_layers_lost", most=0, unless=own, because=because)


def _as_the_space_has_zero(limit: Limit) -> Limit:
    """With one replica there is nothing to shard. The space has ZeRO-1 off there, and its flag stays."""
    if limit.quantity != "zero_stage" or not limit.least:
        return limit
    return limit.replace(where=(condition("several replicas", "replicas", least=2),))


def limits(
    job: Job,
    launch: Launch | None,
    own: Layout | None = None,
    version: Version | None = None,
    flags: Sequence[str] = (),
) -> tuple[Limit, ...]:
    """Without a script, `own` is the layout that the user says they run, `version` that of the ranks, and
    `flags` those of --features."""
    workload = job.workload
    if launch:
        t = own_training(launch, job.framework, workload, job.devices)
    else:
        version = version or unknown_version(job.framework)
        if needs_hybrid_stack(workload.model):
            # With the oldest release that is possible, such a model could hardly be split or recomputed.
            version = replace(version, releases=version.releases[-1:])
        t = proven(Training(Arguments(flags), workload, version, own or Layout()))
    found = [check.limit for check in checks(t) if not check.optional]
    if runs_hybrid_stack(t, launch):
        found += hybrid_limits(t)
    elif not workload.model.vision:
        found += [*_of_stage_flags(t, bool(launch)), *list_limits(job, t), *numbering_limits(job, t, launch)]
    if launch:
        found += _of_flags(t, launch)
        found += _of_experts(t) if workload.model.experts else ()
        found += _of_mindspeed(t) if job.framework == "mindspeed" else ()
    else:
        found += _of_attention_without_script(t)
    found += overlap_limits(job, t, launch)
    kept = feature_settings(workload.stack.features)
    for each in (*DIMENSIONS.values(), *(feature for feature in KEPT_FEATURES if feature.name in kept)):
        found += each.limits(job, t.args)
    return tuple(map(_as_the_space_has_zero, found))
