# The common setting of the built-in studies: a few minutes on one CPU core. Stored results depend on it, so it stays
# as it is. It has nothing that knows about values (no place values, no ordered digits), and draws all tasks alike.
format_version: 1
backbone:
  model_type: qwen3
  config:
    num_hidden_layers: 4
    hidden_size: 64
    intermediate_size: 128
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 16
    max_position_embeddings: 1024
  init: unit
  attn_implementation: eager
method:
  name: numvalue
  encoder: mlp
  overflow: fallback  # for the lengths beyond those trained on
data:
  nupa: {tasks: base, min_length: 1, max_length: 7}
  length_pool: 8
training:
  max_steps: 1500
  per_device_train_batch_size: 64
  muon:
    learning_rate: 0.015
    embedding_learning_rate: 0.025
    momentum: 0.9
    weight_decay: 0.05
  learning_rate: 0.006
  adam_beta2: 0.95
  warmup_steps: 0.025
  lr_scheduler_type: linear
  per_device_eval_batch_size: 128
eval:
  per_length: 10
  periodic_items: 256
