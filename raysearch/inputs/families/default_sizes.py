"""The sizes of some families' default models, under their configs' names.

They serve a nested config, of which transformers saves only what differs, and a config with no size at all.
"""

from collections.abc import Mapping
from types import MappingProxyType


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, ffn: int, vocab: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": ffn,
        "vocab_size": vocab,
    }


def _deepseek(count: int, topk: int, width: int, shared: int, dense_layers: int) -> dict[str, int]:
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": topk,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "first_k_dense_replace": dense_layers,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }


_MISTRAL = _sizes(32, 4096, 32, 8, 14336, 32000)
_QWEN = _sizes(32, 4096, 32, 32, 22016, 151936)

DEFAULT_SIZES: Mapping[str, Mapping[str, int]] = MappingProxyType(
    {
        "chatglm": {
            "num_layers": 28,
            "hidden_size": 4096,
            "num_attention_heads": 32,
            "multi_query_group_num": 1,
            "kv_channels": 128,
            "ffn_hidden_size": 13696,
            "padded_vocab_size": 65024,
        },
        "deepseek_v2": _sizes(32, 4096, 32, 32, 11008, 102400) | _deepseek(64, 6, 1407, 2, 0),
        "deepseek_v3": _sizes(61, 7168, 128, 128, 18432, 129280) | _deepseek(256, 8, 2048, 1, 3),
        "gemma": _sizes(28, 3072, 16, 16, 24576, 256000) | {"head_dim": 256},
        "gemma3_text": _sizes(26, 2304, 8, 4, 9216, 262208) | {"head_dim": 256, "sliding_window": 4096},
        "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "vocab_size": 50257, "n_positions": 1024},
        "internlm2": _sizes(32, 4096, 32, 32, 11008, 103168),
        "llama": _sizes(32, 4096, 32, 32, 11008, 32000),
        "mistral": _MISTRAL,
        "mixtral": _MISTRAL | {"num_local_experts": 8, "num_experts_per_tok": 2},
        "qwen2": _QWEN,
        "qwen2_vl": _sizes(80, 8192, 64, 8, 29568, 152064),
        "qwen3": _QWEN | {"head_dim": 128},
        "qwen3_moe": _sizes(24, 2048, 32, 4, 6144, 151936)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    }
)
