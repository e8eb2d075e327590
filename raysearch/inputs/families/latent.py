"""Families with multi-head latent attention."""

from dataclasses import replace

from raysearch.inputs.families.config import Config
from raysearch.inputs.families.parts import (
    Fields,
    after_dense_layers,
    decoder,
    layers,
    mlps,
    multi_token_prediction,
    routed_experts,
    with_shared,
)

_INDEXERS = {"full": "sparse", "F": "sparse", "shared": "sparse_shared", "S": "sparse_shared"}


def _latent_attention(c: Config) -> Fields:
    c.require("attention_bias", False)
    c.require("mlp_bias", False)
    return {
        "num_attention_heads": c.number("num_attention_heads"),
        "head_dim": c.number("qk_nope_head_dim"),
        "latent_attention": {
            "q_lora_rank": c.nullable("q_lora_rank"),
            "kv_lora_rank": c.number("kv_lora_rank"),
            "rope_head_dim": c.number("qk_rope_head_dim"),
            "v_head_dim": c.number("v_head_dim"),
        },
    }


def deepseek(c: Config, router_bias: bool = False) -> Fields:
    model = decoder(c) | _latent_attention(c) | multi_token_prediction(c)
    experts = with_shared(c, routed_experts(c, "n_routed_experts"), "n_shared_experts")
    return model | mlps(c, experts | {"router_bias": router_bias}, after_dense_layers(c, model))


def deepseek_v3(c: Config) -> Fields:
    """Its published count has the routers' balancing biases. transformers counts those for no family."""
    return deepseek(c, router_bias=True)


def _sparse_mixers(c: Config, model: Fields) -> list[str]:
    """From GLM-5.2 on, some layers have no indexer and reuse an earlier layer's choice of keys."""
    for name in ("indexer_types", "index_topk_pattern"):
        if listed := c.each_layer(name, _INDEXERS, model["num_layers"]):
            return listed
    if (interval := c.optional("index_topk_freq") or 1) <= 1:
        return []
    offset = c.number("index_skip_topk_offset", 2, implied=True)
    return ["sparse_shared" if max(n - offset + 1, 0) % interval else "sparse" for n in layers(model)]


def deepseek_v32(c: Config) -> Fields:
    model = deepseek(c)
    indexer = {
        "index_heads": c.number("index_n_heads"),
        "index_head_dim": c.number("index_head_dim"),
        "topk": c.number("index_topk"),
    }
    return model | {"sparse_attention": indexer, "mixers": _sparse_mixers(c, model)}


def plm(c: Config) -> Fields:
    mlp = {"ffn_hidden_size": c.number("intermediate_size"), "activation": "relu2"}
    return decoder(c, tied=True) | _latent_attention(c) | mlp


def longcat(c: Config) -> Fields:
    """A layer has two attentions and two MLPs. The first MLP reads what the experts read, as a shared one."""
    c.require("router_bias", False)
    c.require("zero_expert_type", "identity")
    # transformers saves twice num_layers under this name.
    c = replace(c, fields={name: value for name, value in c.fields.items() if name != "num_hidden_layers"})
    width = c.number("ffn_hidden_size")
    experts = {
        "count": c.number("n_routed_experts"),
        "zero_count": c.nullable("zero_expert_num") or 0,
        "topk": c.number("moe_topk"),
        "ffn_hidden_size": c.number("expert_ffn_hidden_size"),
        "shared_ffn_hidden_size": width,
        "shortcut": True,
    }
    return (
        decoder(c, depth="num_layers") | _latent_attention(c) | {"ffn_hidden_size": width, "experts": experts}
    )
