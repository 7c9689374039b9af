# After the multiplication task of Zausinger et al., arXiv:2411.02083. Each loss has its default weight.
format_version: 1
title: The digit losses on multiplication
recipe: nupa-study
set:
  method: {name: plain}
  data.nupa: {tasks: multiply_hard_Integer_Integer_Integer, max_length: 5}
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
longer: {lengths: [6], per_length: 300}
