"""LoRA and packing."""

from experiments.npu_memory import MODELS as BASE
from experiments.npu_memory import SP, ULYSSES, ZERO

LORA = "--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2"
FUSED = f"{LORA} --lora-fusion"
# With few layers and a small vocabulary, the layers and not the logits set the peak.
DENSE = f"{BASE['llama-3-8b'][0]} --num-layers 4 --vocab-size 31999"
EXPERTS = f"{BASE['qwen3-30b-a3b'][0]} --vocab-size 31999"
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
}
