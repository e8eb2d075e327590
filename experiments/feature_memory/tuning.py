"""LoRA and packing."""

from experiments.npu_memory import MODELS as BASE
from experiments.npu_memory import SP, ULYSSES, ZERO
from tests import mindspeed

LORA = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
FUSED = f"{LORA} --lora-fusion"
# With few layers and a small vocabulary, the layers and not the logits set the peak.
DENSE = f"{BASE['llama-3-8b'][0]} --num-layers 4 --vocab-size 31999"
EXPERTS = f"{BASE['qwen3-30b-a3b'][0]} --vocab-size 31999"
LATENT = (
    f"{mindspeed.EXPERTS} --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec --num-layers 6 "
    "--hidden-size 2048 --ffn-hidden-size 10944 --num-attention-heads 16 --num-query-groups 16 "
    "--multi-latent-attention --qk-pos-emb-head-dim 64 --qk-head-dim 128 --v-head-dim 128 --q-lora-rank 768 "
    "--kv-lora-rank 512 --qk-layernorm --mla-fa-without-pad --num-experts 16 --moe-router-topk 6 "
    "--moe-ffn-hidden-size 1408 --n-shared-experts 2 --vocab-size 31999 --seq-length 8192"
)
TWO = {"micro_batch_size": 2}
MODELS = {
    "llama lora": (
        f"{DENSE} {LORA}",
        [ZERO, {"tp": 2, "pp": 2, **SP, **TWO}, {"pp": 2, "recompute": "full", **TWO}],
    ),
    "llama lora fused": (f"{DENSE} {FUSED} --lora-r 64", [{"pp": 2, **TWO}, {"tp": 4, **SP, **TWO}]),
    "llama lora on qkv": (f"{DENSE} --lora-target-modules linear_qkv", [{"tp": 2, **TWO}]),
    "qwen3 lora": (f"{EXPERTS} {FUSED}", [{"ep": 4, "pp": 2, **ZERO}, {"tp": 2, "ep": 2, **SP, **ZERO}]),
    "llama packed": (
        f"{DENSE} --reset-attention-mask --mock-data",
        [{"pp": 2, **TWO, **ZERO}, {"tp": 2, **SP, **ULYSSES, **ZERO}],
    ),
    "deepseek lora": (f"{LATENT} {FUSED} --lora-r 8", [{"ep": 4, "pp": 2, **ZERO}]),
    "qwen2.5-72b packed and swapped": (
        "--num-layers 8 --hidden-size 8192 --ffn-hidden-size 29568 --num-attention-heads 64 --add-qkv-bias "
        "--num-query-groups 8 --vocab-size 31999 --seq-length 8192 --reset-attention-mask --mock-data",
        [{"tp": 8, **SP, "swap_attention": 1}],
    ),
    "qwen2.5-14b lora": (
        f"{BASE['qwen2.5-14b'][0]} --num-layers 6 {FUSED}",
        [{"tp": 2, "pp": 2, **TWO, **ZERO}],
    ),
}
