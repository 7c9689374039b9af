format_version: 1
backbone:
  model_type: qwen3
  config: {num_hidden_layers: 4, hidden_size: 64, intermediate_size: 128, num_attention_heads: 4, num_key_value_heads: 4, head_dim: 16, max_position_embeddings: 1024}
  init: unit
method: {encoder: mlp}
data: {length_pool: 8}
training:
  max_steps: 3000
  per_device_train_batch_size: 32
  muon: {}
