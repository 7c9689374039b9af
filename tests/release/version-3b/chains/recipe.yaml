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
  num_token: null
  projection: null
  given_digits: null
  place_attention: true
  place_values: true
  emitted_places: true
  heads: null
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
  value_dropout: null
data:
  file: null
  prompt_column: prompt
  completion_column: completion
  chat: false
  nupa:
    tasks:
    - max_Integer_Integer_Integer
    min_length: 2
    max_length: 3
    sig: official
    task_weights: {}
    hard_share: 0.4
  length_pool: 1
  dataset: null
  text_column: null
  block_size: null
training:
  muon: null
  max_steps: 30
  learning_rate: 0.03
  logging_steps: 15.0
  eval_steps: 30.0
  save_strategy: 'no'
lora: null
eval:
  file: null
  holdout: 0.1
  split: test
  per_length: 2
  periodic_items: 2
  longer_lengths: []
  longer_per_length: null
