"""Megatron-LM's checks of a layout against the other flags. MindSpeed runs most of them too."""

import math
from collections.abc import Iterator

from raysearch.frameworks.validation import check as c
from raysearch.frameworks.validation.check import Check, Training, before, condition, needs, of_table, since
from raysearch.schedules.interleaved import GROUP_SIZE_FLAGS
from raysearch.workload import script_saver

_MODES = {
    "use-torch-fsdp2": (c.NO_PIPELINE, c.NO_EP, c.UNSHARDED),
    "use-custom-fsdp": (c.SHARDED,),
    "use-legacy-models": (c.NO_CP,),
    "hybrid-context-parallel": (c.NO_PIPELINE,),
}
_MEMORY_SAVERS = {
    "distribute-saved-activations": (c.TP, c.FULL_RECOMPUTE, c.NO_SP),
    "use-precision-aware-optimizer optimizer-cpu-offload": (c.SHARDED,),
    "cpu-offloading": (c.NO_PIPELINE, c.NO_RECOMPUTE),
}
_SPEED_UPS = {
    "overlap-param-gather-with-optimizer-step": (c.SHARDED, c.INTERLEAVED),
    "overlap-p2p-communication-warmup-flush": (c.INTERLEAVED,),
    "defer-embedding-wgrad-compute wgrad-deferral-limit": (c.PIPELINE,),
    "tp-comm-overlap tp-comm-overlap-cfg": (c.SP,),
    "moe-layer-recompute": (c.NOT_FULL_RECOMPUTE,),
    "overlap-moe-expert-parallel-comm delay-wgrad-compute": (c.EP, c.NO_PLAIN_PIPELINE, c.NOT_FULL_RECOMPUTE),
}
_INTERLEAVED = (c.INTERLEAVED, c.NO_DUALPIPEV)
_THREE_STAGES = condition("pp above 2 for interleaving", "pp", least=3, where=_INTERLEAVED)


def query_groups(groups: int) -> Iterator[Check]:
    divides = condition(f"tp to divide the {groups} query groups", "tp", divides=groups)
    return needs("attention", divides, releases=before(16))


def _of_the_model(t: Training) -> Iterator[Check]:
    model, options, is_mindspeed = t.workload.model, t.workload.stack, t.version.framework == "mindspeed"
    if model.kv_heads < model.num_attention_heads and not t.args.has("unaligned-linear", "tp-2d"):
        yield from query_groups(model.kv_heads)
    if model.mtp_layers and not t.version.runs_mindspeed_llm:
        yield from needs("multi-token prediction", c.NO_CP, releases=before(14))
    if model.experts and model.linear_bias:
        # Releases before 0.15 refuse such experts in any layout.
        yield from needs("an expert with biases", c.NO_ETP, refuses=not is_mindspeed)
    if model.experts and t.workload.dtype == "fp16":
        yield from needs("fp16", c.NO_EP, releases=before(16))
    if rows := t.count("padded-vocab-size"):
        yield from needs(f"--padded-vocab-size {rows}", condition("a tp that divides it", "tp", divides=rows))
    if is_mindspeed:
        return
    writes_scores = options.fused_kernels and not options.flash_attention
    if t.args.get("transformer-impl") == "local":
        yield from needs("--transformer-impl local", c.NO_CP)
    elif t.args.get("attention-backend") in ("unfused", "local") or writes_scores:
        yield from needs("unfused attention", c.NO_CP)


def _of_the_batch(t: Training) -> Iterator[Check]:
    if t.batch_sizes and min(t.batch_sizes) > 0:
        step, subject = math.gcd(*t.batch_sizes), "a batch that grows"
        words = f"to divide {step}, and so every size of it"
        # With that flag the framework shrinks a batch to suit the layout, which changes the training.
        shrinks = t.args.has("decrease-batch-size-if-needed")
        ignores_ramp = t.version.releases[0] >= 18 and not t.args.has("step-batch-size-schedule")
        refuses = not (shrinks or ignores_ramp)
        at_once = condition(f"micro-batch x dp {words}", "samples_at_once", divides=step)
        yield from needs(subject, at_once, refuses=refuses)
        words = f"micro-batch x dp x pp, when interleaved, {words}"
        a_round = condition(words, "samples_in_a_round", divides=step, where=_INTERLEAVED)
        yield from needs(subject, a_round, refuses=refuses and not t.args.has(*GROUP_SIZE_FLAGS))
    evaluated = t.count("eval-global-batch-size")
    if size := t.count("eval-micro-batch-size"):
        batch = evaluated or t.workload.global_batch_size
        divides = condition(f"{size} x dp to divide {batch}", "dp", divides=batch // size or 1)
        yield from of_table(t.args, {"eval-micro-batch-size": (divides,)}, optional=True)
    if evaluated:
        divides = condition(f"micro-batch x dp to divide {evaluated}", "samples_at_once", divides=evaluated)
        yield from needs("--eval-global-batch-size", divides, refuses=not size)


def _of_the_pipeline(t: Training) -> Iterator[Check]:
    args = t.args
    # MindSpeed-LLM hides the interleaving of two stages from Megatron's validation.
    is_hidden = t.version.runs_mindspeed_llm and not args.has("num-virtual-stages-per-pipeline-rank")
    if is_hidden and not args.has("pipeline-model-parallel-layout"):
        yield from of_table(
            args, {"overlap-param-gather-with-optimizer-step": (_THREE_STAGES,)}, optional=True
        )
    if not is_hidden:
        yield from of_table(args, {"no-overlap-p2p-communication": (_THREE_STAGES,)})
    for flag in filter(t.count, GROUP_SIZE_FLAGS):
        size, samples = t.count(flag), t.layout.dp * t.layout.micro_batch_size
        counts = [batch // samples for batch in t.batch_sizes or (t.workload.global_batch_size,)]
        smallest = min((count % size or size) * (count >= size) for count in counts)
        words = f"every group of micro-batches to have pp or more, and one has {smallest}"
        fills = condition(words, "pp", most=smallest, where=_INTERLEAVED)
        yield from of_table(args, {flag: (fills,)}, optional=True)
    if args.has("use-tp-pp-dp-mapping"):
        words = "etp x ep to equal tp x cp in a pipeline"
        alike = condition(words, "other_expert_dp", most=0, where=(c.PIPELINE,))
        yield from of_table(args, {"use-tp-pp-dp-mapping": (alike,)})
    if args.has("first-last-layers-bf16") and args.has("fp8-format"):
        layers = max(t.count(f"num-layers-at-{end}-in-bf16") for end in ("start", "end")) or 1
        most = (t.count("num-layers") or t.workload.model.num_layers) // layers
        yield from needs("--first-last-layers-bf16", condition(f"{layers} layers a stage", "pp", most=most))
    if args.get("ckpt-format") == "torch_dcp":
        yield from needs("--ckpt-format torch_dcp", c.NO_TP, c.NO_PIPELINE)


def _of_the_optimizer(t: Training) -> Iterator[Check]:
    args, is_muon = t.args, "muon" in (t.args.get("optimizer") or "")
    if is_muon and t.version.framework == "megatron":
        yield from needs("Muon", c.UNSHARDED, releases=range(16, 18))
    if not args.has("use-megatron-fsdp", "use-torch-fsdp2"):
        yield from of_table(args, {"fp8-param-gather": (c.SHARDED,), "fp4-param-gather": (c.SHARDED,)})
    if not (args.has("use-megatron-fsdp") or args.get("optimizer") == "dist_muon"):
        gather = "overlap-param-gather reset-bucket-group-order"
        yield from of_table(args, {gather: (c.SHARDED,)}, optional=True)
    if args.has("disable-gloo-process-groups") and args.get("ckpt-format") == "torch":
        yield from needs("--disable-gloo-process-groups with --ckpt-format torch", c.UNSHARDED)
    if args.has("use-megatron-fsdp") and t.count("megatron-fsdp-version") == 2:
        yield from needs("--megatron-fsdp-version 2", c.NO_TP, c.NO_PIPELINE, c.NO_CP, c.UNSHARDED)
    flag = "num-distributed-optimizer-instances"
    if (count := t.count(flag)) > 1:
        dense = condition(f"its {count} to divide dp x cp", "replicas", multiple_of=count)
        experts = condition(f"its {count} to divide the experts' dp", "expert_dp", multiple_of=count)
        yield from of_table(args, {flag: (c.SHARDED, dense)}, optional=True)
        # It stays where the replicas allow it, since those layouts are predicted with it.
        yield from of_table(args, {flag: (c.NO_EP,)}, releases=before(13))
        yield from of_table(args, {flag: (experts,)}, optional=True, releases=since(13))


def _of_experts(t: Training) -> Iterator[Check]:
    dispatcher = t.args.get("moe-token-dispatcher-type")
    if dispatcher == "flex" and t.args.get("moe-flex-dispatcher-backend") != "hybridep":
        yield from needs("the flex dispatcher", condition("etp x ep above 1", "expert_tp_ep", least=2))
    if dispatcher == "alltoall_seq":
        yield from needs("the alltoall_seq dispatcher", condition("etp equal to tp", "etp_differs", most=0))
        if t.version.framework == "megatron":
            yield from needs("the alltoall_seq dispatcher", c.NO_FUSED_PERMUTE)
    overlapped = condition("the all-to-all overlap", "a2a_overlap", least=1)
    if t.workload.model.mtp_layers:
        subject = "--overlap-moe-expert-parallel-comm with multi-token prediction"
        yield from needs(subject, c.PIPELINE.replace(where=(overlapped,)), releases=range(16, 18))
    if t.args.has("batch-invariant-mode"):
        yield from needs("--batch-invariant-mode", c.NO_FUSED_PERMUTE, releases=since(20))


def uses_cuda_graphs(t: Training) -> bool:
    return script_saver.uses_cuda_graphs(t.args)


def _of_cuda_graphs(t: Training) -> Iterator[Check]:
    args = t.args
    if args.has("enable-cuda-graph"):
        yield from needs("--enable-cuda-graph", c.NO_RECOMPUTE, releases=before(16))
    if "full_iteration" not in (*args.values("cuda-graph-scope"), args.get("cuda-graph-impl")):
        yield from needs("a CUDA graph", c.NOT_FULL_RECOMPUTE, releases=since(14))
    is_local = args.has("enable-cuda-graph") or args.get("cuda-graph-impl") == "local"
    if is_local and not args.has("moe-pad-experts-for-cuda-graph-inference"):
        yield from needs("a local CUDA graph", c.NO_EP, releases=range(16, 18))


def _of_context_parallelism(t: Training) -> Iterator[Check]:
    flag = "hierarchical-context-parallel-sizes"
    if (sizes := t.args.values(flag)) and all(size.isdecimal() and len(size) < 10 for size in sizes):
        cp = math.prod(map(int, sizes))
        product = condition(f"cp={cp}", "cp", least=cp, most=cp)
        yield from of_table(t.args, {f"{flag} cp-comm-type": (product,)}, optional=True)
    if t.args.has("batch-invariant-mode"):
        yield from needs("--batch-invariant-mode", c.NO_CP, releases=since(19))


def checks(t: Training) -> Iterator[Check]:
    yield from of_table(t.args, _MODES | _MEMORY_SAVERS)
    yield from of_table(t.args, _SPEED_UPS, optional=True)
    for part in (_of_the_model, _of_the_batch, _of_the_pipeline, _of_the_optimizer, _of_context_parallelism):
        yield from part(t)
    if t.workload.model.experts:
        yield from _of_experts(t)
    if uses_cuda_graphs(t):
        yield from _of_cuda_graphs(t)
