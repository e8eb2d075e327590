"""MindSpeed's savers. The sequences are long and the vocabularies small, so that what they save decides."""

from experiments.npu_memory import BLOCK, NO_OPS, RING, SP, ZERO
from tests.mindspeed import EXPERTS

ACTIVATION, NORM = {"recompute_activation_function": 1}, {"recompute_norm": 1}
SWAP, SWAP_AND_MLP = {"swap_attention": 1}, {"swap_attention": 2}
LEVEL_0, LEVEL_1 = {"moe_zero_memory": 1}, {"moe_zero_memory": 2}
TP, STAGES = {"tp": 2, **SP, **ZERO}, {"pp": 2, **ZERO}
EP = {"ep": 4, **STAGES}
_MOE = (
    f"{EXPERTS} --num-layers 6 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 "
    "--num-query-groups 4 --kv-channels 128 --qk-layernorm --num-experts 32 --moe-router-topk 8 "
    "--vocab-size 31999 --seq-length 8192"
)
_LATENT = (
    f"{EXPERTS} --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec --num-layers 6 "
    "--hidden-size 2048 --ffn-hidden-size 10944 --num-attention-heads 16 --num-query-groups 16 "
    "--multi-latent-attention --qk-pos-emb-head-dim 64 --qk-head-dim 128 --v-head-dim 128 --q-lora-rank 768 "
    "--kv-lora-rank 512 --qk-layernorm --mla-fa-without-pad --num-experts 16 --moe-router-topk 6 "
    "--moe-ffn-hidden-size 1408 --n-shared-experts 2 --vocab-size 31999 --seq-length 8192"
)
MODELS = {
    "dense": (
        "--num-layers 10 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
        "--num-query-groups 8 --vocab-size 31999 --seq-length 8192",
        [
            {**TP, "swap_optimizer": 1},
            {**STAGES, **SWAP, "reuse_fp32_param": 1},
            {**TP, **NO_OPS, **SWAP_AND_MLP, **ACTIVATION},
            {**STAGES, **SWAP_AND_MLP, "swap_attention_num_layers": 2, **ACTIVATION},
            {**TP, **RING, **SWAP_AND_MLP, "swap_attention_mlp_layers": 3},
            {**STAGES, **BLOCK, **ACTIVATION, "recompute_activation_function_num_layers": 2}
            | {**NORM, "recompute_norm_num_layers": 3},
            {"tp": 4, **SP, "pp": 2, "swap_optimizer": 1, "recompute": "full", **NORM},
            {**TP, **NO_OPS, **BLOCK, "recompute_in_advance": 1, **ACTIVATION},
        ],
    ),
    "experts": (_MOE, [{**EP, **SWAP, **ACTIVATION}, {**EP, **SWAP_AND_MLP}]),
    "overlapped experts": (
        f"{_MOE} --moe-alltoall-overlap-comm",
        [{**EP, **LEVEL_0}, {**EP, **LEVEL_1, "moe_zero_memory_num_layers": 2, **NORM}],
    ),
    "latent": (_LATENT, [{**EP, **ACTIVATION, **NORM}, {**EP, **SWAP}]),
    "latent, zero memory": (f"{_LATENT} --mla-zero-memory", [EP]),
    "latent, up-projection": (f"{_LATENT} --recompute-mla-up-proj", [EP]),
    "overlapped latent": (f"{_LATENT} --moe-alltoall-overlap-comm", [{**EP, **LEVEL_0}, {**EP, **LEVEL_1}]),
}
