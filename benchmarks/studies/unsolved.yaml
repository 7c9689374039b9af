# The tasks that the recipes do not learn, alone. Plain tokens get the steps that fill about the same time.
format_version: 1
title: Products, remainders and fractions, on the validation split
recipe: nupa-quick
set:
  method: {encoder: constant, projection: false, place_attention: true}
  data.nupa:
    tasks:
      - multiply_hard_Integer_Integer_Integer
      - mod_Integer_Integer_Integer
      - add_Fraction_Fraction_Fraction
      - max_Fraction_Fraction_Fraction
    max_length: 4
  training.max_steps: 1200
  eval: {split: validation, per_length: 50, periodic_items: 16}
methods:
  Place attention: {}
  Every head sees every digit: {method.place_attention: {below: 9, above: 9, global_heads: 2}}
  Ordinary positions: {method.place_attention: {shared_position: false}}
  With DIST2: {method.losses: {dist2: 0.1}}
  Plain: {method: {name: plain}, training.max_steps: 1600}
seeds: [1]
