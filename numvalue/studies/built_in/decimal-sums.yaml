# Each loss has its default weight.
format_version: 1
title: The digit losses on sums of decimals
recipe: nupa-study
set:
  method: {name: plain}
  data.nupa: {tasks: add_Float_Float_Float, max_length: 4}
  eval.per_length: 300
methods:
  Cross-entropy: {}
  NTL-WAS: {method.losses: {ntl_was: 0.3}}
  NTL-MSE: {method.losses: {ntl_dot: 0.3}}
  Gaussian: {method.cross_entropy: gce}
  NTIL: {method.losses: {ntil: 0.3}}
  DEL: {method.losses: {del: 0.1}}
  DIST2: {method.losses: {dist2: 0.1}}
  SMMD: {method.losses: {smmd: 0.3}}
baseline: Cross-entropy
seeds: [1]
metrics: [exact_match, digit_match, mape]
longer: {lengths: [5], per_length: 300}
