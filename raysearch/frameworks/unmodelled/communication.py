"""Schedules and communication that are not modelled."""

from collections.abc import Callable

from raysearch.frameworks.switches import real_number, switched_on
from raysearch.frameworks.unmodelled.declaration import SLIGHT, Unmodelled
from raysearch.job.arguments import Arguments

_GROUP_SIZE = "microbatch-group-size-per-virtual-pipeline-stage"


def _beside(switches: str) -> Callable[[Arguments], object]:
    return lambda args: switched_on(args, switches)


def _of_micro_batch_groups(args: Arguments) -> tuple[float, float]:
    """A stage warms up with a group for each chunk but its last."""
    return 1, real_number(args, _GROUP_SIZE, 1) / max(real_number(args, "pipeline-model-parallel-size", 1), 1)


def _has_a_ring(args: Arguments) -> bool:
    ring = args.get("context-parallel-algo", "megatron_cp_algo") in ("megatron_cp_algo", "hybrid_cp_algo")
    return ring and real_number(args, "context-parallel-size", 1) > 1


UNMODELLED = (
    Unmodelled(
        "Recompute in the bubble",
        "recompute-in-bubble recompute-in-advance",
        activations=(0.3, 1),
        shrinks=("recompute", "bubble"),
    ),
    Unmodelled(
        "Deferred weight gradients",
        "use-nanopipe defer-embedding-wgrad-compute",
        settings="use-nanopipe-swap wgrad-deferral-limit",
        activations=(1, 1.5),
        shrinks=("bubble",),
    ),
    Unmodelled(
        "Larger groups of micro-batches",
        _GROUP_SIZE,
        settings="microbatch-group-size-per-vp-stage",
        when=lambda args: (
            args.get("pipeline-model-parallel-size", "1") != "1" and _of_micro_batch_groups(args)[1] > 1
        ),
        activations=_of_micro_batch_groups,
        shrinks=("pp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Multi-token prediction before the last chunk",
        r"pipeline-model-parallel-layout=.*m.*\|.*",
        state=(0.6, 1.3),
        activations=(0.6, 1.2),
        shrinks=("bubble",),
    ),
    Unmodelled(
        "Faster sends between stages",
        "optimize-send-recv-comm optimize-vpp-send-recv-comm overlap-p2p-communication-warmup-flush "
        "use-ring-exchange-p2p pipeline-model-parallel-comm-backend=ucc",
        shrinks=("pp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "All-to-alls behind the same layer",
        "moe-alltoall-mc2 moe-bmm-mc2 use-pipe-experts "
        "overlap-dispatch-backward-with-experts-wgrad ampipe-degree!=1",
        settings="pipe-experts-* ampipe-tp-sp-comm-overlap",
        activations=(0.7, 1),
        shrinks=("ep communication",),
        doubt=0.1,
    ),
    Unmodelled(
        "Another flex backend",
        "moe-flex-dispatcher-backend!=deepep|hybridep",
        settings="moe-ncclep-*",
        when=_beside("moe-token-dispatcher-type=flex"),
        shrinks=("ep communication",),
    ),
    Unmodelled(
        "Experts that move to even the load",
        "balanced-moe-experts enable-expert-placement",
        settings="balanced-moe-hot-expert-num trans-hot-expert-group-num *expert-placement*",
        state=(1, 1.05),
        activations=(0.8, 1),
        doubt=0.1,
    ),
    Unmodelled(
        "Matrix products split in more dimensions",
        "use-nd-matmul",
        settings="nd?-dim1-size",
        shrinks=("tp communication",),
    ),
    Unmodelled(
        "Overlap in 2D tensor parallelism",
        "enable-overlap-ag-with-matmul enable-overlap-matmul-with-rs enable-backward-overlap-ag-with-matmul",
        when=_beside("tp-2d"),
        shrinks=("tp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Another share of tp overlap",
        "mla-up-proj-tp-overlap tp-comm-overlap-rs-dgrad symmetric-ar-type disable-tp-comm-overlap-ag "
        "disable-tp-comm-bulk-dgrad disable-tp-comm-bulk-wgrad no-tp-comm-overlap-ag no-tp-comm-overlap-rs "
        "no-tp-comm-bulk-dgrad no-tp-comm-bulk-wgrad disable-tp-comm-overlap-rs",
        settings="*-tp-comm-split-* tp-comm-overlap-cfg",
        shrinks=("tp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Other kinds of context parallelism",
        "context-parallel-algo=(adaptive|hybrid_adaptive|mamba).* hybrid-context-parallel "
        "use-ulysses-allgather-kv",
        settings="max-seqlen-per-dp-cp-rank adaptive-cp-* attention-mask-on-cpu",
        when=lambda args: args.get("context-parallel-size") != "1",
        shrinks=("cp communication",),
    ),
    Unmodelled(
        "Keys and values cached across cp",
        "context-parallel-kv-cache-policy",
        settings="context-parallel-cache-interval",
        activations=(1, 1.5),
        shrinks=("cp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "A slower ring",
        missing="use-cp-send-recv-overlap",
        framework="mindspeed",
        when=_has_a_ring,
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Tuned data-parallel collectives",
        "ddp-bucket-size ddp-num-buckets use-sharp use-nccl-ub overlap-param-gather-with-optimizer-step "
        "ddp-reduce-scatter-with-fp32-accumulation",
        settings="sharp-enabled-group disable-symmetric-registration ddp-param-name-patterns-*",
        shrinks=("dp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Tuned communicators",
        "nccl-communicator-config-path hccl-group-buffer hccl-group-buffer-adaptive hccl-op-mode aiqos",
        settings="hccl-ep-group-buffer-adaptive-factor aiqos-*",
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Another order of ranks", "use-tp-pp-dp-mapping", shrinks=("pp communication", "dp communication")
    ),
)
