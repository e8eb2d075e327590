"""Families whose layers are all attention and a dense MLP."""

from raysearch.inputs.families.config import Config
from raysearch.inputs.families.parts import (
    Fields,
    attention,
    attention_biases,
    decoder,
    gated_mlp,
    optional_window,
    windows,
)

_AS_GPT = {"activation": "gelu", "norm": "layer", "linear_bias": True}


def gpt2(c: Config) -> Fields:
    c.require("add_cross_attention", False)
    hidden = c.number("n_embd")
    return _AS_GPT | {
        "num_layers": c.number("n_layer"),
        "hidden_size": hidden,
        "num_attention_heads": c.number("n_head"),
        "ffn_hidden_size": c.optional("n_inner") or 4 * hidden,
        "vocab_size": c.number("vocab_size"),
        "learned_positions": c.number("n_positions"),
        "tied_embeddings": c.switch("tie_word_embeddings", True),
    }


def bloom(c: Config) -> Fields:
    hidden = c.number("hidden_size")
    return _AS_GPT | {
        "num_layers": c.number("n_layer"),
        "hidden_size": hidden,
        "num_attention_heads": c.number("n_head"),
        "ffn_hidden_size": 4 * hidden,
        "vocab_size": c.number("vocab_size"),
        "positions": "alibi",
        "tied_embeddings": c.switch("tie_word_embeddings", True),
        # A LayerNorm follows the embedding.
        "minor_parameters": 2 * hidden,
    }


def _mlp_biases(c: Config, model: Fields) -> Fields:
    if not c.switch("mlp_bias"):
        return {}
    if model["qkv_bias"] and model["projection_bias"]:
        return {"linear_bias": True, "projection_bias": False}
    # Megatron has no way to give the MLP biases and attention none.
    return {"minor_parameters": model["num_layers"] * (2 * model["ffn_hidden_size"] + model["hidden_size"])}


def llama(c: Config) -> Fields:
    model = decoder(c) | attention(c, needs_kv_heads=False) | attention_biases(c) | gated_mlp(c)
    return model | _mlp_biases(c, model)


def internlm2(c: Config) -> Fields:
    biases = dict.fromkeys(("qkv_bias", "projection_bias"), c.switch("bias"))
    return decoder(c) | attention(c, needs_kv_heads=False) | gated_mlp(c) | biases


def baichuan(c: Config) -> Fields:
    model = decoder(c) | gated_mlp(c) | {"num_attention_heads": c.number("num_attention_heads")}
    if c.has("max_position_embeddings"):
        return model
    c.notes.append("the config has no max_position_embeddings, so it is taken to use ALiBi, as the 13B does")
    return model | {"positions": "alibi"}


def phi3(c: Config) -> Fields:
    model = decoder(c) | attention(c) | gated_mlp(c)
    return model | optional_window(c, model)


def mistral(c: Config) -> Fields:
    if "sliding_window" not in c.fields:
        c.notes.append("the config has no sliding_window, so attention is costed over the whole sequence")
    return phi3(c)


def _qwen_windows(c: Config, model: Fields) -> Fields:
    if not c.switch("use_sliding_window"):
        return {}
    return windows(c, model, lambda n: n >= c.number("max_window_layers"))


def qwen2(c: Config, tied: bool = False) -> Fields:
    model = decoder(c, tied) | attention(c) | gated_mlp(c) | {"qkv_bias": True}
    return model | _qwen_windows(c, model)


def _with_qk_norm(c: Config) -> Fields:
    model = decoder(c) | attention(c, needs_head_dim=True) | attention_biases(c) | gated_mlp(c)
    return model | {"qk_norm": True}


def qwen3(c: Config) -> Fields:
    model = _with_qk_norm(c)
    return model | _qwen_windows(c, model)


def hunyuan(c: Config) -> Fields:
    c.require("use_qk_norm", True)
    for variant in ("use_cla", "use_mla", "mlp_bias"):
        c.require(variant, False)
    return _with_qk_norm(c)


def gemma(c: Config) -> Fields:
    c.require("use_bidirectional_attention", False)
    model = decoder(c, tied=True) | attention(c, needs_head_dim=True) | attention_biases(c)
    return model | {"ffn_hidden_size": c.number("intermediate_size"), "activation": "geglu"}


def gemma2(c: Config) -> Fields:
    model = gemma(c) | {
        "post_norms": True,
        "capped_scores": not c.is_null("attn_logit_softcapping"),
        "capped_logits": not c.is_null("final_logit_softcapping"),
    }
    return model | windows(c, model, lambda n: n % 2 == 0)


def gemma3(c: Config) -> Fields:
    model = gemma(c) | {
        "post_norms": True,
        "qk_norm": True,
        "capped_scores": c.has("attn_logit_softcapping"),
        "capped_logits": c.has("final_logit_softcapping"),
    }
    return model | windows(c, model, lambda n: (n + 1) % c.interval("sliding_window_pattern", 6) > 0)


def olmo2(c: Config) -> Fields:
    """Its norms follow the sublayers. They are described as coming first, which is the same work."""
    model = decoder(c) | attention(c) | attention_biases(c) | gated_mlp(c)
    return model | {"qk_norm": True, "qk_norm_across_heads": True}


def olmo3(c: Config) -> Fields:
    model = olmo2(c)
    return model | windows(c, model, lambda n: (n + 1) % 4 > 0)


def seed_oss(c: Config) -> Fields:
    model = decoder(c) | attention(c, needs_head_dim=True) | gated_mlp(c)
    model |= {"qkv_bias": c.switch("attention_bias", True), "projection_bias": c.switch("attention_out_bias")}
    return model | _mlp_biases(c, model)


def glm(c: Config) -> Fields:
    model = decoder(c) | attention(c, needs_head_dim=True) | gated_mlp(c)
    return model | {"qkv_bias": c.switch("attention_bias", True)}


def glm4(c: Config) -> Fields:
    return glm(c) | {"post_norms": True}


def chatglm(c: Config) -> Fields:
    grouped = c.switch("multi_query_attention", False)
    return {
        "num_layers": c.number("num_layers"),
        "hidden_size": c.number("hidden_size"),
        "num_attention_heads": c.number("num_attention_heads"),
        "num_query_groups": c.number("multi_query_group_num") if grouped else None,
        "head_dim": c.number("kv_channels"),
        "ffn_hidden_size": c.number("ffn_hidden_size"),
        "vocab_size": c.number("padded_vocab_size"),
        "tied_embeddings": c.switch("tie_word_embeddings", False),
        "norm": "rms" if c.switch("rmsnorm", True) else "layer",
        "qkv_bias": c.switch("add_qkv_bias", False),
        "linear_bias": c.switch("add_bias_linear", False),
    }
