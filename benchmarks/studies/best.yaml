# Each method gets the steps that fill about the same time.
format_version: 1
title: Place values (the nupa-best of format 1) against plain tokens and <num>, at equal time
recipe: tests/release/built-in/nupa-best.yaml  # with place values, and no <num>
methods:
  nupa-best: {}
  Plain: {method: {name: plain}, training.max_steps: 20000}
  Constant <num>, all places:
    method: {encoder: constant, rec_weight: 0, place_values: true, emitted_places: true}
    training.max_steps: 12000
baseline: Plain
seeds: [1]
longer: {lengths: [8, 10, 14, 20, 40, 80], per_length: 2}
