"""Families in which some layers, or all, have another token mixer than attention."""

from dataclasses import replace

from raysearch.errors import InputError
from raysearch.inputs.families.config import Config
from raysearch.inputs.families.parts import (
    Fields,
    attention,
    attention_biases,
    decoder,
    gated_mlp,
    layers,
    multi_token_prediction,
    qwen_mlps,
    routed_experts,
)
from raysearch.job import LayerKind

_QWEN_MIXERS = {"linear_attention": "delta_net", "full_attention": "attention"}
# As a letter of the pattern, and in the words of two versions of the config.
_NEMOTRON_LAYERS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), LayerKind("mamba", "none")),
    **dict.fromkeys(("*", "attention", "full_attention"), LayerKind("attention", "none")),
    **dict.fromkeys(("-", "mlp"), LayerKind("none", "dense")),
    **dict.fromkeys(("E", "moe"), LayerKind("none", "experts")),
}


def _delta_net_and_attention(c: Config) -> Fields:
    c.require("attn_output_gate", True)
    model = decoder(c) | attention(c, needs_head_dim=True) | attention_biases(c) | multi_token_prediction(c)
    if not (mixers := c.each_layer("layer_types", _QWEN_MIXERS, model["num_layers"])):
        if not c.has("full_attention_interval"):
            raise InputError(c.lacks("layer_types or full_attention_interval"))
        interval = c.interval("full_attention_interval")
        mixers = ["delta_net" if (n + 1) % interval else "attention" for n in layers(model)]
    if "delta_net" in mixers:
        model["delta_net"] = {
            "key_heads": c.number("linear_num_key_heads"),
            "value_heads": c.number("linear_num_value_heads"),
            "key_head_dim": c.number("linear_key_head_dim"),
            "value_head_dim": c.number("linear_value_head_dim"),
            "conv_kernel": c.number("linear_conv_kernel_dim"),
        }
    return model | {"mixers": mixers, "qk_norm": True, "attention_gate": True}


def qwen3_next(c: Config) -> Fields:
    model = _delta_net_and_attention(c)
    return model | qwen_mlps(c, model, shared=True)


def qwen3_5(c: Config) -> Fields:
    return _delta_net_and_attention(c) | gated_mlp(c)


def _mamba(c: Config, heads: str, head_dim: str, state_size: str) -> Fields:
    """The arguments are the family's names for these sizes."""
    c.require("use_bias", False)
    c.require("use_conv_bias", True)
    c.require("mamba_conv_bias", True)
    return {
        "heads": c.number(heads),
        "head_dim": c.number(head_dim),
        "state_size": c.number(state_size),
        "groups": c.number("n_groups"),
        "conv_kernel": c.number("conv_kernel"),
    }


def mamba2(c: Config) -> Fields:
    model, mamba = decoder(c), _mamba(c, "num_heads", "head_dim", "state_size")
    inner = mamba["heads"] * mamba["head_dim"]
    expand = c.fields.get("expand")
    if isinstance(expand, int | float) and expand * model["hidden_size"] != inner:
        raise c.error(
            "expand", f"is {expand}, but num_heads x head_dim is {inner}, not that many hidden_size"
        )
    # It has neither attention nor an MLP. With the mixer's sizes in their place, they rule out no layout.
    unused = {"num_attention_heads": mamba["heads"], "head_dim": mamba["head_dim"], "ffn_hidden_size": inner}
    return model | unused | {"mamba": mamba, "mlps": ["none"], "positions": "none"}


def _nemotron_layers(c: Config, listed: str, pattern: str, num_layers: int | None) -> list[LayerKind]:
    kinds = c.each_layer(listed, _NEMOTRON_LAYERS, num_layers)
    return kinds or c.each_layer(pattern, _NEMOTRON_LAYERS, num_layers)


def _nemotron_mlps(c: Config, mlps: list[str]) -> Fields:
    c.require("mlp_bias", False)
    c.require("mlp_hidden_act", "relu2")
    fields: Fields = {"mlps": mlps, "activation": "relu2", "ffn_hidden_size": c.number("intermediate_size")}
    if "experts" in mlps:
        fields["experts"] = routed_experts(c, "n_routed_experts") | {
            "shared_ffn_hidden_size": c.number("moe_shared_expert_intermediate_size"),
            "latent_size": c.optional("moe_latent_size"),
        }
    return fields


def nemotron_h(c: Config) -> Fields:
    c.require("attention_bias", False)
    c.require("sliding_window")
    kinds = _nemotron_layers(
        c, "layers_block_type", "hybrid_override_pattern", c.optional("num_hidden_layers")
    )
    if not kinds:
        raise InputError(c.lacks("hybrid_override_pattern or layers_block_type"))
    c = replace(c, fields={**c.fields, "num_hidden_layers": len(kinds)})
    model = decoder(c) | attention(c, needs_head_dim=True) | multi_token_prediction(c)
    model |= _nemotron_mlps(c, [kind.mlp for kind in kinds])
    model |= {"mixers": [kind.mixer for kind in kinds], "positions": "none"}
    if "mamba" in model["mixers"]:
        model["mamba"] = _mamba(c, "mamba_num_heads", "mamba_head_dim", "ssm_state_size")
    if model["mtp_layers"]:
        mtp = _nemotron_layers(c, "mtp_layers_block_type", "mtp_hybrid_override_pattern", None)
        if mtp and mtp != [_NEMOTRON_LAYERS["*"], _NEMOTRON_LAYERS["E" if "experts" in model else "-"]]:
            raise c.not_described("multi-token prediction of other layers than one attention and one MLP")
    return model
