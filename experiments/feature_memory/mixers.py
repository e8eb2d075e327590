"""The delta net, sparse attention and LongCat's layers, at public models' widths."""

_SPEC = "--spec mindspeed_llm.tasks.models.spec.{}_spec layer_spec"
_DELTA_NET = (
    f"{_SPEC.format('qwen3_next')} --num-layers 4 --hidden-size 2048 --ffn-hidden-size 5120 "
    "--num-attention-heads 16 --num-query-groups 2 --kv-channels 256 --qk-layernorm --no-enable-linear-qkv "
    "--full-attention-interval 4 --linear-key-head-dim 128 --linear-value-head-dim 128 "
    "--linear-num-key-heads 16 --linear-num-value-heads 32 --mamba-chunk-size 64 --vocab-size 8191"
)
_LATENT = (
    "--num-layers 4 --multi-latent-attention --qk-pos-emb-head-dim 64 --qk-layernorm --kv-lora-rank 512 "
    "--mla-fa-without-pad --num-attention-heads 64 --num-query-groups 64 --hidden-size 6144 "
    "--ffn-hidden-size 12288 --vocab-size 8191 --seq-length 4096"
)
_SPARSE = (
    f"{_SPEC.format('deepseek')} {_LATENT} --qk-head-dim 192 --v-head-dim 256 --q-lora-rank 2048 "
    "--enable-dsa-indexer --index-n-heads 32 --index-topk 2048 --kv-channels 64"
)
_KERNEL = "--use-sparse-flash-attn --enable-mla-absorb --mla-mm-split"
_LONGCAT = (
    f"{_SPEC.format('longcat')} {_LATENT} --num-layers 2 --qk-head-dim 128 --v-head-dim 128 "
    "--q-lora-rank 1536 --num-experts 16 --num-zero-experts 8 --moe-router-topk 12 --moe-grouped-gemm "
    "--moe-ffn-hidden-size 2048 --moe-token-dispatcher-type alltoall"
)
_ZERO = {"zero_stage": 1}
_TP = {"tp": 2, "sequence_parallel": True, **_ZERO}
_FULL = {"recompute": "full"}

MODELS = {
    "delta net": (
        f"{_DELTA_NET} --seq-length 8192 --use-triton-gdn",
        [_ZERO, {**_ZERO, **_FULL, "micro_batch_size": 2}],
    ),
    "delta net in torch": (f"{_DELTA_NET} --seq-length 2048", [_ZERO]),
    "sparse": (
        f"{_SPARSE} {_KERNEL} --use-fused-lightning-indexer --index-topk-freq 2",
        [_TP, {**_TP, **_FULL, "micro_batch_size": 4}, {**_TP, "cp": 2, "cp_method": "all_gather"}],
    ),
    "sparse with an unfused indexer": (f"{_SPARSE} {_KERNEL}", [_TP]),
    "sparse as a mask": (f"{_SPARSE} --use-fused-lightning-indexer", [_TP]),
    "longcat": (_LONGCAT, [{**_TP, "ep": 8, "etp": 1}]),
}
