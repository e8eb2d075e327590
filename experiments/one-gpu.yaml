# A 1.2B Llama-style model for one 80 GB GPU. Its largest micro-batches do not fit.
name: one-gpu
model:
  num_layers: 16
  hidden_size: 2048
  num_attention_heads: 16
  num_query_groups: 4
  ffn_hidden_size: 8192
  vocab_size: 65536
seq_length: 2048
global_batch_size: 16
devices: 1
memory_gib: 60
