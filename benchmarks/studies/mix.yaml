format_version: 1
title: The task mix and the encoder, with all place values, on the validation split
recipe: nupa-study
set:
  backbone.init: ordered_digits
  method.place_values: true
  method.emitted_places: true
  eval.split: validation
methods:
  MLP, tasks alike: {}
  MLP, task mix:
    data.nupa.task_weights: &mix
      multiply_hard: 0.2
      add_Fraction_Fraction_Fraction: 0.1
      sub_Fraction_Fraction_Fraction: 0.1
      truediv_Fraction_Fraction_Fraction: 0.1
      mod: 0.2
      add: 2
      sub: 2
      digit_add: 1.5
      length: 0.3
      to_scient: 0.5
  Constant, task mix:
    data.nupa.task_weights: *mix
    method.encoder: constant
    method.rec_weight: 0
seeds: [1]
