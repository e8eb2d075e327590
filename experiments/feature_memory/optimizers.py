"""Narrow gradients and state, Muon, and the modules of --recompute-modules that MindSpeed's layers heed.

--quant-states is missing, since the null CANN's torch_npu has no FP8.
"""

from tests.mindspeed import EXPERTS

_DENSE = (
    "--num-layers 6 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --num-query-groups 8 "
    "--vocab-size 63999 --seq-length 4096"
)
_EXPERTS = (
    f"{EXPERTS} --num-layers 4 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 "
    "--num-query-groups 4 --kv-channels 128 --num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 768 "
    "--vocab-size 31999 --seq-length 4096"
)
_UNFUSED = "--no-gradient-accumulation-fusion"
_LIST = "--recompute-granularity selective --recompute-modules"
_SHARDED, _SPLIT = {"zero_stage": 1}, {"tp": 2, "sequence_parallel": True}
_ON_EIGHT = {"ep": 8, **_SHARDED}

MODELS = {
    "dense, bf16 gradients": (f"{_DENSE} --grad-reduce-in-bf16 {_UNFUSED}", [_SHARDED, _SPLIT]),
    "dense, O2": (f"{_DENSE} --o2-optimizer --o2-gradient {_UNFUSED}", [_SHARDED, _SPLIT]),
    "dense, quantized gradients": (f"{_DENSE} --quant-grads {_UNFUSED}", [_SHARDED]),
    "dense, Muon": (f"{_DENSE} --optimizer muon --ckpt-format torch", [_SPLIT]),
    # With this many parameters on its stage, rank 0 is the one that is dealt the embedding.
    "dense, sharded Muon": (
        f"{_DENSE} --num-layers 8 --optimizer muon --ckpt-format torch",
        [{"pp": 2, **_SHARDED}],
    ),
    "experts, Muon": (f"{_EXPERTS} --optimizer muon --ckpt-format torch", [{"ep": 8}]),
    "dense, listed modules": (
        f"{_DENSE} {_LIST} mlp",
        [{**_SHARDED, f"recompute_{each}": 1} for each in ("mlp", "layernorm")],
    ),
    "experts, listed modules": (
        f"{_EXPERTS} {_LIST} moe",
        [{**_ON_EIGHT, f"recompute_{each}": 1} for each in ("moe", "layernorm")],
    ),
}
