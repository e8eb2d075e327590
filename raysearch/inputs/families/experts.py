"""Families with ordinary attention and experts."""

from dataclasses import replace
from typing import Any

from raysearch.inputs.families import dense
from raysearch.inputs.families.config import Config
from raysearch.inputs.families.parts import (
    Fields,
    after_dense_layers,
    attention,
    attention_biases,
    decoder,
    layers,
    mlps,
    multi_token_prediction,
    optional_window,
    qwen_mlps,
    routed_experts,
    windows,
    with_shared,
)


def _experts_in_every_layer(c: Config, count: str = "num_local_experts") -> Fields:
    return mlps(c, routed_experts(c, count, "intermediate_size"))


def mixtral(c: Config) -> Fields:
    model = decoder(c) | attention(c) | _experts_in_every_layer(c)
    return model | optional_window(c, model)


def phimoe(c: Config) -> Fields:
    model = mixtral(c) | attention_biases(c) | {"norm": "layer"}
    return model | {"minor_parameters": model["vocab_size"] if c.switch("lm_head_bias") else 0}


def olmoe(c: Config) -> Fields:
    return dense.olmo2(c) | _experts_in_every_layer(c, "num_experts")


def gpt_oss(c: Config) -> Fields:
    c.require("attention_bias", True)
    model = decoder(c) | attention(c, needs_head_dim=True) | _experts_in_every_layer(c)
    return model | windows(c, model, lambda n: n % 2 == 0) | {"linear_bias": True, "attention_sinks": True}


def minimax_m2(c: Config) -> Fields:
    c.require("qk_norm_type", "per_layer")
    c.require("shared_intermediate_size", 0)
    c.each_layer("attn_type_list", {1: "attention"}, None)
    if c.switch("use_mtp"):
        c.notes.append("use_mtp is ignored, as in transformers: no multi-token prediction is planned")
    model = decoder(c) | attention(c, needs_head_dim=True) | _experts_in_every_layer(c)
    return model | dict.fromkeys(("qk_norm", "qk_norm_across_heads"), c.switch("use_qk_norm", True))


def qwen2_moe(c: Config) -> Fields:
    model = decoder(c) | attention(c) | {"qkv_bias": not c.has("qkv_bias") or c.switch("qkv_bias")}
    if c.switch("use_sliding_window"):
        model |= windows(c, model, lambda n: n % 2 == 0 and n < c.number("max_window_layers"))
    return model | qwen_mlps(c, model, shared=True)


def qwen3_moe(c: Config) -> Fields:
    model = decoder(c) | attention(c) | attention_biases(c) | {"qk_norm": True}
    if not model["head_dim"]:
        c.notes.append(
            "the config has no head_dim, so it is hidden_size over the heads, as in transformers. "
            "The released models have 128"
        )
    if c.switch("use_sliding_window"):
        model |= windows(c, model, lambda _: True)
    return model | qwen_mlps(c, model, shared=False)


def _shared_after_dense(c: Config, count: str, shared_count: str) -> Fields:
    """DeepSeek's plan: a few dense layers, then routed and shared experts, then multi-token prediction."""
    model = decoder(c) | multi_token_prediction(c)
    experts = with_shared(c, routed_experts(c, count), shared_count)
    return model | mlps(c, experts, after_dense_layers(c, model))


def glm4_moe(c: Config) -> Fields:
    model = _shared_after_dense(c, "n_routed_experts", "n_shared_experts") | attention(c, needs_head_dim=True)
    return model | {"qkv_bias": c.switch("attention_bias", False), "qk_norm": c.switch("use_qk_norm", False)}


def hunyuan3(c: Config) -> Fields:
    c.require("qk_norm", True)
    c.require("mlp_bias", False)
    model = _shared_after_dense(c, "num_experts", "num_shared_experts")
    return model | attention(c, needs_head_dim=True) | attention_biases(c) | {"qk_norm": True}


def _once(value: Any) -> Any:
    """The entry of a list that has the same for every layer."""
    is_uniform = isinstance(value, list) and value and all(each == value[0] for each in value)
    return value[0] if is_uniform else value


def hunyuan_moe(c: Config) -> Fields:
    c = replace(c, fields={name: _once(value) for name, value in c.fields.items()})
    for name in ("num_experts", "moe_topk"):
        if isinstance(c.fields.get(name), list):
            raise c.not_described(f"layers that differ in {name}")
    model = dense.hunyuan(c)
    width = model["ffn_hidden_size"]
    c.require("moe_intermediate_size", width)
    c.require("num_shared_expert", 1)
    c.require("use_mixed_mlp_moe", True)
    c.require("moe_layer_num_skipped", 0)
    experts = {"count": c.number("num_experts"), "topk": c.number("moe_topk")}
    return model | {"experts": experts | {"ffn_hidden_size": width, "shared_ffn_hidden_size": width}}


def bailing(c: Config) -> Fields:
    """Ling and Ring, of the first and the second generation."""
    c.require("use_bias", False)
    c.require("router_type", "topN")
    c.require("kv_lora_rank")
    model = _shared_after_dense(c, "num_experts", "num_shared_experts") | attention(c)
    c.require("moe_shared_expert_intermediate_size", c.number("moe_intermediate_size"))
    # Both generations have one model_type, and only the second has these norms.
    is_second = "V2" in str(c.fields.get("architectures"))
    return model | {"qkv_bias": c.switch("use_qkv_bias"), "qk_norm": c.switch("use_qk_norm", is_second)}


def _llama4_chunks(c: Config, model: Fields) -> Fields:
    if not (chunk := c.nullable("attention_chunk_size")):
        return {}
    depth = model["num_layers"]
    mixers = c.each_layer(
        "layer_types", {"full_attention": "attention", "chunked_attention": "window"}, depth
    )
    mixers = mixers or c.each_layer("no_rope_layers", {0: "attention", 1: "window"}, depth)
    if not mixers:
        interval = c.interval("no_rope_layer_interval", 4)
        mixers = ["window" if (n + 1) % interval else "attention" for n in layers(model)]
    if "window" not in mixers:
        return {}
    c.notes.append(
        f"attention within chunks of {chunk:,} tokens is costed as a sliding window of that length, "
        "which overstates it by up to a factor of two in longer sequences"
    )
    return {"mixers": mixers, "sliding_window": chunk}


def llama4(c: Config) -> Fields:
    model = decoder(c) | attention(c, needs_head_dim=True) | attention_biases(c)
    experts = routed_experts(c, "num_local_experts", "intermediate_size")
    experts["shared_ffn_hidden_size"] = experts["ffn_hidden_size"]
    if c.has("moe_layers"):
        listed = c.indices("moe_layers")
        has_experts = [n in listed for n in layers(model)]
    else:
        step = c.interval("interleave_moe_layer_step")
        has_experts = [(n + 1) % step == 0 for n in layers(model)]
    return model | _llama4_chunks(c, model) | mlps(c, experts, has_experts, "intermediate_size_mlp")
