"""Memory savers that are not modelled."""

from raysearch.frameworks.switches import real_number
from raysearch.frameworks.unmodelled.declaration import SLIGHT, Unmodelled
from raysearch.job.arguments import Arguments


def _recomputes_in_groups(args: Arguments) -> bool:
    is_uniform = args.get("recompute-granularity") == "full" and args.get("recompute-method") == "uniform"
    return is_uniform and not args.has("swap-attention")


def _of_recompute_in_groups(args: Arguments) -> tuple[float, float]:
    """Only a group's first input is kept, and all its layers are alive at once."""
    layers = max(real_number(args, "recompute-num-layers", 1), 1)
    return 1 / layers, (1 + layers) / 2


UNMODELLED = (
    Unmodelled("An optimizer in virtual memory", "virtual-optimizer", state=(0.25, 1)),
    Unmodelled(
        "A swap of other modules than attention",
        "swap-modules!=input_norm,self_attention,post_attention_norm",
        when=lambda args: args.has("swap-attention"),
        activations=(0.2, 2),
    ),
    Unmodelled(
        "Swapped or offloaded activations",
        "swap-layer-input smart-swap cpu-offloading adaptive-memory-optimization "
        "adaptive-recompute-device-swap adaptive-recompute-device-size!=-1",
        settings="cpu-offloading-* adaptive-recompute-profiling-step",
        activations=(0.1, 1),
    ),
    Unmodelled(
        "Offload of only part of the listed modules",
        r"activation-offload-fraction!=1(\.0)? min-offloaded-tensor-size!=1048576 "
        "delta-offload-bytes-across-pp-ranks!=0",
        settings="fine-grained-offloading-* delay-offload-*",
        when=lambda args: args.has("fine-grained-activation-offloading"),
        activations=(1, 2),
    ),
    Unmodelled(
        "Compressed activations", "compress-activation=.+ compress-dense!=disable", activations=(0.6, 1)
    ),
    Unmodelled(
        "Recompute within the experts",
        "moe-adaptive-recompute-activation moe-paged-stash moe-unperm2-mem-optim-swap",
        settings="moe-adaptive-recompute-activation-scale moe-paged-stash-*",
        activations=(0.25, 1),
    ),
    Unmodelled(
        "Savers within latent attention",
        "mla-swap-core-attn-out mla-fa-divide-qk",
        activations=(0.4, 1),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Recompute of several layers at once",
        "recompute-num-layers!=1",
        when=_recomputes_in_groups,
        activations=_of_recompute_in_groups,
        doubt=0,
    ),
    Unmodelled(
        "Recomputed layers' inputs split across tp",
        "distribute-saved-activations",
        activations=(0.3, 1),
        doubt=SLIGHT,
    ),
    Unmodelled("An MLP in chunks", "mlp-chunks-for-training!=1", activations=(0.7, 1), doubt=SLIGHT),
    Unmodelled(
        "A leaner loss",
        "loss-compute-mode=chunk output-layer-slice-num!=1 mtp-mem-efficient-logits output-logit-dtype=fp32",
        settings="loss-chunk-size",
        activations=(0.3, 1),
        doubt=SLIGHT,
    ),
)
