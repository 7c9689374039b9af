# Needs --plugin benchmarks/ideas.py --plugin benchmarks/place_offsets.py.
# Eight tasks that align digits: a short run on all 41 ends before it learns to add.
format_version: 1
title: Ideas beyond the paper, on the validation split of eight tasks
recipe: nupa-study
set:
  backbone.init: ordered_digits
  method.place_values: true
  method.emitted_places: true
  data.nupa.tasks:
    - add_Integer_Integer_Integer
    - sub_Integer_Integer_Integer
    - add_Float_Float_Float
    - sub_Float_Float_Float
    - add_ScientificNotation_ScientificNotation_ScientificNotation
    - sub_ScientificNotation_ScientificNotation_ScientificNotation
    - digit_add
  training.max_steps: 1000
  eval: {split: validation, per_length: 20}
methods:
  <num> with all places: {}
  Constant <num>: {method.encoder: constant, method.rec_weight: 0}
  Without L_emb: {method.emb_weight: 0}
  Given places without <num>: {method.name: places}
  Digit head: {method.heads: {digits: 0.3}}
  Place offsets: {method.encoder: ideas, method.encoder_options: {max_offset: 14}}
  Reused layers: {backbone.model_type: looped_qwen3}
  NTL-WAS: {method.losses: {ntl_was: 0.3}}
  Gaussian: {method.cross_entropy: gce}
  Without emitted places: {method.emitted_places: false}
  Constant <num>, digit head: {method.encoder: constant, method.rec_weight: 0, method.heads: {digits: 0.3}}
seeds: [1]
longer: {lengths: [8, 10, 14], per_length: 10}
