# The best that we found for an hour on a CPU. Plain tokens are within noise of it: see docs/results.md.
format_version: 1
backbone:
  model_type: qwen3
  config:
    num_hidden_layers: 6
    hidden_size: 80
    intermediate_size: 192
    num_attention_heads: 5
    num_key_value_heads: 5
    head_dim: 16
    max_position_embeddings: 1024
  init: ordered_digits
  attn_implementation: eager
method:
  name: places  # without <num>, whose second pass costs more steps than it makes up for
data:
  nupa:
    tasks: base
    min_length: 1
    max_length: 7
    # Scores count all tasks alike. Training spends most on those that are learned late, but within the hour.
    task_weights:
      add: 2
      sub: 2
      digit_add: 1.5
      floordiv: 2
      max_Fraction_Fraction_Fraction: 1.5
      min_Fraction_Fraction_Fraction: 1.5
      max_Integer_Integer_Integer: 0.5
      min_Integer_Integer_Integer: 0.5
      digit_max: 0.5
      digit_min: 0.5
      to_float_ScientificNotation_none_Float: 0.4
      to_scient: 0.4
      length: 0.3
      multiply_hard_Integer_Integer_Integer: 0.5
      multiply_hard: 0.1
      add_Fraction_Fraction_Fraction: 0.1
      sub_Fraction_Fraction_Fraction: 0.1
      truediv_Fraction_Fraction_Fraction: 0.1
  length_pool: 16
training:
  max_steps: 19000
  per_device_train_batch_size: 64
  muon:
    learning_rate: 0.01
    embedding_learning_rate: 0.02
    momentum: 0.95
    weight_decay: 0.05
  learning_rate: 0.003
  adam_beta2: 0.95
  warmup_steps: 0.01
  lr_scheduler_type: linear
  per_device_eval_batch_size: 128
eval:
  per_length: 10
  periodic_items: 256
