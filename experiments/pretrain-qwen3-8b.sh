#!/bin/bash
# A MindSpeed-LLM launch script, to try `raysearch inspect` and `raysearch plan` on.
export CUDA_DEVICE_MAX_CONNECTIONS=1
export HCCL_CONNECT_TIMEOUT=1800

NPUS_PER_NODE=8
NNODES=${NNODES:-2}
TP=8
PP=2
OUT=${OUT:-./qwen3-8b}

MODEL=(--use-mcore-models --num-layers 36 --hidden-size 4096 --ffn-hidden-size 12288 --num-attention-heads 32
       --group-query-attention --num-query-groups 8 --kv-channels 128 --qk-layernorm --swiglu
       --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
       --untie-embeddings-and-output-weights --padded-vocab-size 151936 --make-vocab-size-divisible-by 1)
KERNELS=(--bf16 --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb
         --attention-dropout 0 --hidden-dropout 0)
LAYOUT=(--tensor-model-parallel-size $TP --pipeline-model-parallel-size $PP --sequence-parallel
        --micro-batch-size 1)

torchrun --nproc_per_node $NPUS_PER_NODE --nnodes $NNODES --node_rank ${NODE_RANK:-0} \
    --master_addr ${MASTER_ADDR:-localhost} --master_port 6000 \
    pretrain_gpt.py "${MODEL[@]}" "${KERNELS[@]}" "${LAYOUT[@]}" \
    --seq-length 4096 --max-position-embeddings 4096 --global-batch-size 64 --train-iters 2000 --lr 1e-5 \
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path ./tokenizer --data-path ./data/text_document \
    --save "$OUT/checkpoints" --save-interval 500 | tee "$OUT/train-$(date +%F).log"
