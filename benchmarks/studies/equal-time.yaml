# In the folder of the study `paper`, it reuses six runs.
format_version: 1
title: The paper's table, with plain tokens at about the MLP's time
recipe: nupa-study
methods:
  Plain for longer: {method.name: plain, training.max_steps: 2500}
  MLP: {method.encoder: mlp}
  GRU: {method.encoder: gru}
seeds: [1, 2, 3]
longer: {lengths: [8, 10, 14, 20, 40, 80], per_length: 2}
