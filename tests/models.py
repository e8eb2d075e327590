"""Tiny models that between them have every feature, and other values that many tests need."""

from raysearch.job import Experts, FrameworkOptions, Job, LatentAttention, Model, Workload
from raysearch.job.presets import PRESETS
from raysearch.journal.records import Setup
from raysearch.search.confirm import Confirmed
from raysearch.search.ranking import sort_candidates
from raysearch.search.results import as_result

LLAMA = Model(
    num_layers=4,
    hidden_size=64,
    num_attention_heads=4,
    num_query_groups=2,
    ffn_hidden_size=192,
    vocab_size=512,
)
QWEN = LLAMA.replace(qk_norm=True, qkv_bias=True, head_dim=32)
GEMMA = LLAMA.replace(activation="geglu", num_query_groups=1, tied_embeddings=True)
GPT = LLAMA.replace(
    num_query_groups=None,
    activation="gelu",
    norm="layer",
    learned_positions=256,
    tied_embeddings=True,
    linear_bias=True,
)
MIXTRAL = LLAMA.replace(experts=Experts(count=4, topk=2, ffn_hidden_size=64))
DEEPSEEK = LLAMA.replace(
    num_query_groups=None,
    experts=Experts(count=8, topk=2, ffn_hidden_size=32, shared_ffn_hidden_size=64, leading_dense_layers=1),
    latent_attention=LatentAttention(q_lora_rank=48, kv_lora_rank=32, rope_head_dim=8, v_head_dim=16),
)
TINY = {"llama": LLAMA, "qwen": QWEN, "gemma": GEMMA, "gpt": GPT, "mixtral": MIXTRAL, "deepseek": DEEPSEEK}
HYBRIDS = {
    "halves": LLAMA.replace(
        mixers=("attention", "none", "none", "none"),
        mlps=("none", "dense", "experts", "dense"),
        experts=MIXTRAL.experts,
        activation="relu2",
        positions="none",
    ),
    "gated": QWEN.replace(
        attention_gate=True,
        mlps=("experts", "dense"),
        experts=MIXTRAL.experts.replace(shared_ffn_hidden_size=64, shared_gate=True),
    ),
    "bounded": GEMMA.replace(post_norms=True, capped_logits=True, projection_bias=True),
    "windowed": LLAMA.replace(mixers=("window", "attention"), sliding_window=32),
}

LLAMA_8B = Model(
    num_layers=32,
    hidden_size=4096,
    num_attention_heads=32,
    num_query_groups=8,
    ffn_hidden_size=14336,
    vocab_size=128256,
)
FUSED = FrameworkOptions(fused_kernels=True, overlap_grad_reduce=True, overlap_param_gather=True)
SETUP = Setup(device="cuda", device_name="NVIDIA A100", software="test", busy_devices=8)


def workload(model=LLAMA, seq_length=128, global_batch_size=4, dtype="fp32", **more):
    return Workload(
        model=model, seq_length=seq_length, global_batch_size=global_batch_size, dtype=dtype, **more
    )


def job(work, devices, hardware="cpu", **more):
    return Job(name="test", workload=work, devices=devices, hardware=PRESETS[hardware], **more)


def large_job(model=LLAMA_8B, devices=16, global_batch_size=64, hardware="a100", **more):
    return job(workload(model, 4096, global_batch_size, "bf16", stack=FUSED), devices, hardware, **more)


def ranked(estimator, space, top, runs=(), baseline=None, confirmed=None):
    ranking = sort_candidates(estimator, space, top, runs, baseline)
    return as_result(estimator, space, ranking, top, confirmed or Confirmed())


VIT = {"hidden_size": 48, "num_attention_heads": 4, "ffn_hidden_size": 96, "patch_size": 4, "image_size": 16}
QWEN_VL = LLAMA.replace(
    tied_embeddings=True,
    vision=VIT
    | {"num_layers": 3, "any_size": True, "window": 6, "full_attention_layers": [1], "norm": "rms"}
    | {
        "projector": {"merge": 2, "norm": True, "ffn_hidden_size": 64},
        "images": {"per_sample": 2, "tokens_per_tile": 4},
    },
)
LLAVA = LLAMA.replace(
    vision=VIT | {"num_layers": 2, "class_token": True, "projector": {"ffn_hidden_size": 64}}
)
