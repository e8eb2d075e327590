"""Layers and kernels that are not modelled."""

from raysearch.frameworks.architectures import OWN_SPEC
from raysearch.frameworks.switches import switched_on
from raysearch.frameworks.unmodelled.declaration import LARGE, SLIGHT, Unmodelled

UNMODELLED = (
    Unmodelled(
        "A window that only masks the scores, and saves no time",
        "interleave-sliding-window",
        settings="pre-tockens next-tockens sparse-mode",
        doubt=SLIGHT,
    ),
    Unmodelled(
        "A bias on the attention scores",
        "position-embedding-type=relative",
        settings="relative-attention-*",
        activations=(1, 1.3),
    ),
    Unmodelled(
        "A gate on each channel of the shared experts",
        "shared-expert-gate-output-dimension!=1",
        activations=(1, 1.04),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Full recompute of a Mamba stack, which megatron-core 0.16 and earlier ignore",
        "recompute-granularity=full",
        when=lambda args: (
            switched_on(args, r"spec=megatron\.core\.models\.mamba\..*")
            and not args.has("hybrid-layer-pattern")
        ),
        activations=(1, 30),
    ),
    Unmodelled(
        "Other graphs",
        "optimizer-cuda-graph jit-compile",
        settings="cuda-graph-*",
        activations=(1, 1.15),
        shrinks=("host",),
    ),
    Unmodelled(
        "Deterministic kernels",
        "deterministic-mode npu-deterministic use-deter-comp batch-invariant-mode",
        settings="batch-invariant-backend",
        doubt=0.1,
    ),
    Unmodelled(
        "Other kernels",
        "disable-jit-fuser use-transformer-engine-op-fuser use-kitchen-attention unaligned-linear "
        "disable-mamba-mem-eff-path "
        r"use-grouped-gemm-for-dense-mlp use-grouped-gemm-for-shared-expert swiglu-limit!=0(\.0)?",
        settings="kitchen-attention-backend *-glu-interleave-size use-triton-swiglu-limit",
        doubt=0.1,
    ),
    Unmodelled(
        "Checks in every step",
        "empty-unused-memory-level!=0 timing-log-level=2 npu-datadump te-comparison-with-cpu "
        "te-comparison-with-bf16 moe-routing-trace-path",
        settings="moe-routing-trace-*",
    ),
    Unmodelled("What else the legacy models do differently", "use-legacy-models", doubt=SLIGHT),
    Unmodelled(
        "Another implementation of the layers",
        "mtp-spec optimization-level!=2 ai-framework!=pytorch moe-model-type=deepspeed_moe "
        f"layerwise-disaggregated-training export-quant-cfg {OWN_SPEC}",
        settings="expert-interval moe-train-capacity-factor noisy-gate-policy enable-token-rearrange-opt "
        "no-use-rts moe-no-drop moe-dynamic-padding moe-use-sinkhorn export-* modelopt-* enable-gpt-oss",
    ),
    Unmodelled(
        "A layout that MindSpeed chooses",
        "auto-settings automated-pipeline automated-pipeline-perf",
        settings="auto-settings-* target-nnodes prof-file recompute-module-list recompute-type mbs-idx "
        "save-memory-ratio optimized-mbs-* pp-schedule-list",
        state=(0.3, 1),
        activations=(0.1, 1),
        shrinks=("recompute", "bubble"),
        doubt=LARGE,
    ),
)
