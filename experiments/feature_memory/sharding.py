"""Megatron's custom FSDP and optimizer instances, under MindSpeed-LLM."""

_LLAMA_3 = (
    "--num-layers 6 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
    "--num-query-groups 8 --vocab-size 128255 --seq-length 4096"
)
# With a small vocabulary the peak lies among the layers, and not at the loss.
_LLAMA_2 = (
    "--num-layers 8 --hidden-size 5120 --ffn-hidden-size 13824 --num-attention-heads 40 "
    "--num-query-groups 40 --vocab-size 31999 --seq-length 4096"
)
# HCCL has no reduction that also scales, and MindSpeed-LLM does not apply MindSpeed's patch for that.
_CUSTOM = (
    "--use-custom-fsdp --use-distributed-optimizer --no-gradient-accumulation-fusion "
    "--no-gradient-reduce-div-fusion --data-parallel-sharding-strategy"
)
_ZERO, _FULL = {"zero_stage": 1}, {"recompute": "full"}
_TP = {"tp": 2, "sequence_parallel": True}

MODELS = {
    "llama-3-8b custom FSDP": (f"{_LLAMA_3} {_CUSTOM} optim_grads_params", [_ZERO, _ZERO | _FULL | _TP]),
    "llama-2-13b custom FSDP": (f"{_LLAMA_2} {_CUSTOM} optim_grads_params", [_ZERO, _ZERO | _FULL]),
    "llama-2-13b optim_grads": (f"{_LLAMA_2} {_CUSTOM} optim_grads", [_ZERO]),
    "llama-2-13b optimizer instances": (
        f"{_LLAMA_2} --use-distributed-optimizer --num-distributed-optimizer-instances 2",
        [_ZERO],
    ),
}
