# The job of msinsight's recorded profile: MindSpeed-LLM on four Ascend devices.
name: qwen3-0.6b
model:
  num_layers: 28
  hidden_size: 1024
  num_attention_heads: 16
  num_query_groups: 8
  head_dim: 128
  ffn_hidden_size: 3072
  vocab_size: 151936
  qk_norm: true
  tied_embeddings: true
seq_length: 4096
global_batch_size: 4
devices: 4
# Its kernels run on 20 cores and move about 630 GB/s.
hardware: ascend-910b4
layout: {pp: 2, zero_stage: 1}
stack: {npu_kernels: {}, unfused: [gradient accumulation]}
