# The best that we found for about an hour on two CPU cores. docs/results.md has its scores.
format_version: 2
backbone:
  model_type: qwen3
  config:
    num_hidden_layers: 5
    hidden_size: 96
    intermediate_size: 192
    num_attention_heads: 8
    num_key_value_heads: null  # as many
    head_dim: 12
    rope_theta: 100.0  # a row has only a dozen positions to tell apart
    max_position_embeddings: 1024
  init: ordered_digits
  attn_implementation: eager
method:
  name: numvalue
  encoder: constant  # f(x) of a 100-digit number would be new to the model
  projection: false  # one pass, and so more steps
  place_attention: {optional: true, global_heads: 2, chain_heads: 2}
data:
  nupa:
    tasks: base
    min_length: 1
    max_length: 7
    hard_share: 0.4  # random digits almost never give a long carry
    # Scores count all tasks alike. Training spends most on those that are learned late, but within the hour.
    task_weights:
      add: 2.5
      sub: 2.5
      add_ScientificNotation_ScientificNotation_ScientificNotation: 1
      sub_ScientificNotation_ScientificNotation_ScientificNotation: 1
      floordiv: 2.5
      truediv: 1.5
      to_float: 2
      max_Fraction_Fraction_Fraction: 2
      min_Fraction_Fraction_Fraction: 2
      digit_add: 0.5
      digit_max: 0.4
      digit_min: 0.8
      to_float_ScientificNotation_none_Float: 0.2
      to_scient: 0.25
      length: 0.6
      mod: 0.5
      multiply_hard: 0.1
      multiply_hard_Integer_Integer_Integer: 0.5
      add_Fraction_Fraction_Fraction: 0.1
      sub_Fraction_Fraction_Fraction: 0.1
      truediv_Fraction_Fraction_Fraction: 0.1
  length_pool: 32
training:
  max_steps: 20000
  per_device_train_batch_size: 64
  torch_compile: true  # without a C++ compiler the run says so, and takes a quarter longer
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
  longer_lengths: [10, 15, 20, 40, 100]
