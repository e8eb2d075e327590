"""Precision, optimizers and sharding that are not modelled."""

from collections.abc import Callable

from raysearch.frameworks.switches import real_number
from raysearch.frameworks.unmodelled.declaration import SLIGHT, Unmodelled
from raysearch.job.arguments import Arguments


def _above(flag: str, other: str, default: float) -> Callable[[Arguments], bool]:
    return lambda args: real_number(args, flag, 0) > real_number(args, other, default)


UNMODELLED = (
    Unmodelled(
        "Recipes of your own for FP8 and FP4",
        "fp8-recipe=custom fp4-recipe=custom te-precision-config-file kitchen-config-file "
        "kitchen-recipe-number",
        # A cached copy of the weights, and its transpose, take a byte each.
        state=(0.8, 1.3),
        activations=(0.55, 1.3),
        doubt=0.3,
    ),
    Unmodelled(
        "FP8 in attention or the logits, or none in the weights' gradients",
        "fp8-dot-product-attention fp8-multi-head-attention fp8-output-proj no-fp8-wgrad",
        settings="fp8-* fp4-* *-fp8-wgrad moe-router-padding-for-* te-gmm-mode",
        when=lambda args: args.has("fp8-format", "fp8", "fp4-format", "fp4"),
        activations=(0.85, 1.15),
    ),
    Unmodelled(
        "Quantization-aware training",
        "qat-scheme",
        settings="qat-quant-block-size",
        state=(1, 1.3),
        doubt=0.3,
    ),
    Unmodelled("Residuals in fp32", "fp32-residual-connection", activations=(1, 1.25), doubt=SLIGHT),
    Unmodelled("A compressed optimizer", "compress-optimizer", state=(0.4, 1), doubt=SLIGHT),
    Unmodelled(
        "Lion, SGD or adaptive Muon",
        "optimizer!=adam|soap|muon|dist_muon",
        settings="muon-* lion-* sgd-momentum no-use-layer-wise-param-layout",
        state=(1 / 3, 1),
        shrinks=("optimizer",),
    ),
    Unmodelled("SOAP", "optimizer=soap", state=(1, 2)),
    Unmodelled(
        "A moving average of the weights",
        "optimizer-selection=fused_ema_adamw use-ema",
        settings="ema-decay",
        state=(1, 1.25),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Fault recovery's copy of the optimizer's state",
        "ttp-enabled",
        state=(1, 1.5),
        shrinks=("dp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "ZeRO-2 and ZeRO-3, and MindSpeed-LLM's FSDP2 backend",
        "fsdp2 enable-zero3 layerzero zero-stage=[23] deepspeed",
        settings="layerzero-config deepspeed-*",
        state=(0.02, 1),
        shrinks=("dp communication", "optimizer"),
    ),
    Unmodelled(
        "MindSpeed's file of settings for FSDP2",
        "fsdp2-config-path",
        # It may shard within smaller groups, offload, and recompute.
        state=(0.1, 8),
        activations=(0.1, 1),
        shrinks=("dp communication",),
    ),
    Unmodelled(
        "Megatron-FSDP's narrow state",
        "megatron-fsdp-main-params-dtype!=fp32",
        state=(0.75, 1),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Megatron-FSDP's fp32 gradients beside a bf16 reduction",
        "megatron-fsdp-main-grads-dtype=fp32",
        when=lambda args: args.has("use-megatron-fsdp") and args.has("grad-reduce-in-bf16"),
        state=(1, 1.2),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Megatron-FSDP's own buffers",
        "fsdp-double-buffer suggested-communication-unit-size megatron-fsdp-version!=1",
        settings="megatron-fsdp-* fsdp-* enable-full-sharding-in-hsdp keep-fp8-transpose-cache* "
        "create-all-gather-group",
        when=lambda args: args.has("use-megatron-fsdp", "use-custom-fsdp", "fsdp"),
        activations=(0.85, 1.15),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Weights sharded beyond tp",
        "tensor-parallel-num-weight-shards",
        settings="gtp-*",
        when=_above("tensor-parallel-num-weight-shards", "tensor-model-parallel-size", 1),
        state=(0.02, 1),
        shrinks=("dp communication", "optimizer"),
    ),
    Unmodelled(
        "Experts' weights sharded beyond etp",
        "expert-tensor-parallel-num-weight-shards",
        when=_above("expert-tensor-parallel-num-weight-shards", "expert-tensor-parallel-size", 1),
        state=(0.02, 1),
        shrinks=("dp communication", "optimizer"),
    ),
)
