"""Other papers' ways to handle numbers, for comparison. They are reached through recipes: see `docs/studies.md`.

Where the sources leave a point open, or cover only unsigned integers, these are our choices:

- A sign stays in front, and a mantissa and its exponent are two numbers. Reversing drops commas, and leaves exponents.
- If NumeroLogic writes a wrong length, we ignore it and score the digits.
- A value has no spelling, so the one-token methods get help from the reference. xVal and BitTokens are rounded to its
  decimal places, and FoNE is filled up with zeros to them. `complete` has no reference, and prints the value as it is.
- xVal and BitTokens hold about 15 digits, as a float64 does. A number outside a method's range keeps its digit tokens.
- xVal adds a learned vector to `[NUM]`. Without it, a backbone that normalises its input would see only the sign.
  Its linear form maps `largest` to 5, which by default is the largest number in the training data or a sample of it.
- FoNE has one more pair of features for the sign. BitTokens gets a learned map of its bits where the backbone is
  narrower than 128. Abacus's indices stop at 1,024.
- In a row of ids, each `[NUM]` is followed by its value's code, which the backbone never sees. So a number counts as
  17 tokens, or 34 for FoNE, against the context and `max_new_tokens`.
"""
