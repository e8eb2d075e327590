"""ALiBi, CoC and unfused SwiGLU."""

_MODEL = (
    "--num-layers 4 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 "
    "--num-query-groups 32 --vocab-size 31999 --seq-length 4096"
)
_ALIBI = f"{_MODEL} --position-embedding-type alibi"
_TP = {"tp": 8, "sequence_parallel": True, "micro_batch_size": 4}

MODELS = {
    "alibi": (_ALIBI, [_TP]),
    # Every layer builds the whole mask on the host, which is slow for long sequences.
    "square alibi": (
        f"{_ALIBI} --seq-length 1024 --square-alibi-mask --fill-neg-inf",
        [_TP | {"micro_batch_size": 16}],
    ),
    "coc": (f"{_MODEL} --use-ascend-coc --coc-parallel-num 4", [_TP | {"tp_overlap": True}]),
    "unfused swiglu": (f"{_MODEL} --no-bias-swiglu-fusion", [_TP]),
}
