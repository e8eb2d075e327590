# The built-in example's model at half its batch, with a memory limit that some of its layouts exceed.
name: small-model
model:
  num_layers: 4
  hidden_size: 256
  num_attention_heads: 4
  num_query_groups: 2
  ffn_hidden_size: 768
  vocab_size: 4096
seq_length: 256
global_batch_size: 4
devices: 2
memory_gib: 0.1
