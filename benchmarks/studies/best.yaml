# A plain step is cheaper, so plain tokens get more steps in the same time.
format_version: 1
title: nupa-best against plain tokens, at equal time
recipe: nupa-best
methods:
  nupa-best: {}
  Plain: {method: {name: plain}, training.max_steps: 20000}
  Place values: {method: {name: places}, training.max_steps: 19000}
baseline: Plain
seeds: [1]
longer: {lengths: [8, 10, 14, 20, 40, 80], per_length: 2}
