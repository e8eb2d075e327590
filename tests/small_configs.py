"""A small Hugging Face config of each family and variant, in which no two sizes coincide.

`python -m experiments.family_counts` builds each in transformers, and prints the counts kept here.
"""

from typing import NamedTuple


class Case(NamedTuple):
    parameters: int
    family: str
    fields: dict

    @property
    def config(self):
        return {"model_type": self.family, **self.fields}


def without(fields, *names):
    return {name: value for name, value in fields.items() if name not in names}


BODY = {"num_hidden_layers": 7, "hidden_size": 120, "vocab_size": 1013}
PLAIN = BODY | {"num_attention_heads": 6, "num_key_value_heads": 2, "intermediate_size": 184}
HEADS = PLAIN | {"head_dim": 26}
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
WINDOW = {"sliding_window": 33}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 4}
MIXTRAL = {"num_local_experts": 11, "num_experts_per_tok": 3}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 46}
QWEN_EXPERTS = ROUTED | {"num_experts": 11}
QWEN_SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 58}
DEEPSEEK_EXPERTS = ROUTED | {"n_routed_experts": 11, "n_shared_experts": 5, "first_k_dense_replace": 4}
LING_EXPERTS = QWEN_EXPERTS | {"num_shared_experts": 5, "first_k_dense_replace": 1}
LATENT = {
    "num_attention_heads": 6,
    "q_lora_rank": 52,
    "kv_lora_rank": 38,
    "qk_nope_head_dim": 22,
    "qk_rope_head_dim": 14,
    "v_head_dim": 34,
}
DEEPSEEK = BODY | LATENT | DEEPSEEK_EXPERTS | {"intermediate_size": 184, "num_key_value_heads": 6}
SPARSE = DEEPSEEK | {"index_n_heads": 9, "index_head_dim": 28, "index_topk": 17}
DELTA_NET = HEADS | {
    "linear_num_key_heads": 5,
    "linear_num_value_heads": 15,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 22,
    "linear_conv_kernel_dim": 9,
}
QWEN_LAYERS = {"layer_types": ["linear_attention"] * 2 + ["full_attention"] + ["linear_attention"] * 4}
MAMBA = {"n_groups": 5, "conv_kernel": 4}
NEMOTRON = HEADS | MAMBA | {"mamba_num_heads": 15, "mamba_head_dim": 18, "ssm_state_size": 13}
NEMOTRON_EXPERTS = ROUTED | {"n_routed_experts": 11, "moe_shared_expert_intermediate_size": 58}
NEMOTRON_LAYERS = {"layers_block_type": ["mamba", "moe", "mamba", "attention", "moe", "mlp", "moe"]}
LLAMA_4 = HEADS | MIXTRAL | {"intermediate_size_mlp": 212, "attention_chunk_size": 33}
LONGCAT = without(BODY, "num_hidden_layers") | LATENT
LONGCAT |= {"num_layers": 7, "ffn_hidden_size": 184, "expert_ffn_hidden_size": 46}
LONGCAT |= {"n_routed_experts": 11, "zero_expert_num": 5, "moe_topk": 3}
CHATGLM = {"num_layers": 7, "hidden_size": 120, "padded_vocab_size": 1013, "ffn_hidden_size": 184}
CHATGLM |= {"num_attention_heads": 6, "kv_channels": 26, "add_qkv_bias": True}
CHATGLM |= {"multi_query_attention": True, "multi_query_group_num": 2}
GPT = {"n_layer": 7, "n_head": 6, "vocab_size": 1013}

IN_TRANSFORMERS = {
    "bloom": Case(1_342_560, "bloom", GPT | {"hidden_size": 120}),
    "deepseek_v2": Case(1_794_842, "deepseek_v2", DEEPSEEK | {"q_lora_rank": None}),
    "deepseek_v32": Case(1_859_270, "deepseek_v32", SPARSE),
    "gemma": Case(936_480, "gemma", HEADS),
    "gemma2": Case(940_820, "gemma2", HEADS | WINDOW | BIASED),
    "gemma3_text": Case(938_524, "gemma3_text", HEADS | WINDOW | {"sliding_window_pattern": 3}),
    "glm": Case(1_059_860, "glm", HEADS),
    "glm4": Case(1_059_720, "glm4", HEADS | {"attention_bias": False}),
    "glm4_moe": Case(1_660_344, "glm4_moe", HEADS | DEEPSEEK_EXPERTS | BIASED | {"use_qk_norm": True}),
    "glm4_moe_lite": Case(
        2_136_150,
        "glm4_moe_lite",
        without(DEEPSEEK, "first_k_dense_replace") | {"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 5},
    ),
    "glm_moe_dsa": Case(
        1_806_470, "glm_moe_dsa", SPARSE | {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    ),
    "glm_moe_dsa, listed": Case(1_788_870, "glm_moe_dsa", SPARSE | {"index_topk_pattern": "FSSFSFS"}),
    "gpt2": Case(851_008, "gpt2", GPT | {"n_embd": 120, "n_positions": 67, "n_inner": 184}),
    "gpt_oss": Case(5_744_435, "gpt_oss", HEADS | MIXTRAL | WINDOW),
    "hunyuan_v1_dense": Case(936_844, "hunyuan_v1_dense", HEADS | TIED),
    "hunyuan_v1_moe": Case(6_168_124, "hunyuan_v1_moe", HEADS | {"num_experts": 11, "moe_topk": [3] * 7}),
    "hy_v3": Case(2_258_644, "hy_v3", HEADS | LING_EXPERTS),
    "llama": Case(936_480, "llama", HEADS | TIED),
    "llama, attention's biases": Case(979_640, "llama", PLAIN | BIASED),
    "llama, the MLP's biases": Case(980_816, "llama", PLAIN | {"mlp_bias": True}),
    "llama, all biases": Case(983_056, "llama", PLAIN | BIASED | {"mlp_bias": True}),
    "llama4_text": Case(3_288_240, "llama4_text", LLAMA_4 | {"interleave_moe_layer_step": 2}),
    "llama4_text, listed": Case(2_568_360, "llama4_text", LLAMA_4 | {"moe_layers": [0, 4]}),
    "longcat_flash": Case(3_317_220, "longcat_flash", LONGCAT),
    "mamba2": Case(
        985_625, "mamba2", BODY | MAMBA | {"num_heads": 15, "head_dim": 16, "state_size": 13, "expand": 2}
    ),
    "minimax_m2": Case(5_705_536, "minimax_m2", HEADS | MIXTRAL),
    "ministral": Case(1_058_040, "ministral", HEADS | WINDOW),
    "ministral3": Case(1_058_040, "ministral3", HEADS),
    "mistral": Case(1_058_040, "mistral", HEADS | WINDOW),
    "mixtral": Case(5_623_440, "mixtral", PLAIN | MIXTRAL),
    "nemotron_h": Case(777_225, "nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-M*-M-"}),
    "nemotron_h, experts": Case(
        1_054_785, "nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | {"hybrid_override_pattern": "MEM*EME"}
    ),
    "nemotron_h, latent experts": Case(
        850_582, "nemotron_h", NEMOTRON | NEMOTRON_EXPERTS | NEMOTRON_LAYERS | {"moe_latent_size": 62}
    ),
    "olmo2": Case(978_520, "olmo2", PLAIN),
    "olmo3": Case(978_520, "olmo3", PLAIN | WINDOW),
    "olmoe": Case(5_624_560, "olmoe", PLAIN | {"num_experts": 11, "num_experts_per_tok": 3}),
    "phi3": Case(977_400, "phi3", PLAIN | WINDOW),
    "phimoe": Case(5_628_493, "phimoe", PLAIN | MIXTRAL | BIASED | {"lm_head_bias": True}),
    "qwen2": Case(978_800, "qwen2", PLAIN | QWEN_WINDOW),
    "qwen2_moe": Case(1_393_520, "qwen2_moe", PLAIN | QWEN_SHARED | QWEN_WINDOW | {"decoder_sparse_step": 2}),
    "qwen3": Case(1_061_064, "qwen3", HEADS | BIASED),
    "qwen3_5_moe_text": Case(
        2_636_824, "qwen3_5_moe_text", without(DELTA_NET, "intermediate_size") | QWEN_SHARED | QWEN_LAYERS
    ),
    "qwen3_5_text": Case(1_669_680, "qwen3_5_text", DELTA_NET | QWEN_LAYERS | BIASED),
    "qwen3_moe": Case(1_644_604, "qwen3_moe", HEADS | QWEN_EXPERTS | {"mlp_only_layers": [0, 4]}),
    "qwen3_next": Case(2_556_874, "qwen3_next", DELTA_NET | QWEN_SHARED | {"full_attention_interval": 3}),
    "seed_oss": Case(1_059_860, "seed_oss", HEADS),
    "seed_oss, the output's bias": Case(
        1_058_880, "seed_oss", HEADS | {"attention_bias": False, "attention_out_bias": True}
    ),
}

# transformers has no class for these, or counts them otherwise. Their layers' parts are added up here.
TABLE, NORMS = 1013 * 120, 15 * 120
MLP, EXPERT = 3 * 120 * 184, 3 * 120 * 46
GROUPED = 2 * 120 * (6 + 2) * 26
LATENT_KEYS = 120 * (38 + 14) + 38 + 38 * 6 * (22 + 34) + 6 * 34 * 120
LING = 2 * TABLE + NORMS + 7 * GROUPED + MLP + 6 * (11 * 120 + (11 + 5) * EXPERT)
KIMI = 2 * TABLE + NORMS + 7 * (121 * 52 + 52 * 6 * 36 + LATENT_KEYS) + 4 * MLP + 3 * (11 * 120 + 16 * EXPERT)

BY_HAND = {
    "baichuan": Case(
        2 * TABLE + NORMS + 7 * (4 * 120 * 120 + MLP),
        "baichuan",
        without(PLAIN, "num_key_value_heads") | {"max_position_embeddings": 67},
    ),
    "bailing_moe": Case(LING, "bailing_moe", HEADS | LING_EXPERTS),
    "bailing_moe, second generation": Case(
        LING + 7 * 2 * 26,
        "bailing_moe",
        HEADS | LING_EXPERTS | {"architectures": ["BailingMoeV2ForCausalLM"]},
    ),
    "chatglm": Case(2 * TABLE + NORMS + 7 * (GROUPED + (6 + 2 * 2) * 26 + MLP), "chatglm", CHATGLM),
    "deepseek_v3": Case(KIMI + 3 * 11, "deepseek_v3", DEEPSEEK),
    "internlm2": Case(2 * TABLE + NORMS + 7 * (2 * 120 * (6 + 2) * 20 + MLP), "internlm2", PLAIN),
    "kimi_k2": Case(KIMI, "kimi_k2", DEEPSEEK),
    "plm": Case(
        TABLE + NORMS + 7 * (120 * 6 * (22 + 14) + LATENT_KEYS + 2 * 120 * 184),
        "plm",
        BODY | LATENT | {"q_lora_rank": None, "intermediate_size": 184},
    ),
}
