# A small ViT, projector and GPT that train on two CPU cores.
name: vision-language
model:
  num_layers: 4
  hidden_size: 256
  num_attention_heads: 4
  ffn_hidden_size: 768
  vocab_size: 2048
  vision:
    num_layers: 4
    hidden_size: 192
    num_attention_heads: 4
    ffn_hidden_size: 768
    patch_size: 8
    image_size: 96
    projector: {merge: 2, norm: true, ffn_hidden_size: 256}
images_per_sample: 2
seq_length: 128
global_batch_size: 8
devices: 2
fix: {recompute: none, encoder_recompute: false}
