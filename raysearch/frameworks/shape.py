"""The model that the flags describe, with each framework's defaults for those that are left out."""

from collections.abc import Mapping, Sequence
from typing import Any

from raysearch.errors import InputError
from raysearch.frameworks.architectures import llm_spec
from raysearch.frameworks.hybrid import is_hybrid, read_pattern
from raysearch.frameworks.layer_patterns import INTERVAL, has_latent_attention, layer_kinds, window_of
from raysearch.frameworks.switches import switched_on
from raysearch.job.arguments import Arguments
from raysearch.job.layer_kinds import SIZES_OF_MIXER, LayerKind, Mlp


def _required(args: Arguments, flag: str) -> int:
    if (value := args.number(flag)) is None:
        raise InputError(f"the training command has no --{flag}")
    return value


def _experts(args: Arguments, ffn: int, leading_dense_layers: int) -> dict[str, Any]:
    width = args.number("moe-intermediate-size", "moe-ffn-hidden-size", default=ffn)
    shared = width * args.number("n-shared-experts", default=0)
    # LongCat's first dense MLP reads what the routed experts read, as shared experts do.
    is_longcat = llm_spec(args) == "longcat"
    shared = args.number("moe-shared-expert-intermediate-size", default=shared) + is_longcat * ffn
    return {
        "count": _required(args, "num-experts"),
        "topk": args.number("moe-router-topk", default=2),
        "ffn_hidden_size": width,
        "shared_ffn_hidden_size": shared,
        "leading_dense_layers": leading_dense_layers,
        "router_bias": args.has("moe-router-enable-expert-bias"),
        "shared_gate": bool(shared) and args.has("shared-expert-gate", "moe-shared-expert-gate"),
        "latent_size": args.number("moe-latent-size") or None,
        "zero_count": args.number("num-zero-experts", default=0),
        "shortcut": is_longcat,
    }


def mlp_fields(kinds: Sequence[LayerKind]) -> tuple[list[Mlp], int]:
    """A model's `mlps` and its experts' `leading_dense_layers`, of which one says it all."""
    mlps = [kind.mlp for kind in kinds]
    leading = mlps.count("dense")
    is_dense_first = "experts" in mlps and mlps == ["dense"] * leading + ["experts"] * (len(mlps) - leading)
    return ([], leading) if is_dense_first else (mlps, 0)


def _delta_net(args: Arguments) -> dict[str, int]:
    """MindSpeed-LLM has no defaults for the heads."""
    usual = {
        "key_heads": ("linear-num-key-heads", 16),
        "value_heads": ("linear-num-value-heads", 32),
        "key_head_dim": ("linear-key-head-dim", 128),
        "value_head_dim": ("linear-value-head-dim", 128),
    }
    if args.number(INTERVAL):
        sizes = {name: _required(args, flag) for name, (flag, _) in usual.items()}
        return sizes | {"conv_kernel": args.size("mamba-d-conv", default=4)}
    sizes = {name: args.size(flag, default=default) for name, (flag, default) in usual.items()}
    return sizes | {"conv_kernel": args.size("linear-conv-kernel-dim", default=4)}


def _mamba(args: Arguments) -> dict[str, int]:
    head_dim = args.size("mamba-head-dim", "mamba-headdim", default=64)
    inner = args.size("mamba-expand", default=1 if llm_spec(args) else 2) * _required(args, "hidden-size")
    if inner % head_dim and not args.has("mamba-num-heads"):
        raise InputError(f"--mamba-head-dim {head_dim} does not divide Mamba's inner width of {inner}")
    return {
        "heads": args.size("mamba-num-heads", default=inner // head_dim or 1),
        "head_dim": head_dim,
        "state_size": args.size("mamba-state-dim", "mamba-d-state", default=128),
        "groups": args.size("mamba-num-groups", "mamba-ngroups", default=8),
        "conv_kernel": args.size("mamba-d-conv", default=4),
    }


def _sparse_attention(args: Arguments) -> dict[str, int]:
    """Megatron has no defaults."""
    if not has_latent_attention(args):
        raise InputError("sparse attention needs --multi-latent-attention, which the training command lacks")
    if args.has("enable-dsa-indexer"):
        return {
            "index_heads": args.size("index-n-heads", default=64),
            "index_head_dim": args.size("index-head-dim", default=128),
            "topk": args.size("index-topk", default=2048),
        }
    return {
        "index_heads": _required(args, "dsa-indexer-n-heads"),
        "index_head_dim": _required(args, "dsa-indexer-head-dim"),
        "topk": _required(args, "dsa-indexer-topk"),
    }


def mixer_fields(args: Arguments, kinds: Sequence[LayerKind], known: Mapping[str, object]) -> dict[str, Any]:
    """Each layer's mixer, and the sizes of those that occur. The `known` sizes are not read."""
    readers = {
        "sliding_window": window_of,
        "sparse_attention": _sparse_attention,
        "delta_net": _delta_net,
        "mamba": _mamba,
    }
    mixers = [kind.mixer for kind in kinds]
    needed = set(map(SIZES_OF_MIXER.get, mixers))
    sizes = {
        name: (known.get(name) or read(args)) if name in needed else None for name, read in readers.items()
    }
    return {"mixers": mixers} | sizes


def _positions(args: Arguments) -> dict[str, Any]:
    kind = args.text("position-embedding-type", "learned_absolute")
    if args.has("use-rotary-position-embeddings"):
        kind = "rope"
    learned = kind == "learned_absolute" and not args.has("no-position-embedding")
    return {
        "learned_positions": _required(args, "max-position-embeddings") if learned else None,
        "positions": kind if kind in ("alibi", "none") else None,
    }


def _attention(args: Arguments) -> dict[str, Any]:
    if has_latent_attention(args):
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
    qk_norm, spec = args.has("qk-layernorm", "qk-l2-norm"), llm_spec(args)
    is_qwen3_next = spec == "qwen3_next" or bool(args.number(INTERVAL))
    return {
        "num_query_groups": groups or args.number("num-key-value-heads", "num-attention-heads-kv"),
        "head_dim": args.number("kv-channels"),
        "qk_norm": qk_norm,
        "qk_norm_across_heads": qk_norm and spec == "minimax",
        "qkv_bias": args.has("add-qkv-bias"),
        "projection_bias": args.has("add-dense-bias") and args.has("disable-bias-linear"),
        "attention_gate": args.has("attention-output-gate") or is_qwen3_next,
        # The other softmax, off-by-one, has a constant in the place of the parameters.
        "attention_sinks": args.get("softmax-type") == "learnable",
        **_positions(args),
    }


def _activation(args: Arguments) -> str:
    if args.has("squared-relu"):
        return "relu2"
    if args.get("fc-type") == "up_down":
        return "gelu"
    if args.has("geglu", "gelu-tanh", "quick-geglu"):
        return "geglu"
    return "swiglu" if args.has("swiglu") else args.text("glu-activation", "gelu")


def mtp_depth(args: Arguments) -> int:
    if hybrid := read_pattern(args):
        return len(hybrid.mtp)
    return args.number("mtp-num-layers", "num-nextn-predict-layers", default=0)


def model_fields(args: Arguments) -> dict[str, Any]:
    """All of a Model's but its vocabulary. Of a black box, they give what is described: its stand-in."""
    if not args.has("num-layers", "encoder-num-layers") and not is_hybrid(args):
        raise InputError("the training command has no --num-layers")
    hidden, kinds = _required(args, "hidden-size"), layer_kinds(args)
    usual_ffn = 8 * hidden // 3 // 64 * 64 if args.has("swiglu") else 4 * hidden
    ffn = args.number("ffn-hidden-size", default=usual_ffn)
    mlps, leading = mlp_fields(kinds)
    has_output_bias = args.has("add-output-layer-bias")
    output_bias = args.number("vocab-size", "padded-vocab-size", default=0) if has_output_bias else 0
    rms = args.text("normalization").lower() == "rmsnorm" or args.has("use-rms-norm")
    return {
        "num_layers": len(kinds),
        "hidden_size": hidden,
        "num_attention_heads": _required(args, "num-attention-heads"),
        "ffn_hidden_size": ffn,
        "activation": _activation(args),
        "norm": "rms" if rms else "layer",
        "tied_embeddings": not args.has("untie-embeddings-and-output-weights", "no-tie-embed-logits"),
        "linear_bias": not args.has("disable-bias-linear"),
        "mlps": mlps,
        "experts": _experts(args, ffn, leading) if any(kind.mlp == "experts" for kind in kinds) else None,
        "post_norms": args.has("post-norm"),
        "capped_scores": bool(switched_on(args, "attn-logit-softcapping")),
        "capped_logits": bool(switched_on(args, "output-logit-softcapping")),
        "minor_parameters": output_bias,
        "mtp_layers": mtp_depth(args),
        "mtp_repeated": args.has("mtp-use-repeated-layer"),
        **_attention(args),
        **mixer_fields(args, kinds, {}),
    }
