format_version: 1
title: The paper's table, on one GPU
recipe: nupa-paper
set: {method.overflow: fallback}
methods:
  Plain: {method.name: plain}
  NumeroLogic: {method.name: numerologic}
  MLP: {method.encoder: mlp}
  GRU: {method.encoder: gru}
baseline: Plain
seeds: [1, 2, 3]
longer: {lengths: [8, 10, 14, 20, 40, 80], per_length: 20}
