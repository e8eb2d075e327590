# raysearch plan experiments/llama-3-70b.yaml
model:
  num_layers: 80
  hidden_size: 8192
  num_attention_heads: 64
  num_query_groups: 8
  ffn_hidden_size: 28672
  vocab_size: 128256
seq_length: 8192
global_batch_size: 256
devices: 64
hardware: ascend-910b
layout: {tp: 8, pp: 8, sequence_parallel: true}
