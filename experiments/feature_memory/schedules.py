"""MindSpeed's schedules. The sequences are long, so that what is in flight decides."""

from experiments.npu_memory import BLOCK, ZERO
from tests.mindspeed import EXPERTS

V, PAIRS = {"pp": 2, "vpp": 2, "dualpipev": 1, **ZERO}, {"moe_fb_overlap": 1, "ep": 4, **ZERO}
_MOE = (
    f"{EXPERTS} --moe-token-dispatcher-type alltoall --num-layers 8 --hidden-size 2048 "
    "--ffn-hidden-size 6144 --num-attention-heads 32 --num-query-groups 4 --kv-channels 128 --qk-layernorm "
    "--num-experts 32 --moe-router-topk 8 --vocab-size 31999 --seq-length 8192"
)
_LATENT = (
    f"{EXPERTS} --moe-token-dispatcher-type alltoall --num-layers 7 --first-k-dense-replace 1 "
    "--moe-layer-freq 1 --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec --hidden-size 2048 "
    "--ffn-hidden-size 10944 --num-attention-heads 16 --num-query-groups 16 --multi-latent-attention "
    "--qk-pos-emb-head-dim 64 --qk-head-dim 128 --v-head-dim 128 --q-lora-rank 768 --kv-lora-rank 512 "
    "--qk-layernorm --mla-fa-without-pad --num-experts 16 --moe-router-topk 6 --moe-ffn-hidden-size 1408 "
    "--n-shared-experts 2 --vocab-size 31999 --seq-length 8192"
)
_SHORT_END = {"first_stage_layers": 2, "last_stage_layers": 1}
MODELS = {
    "dense": (
        "--num-layers 8 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
        "--num-query-groups 8 --vocab-size 31999 --seq-length 8192",
        [{**V, **BLOCK}],
    ),
    "experts": (
        _MOE,
        [
            {**V, **PAIRS},
            {**PAIRS, "ep": 8},
            {**V, **PAIRS, "dualpipev_dw_detach": 1, "recompute": "full"},
            {**PAIRS, "pp": 2, "vpp": 2},
        ],
    ),
    "latent": (_LATENT, [{**V, **PAIRS, **_SHORT_END, "moe_zero_memory": 1}]),
    # The null CANN gathers only small routing maps, and without one no token would reach an expert.
    "gathered": (
        f"{_MOE} --moe-token-dispatcher-type allgather --num-experts 8 --moe-router-topk 4 --num-layers 4 "
        "--n-shared-experts 1 --hidden-size 4096 --vocab-size 7999 --seq-length 2048",
        [{"ep": 8, **ZERO}, {"ep": 8, "moe_allgather_overlap_comm": 1, **ZERO}],
    ),
    # The description was corrected against those above, and not against this.
    "wide experts": (
        f"{_MOE} --num-layers 16 --moe-router-topk 2 --num-experts 8 --moe-ffn-hidden-size 5632",
        [{**V, **PAIRS, "pp": 4, "ep": 2, "dualpipev_dw_detach": 1}],
    ),
}
