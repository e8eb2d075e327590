"""How a script's flags have the framework execute the model, whatever the layout."""

from raysearch.errors import InputError
from raysearch.frameworks.not_modelled import ignored_in_script
from raysearch.frameworks.switches import real_number
from raysearch.job import Dtype, Framework, FrameworkOptions, Layout
from raysearch.job.arguments import Arguments
from raysearch.job.framework_options import Kernel, NpuKernels
from raysearch.job.layout import feature_words
from raysearch.space.dimensions import KEPT_FEATURES
from raysearch.workload.features.tp_overlap import coc_pieces, fused_coc_tp


def dtype_of(args: Arguments) -> Dtype:
    if args.has("bf16") and args.has("fp16"):
        raise InputError("the training command has both --bf16 and --fp16")
    return "bf16" if args.has("bf16") else "fp16" if args.has("fp16") else "fp32"


def _kept_features(args: Arguments) -> tuple[str, ...]:
    modelled = (each for each in KEPT_FEATURES if not args.has(*each.not_modelled_with))
    return feature_words({each.name: each.read(args, Layout()) for each in modelled})


def _grad_dtype(args: Arguments) -> str | None:
    dtype, accumulates_in_fp32 = dtype_of(args), args.has("accumulate-allreduce-grads-in-fp32")
    if args.has("quant-grads") and dtype != "fp32":
        return "fp16"
    narrow_main_grads = args.get("main-grads-dtype") == "bf16" and not accumulates_in_fp32
    if dtype == "bf16" and (args.has("grad-reduce-in-bf16") or narrow_main_grads):
        return "bf16"
    return "fp32" if dtype == "fp16" and accumulates_in_fp32 else None


def _drops_out(args: Arguments, flash: bool) -> bool:
    # Flash attention drops out within its kernel, and keeps no mask.
    flags = ("hidden-dropout",) if flash else ("hidden-dropout", "attention-dropout")
    return any(real_number(args, flag, 0.1) for flag in flags)


def _npu_kernels(args: Arguments) -> NpuKernels:
    """SwiGLU's kernel is behind Megatron's own fusion: --use-fused-swiglu reaches only the legacy models."""
    return NpuKernels(
        rope=args.has("use-fused-rotary-pos-emb"),
        rms_norm=args.has("use-fused-rmsnorm"),
        grouped_matmul=args.has("moe-grouped-gemm"),
        coc_pieces=coc_pieces(args),
        fused_coc_tp=fused_coc_tp(args),
    )


def _unfused(args: Arguments, framework: Framework, flash: bool) -> list[Kernel]:
    npu, has_experts = framework == "mindspeed", bool(args.number("num-experts"))
    softmax_in_fp32 = args.has("attention-softmax-in-fp32", "apply-query-key-layer-scaling")
    legacy_swiglu = args.has("use-legacy-models") and not args.has("use-fused-swiglu")
    plain_swiglu = args.has("swiglu") and (args.has("no-bias-swiglu-fusion") or legacy_swiglu)
    found: dict[Kernel, bool] = {
        "activation": args.has("geglu", "gelu-tanh") or plain_swiglu,
        "gelu": args.has("gelu-tanh"),
        "rope": not npu and args.has("no-rope-fusion"),
        "softmax": not flash and softmax_in_fp32 and args.has("no-masked-softmax-fusion"),
        # Megatron 0.12 converts the router's input with an operator of its own, and keeps the copy.
        "router": npu and has_experts and args.get("moe-router-dtype") == "fp32",
        "experts": not npu and has_experts and not args.has("moe-grouped-gemm"),
        "gradient accumulation": args.has("no-gradient-accumulation-fusion"),
        "experts' accumulation": not args.has("gemm-gradient-accumulation-fusion")
        if npu and args.has("moe-grouped-gemm")
        else args.has("no-gradient-accumulation-fusion"),
    }
    return [kernel for kernel, is_unfused in found.items() if is_unfused]


def _latent_head_multiple(args: Arguments) -> int:
    """MindSpeed-LLM pads the heads for its flash attention, unless it is told not to."""
    is_latent = args.has("multi-latent-attention", "multi-head-latent-attention")
    if not is_latent or args.has("mla-fa-without-pad", "mla-fa-divide-qk"):
        return 0
    if args.get("shape-order") == "BNSD" and not args.has("reset-attention-mask"):
        return 1
    return min(args.size("padded-base-length", default=128), 1024)


def _has_a_dense_mask(args: Arguments, framework: Framework) -> bool:
    if framework == "megatron":
        turned_off = ("no-create-attention-mask-in-dataloader", "dataloader-inter-document-masking", "sft")
        return not args.has(*turned_off)
    general = "general" in (args.get("attention-mask-type"), args.get("cp-attention-mask-type"))
    padded_left = args.get("tokenizer-padding-side") == "left"
    return (general or padded_left) and not args.has("reset-attention-mask")


def options_of(args: Arguments, framework: Framework) -> FrameworkOptions:
    npu = framework == "mindspeed"
    # MindSpeed puts its fused kernels under the local layers too.
    fused = npu or args.text("transformer-impl") != "local"
    if npu:
        flash = args.has("use-flash-attn", "use-fusion-attn-v2")
    else:
        flash = fused and args.text("attention-backend") not in ("unfused", "local")
    # MindSpeed has no loss of Transformer Engine's, and turns the compiler off.
    loss_fusion = not npu and args.has("cross-entropy-loss-fusion")
    engines_loss = args.text("cross-entropy-fusion-impl") == "te"
    ignored = ignored_in_script(args, framework)
    even = {"routing_spread": 0} if args.has("fix-router", "moe-router-force-load-balancing") else {}
    return FrameworkOptions(
        flash_attention=flash,
        fused_kernels=fused,
        npu_kernels=_npu_kernels(args) if npu else None,
        fused_cross_entropy=loss_fusion and engines_loss,
        compiled_cross_entropy=loss_fusion and not engines_loss,
        unfused=_unfused(args, framework, flash),
        latent_head_multiple=_latent_head_multiple(args) if npu and flash else 0,
        dense_mask=_has_a_dense_mask(args, framework),
        dropout=_drops_out(args, flash),
        overlap_grad_reduce=args.has("overlap-grad-reduce"),
        overlap_param_gather=args.has("overlap-param-gather"),
        blocking_sends=args.has("no-overlap-p2p-communication"),
        features=_kept_features(args),
        unmodelled=tuple(map(str, ignored)),
        ignored=ignored,
    ).replace(grad_dtype=_grad_dtype(args), **even)
