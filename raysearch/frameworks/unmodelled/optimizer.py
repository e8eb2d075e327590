"""Precision, optimizers and sharding that are not modelled."""

from collections.abc import Callable

from raysearch.frameworks.switches import real_number
from raysearch.frameworks.unmodelled.declaration import SLIGHT, Unmodelled
from raysearch.job.arguments import Arguments


def _above(flag: str, other: str, default: float) -> Callable[[Arguments], bool]:
    return lambda args: real_number(args, flag, 0) > real_number(args, other, default)


def _of_optimizer_copies(args: Arguments) -> tuple[float, float]:
    """They add most where each copy has one rank. High availability keeps two."""
    copies = max(real_number(args, "num-distributed-optimizer-instances", 2), 2)
    return 1, round(18 / (6 + 12 / copies), 2)


UNMODELLED = (
    Unmodelled(
        "FP8 and FP4",
        "fp8-format fp8=.+ fp4-format fp4=.+ fp8-param-gather fp4-param-gather te-precision-config-file "
        "kitchen-config-file kitchen-recipe-number",
        settings="fp8-* fp4-* *-fp8-wgrad no-use-gmm-fp8 first-last-layers-bf16 num-layers-at-*-in-bf16 "
        "reuse-grad-buf-for-mxfp8-param-ag moe-router-padding-for-* te-gmm-mode",
        # A cached copy of the weights, and its transpose, take a byte each.
        state=(0.8, 1.3),
        activations=(0.55, 1),
        doubt=0.3,
    ),
    Unmodelled(
        "Quantization-aware training",
        "qat-scheme",
        settings="qat-quant-block-size",
        state=(1, 1.3),
        doubt=0.3,
    ),
    Unmodelled("Residuals in fp32", "fp32-residual-connection", activations=(1, 1.25), doubt=SLIGHT),
    Unmodelled(
        "Narrow optimizer state",
        "use-precision-aware-optimizer o2-optimizer o2-gradient quant-states quant-grads compress-optimizer",
        settings="main-params-dtype exp-avg-dtype exp-avg-sq-dtype",
        state=(0.4, 1),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "Muon, Lion or SGD",
        "optimizer!=adam|soap",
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
        "Copies of the optimizer's state",
        "num-distributed-optimizer-instances!=1 enable-high-availability ttp-enabled",
        settings="distributed-optimizer-no-replica",
        when=lambda args: not args.has("distributed-optimizer-no-replica"),
        state=_of_optimizer_copies,
        shrinks=("dp communication",),
        doubt=SLIGHT,
    ),
    Unmodelled(
        "FSDP and ZeRO-3",
        "use-megatron-fsdp use-custom-fsdp use-torch-fsdp2 fsdp fsdp2 enable-zero3 layerzero zero-stage=[23] "
        "deepspeed",
        settings="megatron-fsdp-* fsdp-* fsdp2-config-path torch-fsdp2-* *-sharding-strategy "
        "enable-full-sharding-in-hsdp suggested-communication-unit-size keep-fp8-transpose-cache* "
        "create-all-gather-group layerzero-config deepspeed-*",
        state=(0.02, 1),
        shrinks=("dp communication", "optimizer"),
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
