# A small Llama-style model that trains on two CPU cores in well under a second a step.
name: example
model:
  num_layers: 4
  hidden_size: 256
  num_attention_heads: 4
  num_query_groups: 2
  ffn_hidden_size: 768
  vocab_size: 4096
seq_length: 256
global_batch_size: 8
devices: 2
validate: 3
