"""What each family of vision-language configs means, and the sizes of its default model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from raysearch.inputs.families.config import Config
from raysearch.inputs.families.default_sizes import DEFAULT_SIZES
from raysearch.inputs.families.dense import qwen2
from raysearch.inputs.families.language import LANGUAGE_FAMILIES, read_language
from raysearch.inputs.families.parts import Fields

# Qwen's encoders take an image of any size, so one has to be assumed.
_QWEN_IMAGE_SIZE = 448


def _language(c: Config, section: str, usual: str) -> Fields:
    text = c.section(section)
    if not isinstance(family := text.get("model_type", usual), str) or family not in LANGUAGE_FAMILIES:
        raise c.not_described(f"its language model, a {family!r}")
    return read_language(text, family)


def _language_alone(c: Config, usual: str) -> Fields:
    """For a family whose encoder is not described."""
    c.notes.append("only the language model is counted and planned, not the vision encoder")
    # The outer config says whether the embeddings are tied, unless the inner one does.
    tied = {name: value for name, value in c.fields.items() if name == "tie_word_embeddings"}
    if text := c.section("text_config").fields:
        c = replace(c, fields={"text_config": {**tied, **text}})
    return _language(c, "text_config", usual)


def _with_vision(model: Fields, vision: Fields, minor_parameters: int) -> Fields:
    return model | {"vision": vision, "minor_parameters": model.get("minor_parameters", 0) + minor_parameters}


def _vit(v: Config, layers: int, hidden: int, heads: int, ffn: int, size: int, patch: int) -> Fields:
    return {
        "num_layers": v.number("num_hidden_layers", layers),
        "hidden_size": v.number("hidden_size", hidden),
        "num_attention_heads": v.number("num_attention_heads", heads),
        "ffn_hidden_size": v.number("intermediate_size", ffn),
        "image_size": v.number("image_size", size),
        "patch_size": v.number("patch_size", patch),
    }


def _qwen(c: Config, newer: bool) -> Fields:
    text = c.section("text_config") if c.fields.get("text_config") else c
    v = c.section("vision_config")
    model = qwen2(replace(text, default_sizes=DEFAULT_SIZES["qwen2_vl"]), c.switch("tie_word_embeddings"))
    hidden = v.number("hidden_size", 3584) if newer else v.number("embed_dim", 1280)
    patch, merge = v.number("patch_size", 14), v.number("spatial_merge_size", 2)
    vision = {
        "num_layers": v.number("depth", 32),
        "hidden_size": hidden,
        "num_attention_heads": v.number("num_heads", 16),
        "ffn_hidden_size": v.number("intermediate_size", 3420)
        if newer
        else hidden * v.number("mlp_ratio", 4),
        "patch_size": patch,
        "channels": 3 * v.number("temporal_patch_size", 2),
        "image_size": _QWEN_IMAGE_SIZE // max(patch * merge, 1) * patch * merge,
        "any_size": True,
        "projector": {"merge": merge, "norm": True, "ffn_hidden_size": hidden * merge**2},
    }
    if newer:
        window = (v.number("window_size", 112) // max(patch, 1)) ** 2
        full = v.get("fullatt_block_indexes", [7, 15, 23, 31])
        vision |= {"activation": "swiglu", "norm": "rms", "window": window, "full_attention_layers": full}
    return model | {"vision": vision}


def _llava(c: Config) -> Fields:
    model, v = _language(c, "text_config", "llama"), c.section("vision_config")
    clip = v.get("model_type", "clip_vision_model") == "clip_vision_model"
    usual = (
        (24, 1024, 16, 4096, 336, 14)
        if not c.fields.get("vision_config")
        else (12, 768, 12, 3072, 224, 32 if clip else 16)
    )
    vision = _vit(v, *usual) | {"class_token": clip, "projector": {"ffn_hidden_size": model["hidden_size"]}}
    # CLIP has a norm before its layers and one after; SigLIP has the second, and a bias for the patches.
    return _with_vision(model, vision, (3 + clip) * vision["hidden_size"])


def _internvl(c: Config) -> Fields:
    model, v = _language(c, "llm_config", "internlm2"), c.section("vision_config")
    c.require("downsample_ratio", 1, 0.5, 0.25)
    ratio = c.get("downsample_ratio", 0.5)
    vision, merge = _vit(v, 48, 3200, 25, 12800, 224, 14), round(1 / ratio)
    vision |= {
        "image_size": c.fields.get("force_image_size") or vision["image_size"],
        "norm": "layer" if v.get("norm_type", "rms_norm") == "layer_norm" else "rms",
        "qk_norm": v.get("qk_normalization", True),
        "class_token": True,
        "max_tiles": c.number("max_dynamic_patch", 6) if c.get("dynamic_image_size", False) else 1,
        "thumbnail": c.get("use_thumbnail", False),
        "projector": {"merge": merge, "norm": True, "ffn_hidden_size": model["hidden_size"]},
    }
    # Two scales in each layer, the patches' bias, and a projector's norm that spans the merged patches.
    minor = (2 * vision["num_layers"] + 1 + 2 * (merge**2 - 1)) * vision["hidden_size"]
    return _with_vision(model, vision, minor)


def _gemma3(c: Config) -> Fields:
    model = _language(c, "text_config", "gemma3_text")
    vision = _vit(c.section("vision_config"), 12, 768, 12, 3072, 224, 16)
    side = math.isqrt(max(c.number("mm_tokens_per_image", 256), 1))
    merge = vision["image_size"] // max(vision["patch_size"], 1) // side
    vision["projector"] = {"merge": merge, "pooled": True, "norm": True}
    return _with_vision(model, vision, 2 * vision["hidden_size"])


VISION_FAMILIES: Mapping[str, Callable[[Config], Fields]] = MappingProxyType(
    {
        "qwen2_vl": lambda c: _qwen(c, newer=False),
        "qwen2_5_vl": lambda c: _qwen(c, newer=True),
        "llava": _llava,
        "internvl_chat": _internvl,
        "gemma3": _gemma3,
        "qwen3_5": partial(_language_alone, usual="qwen3_5_text"),
        "qwen3_5_moe": partial(_language_alone, usual="qwen3_5_moe_text"),
        "llama4": partial(_language_alone, usual="llama4_text"),
        "mistral3": partial(_language_alone, usual="mistral"),
        "kimi_k25": partial(_language_alone, usual="kimi_k2"),
    }
)
