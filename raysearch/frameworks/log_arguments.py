"""Turns the block of arguments that Megatron prints back into the flags that its user passed.

The block has every default, and the values that validation derived. Both are left out, and so is all that
changes neither time nor memory, which is where a secret would be.
"""

import fnmatch
import math
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType

from raysearch.frameworks import hybrid
from raysearch.frameworks.flag_classes import class_of
from raysearch.frameworks.layer_patterns import DELTA_NET, INTERVAL, SPARSE
from raysearch.frameworks.switches import flags_of, switched_on
from raysearch.frameworks.unmodelled import UNMODELLED
from raysearch.job.arguments import Arguments

Block = Mapping[str, str]
"""Each argument's name, with its value as Python printed it."""

HIDDEN = "..."
"""Stands for a path or an address."""


def _pairs(text: str) -> Mapping[str, str]:
    return MappingProxyType(dict(word.split("=") for word in text.split()))


# Any other argument is unset while it is None, False, zero or empty.
_DEFAULTS = _pairs(
    """
    tensor_model_parallel_size=1 pipeline_model_parallel_size=1 context_parallel_size=1
    expert_model_parallel_size=1 decoder_first_pipeline_num_layers=None decoder_last_pipeline_num_layers=None
    recompute_num_layers=None num_distributed_optimizer_instances=1 cp_comm_type=p2p
    num_query_groups=1 position_embedding_type=learned_absolute normalization=LayerNorm img_h=224
    kv_lora_rank=32 qk_head_dim=128 qk_pos_emb_head_dim=64 v_head_dim=128
    moe_layer_freq=1 moe_router_topk=2 moe_token_dispatcher_type=allgather moe_token_drop_policy=probs
    attention_dropout=0.1 hidden_dropout=0.1 attention_backend=auto transformer_impl=transformer_engine
    cross_entropy_fusion_impl=native mlp_chunks_for_training=1
    cuda_graph_impl=none cuda_graph_scope=full cuda_graph_warmup_steps=3
    fp8_recipe=delayed fp8_interval=1 fp8_amax_history_len=1 fp8_amax_compute_algo=most_recent
    fp4_recipe=nvfp4 num_layers_at_start_in_bf16=1 num_layers_at_end_in_bf16=1
    optimizer=adam optimizer_offload_fraction=1.0
    main_grads_dtype=fp32 main_params_dtype=fp32 exp_avg_dtype=fp32 exp_avg_sq_dtype=fp32
    min_offloaded_tensor_size=1048576 activation_offload_fraction=1.0 muon_num_ns_steps=5
    outer_dp_sharding_strategy=no_shard megatron_fsdp_version=1 megatron_fsdp_main_params_dtype=fp32

    optimization_level=2 optimizer_selection=fused_adamw ai_framework=pytorch
    context_parallel_algo=megatron_cp_algo cp_window_size=1 attention_mask_type=causal shape_order=SBH
    coc_mode=-1 coc_parallel_num=1 tp_x=1 tp_y=1 pre_tockens=1048576 padded_base_length=128
    tokenizer_padding_side=right pad_to_multiple_of=8 fix_sub_seq_length=-1 output_layer_slice_num=1
    loss_compute_mode=default loss_chunk_size=1024 moe_zero_memory=disable
    shared_expert_gate_output_dimension=1 swap_optimizer_times=16
    swap_modules=input_norm,self_attention,post_attention_norm lora_r=16 lora_alpha=32
    lu_lora_lr=1.25e-06 lu_lora_lr_ratio=1.0
    adaptive_recompute_device_size=-1 ampipe_degree=1 compress_dense=disable ckpt_format=torch_dist

    softmax_type=vanilla dsa_indexer_topk_freq=1 index_topk_freq=1 index_skip_topk_offset=2
    """
)
_FLAG_IF_FALSE = _pairs(
    """
    add_bias_linear=disable-bias-linear add_position_embedding=no-position-embedding
    apply_rope_fusion=no-rope-fusion bias_swiglu_fusion=no-bias-swiglu-fusion
    masked_softmax_fusion=no-masked-softmax-fusion overlap_p2p_comm=no-overlap-p2p-communication
    gradient_accumulation_fusion=no-gradient-accumulation-fusion tie_embed_logits=no-tie-embed-logits
    create_attention_mask_in_dataloader=no-create-attention-mask-in-dataloader
    tp_comm_overlap_ag=disable-tp-comm-overlap-ag tp_comm_overlap_rs=disable-tp-comm-overlap-rs
    tp_comm_bulk_dgrad=disable-tp-comm-bulk-dgrad tp_comm_bulk_wgrad=disable-tp-comm-bulk-wgrad
    fp8_wgrad=no-fp8-wgrad tokenizer_not_use_fast=tokenizer-not-use-fast
    pin_cpu_grads=no-pin-cpu-grads pin_cpu_params=no-pin-cpu-params muon_split_qkv=muon-no-split-qkv
    torch_fsdp2_reshard_after_forward=torch-fsdp2-no-reshard-after-forward
    use_mamba_mem_eff_path=disable-mamba-mem-eff-path
    """
)
_OTHER_SPELLING = _pairs(
    """
    fp8=fp8-format fp4=fp4-format nccl_ub=use-nccl-ub deprecated_use_mc2=use-mc2
    microbatch_group_size_per_vp_stage=microbatch-group-size-per-virtual-pipeline-stage
    overlap_p2p_comm_warmup_flush=overlap-p2p-communication-warmup-flush
    """
)
_FLEX = "moe-token-dispatcher-type=flex"
_MODELLED_SETTINGS = MappingProxyType(
    {
        "muon-*": "optimizer=.*muon",
        "dpo-*": "stage=dpo",
        "lora-*": "lora-target-modules=.+",
        "moe-flex-*": _FLEX,
        "moe-*ep-num-sms": _FLEX,
        "moe-token-drop-policy": "moe-expert-capacity-factor",
        "cuda-graph-*": "cuda-graph-impl!=none enable-cuda-graph external-cuda-graph",
        "data-parallel-sharding-strategy": "use-megatron-fsdp use-custom-fsdp",
        "linear-[nkvc]*": f"{hybrid.SWITCHES} {DELTA_NET} {INTERVAL}",
        "mamba-*": f"{hybrid.SWITCHES} {INTERVAL}",
        "index-*": SPARSE,
        "dsa-*": f"{hybrid.SWITCHES} {SPARSE}",
    }
)
"""Flags whose defaults are not listed here, with the switches without which they do nothing."""
_LISTS = (
    *("moe_layer_freq", "linear_attention_freq", "window_attn_skip_freq"),
    *("pipeline_num_transformer_layers", "pipeline_model_parallel_layout"),
)
_HYBRID_PATTERN = re.compile(r"(mtp_)?hybrid_(layer|override)_pattern=(?!--)[A-Z*+|/-]+")
# They cost nothing, but say whose script it was, what a layout must keep, or that there is a checkpoint.
_TELLING = re.compile(
    r"save|load|finetune|no-load-optim|ckpt-format|tokenizer-not-use-fast|no-shared-storage"
    r"|rope-scaling-type|moe-router-load-balancing-type|moe-permutation-async-comm"
)
# The block already holds what these loaded.
_ALREADY_LOADED = ("use_checkpoint_args", "use_mp_args_from_checkpoint_args", "yaml_cfg")
_VIRTUAL_STAGES = "num_virtual_stages_per_pipeline_rank"
_UNSET = re.compile(r"None|False|0|0\.0|")
_DTYPES = _pairs("torch.float32=fp32 torch.float16=fp16 torch.bfloat16=bf16 torch.uint8=fp8")
_PLAIN = re.compile(r"[\w.,:+*|()\[\] -]*", re.ASCII)
_PATH = re.compile(r"(.*[-_])?(save|load|path|file|dir|cfg|config|model|checkpoint)")
_ONLY_ON_ASCEND = re.compile(
    "optimization_level|ai_framework|npu_deterministic|use_fused_(rmsnorm|swiglu|rotary_pos_emb)"
    "|swap_(optimizer|attention)|context_parallel_algo"
)
_FEWEST_IN_A_WHOLE_BLOCK = 100


def is_excerpt(block: Block) -> bool:
    return len(block) < _FEWEST_IN_A_WHOLE_BLOCK


def is_on_ascend(block: Block) -> bool | None:
    """Whether MindSpeed printed it. None for an excerpt that does not show it."""
    if any(map(_ONLY_ON_ASCEND.fullmatch, block)):
        return True
    return None if is_excerpt(block) else False


def world_size_in(block: Block) -> int | None:
    degrees = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    model_parallel = math.prod(_size(block, name) or 1 for name in degrees)
    return _size(block, "world_size") or _size(block, "data_parallel_size") * model_parallel or None


def flags_named_in(block: Block) -> list[str]:
    """Those that it shows to be on or off."""
    return [_FLAG_IF_FALSE.get(name) or _flag(name) for name in _completed(block)]


def _flag(name: str) -> str:
    return _OTHER_SPELLING.get(name, name.replace("_", "-"))


def _size(block: Block, name: str) -> int:
    """0 if it is not shown."""
    text = block.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _completed(block: Block) -> Block:
    """An excerpt may keep what validation derived, and lack the argument that it came from."""
    implied = {"max_position_embeddings": block.get("seq_length", "None")}
    if dtype := _DTYPES.get(block.get("params_dtype", "")):
        implied |= {name: str(name == dtype) for name in ("bf16", "fp16")}
    if 1 < _size(block, "num_query_groups") < _size(block, "num_attention_heads"):
        implied["group_query_attention"] = "True"
    if "virtual_pipeline_model_parallel_size" in block and not _size(block, _VIRTUAL_STAGES):
        pp, vpp = (_size(block, f"{kind}pipeline_model_parallel_size") for kind in ("", "virtual_"))
        layers = _size(block, "num_layers") // (pp * vpp) if pp and vpp > 1 else None
        implied |= {"num_layers_per_virtual_pipeline_stage": str(layers), _VIRTUAL_STAGES: "None"}
    return {**implied, **block} if is_excerpt(block) else block


def is_before_core(block: Block) -> bool:
    """Whether it is of a Megatron from before megatron-core's models, or of a fork of one."""
    return is_on_ascend(block) is False and not block.keys() & {"spec", "attention_backend"}


def flags_in(block: Block, vocab_size: int | None = None) -> list[str]:
    """`vocab_size` is the tokenizer's, which is printed after the block."""
    values = {name: _as_typed(name, text) for name, text in _completed(block).items()}
    passed = {name: values[name] for name in values.keys() - set(_derived(values))}
    if vocab_size and values.get("tokenizer_type") != "NullTokenizer":
        passed["vocab_size"] = str(vocab_size)
    if values.get("use_layer_wise_distributed_optimizer") == "True":
        # Validation has turned Muon's ZeRO-1 into this.
        passed["use_distributed_optimizer"] = "True"
    if is_before_core(block):
        # Its own layers had fused kernels, and flash attention only on request.
        flash = any(name.startswith("use_flash_attn") and text == "True" for name, text in block.items())
        passed |= {"transformer_impl": "None", "attention_backend": "auto" if flash else "unfused"}
    args = Arguments(word for name in sorted(passed) for word in _words(name, passed[name]))
    return list(args.without(*_idle_settings(args)).words)


def _idle_settings(args: Arguments) -> list[str]:
    """Those of features that are off. Every release adds some, with defaults that are not listed here."""
    on = [each for each in UNMODELLED if switched_on(args, each.switches)]
    switches = [flag for each in UNMODELLED for flag in flags_of(each.switches)]
    settings = [pattern for each in UNMODELLED for pattern in each.settings.split()]
    in_use = [*switches, *(pattern for each in on for pattern in each.settings.split())]

    def matching(patterns: list[str]) -> set[str]:
        return {flag for pattern in patterns for flag in fnmatch.filter(args, pattern)}

    off = [pattern for pattern, switch in _MODELLED_SETTINGS.items() if not switched_on(args, switch)]
    unmodelled = [flag for flag in matching(settings) - matching(in_use) if class_of(flag) == "not modelled"]
    return [*matching(off), *unmodelled]


def _as_typed(name: str, text: str) -> str:
    """A value as it stands on a command line."""
    if name in _LISTS:
        return text.replace(" ", "")
    if name == "noop_layers" and (places := re.findall(r"\d{1,9}", text)):
        return ",".join(sorted(places, key=int))
    if name.startswith("cuda_graph_") and (members := re.findall(r"CudaGraph[A-Za-z]+\.(\w+)", text)):
        return " ".join(members)
    if text[:1] in ("[", "(") or text == "set()":
        items = re.findall(r"[^\s,'\"]+", text.removeprefix("set")[1:-1])
        return ("," if name == "window_size" else " ").join(items)
    return _DTYPES.get(text, text.removeprefix("AttnBackend."))


def _words(name: str, value: str) -> list[str]:
    if name in _FLAG_IF_FALSE:
        return [f"--{_FLAG_IF_FALSE[name]}"] if value == "False" else []
    is_unset = value in ("None", "", _DEFAULTS[name]) if name in _DEFAULTS else _UNSET.fullmatch(value)
    flag = _flag(name)
    if is_unset or name in _ALREADY_LOADED or not _matters(flag):
        return []
    if value == "True":
        return [f"--{flag}"]
    if _HYBRID_PATTERN.fullmatch(f"{name}={value}"):
        return [f"--{flag}", value]
    is_plain = _PLAIN.fullmatch(value) and not _PATH.fullmatch(name) and "--" not in value
    return [f"--{flag}", *(value.split() if is_plain else [HIDDEN])]


@lru_cache(maxsize=4096)
def _matters(flag: str) -> bool:
    return bool(_TELLING.fullmatch(flag)) or class_of(flag) in ("modelled", "not modelled")


def _derived(values: Block) -> Iterator[str]:
    """The arguments that validation set, or that it would have set to what they are."""

    def on(*names: str) -> bool:
        return any(not _UNSET.fullmatch(values.get(name, "")) for name in names)

    def same(name: str, other: str) -> bool:
        return values.get(name) == values.get(other)

    width, heads, hidden = (
        _size(values, name) for name in ("kv_channels", "num_attention_heads", "hidden_size")
    )
    ascend = bool(is_on_ascend(values))
    derived = {
        "encoder_num_layers": on("num_layers"),
        "encoder_seq_length": on("seq_length"),
        "kv_channels": width * heads == hidden,
        "add_qkv_bias": on("add_bias_linear"),
        "apply_rope_fusion": values.get("position_embedding_type") != "rope",
        "attention_softmax_in_fp32": on("apply_query_key_layer_scaling"),
        "accumulate_allreduce_grads_in_fp32": on("bf16"),
        "global_batch_size": on("step_batch_size_schedule"),
        # Megatron-DeepSpeed's dense models have one expert.
        "num_experts": values.get("num_experts") == "1" and "deepspeed" in values,
        "moe_ffn_hidden_size": same("moe_ffn_hidden_size", "ffn_hidden_size"),
        "moe_router_load_balancing_type": not on("num_experts"),
        "expert_tensor_parallel_size": same("expert_tensor_parallel_size", "tensor_model_parallel_size"),
        "tensor_parallel_num_weight_shards": values.get("gtp_weight_remat_size", "1") == "1",
        "expert_tensor_parallel_num_weight_shards": values.get("expert_gtp_weight_remat_size", "1") == "1",
        "moe_shared_expert_intermediate_size": on("n_shared_experts"),
        "moe_shared_expert_overlap": on("moe_alltoall_overlap_comm", "moe_alltoall_mc2"),
        "moe_permute_fusion": on("use_fused_moe_token_permute_and_unpermute"),
        "overlap_p2p_comm": not on("virtual_pipeline_model_parallel_size"),
        "num_layers_per_virtual_pipeline_stage": on("pipeline_model_parallel_layout"),
        "num_virtual_stages_per_pipeline_rank": on("pipeline_model_parallel_layout"),
        "hybrid_override_pattern": on("hybrid_layer_pattern"),
        "use_custom_fsdp": on("use_megatron_fsdp"),
        "cpu_offloading": on("cpu_offloading_num_layers"),
        "use_ascend_mc2": on("deprecated_use_mc2"),
        "variable_seq_lengths": on("no_pad_to_seq_lengths"),
        "shape_order": on("reset_attention_mask"),
        "create_attention_mask_in_dataloader": ascend,
    }
    yield from (name for name, is_derived in derived.items() if is_derived)
    if not on("tp_comm_overlap"):
        yield from (name for name in values if name.startswith("tp_comm_"))
