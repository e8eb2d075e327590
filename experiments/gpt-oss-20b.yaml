# raysearch plan experiments/gpt-oss-20b.yaml
model:
  num_layers: 24
  hidden_size: 2880
  num_attention_heads: 64
  num_query_groups: 8
  head_dim: 64
  ffn_hidden_size: 2880
  vocab_size: 201088
  experts: {count: 32, topk: 4, ffn_hidden_size: 2880}
  mixers: [window, attention]
  sliding_window: 128
  attention_sinks: true
  linear_bias: true
seq_length: 4096
global_batch_size: 128
devices: 16
hardware: h100
