"""The dispatchers, and experts spread over tp."""

from tests.mindspeed import EXPERTS

_QWEN = (
    f"{EXPERTS} --num-layers 4 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32 "
    "--num-query-groups 4 --kv-channels 128 --qk-layernorm --num-experts 128 --moe-router-topk 8 "
    "--moe-ffn-hidden-size 768 --vocab-size 7999 --seq-length 4096"
)
_EP = {"ep": 8, "zero_stage": 1}
_TP = {"ep": 4, "tp": 2, "sequence_parallel": True, "zero_stage": 1, "micro_batch_size": 2}

MODELS = {
    "alltoall_seq": (_QWEN, [_TP]),
    "tp-extend-ep": (f"{_QWEN} --moe-tp-extend-ep", [_TP]),
    # The null CANN gathers only small routing maps, and without one no token would reach an expert.
    "allgather": (
        f"{_QWEN} --moe-token-dispatcher-type allgather --num-experts 8 --moe-router-topk 4 --num-layers 2 "
        "--hidden-size 4096 --seq-length 2048",
        [_EP, _TP],
    ),
}
