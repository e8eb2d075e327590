"""The model that the flags describe, with each framework's defaults for those that are left out."""

from typing import Any

from raysearch.errors import InputError
from raysearch.frameworks.architectures import refuse_unreadable, why_black_box
from raysearch.frameworks.layers import has_experts
from raysearch.job.arguments import Arguments


def refuse_other_architectures(entry_point: str, args: Arguments) -> None:
    refuse_unreadable(entry_point, args)
    if (reason := why_black_box(entry_point, args)) and "a spec of its own" not in reason:
        raise InputError(f"{reason}, an architecture that raysearch does not model")


def _required(args: Arguments, flag: str) -> int:
    if (value := args.number(flag)) is None:
        raise InputError(f"the training command has no --{flag}")
    return value


def _experts(args: Arguments, ffn: int, sparse: list[bool]) -> dict[str, Any] | None:
    if not any(sparse):
        return None
    width = args.number("moe-intermediate-size", "moe-ffn-hidden-size", default=ffn)
    shared = width * args.number("n-shared-experts", default=0)
    return {
        "count": args.number("num-experts"),
        "topk": args.number("moe-router-topk", default=2),
        "ffn_hidden_size": width,
        "shared_ffn_hidden_size": args.number("moe-shared-expert-intermediate-size", default=shared),
        "leading_dense_layers": sparse.count(False),
        "router_bias": args.has("moe-router-enable-expert-bias"),
    }


def _attention(args: Arguments) -> dict[str, Any]:
    if args.has("multi-latent-attention", "multi-head-latent-attention"):
        latent = {
            "q_lora_rank": args.number("q-lora-rank"),
            "kv_lora_rank": args.number("kv-lora-rank", default=32),
            "rope_head_dim": args.number("qk-rope-head-dim", "qk-pos-emb-head-dim", default=64),
            "v_head_dim": args.number("v-head-dim", default=128),
        }
        head_dim = args.number("qk-nope-head-dim", "qk-head-dim", default=128)
        return {"latent_attention": latent, "head_dim": head_dim}
    # --num-query-groups does nothing without its switch.
    grouped = args.has("group-query-attention")
    groups = args.number("num-query-groups", default=1) if grouped else None
    rotary = args.has("use-rotary-position-embeddings", "no-position-embedding")
    learned = args.text("position-embedding-type", "learned_absolute") == "learned_absolute" and not rotary
    return {
        "num_query_groups": groups or args.number("num-key-value-heads", "num-attention-heads-kv"),
        "head_dim": args.number("kv-channels"),
        "qk_norm": args.has("qk-layernorm", "qk-l2-norm"),
        "qkv_bias": args.has("add-qkv-bias"),
        "learned_positions": _required(args, "max-position-embeddings") if learned else None,
    }


def _activation(args: Arguments) -> str:
    if args.get("fc-type") == "up_down":
        return "gelu"
    if args.has("geglu", "gelu-tanh", "quick-geglu"):
        return "geglu"
    return "swiglu" if args.has("swiglu") else args.text("glu-activation", "gelu")


def model_fields(args: Arguments) -> dict[str, Any]:
    """All of a Model's but its vocabulary."""
    if not args.has("num-layers", "encoder-num-layers"):
        raise InputError("the training command has no --num-layers")
    hidden, sparse = _required(args, "hidden-size"), has_experts(args)
    usual_ffn = 8 * hidden // 3 // 64 * 64 if args.has("swiglu") else 4 * hidden
    ffn = args.number("ffn-hidden-size", default=usual_ffn)
    rms = args.text("normalization").lower() == "rmsnorm" or args.has("use-rms-norm")
    return {
        "num_layers": len(sparse),
        "hidden_size": hidden,
        "num_attention_heads": _required(args, "num-attention-heads"),
        "ffn_hidden_size": ffn,
        "activation": _activation(args),
        "norm": "rms" if rms else "layer",
        "tied_embeddings": not args.has("untie-embeddings-and-output-weights", "no-tie-embed-logits"),
        "linear_bias": not args.has("disable-bias-linear"),
        "experts": _experts(args, ffn, sparse),
        "mtp_layers": args.number("mtp-num-layers", "num-nextn-predict-layers", default=0),
        "mtp_repeated": args.has("mtp-use-repeated-layer"),
        **_attention(args),
    }
