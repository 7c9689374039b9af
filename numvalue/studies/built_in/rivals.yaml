format_version: 1
title: The rivals
recipe: nupa-study
set: {training.max_steps: 800}
methods:
  Plain: {method.name: plain}
  <num>: {method.encoder: mlp}
  Place values: {method.name: places}
  NumeroLogic: {method.name: numerologic}
  Reversed: {method.name: reversed}
  Abacus: {method.name: abacus}
  xVal: {method.name: xval}
  xVal, signed log: {method.name: xval, method.options.scaling: log}
  FoNE: {method.name: fone}
  BitTokens: {method.name: bittokens}
baseline: Plain
seeds: [1]
longer: {lengths: [8, 10, 14, 20, 40, 80], per_length: 2}
