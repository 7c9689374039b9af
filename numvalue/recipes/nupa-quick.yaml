# The paper's method with place attention, on all 41 NUPA tasks, in about ten minutes on two CPU cores.
format_version: 2
backbone:
  model_type: qwen3  # it normalises queries and keys, which suits Muon's large steps
  config:
    num_hidden_layers: 4
    hidden_size: 64
    intermediate_size: 128
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 16
    rope_theta: 100.0  # a row has only a dozen positions to tell apart
    max_position_embeddings: 1024
  init: ordered_digits
  attn_implementation: eager  # on a CPU, faster than SDPA for rows this short
method:
  name: numvalue
  encoder: mlp
  place_attention: {optional: true}  # our addition. It is left out where an override makes it unfit
  overflow: fallback  # official files have operands of up to 100 digits, and should still be scored
  value_dropout: 0.25  # so that the model has met the fallback
data:
  nupa:
    tasks: base
    min_length: 1
    max_length: 7
    hard_share: 0.4  # random digits almost never give a long carry
    # Scores count all tasks alike. Training spends little on those that this budget cannot learn,
    # and less on those that it learns at once.
    task_weights:
      multiply_hard: 0.05
      mod: 0.1
      add: 1.5
      sub: 1.5
      digit_add: 1.5
      add_Fraction_Fraction_Fraction: 0.05
      sub_Fraction_Fraction_Fraction: 0.05
      truediv_Fraction_Fraction_Fraction: 0.05
      to_float: 0.5
      to_scient: 0.5
      length: 0.3
  length_pool: 32
training:
  max_steps: 2500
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
  longer_lengths: [10, 20, 100]
