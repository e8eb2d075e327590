"""The families of language models, by their configs' model_type."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from raysearch.inputs.families import dense, experts, hybrid, latent
from raysearch.inputs.families.config import Config
from raysearch.inputs.families.default_sizes import DEFAULT_SIZES
from raysearch.inputs.families.parts import Fields

LANGUAGE_FAMILIES: Mapping[str, Callable[[Config], Fields]] = MappingProxyType(
    {
        "baichuan": dense.baichuan,
        "bailing_moe": experts.bailing,
        "bloom": dense.bloom,
        "chatglm": dense.chatglm,
        "deepseek_v2": latent.deepseek,
        "deepseek_v3": latent.deepseek_v3,
        "deepseek_v32": latent.deepseek_v32,
        "gemma": dense.gemma,
        "gemma2": dense.gemma2,
        "gemma3_text": dense.gemma3,
        "glm": dense.glm,
        "glm4": dense.glm4,
        "glm4_moe": experts.glm4_moe,
        "glm4_moe_lite": latent.deepseek,
        "glm_moe_dsa": latent.deepseek_v32,
        "gpt2": dense.gpt2,
        "gpt_oss": experts.gpt_oss,
        "hunyuan_v1_dense": dense.hunyuan,
        "hunyuan_v1_moe": experts.hunyuan_moe,
        "hy_v3": experts.hunyuan3,
        "internlm2": dense.internlm2,
        "kimi_k2": latent.deepseek,
        "llama": dense.llama,
        "llama4_text": experts.llama4,
        "longcat_flash": latent.longcat,
        "mamba2": hybrid.mamba2,
        "minimax_m2": experts.minimax_m2,
        "ministral": dense.mistral,
        "ministral3": dense.mistral,
        "mistral": dense.mistral,
        "mixtral": experts.mixtral,
        "nemotron_h": hybrid.nemotron_h,
        "olmo2": dense.olmo2,
        "olmo3": dense.olmo3,
        "olmoe": experts.olmoe,
        "phi3": dense.phi3,
        "phimoe": experts.phimoe,
        "plm": latent.plm,
        "qwen2": dense.qwen2,
        "qwen2_moe": experts.qwen2_moe,
        "qwen3": dense.qwen3,
        "qwen3_5_moe_text": hybrid.qwen3_next,
        "qwen3_5_text": hybrid.qwen3_5,
        "qwen3_moe": experts.qwen3_moe,
        "qwen3_next": hybrid.qwen3_next,
        "seed_oss": dense.seed_oss,
    }
)


def read_language(c: Config, family: str) -> Fields:
    for name in ("per_layer_config", "block_configs"):
        if c.fields.get(name):
            raise c.not_described(f"layers of different shapes ({name})")
    return LANGUAGE_FAMILIES[family](replace(c, default_sizes=DEFAULT_SIZES.get(family, {})))
