"""What many families have in common. Each function gives some of a Model's fields."""

from collections.abc import Callable, Sequence
from typing import Any

from raysearch.inputs.families.config import Config
from raysearch.job.model import MAX_LAYERS

Fields = dict[str, Any]

_WINDOWS = {"full_attention": "attention", "sliding_attention": "window"}
_HAS_EXPERTS = {"dense": False, "sparse": True}


def decoder(c: Config, tied: bool = False, depth: str = "num_hidden_layers") -> Fields:
    return {
        "num_layers": c.number(depth),
        "hidden_size": c.number("hidden_size"),
        "vocab_size": c.number("vocab_size"),
        "tied_embeddings": c.switch("tie_word_embeddings", tied),
    }


def attention(c: Config, needs_head_dim: bool = False, needs_kv_heads: bool = True) -> Fields:
    """Some families' configs leave out a size that follows from the number of heads."""
    heads = c.number("num_attention_heads")
    is_ungrouped = c.is_null("num_key_value_heads") or not needs_kv_heads
    return {
        "num_attention_heads": heads,
        "num_query_groups": c.number("num_key_value_heads", heads if is_ungrouped else None, is_ungrouped),
        "head_dim": c.nullable("head_dim") if needs_head_dim else c.optional("head_dim"),
    }


def attention_biases(c: Config) -> Fields:
    return dict.fromkeys(("qkv_bias", "projection_bias"), c.switch("attention_bias"))


def gated_mlp(c: Config) -> Fields:
    is_gelu = "gelu" in str(c.fields.get("hidden_act"))
    return {"ffn_hidden_size": c.number("intermediate_size"), "activation": "geglu" if is_gelu else "swiglu"}


def multi_token_prediction(c: Config) -> Fields:
    return {"mtp_layers": c.optional("num_nextn_predict_layers") or 0}


def layers(model: Fields) -> range:
    """Model refuses a greater depth, so no list need be longer."""
    return range(min(model["num_layers"], MAX_LAYERS))


def windows(c: Config, model: Fields, has_window: Callable[[int], bool]) -> Fields:
    """`has_window` is the family's pattern, for a config that does not list its layers."""
    if c.is_null("sliding_window"):
        return {}
    listed = c.each_layer("layer_types", _WINDOWS, model["num_layers"])
    mixers = listed or ["window" if has_window(n) else "attention" for n in layers(model)]
    return {"mixers": mixers, "sliding_window": c.number("sliding_window")} if "window" in mixers else {}


def optional_window(c: Config, model: Fields) -> Fields:
    """Every layer has the window, if the config gives one."""
    return windows(c, model, lambda _: c.has("sliding_window"))


def routed_experts(c: Config, count: str, width: str = "moe_intermediate_size") -> Fields:
    """The arguments are the family's names for these sizes."""
    return {
        "count": c.number(count),
        "topk": c.number("num_experts_per_tok"),
        "ffn_hidden_size": c.number(width),
    }


def with_shared(c: Config, experts: Fields, count: str) -> Fields:
    """Adds shared experts that are each as wide as a routed one."""
    return experts | {"shared_ffn_hidden_size": experts["ffn_hidden_size"] * (c.nullable(count) or 0)}


def after_dense_layers(c: Config, model: Fields) -> list[bool]:
    """Whether each layer has experts, where the first few may not."""
    if listed := c.each_layer("mlp_layer_types", _HAS_EXPERTS, model["num_layers"]):
        return listed
    c.require("moe_layer_freq", 1)
    dense = c.number("first_k_dense_replace")
    if dense < 0:
        raise c.error("first_k_dense_replace", f"is {dense}: should be at least 0")
    return [n >= dense for n in layers(model)]


def mlps(
    c: Config, experts: Fields, has_experts: Sequence[bool] = (), dense_width: str = "intermediate_size"
) -> Fields:
    """The MLPs of a model with experts: in every layer, unless `has_experts` says otherwise."""
    if all(has_experts):
        return {"ffn_hidden_size": c.optional(dense_width) or experts["ffn_hidden_size"], "experts": experts}
    dense = {"ffn_hidden_size": c.number(dense_width)}
    if not any(has_experts):
        return dense
    if all(has_experts[(leading := has_experts.index(True)) :]):
        return dense | {"experts": experts | {"leading_dense_layers": leading}}
    return dense | {"experts": experts, "mlps": ["experts" if each else "dense" for each in has_experts]}


def qwen_mlps(c: Config, model: Fields, shared: bool) -> Fields:
    experts = routed_experts(c, "num_experts")
    if shared:
        width = c.number("shared_expert_intermediate_size")
        experts |= {"shared_ffn_hidden_size": width, "shared_gate": width > 0}
    step = c.interval("decoder_sparse_step") if c.has("decoder_sparse_step") else 1
    dense = c.indices("mlp_only_layers")
    return mlps(c, experts, [(n + 1) % step == 0 and n not in dense for n in layers(model)])
