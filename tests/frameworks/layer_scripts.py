"""The flags of models with several kinds of layer: at their real sizes, and small enough to search."""

from raysearch.inputs.request import read_request

LLM_SPEC = "--spec mindspeed_llm.tasks.models.spec.{}_spec layer_spec --use-flash-attn"
HYBRID_SPEC = "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
MAMBA_SPEC = "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
COMMON = (
    "--bf16 --normalization RMSNorm --seq-length 1024 --global-batch-size 64 --position-embedding-type rope"
)
UNTIED = "--untie-embeddings-and-output-weights"
PLAIN = f"--disable-bias-linear {UNTIED}"
GROUPS = "--group-query-attention --num-query-groups"

_QWEN3_NEXT = f"""{PLAIN} --swiglu --num-layers 48 --hidden-size 2048 --ffn-hidden-size 5120
    --vocab-size 151936 --num-attention-heads 16 {GROUPS} 2 --kv-channels 256 --qk-layernorm
    --num-experts 512 --moe-router-topk 10 --moe-ffn-hidden-size 512"""
_DEEPSEEK = f"""{PLAIN} --swiglu --hidden-size 7168 --ffn-hidden-size 18432 --vocab-size 129280
    --num-attention-heads 128 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm
    --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048
    --moe-shared-expert-intermediate-size 2048"""
NEMOTRON_H = "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-M-M-M-M-"

REAL = {
    "qwen3-next on MindSpeed-LLM": f"""{_QWEN3_NEXT} {LLM_SPEC.format("qwen3_next")}
        --full-attention-interval 4 --linear-num-key-heads 16 --linear-num-value-heads 32
        --linear-key-head-dim 128 --linear-value-head-dim 128 --n-shared-experts 1 --shared-expert-gate""",
    "qwen3-next on Megatron": f"""{_QWEN3_NEXT} --experimental-attention-variant gated_delta_net
        --linear-attention-freq 4 --attention-output-gate --moe-shared-expert-intermediate-size 512
        --moe-shared-expert-gate""",
    "deepseek-v3.2 on MindSpeed-LLM": f"""{_DEEPSEEK} {LLM_SPEC.format("deepseek")} --enable-dsa-indexer
        --num-layers 64 --noop-layers 7,62,63 --first-k-dense-replace 3 --moe-layer-freq 1""",
    "deepseek-v3.2 on Megatron": f"""{_DEEPSEEK} --num-layers 61 --moe-layer-freq ([0]*3+[1]*58)
        --experimental-attention-variant dsa --dsa-indexer-n-heads 64 --dsa-indexer-head-dim 128
        --dsa-indexer-topk 2048""",
    "gpt-oss-120b": f"""{UNTIED} --quick-geglu --num-layers 36 --hidden-size 2880 --ffn-hidden-size 2880
        --num-attention-heads 64 {GROUPS} 8 --kv-channels 64 --vocab-size 201088 --num-experts 128
        --moe-router-topk 4 --softmax-type learnable --window-size 127,0 --window-attn-skip-freq 2""",
    "gemma-2-9b": f"""--disable-bias-linear {LLM_SPEC.format("gemma2")} --gelu-tanh --post-norm
        --num-layers 42 --hidden-size 3584 --ffn-hidden-size 14336 --num-attention-heads 16 {GROUPS} 8
        --kv-channels 256 --vocab-size 256000 --interleave-sliding-window 4096
        --output-logit-softcapping 30.0""",
    "nemotron-h-56b": f"""{PLAIN} {HYBRID_SPEC} --hybrid-layer-pattern {NEMOTRON_H} --squared-relu
        --hidden-size 8192 --ffn-hidden-size 32768 --num-attention-heads 64 {GROUPS} 8 --vocab-size 131072
        --mamba-state-dim 256 --position-embedding-type none""",
    "minimax-m2": f"""{PLAIN} {LLM_SPEC.format("minimax")} --swiglu --num-layers 64 --noop-layers 62,63
        --hidden-size 3072 --ffn-hidden-size 1536 --num-attention-heads 48 {GROUPS} 8 --kv-channels 128
        --qk-layernorm --vocab-size 200064 --num-experts 256 --moe-router-topk 8 --moe-layer-freq -1
        --first-k-dense-replace -1 --moe-router-enable-expert-bias""",
    "longcat-flash": f"""{PLAIN} {LLM_SPEC.format("longcat")} --swiglu --num-layers 28 --hidden-size 6144
        --ffn-hidden-size 12288 --num-attention-heads 64 --multi-latent-attention --q-lora-rank 1536
        --kv-lora-rank 512 --vocab-size 131072 --num-experts 512 --num-zero-experts 256 --moe-router-topk 12
        --moe-ffn-hidden-size 2048 --moe-router-enable-expert-bias""",
}

TINY = (
    f"{PLAIN} --swiglu --hidden-size 1024 --ffn-hidden-size 2048 --num-attention-heads 16 --vocab-size 32000"
)
EXPERTS = "--num-experts 8 --moe-token-dispatcher-type alltoall"
LATENT = "--multi-latent-attention --q-lora-rank 256 --kv-lora-rank 128"
DELTA_NET = (
    "--linear-num-key-heads 8 --linear-num-value-heads 8 --linear-key-head-dim 64 --linear-value-head-dim 64"
)
INDEXER = "--dsa-indexer-n-heads 8 --dsa-indexer-head-dim 64 --dsa-indexer-topk 256"
PP = "--pipeline-model-parallel-size"
LLM = "--use-flash-attn --no-shared-storage"

SMALL = {
    "windows": "--num-layers 22 --window-size 127,0 --window-attn-skip-freq 6",
    "listed windows": f"--num-layers 12 --window-size 127,0 --window-attn-skip-freq [1,1,0]*4 {EXPERTS} "
    "--moe-layer-freq 2",
    "delta net": "--num-layers 22 --experimental-attention-variant gated_delta_net --attention-output-gate "
    f"--linear-attention-freq 4 {EXPERTS}",
    "shared indexers": f"--num-layers 22 {LATENT} --experimental-attention-variant dsa {INDEXER} "
    "--dsa-indexer-topk-freq 4 --dsa-indexer-skip-topk-offset 3",
    "bars": f"{HYBRID_SPEC} --hybrid-layer-pattern M-M*E|M-M-M*E|MEM-|M*E-M-/*-/*- {EXPERTS} {PP} 2",
    "old pattern": f"{MAMBA_SPEC} --num-layers 12 --hybrid-override-pattern M-M*-M-M*-M-",
    "ratios": f"{MAMBA_SPEC} --num-layers 24 --hybrid-attention-ratio 0.1 --hybrid-mlp-ratio 0.5",
    "mamba on MindSpeed-LLM": f"{LLM_SPEC.format('mamba')} --num-layers 20 --mamba-expand 2",
    "interval": f"{LLM_SPEC.format('qwen3_next')} --num-layers 24 --full-attention-interval 4 {DELTA_NET}",
    "interval with no-ops": f"{LLM_SPEC.format('qwen3_next')} --num-layers 24 --noop-layers 0,23 {PP} 4 "
    f"--full-attention-interval 4 {DELTA_NET}",
    "gemma": f"{LLM_SPEC.format('gemma2')} --num-layers 26 --post-norm --interleave-sliding-window 512",
    "glm": f"{LLM_SPEC.format('deepseek')} --num-layers 22 {LATENT} --enable-dsa-indexer --index-topk 256 "
    f"--index-topk-freq 4 --index-skip-topk-offset 3 {EXPERTS} --first-k-dense-replace 3 --moe-layer-freq 1",
    "marked indexers": f"{LLM_SPEC.format('deepseek')} --num-layers 14 {LATENT} --enable-dsa-indexer "
    "--index-topk 256 --index-topk-pattern FFSFSSFSFFSFSF",
    "alternating on MindSpeed-LLM": f"{LLM} --num-layers 22 {EXPERTS} --first-k-dense-replace 1 "
    "--moe-layer-freq 2",
    "leading dense": f"{LLM} --num-layers 22 {EXPERTS} --first-k-dense-replace 3 --moe-layer-freq 1",
}
SMALL = {name: f"{TINY} {flags}" for name, flags in SMALL.items()}


def request_of(flags, program="pretrain_gpt.py"):
    return read_request(f"torchrun --nproc_per_node 16 {program} {COMMON} {flags}".split(), {})[0]
