format_version: 1
recipe: run/recipe.yaml
methods:
  Plain: {method: {name: plain}}
  Reversed: {method: {name: reversed}}
  FoNE: {method: {name: fone, options: {integer_digits: 3, fraction_digits: 1}}}
seeds: [1]
longer: {lengths: [4], per_length: 2}
