"""What else people call a run table's columns: Megatron's flags, Hugging Face's fields, and short forms."""

from types import MappingProxyType

IN_OTHER_UNITS = {
    "step_time_ms": ("step_time_s", 1000),
    "peak_allocated_mib": ("peak_allocated_gib", 1024),
    "peak_reserved_mib": ("peak_reserved_gib", 1024),
}
"""The column that each stands for, and how many of its unit make one of that column's."""

_DEGREES = {
    "tp": "tensor_parallel tensor_model_parallel",
    "pp": "pipeline_parallel pipeline_model_parallel pipeline_stages",
    "vpp": "vp virtual_pipeline virtual_pipeline_parallel virtual_pipeline_model_parallel",
    "cp": "context_parallel",
    "ep": "expert_parallel expert_model_parallel",
    "etp": "expert_tensor_parallel",
    "dp": "data_parallel",
}
# A name that could mean two things, such as batch_size, or that leaves a unit out, is not here.
_OTHERS = {
    "run_id": "run_name",
    "notes": "note comment comments remarks",
    "device": "device_name device_type gpu gpu_type gpu_name gpu_model npu npu_type accelerator hardware",
    "world_size": "gpus num_gpus n_gpus ngpus gpu_count npus num_npus devices num_devices",
    "devices_per_node": "gpus_per_node npus_per_node nproc_per_node",
    "nvlink_domain": "nvlink_domain_size nvl_domain nvl_domain_size superpod_size",
    "device_memory_gib": "gpu_memory_gib",
    "num_layers": "layers n_layers n_layer num_hidden_layers",
    "hidden_size": "hidden hidden_dim d_model n_embd",
    "ffn_hidden_size": "ffn ffn_size ffn_hidden ffn_dim d_ff intermediate_size",
    "num_attention_heads": "heads num_heads n_heads n_head attention_heads",
    "num_query_groups": "query_groups kv_heads num_kv_heads n_kv_heads num_key_value_heads",
    "head_dim": "kv_channels",
    "vocab_size": "vocab vocabulary_size padded_vocab_size",
    "gated_mlp": "swiglu",
    "tied_embeddings": "tie_word_embeddings",
    "mtp_layers": "mtp_num_layers num_nextn_predict_layers",
    "num_experts": "experts num_local_experts n_routed_experts num_moe_experts",
    "moe_topk": "topk top_k moe_router_topk num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "shared_experts": "n_shared_experts",
    "shared_ffn_hidden_size": "moe_shared_expert_intermediate_size",
    "leading_dense_layers": "first_k_dense_replace",
    "latent_attention": "mla multi_latent_attention",
    "seq_length": "seq seq_len seqlen sequence_length",
    "global_batch_size": "gbs global_batch global_bs",
    "micro_batch_size": "mbs micro_batch micro_bs microbatch_size",
    "sequence_parallel": "sp sequence_parallelism",
    "zero_stage": "zero",
    "distributed_optimizer": "use_distributed_optimizer",
    "recompute": "recompute_granularity",
    "first_stage_layers": "decoder_first_pipeline_num_layers",
    "last_stage_layers": "decoder_last_pipeline_num_layers",
    "tp_overlap": "tp_comm_overlap",
    "fused_permute": "moe_permute_fusion",
    "flash_attention": "flash_attn use_flash_attn",
    "dtype": "torch_dtype",
    "step_time_s": "step_time_sec step_time_seconds iteration_time_s iter_time_s time_per_step_s",
    "step_time_ms": "iteration_time_ms iter_time_ms time_per_step_ms elapsed_time_per_iteration_ms",
    "peak_allocated_gib": "max_allocated_gib",
    "peak_reserved_gib": "max_reserved_gib",
    "peak_allocated_mib": "max_allocated_mib",
    "peak_reserved_mib": "max_reserved_mib",
}

SYNONYMS = MappingProxyType(
    {other: column for column, others in _OTHERS.items() for other in others.split()}
    | {
        stem + ending: column
        for column, stems in _DEGREES.items()
        for stem in (column, *stems.split())
        for ending in ("", "_size", "_degree", "ism")
        if stem + ending != column
    }
)
"""The column that each other name stands for."""
