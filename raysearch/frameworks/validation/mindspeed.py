"""The checks of a layout that MindSpeed's and MindSpeed-LLM's features add to Megatron's."""

from collections.abc import Iterator

from raysearch.frameworks.validation import check as c
from raysearch.frameworks.validation.check import Check, Training, condition, needs, of_table
from raysearch.job import Layout
from raysearch.job.arguments import whole_numbers
from raysearch.job.limit import Limit

_CP = condition("cp above 1", "cp", least=2)
_MODES = {
    "use-kv-cache": (c.NO_CP,),
    "use-global-aux-loss": (c.NO_PIPELINE,),
    "enable-elastic-training": (c.SHARDED, c.NO_EP, c.NO_CP),
    "tp-2d": (c.NO_SP, c.NO_EP),
    "recompute-in-bubble": (c.INTERLEAVED,),
}
_SPEED_UPS = {
    "use-ascend-mc2": (c.SP,),
    "context-parallel-kv-cache-policy context-parallel-cache-interval": (_CP,),
    "use-ulysses-allgather-kv": (c.ULYSSES,),
    "recompute-in-advance": (c.INTERLEAVED,),
}
# Each of these saves memory, and needs one of the two kinds of overlap.
_BESIDE_OVERLAP = (
    *("moe-zero-memory", "moe-zero-memory-num-layers"),
    *("moe-unperm2-mem-optim-swap", "mla-swap-core-attn-out"),
)


def _of_dualpipev(t: Training) -> Iterator[Check]:
    """Its dimension's rules see only the last batch of a ramp-up."""
    first, last = min(t.batch_sizes), t.workload.global_batch_size
    words, is_on = "2 x pp micro-batches in the first batch", condition("dualpipev", "dualpipev", least=1)
    enough = condition(words, "rounds", least=-(-2 * last // first), where=(is_on,))
    yield from needs("dualpipev", enough, refuses=False)


def _pipeline_of(layout: Layout) -> dict[str, int]:
    return {name: layout.setting(name) or 0 for name in ("pp", "vpp", "last_stage_layers")}


def _of_switch(t: Training, flag: str, *conditions: Limit, refuses: bool = True) -> Iterator[Check]:
    """They bind the layouts that have it on. A proxy run's flags lose it where they fail."""
    flags = " ".join((flag, *_BESIDE_OVERLAP))
    yield from of_table(t.args, {flags: conditions}, optional=True, refuses=refuses)
    is_on = condition(flag, flag.replace("-", "_"), least=1)
    yield from needs(f"--{flag}", *(x.replace(where=(*x.where, is_on)) for x in conditions), refuses=False)


def _passes_no_op_check(t: Training) -> bool:
    """MindSpeed looks only at the first no-op layer in the order of a Python set, so scripts have others."""
    if not (text := t.args.get("noop-layers")):
        return False
    looked_at = next(iter(set(whole_numbers(text, "noop-layers"))))
    return looked_at >= t.count("num-layers") - t.count("num-layers-per-virtual-pipeline-stage")


def _of_expert_overlap(t: Training) -> Iterator[Check]:
    args, is_sequential = t.args, t.args.get("moe-token-dispatcher-type") == "alltoall_seq"
    interleaved = (c.INTERLEAVED, c.NO_DUALPIPEV)
    enough = condition("2 x pp micro-batches", "rounds", least=2, where=interleaved)
    forward_backward = [c.EP, c.NO_ETP, c.NO_PLAIN_PIPELINE, enough]
    if args.has("no-overlap-p2p-communication"):
        # Its interleaved schedule would skip every pair.
        forward_backward.append(condition("overlapped sends to interleave", "vpp", most=1, where=interleaved))
    # A script that lists its own chunks has no no-op layers, but those that are written for it would.
    lists = args.has("pipeline-model-parallel-layout", "pipeline-num-transformer-layers")
    own = tuple(condition(name, name, least=n, most=n) for name, n in _pipeline_of(t.layout).items())
    for quantity in ("first_chunk_shortfall", "listed_recompute"):
        words = "its no-op layers in the last chunk"
        is_own = lists or (quantity == "listed_recompute" and bool(t.layout.recomputed_layers))
        in_last = condition(words, quantity, most=0, where=interleaved, unless=own * is_own)
        yield from _of_switch(t, "moe-fb-overlap", in_last, refuses=not _passes_no_op_check(t))
    yield from _of_switch(t, "moe-fb-overlap", *forward_backward)
    tp_is_free = not is_sequential or args.has("moe-tp-extend-ep")
    yield from _of_switch(t, "moe-alltoall-overlap-comm", c.EP, *(() if tp_is_free else (c.NO_TP,)))
    # With nothing to gather, its layer fails in the first step.
    gathers = condition("etp x ep above 1", "expert_tp_ep", least=2)
    yield from _of_switch(t, "moe-allgather-overlap-comm", gathers, refuses=False)
    yield from of_table(args, {"moe-alltoall-mc2": (c.NO_TP if is_sequential else c.NO_ETP,)}, optional=True)
    yield from of_table(args, {"moe-alltoall-mc2": (c.EP,)}, optional=True, refuses=False)


def _of_experts(t: Training, count: int) -> Iterator[Check]:
    args = t.args
    yield from _of_expert_overlap(t)
    yield from of_table(args, {"fix-router": (c.EP,)}, refuses=not t.version.runs_mindspeed_llm)
    if args.has("moe-tp-extend-ep"):
        divides = condition(f"tp x ep to divide the {count} experts", "tp_ep", divides=count)
        yield from needs("--moe-tp-extend-ep", divides)
    if args.get("moe-router-load-balancing-type") == "group_limited_greedy":
        groups = t.count("moe-router-group-topk")
        yield from needs("group_limited_greedy", condition(f"ep above {groups}", "ep", least=groups + 1))
    unpadded = args.has("moe-expert-capacity-factor") and not args.has("moe-pad-expert-input-to-capacity")
    gathers = args.get("moe-token-dispatcher-type", "allgather") == "allgather"
    if args.has("num-experts") and (gathers or unpadded):
        yield from needs("this token dispatcher", c.NO_FUSED_PERMUTE)


def _of_attention(t: Training) -> Iterator[Check]:
    args = t.args
    is_alibi = args.get("position-embedding-type") == "alibi"
    has_window = 0 < t.count("sliding-window") < t.workload.seq_length
    if t.version.runs_mindspeed_llm and (is_alibi or has_window):
        yield from needs("a sliding window or ALiBi", c.NO_CP)
    elif is_alibi:
        yield from needs("ALiBi", condition("a ring, if cp is above 1", "ring", least=1, where=(_CP,)))
    if t.workload.model.latent_attention:
        yield from of_table(args, {"mla-up-proj-tp-overlap": (c.SP,)}, optional=True)
        if args.has("mla-up-proj-tp-overlap"):
            words = "sequence parallelism, if tp is above 1"
            beside = condition(words, "sequence_parallel", least=1, where=(c.TP,))
            yield from of_table(args, {"recompute-mla-up-proj": (beside,)})
        else:
            yield from of_table(args, {"recompute-mla-up-proj": (c.NO_TP,)})


def checks(t: Training) -> Iterator[Check]:
    args = t.args
    yield from of_table(args, _MODES)
    yield from of_table(args, _SPEED_UPS, optional=True)
    if not args.has("swap-attention"):
        yield from of_table(args, {"recompute-in-advance": (c.FULL_RECOMPUTE,)}, optional=True)
    sends = {"optimize-send-recv-comm": (c.NOT_INTERLEAVED,)}
    yield from of_table(args, sends, optional=True, refuses=args.has("pipeline-model-parallel-layout"))
    if args.get("optimizer") != "dist_muon":
        yield from of_table(args, {"swap-optimizer swap-optimizer-times": (c.SHARDED,)}, optional=True)
    yield from _of_attention(t)
    if min(t.batch_sizes, default=0) > 0:
        yield from _of_dualpipev(t)
    if experts := t.workload.model.experts:
        yield from _of_experts(t, experts.count)
