format_version: 2
backbone:
  name: base
  fresh: false
  model_type: null
  config: {}
  init: default
  tokenizer: null
  max_vocab_size: 2048
  dtype: float32
  attn_implementation: null
  revision: null
method:
  name: calculator
  options:
    width: 4
    kept_texts: 3
    test_items: 1
  warmup_steps: 0
  encoder: null
  encoder_size: null
  encoder_options: null
  encoder_scale: null
  num_token: null
  projection: null
  given_digits: null
  place_attention: null
  place_values: null
  emitted_places: null
  heads: null
  gentle_start: null
  emb_weight: null
  proj_weight: null
  rec_weight: null
  losses: null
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
    tasks: base
    min_length: 1
    max_length: 7
    sig: official
    task_weights: {}
  length_pool: 1
  dataset: null
  text_column: null
  block_size: null
training:
  muon: null
  max_steps: 4
  learning_rate: 0.05
  save_strategy: 'no'
  eval_strategy: 'no'
lora:
  r: 2
  lora_alpha: null
  lora_dropout: 0.0
  target_modules: null
  use_rslora: false
  use_dora: false
eval:
  file: null
  holdout: 0.1
  split: test
  per_length: 10
  periodic_items: 48
  longer_lengths: null
  longer_per_length: null
