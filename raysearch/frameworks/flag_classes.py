"""The class of every flag of Megatron-LM, MindSpeed and MindSpeed-LLM.

experiments/flag_classes.py holds these lists against a checkout's own parser.
"""

import fnmatch
import re
from functools import cache, lru_cache
from types import MappingProxyType
from typing import Literal

from raysearch.frameworks.architectures import ARCHITECTURE_FLAGS
from raysearch.frameworks.unmodelled import UNMODELLED
from raysearch.job.arguments import Arguments
from raysearch.workload.features import FEATURES

FlagClass = Literal["modelled", "without effect", "not modelled"]

MODELLED = MappingProxyType(
    {
        "the model": """
            num-layers encoder-num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels
            group-query-attention num-query-groups num-key-value-heads num-attention-heads-kv qk-layernorm
            qk-l2-norm add-qkv-bias disable-bias-linear normalization use-rms-norm swiglu geglu quick-geglu
            glu-activation gelu-tanh fc-type max-position-embeddings position-embedding-type
            no-position-embedding
            use-rotary-position-embeddings untie-embeddings-and-output-weights no-tie-embed-logits
            mtp-num-layers num-nextn-predict-layers mtp-use-repeated-layer mm-model""",
        "latent attention": """
            multi-latent-attention multi-head-latent-attention q-lora-rank kv-lora-rank v-head-dim
            qk-head-dim qk-nope-head-dim qk-pos-emb-head-dim qk-rope-head-dim""",
        "experts": """
            num-experts moe-router-topk moe-ffn-hidden-size moe-intermediate-size n-shared-experts
            moe-shared-expert-intermediate-size moe-layer-freq first-k-dense-replace
            moe-router-enable-expert-bias moe-token-dispatcher-type fix-router
            moe-router-force-load-balancing""",
        "kinds of layer": """
            window-attn-skip-freq attention-output-gate squared-relu add-dense-bias attn-logit-softcapping
            shared-expert-gate moe-shared-expert-gate moe-latent-size num-zero-experts
            full-attention-interval linear-attention-freq linear-num-key-heads linear-num-value-heads
            linear-key-head-dim linear-value-head-dim linear-conv-kernel-dim
            hybrid-layer-pattern hybrid-override-pattern mtp-hybrid-override-pattern hybrid-attention-ratio
            is-hybrid-model hybrid-mlp-ratio mamba-num-heads mamba-head-dim mamba-headdim mamba-state-dim
            mamba-d-state mamba-num-groups mamba-ngroups mamba-d-conv mamba-expand
            enable-dsa-indexer index-n-heads index-head-dim index-topk index-topk-freq index-topk-pattern
            index-skip-topk-offset dsa-indexer-n-heads dsa-indexer-head-dim dsa-indexer-topk
            dsa-indexer-topk-freq dsa-indexer-skip-topk-offset""",
        "the vocabulary": """
            vocab-size padded-vocab-size vocab-extra-ids tokenizer-type tokenizer-model
            tokenizer-name-or-path vocab-file merge-file""",
        "the batch": """
            seq-length encoder-seq-length global-batch-size micro-batch-size rampup-batch-size
            step-batch-size-schedule""",
        "the layout": """
            tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size sequence-parallel
            expert-model-parallel-size expert-tensor-parallel-size num-layers-per-virtual-pipeline-stage
            num-virtual-stages-per-pipeline-rank decoder-first-pipeline-num-layers
            decoder-last-pipeline-num-layers account-for-embedding-in-pipeline-split
            account-for-loss-in-pipeline-split pipeline-model-parallel-layout num-layer-list noop-layers
            pipeline-num-transformer-layers recompute-method recompute-num-layers recompute-activations
            checkpoint-activations enable-recompute-layers-per-pp-rank use-mc2 use-ascend-coc coc-mode
            coc-parallel-num coc-fused-kernel dist-train""",
        "precision and overlap": """
            bf16 fp16 grad-reduce-in-bf16 accumulate-allreduce-grads-in-fp32 main-grads-dtype
            overlap-grad-reduce overlap-param-gather no-overlap-p2p-communication""",
        "kernels": """
            transformer-impl attention-backend use-flash-attn use-fusion-attn-v2 attention-dropout
            hidden-dropout use-fused-rmsnorm use-fused-rotary-pos-emb no-rope-fusion
            no-bias-swiglu-fusion moe-grouped-gemm no-gradient-accumulation-fusion
            gemm-gradient-accumulation-fusion cross-entropy-loss-fusion cross-entropy-fusion-impl
            no-masked-softmax-fusion attention-softmax-in-fp32 apply-query-key-layer-scaling
            moe-router-dtype mla-fa-without-pad padded-base-length shape-order
            no-create-attention-mask-in-dataloader attention-mask-type cp-attention-mask-type
            tokenizer-padding-side""",
    }
)
"""Read into the model, the framework options or the layout. The features add their own."""

WITHOUT_EFFECT = MappingProxyType(
    {
        "the learning rate and the optimizer's constants": """
            lr lr-* min-lr warmup decoupled-* adam-* clip-grad *weight-decay* apply-wd-to-qk-layernorm
            *-opt-param-scheduler *loss-scale* hysteresis qk-clip* use-mup mup-*""",
        "initialization": """
            seed init-method-* embedding-init-method-std data-parallel-random-init use-cpu-initialization
            no-initialization init-model-with-meta-device te-rng-tracker lazy-mpu-init moe-use-upcycling
            moe-upcycling-granularity""",
        "how long it trains": """
            train-iters train-samples exit-* iterations-to-skip phase-transition-iterations
            decrease-batch-size-if-needed""",
        "checkpoints": """
            save save-* no-save-* load load-* no-load-* finetune pretrained-checkpoint *ckpt* async-save
            async-strategy *persistent-* *-tokenizer-model-from-checkpoint-args *-strict-fsdp-dtensor-load
            distrib-optim-fully-reshardable-mem-efficient verify-integrity replication* enable-msc disable-msc
            disable-save-tokenizer-assets model-type-hf enable-hf2mg-convert enable-mg2hf-convert
            only-convert-last-checkpoint mg-save-dir hf-save-dir hf-cfg-dir no-shared-storage""",
        "data": """
            *data-path *data-args-path *cache-path *dataset* dataloader-* data-per-class-fraction split
            mock-data num-workers no-mmap-bin-files no-data-sharding eod-mask-loss fim-*
            allow-ambiguous-pad-tokens no-shuffle padded-samples handler-name streaming json-keys map-keys
            split-sentences keep-newlines interleave-probs mix-strategy overwrite-cache cache-dir max-samples
            script-data-dir append-eod reward-tokens output-prefix workers n-subs merge-group-keys
            enable-share-memory mm-data""",
        "tokenizers and prompts": """
            *tokenizer* tiktoken-* trust-remote-code use-gigatoken *chat-template prompt-type* *-thinking
            reasoning-effort make-vocab-size-divisible-by *pad-vocab-size*""",
        "logs and profiles": """
            log-* logging-level tensorboard-* wandb-* use-wandb *one-logger* app-tag-* otel-* timing-log-*
            no-barrier-with-level-1-timing *straggler* config-logger-dir profile profile-* *pytorch-profiler*
            record-shapes nvtx-ranges record-memory-history memory-snapshot-path op-cal-tflops
            async-log-allreduce moe-per-layer-logging print-expert-load run-workload-inspector-server
            dump-param-to-param-group-map gpu-sniff-test-interval mm-tool""",
        "checks and recovery": """
            check-* no-check-for-nan-in-loss-and-grad rerun-mode result-rejected-tracker-filename test-mode
            error-injection-* fault-injector-* inprocess-* *flight-recorder-* enable-ft-package
            calc-ft-timeouts ft-num-warmup-iters adlr-autoresume* ttp-* enable-hbmfault-repair
            enable-worker-reboot enable-elastic-training""",
        "evaluation and inference": """
            eval-* start-eval-at-iter *validation* *inference* flash-decode max-tokens-to-oom *-prefill
            cache-mla-latents decode-only-cuda-graphs use-legacy-static-engine num-speculative-tokens
            use-same-sampling-seed-across-dp-ranks task top-p top-k temperature max-length max-new-tokens
            add-eos-token use-kv-cache history-turns evaluation-batch-size greedy instruction-template
            max-eval-samples broadcast alternative-prompt origin-postprocess chain-of-thought""",
        "the launch and the host": """
            h help nnodes nproc-per-node node-rank local-rank master-addr master-port distributed-backend
            distributed-timeout-* disable-gloo-* hccl-slice-size tp-comm-bootstrap-backend *manual-gc*
            train-sync-interval enable-experimental fake-process-group additional-config""",
        "constants within a layer": """
            rotary-* *rope-scaling* rope-type rope-theta rope-factor mrope-section no-rope-freq use-glm-rope
            yarn-* no-yarn-* *mscale* beta-fast beta-slow *-freq-factor long-factor short-factor
            dynamic-factor longrope-freqs-type original-max-position-embeddings norm-epsilon
            apply-layernorm-1p add-rmsnorm-offset scale-depth scale-emb dim-model-base *-multiplier-scale
            input-embeds-norm query-pre-attn-scalar enable-mla-scale-* glu-linear-offset
            activation-func-clamp-value mtp-loss-scaling-factor calculate-per-token-loss""",
        "how a router chooses": """
            moe-router-load-balancing-type moe-router-score-function moe-router-pre-softmax
            moe-router-topk-scaling-factor n-group topk-group
            moe-router-bias-update-rate moe-router-quantile-balancing-ema
            routed-scaling-factor norm-topk-prob moe-*-loss-coeff seq-aux use-global-aux-loss input-jitter
            moe-input-jitter-eps moe-revert-type-after-topk topk-softmax-in-fp32 router-gating-in-fp32
            moe-enable-routing-replay moe-apply-probs-on-input""",
        "small vectors, and kernels that cost about the same": """
            add-output-layer-bias skip-bias-add no-post-layer-norm openai-gelu
            apply-residual-connection-post-layernorm input-layernorm-in-fp32
            rmsnorm-weight-in-fp32 init-norm-weight-in-fp32 no-bias-gelu-fusion no-bias-dropout-fusion
            no-persist-layer-norm fused-residual-rmsnorm use-te-activation-func moe-router-fusion
            use-fused-weighted-squared-relu moe-use-legacy-grouped-gemm moe-use-grouped-tensor
            moe-single-grouped-* moe-permutation-async-comm mla-mm-split mla-down-proj-fusion
            flash-attention-version megatron-cp-in-bnsd kv-head-repeat-before-uly-alltoall mtp-hsm
            mtp-detach-heads mtp-standalone disable-bf16-reduced-precision-matmul
            *-clone-scatter-output-in-embedding *-align-grad-reduce no-align-param-gather
            ddp-average-in-collective ddp-pad-buckets-for-high-nccl-busbw no-gradient-reduce-div-fusion
            param-and-grad-buffer-pad reset-bucket-group-order high-priority-stream-groups
            use-multiparameter-pipeline-model-parallel""",
        "retired flags": """
            use-mcore-models batch-size model-parallel-size *-async-tensor-model-parallel-allreduce
            no-scatter-gather-tensors-in-pipeline moe-extended-tp onnx-safe""",
        "what only the legacy models read": "use-fused-swiglu fp16-lm-cross-entropy",
        "small settings of the newer mixers, and sizes of what is a black box or is refused": """
            *mamba-* linear-* gdp-* use-triton-gdn partial-rotary-factor no-enable-linear-qkv *dsa-* index-*
            *indexer* use-dsa-absorb enable-mla-absorb use-sparse-flash-attn use-fused-sparse-flash-attention
            scale-fmt apply-rope-no-in-complex compress-ratios compress-rope-theta max-batch-size
            original-seq-len o-groups o-lora-rank sliding-window-size *mhc* hc-* cla-share-factor retro-*
            retriever-* biencoder-* ict-* *bert-* query-in-block-prob use-one-sent-docs embedding-path
            sample-rate mask-* short-seq-prob vision-* swin-* dino-* img-w num-channels num-classes patch-dim
            classes-fraction head-lr-mult iter-per-epoch encoder-tensor-model-parallel-size""",
    }
)
"""Patterns of flags that move a steady step's time and memory by less than about 1%."""

_NOT_MODELLED = " ".join(word for each in UNMODELLED for word in each.flags)


@cache
def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


@lru_cache(maxsize=4096)
def class_of(flag: str) -> FlagClass | None:
    """None for a flag that neither framework has. A modelled flag may have values that are not."""
    spelled = (name for feature in FEATURES for name in (*feature.spelling.values(), *feature.also_reads))
    if flag in (*" ".join(MODELLED.values()).split(), *spelled, *ARCHITECTURE_FLAGS):
        return "modelled"
    partial = (name for feature in FEATURES for name in feature.not_modelled_with)
    if flag in partial or _any_of(_NOT_MODELLED).match(flag):
        return "not modelled"
    return "without effect" if _any_of(" ".join(WITHOUT_EFFECT.values())).match(flag) else None


def unknown_flags_note(args: Arguments) -> str | None:
    """Names the flags that neither framework has, such as those of the user's fork."""
    if not (unknown := [f"--{flag[:60]}" for flag in args if not class_of(flag)]):
        return None
    return f"not known, and taken to change neither time nor memory: {', '.join(unknown)}"
