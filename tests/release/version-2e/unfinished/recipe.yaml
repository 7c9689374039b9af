format_version: 2
backbone:
  name: null
  fresh: false
  model_type: llama
  config:
    hidden_size: 8
    intermediate_size: 8
    num_hidden_layers: 1
    num_attention_heads: 4
  init: default
  tokenizer: null
  max_vocab_size: 280
  dtype: float32
  attn_implementation: null
  revision: null
method:
  name: numvalue
  options: {}
  warmup_steps: 0
  encoder: mlp
  encoder_size: 4
  encoder_options: null
  encoder_scale: null
  place_attention: true
  place_values: true
  emitted_places: true
  gentle_start: null
  emb_weight: null
  proj_weight: null
  rec_weight: null
  losses:
    ntl_was: 0.3
  cross_entropy: null
  split_digits: null
  second_pass: null
  max_digits: null
  max_integer_digits: null
  max_fraction_digits: null
  overflow: null
data:
  file: prompts.csv
  prompt_column: prompt
  completion_column: completion
  chat: false
  nupa:
    tasks: base
    min_length: 1
    max_length: 7
    sig: official
    task_weights: {}
  length_pool: 1
training:
  muon:
    learning_rate: 0.01
    embedding_learning_rate: null
    momentum: 0.95
    weight_decay: 0.05
  max_steps: 8
  learning_rate: 0.03
  logging_steps: 1.0
  eval_steps: 4.0
  save_steps: 4.0
lora: null
eval:
  file: null
  holdout: 0.1
  split: test
  per_length: 2
  periodic_items: 2
  longer_lengths: []
