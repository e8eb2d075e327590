"""ALiBi's two masks."""

_MODEL = (
    "--num-layers 4 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 "
    "--num-query-groups 32 --vocab-size 31999 --seq-length 4096 --position-embedding-type alibi"
)
_TP = {"tp": 8, "sequence_parallel": True}

MODELS = {
    "row": (_MODEL, [_TP | {"micro_batch_size": 4}]),
    # Every layer builds the whole mask on the host, which is slow for long sequences.
    "square": (
        f"{_MODEL} --seq-length 1024 --square-alibi-mask --fill-neg-inf",
        [_TP | {"micro_batch_size": 16}],
    ),
}
