format_version: 1
title: The encoder's size and scale and the three weights, on the validation split
recipe: nupa-study
set:
  training.max_steps: 800
  eval.split: validation
methods:
  Defaults: {}
  Size 32: {method.encoder_size: 32}
  Size 512: {method.encoder_size: 512}
  Scale 0.5: {method.encoder_scale: 0.5}
  Scale 2: {method.encoder_scale: 2}
  L_emb at 0.25: {method.emb_weight: 0.25}
  L_proj at 0.25: {method.proj_weight: 0.25}
  L_rec at 0.25: {method.rec_weight: 0.25}
  L_rec at 4: {method.rec_weight: 4}
seeds: [1]
