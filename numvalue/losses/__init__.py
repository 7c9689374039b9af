"""Number-aware losses, for models with or without `<num>`. `docs/losses.md` has the formulas and the options.

Where we differ from the authors' code:

- All: without digits a term is 0 and has a gradient, where some of theirs give NaN or an error, or read -100 as a
  token. The losses have no second derivatives.
- NTL: digits count in any style (`7`, `Ġ7`), and only digits do. The tokenizer is left alone. `squash_factor` 1 gives
  1 - p(y) and `sigma` 0 the cross-entropy, where theirs are errors. The CDF form counts the gaps between values.
- NTIL: rows come from the shape, where theirs by default takes each token for a row. Long numbers are rescaled in
  float64, gradients are clipped to what the logits' dtype holds, and no error becomes a zero loss.
- DEL: numbers end with their row, and gradient accumulation does not multiply the weight.
- NTL and DIST2 have their defined value. DEL's code takes a mean over the ten classes, which gives a tenth of it.

What is our inference:

- We found no code for TF-IDF, and none by DIST2's authors, and know both papers from summaries. TF-IDF's exact formula
  and the definitions in `memorisation` are ours. DIST2's defaults follow the baseline in DEL's code, and its
  contrastive term is left out.
- The default weights of `del` and `smmd`, the `mod` in the modular cost, and that DEL drops a number's leading dots.
- How tokens of one value are merged. `gce` spreads only to tokens that are written like the label: `7` to `8`, not to
  `Ġ8`. `ntl_number` takes a number's weight and probability from its first digit.

A caller's `weights` make a weighted mean of the NTL forms and `smmd`. They scale `ntil`, `emd`, `del` and `dist2`, to
which a weight of 0 makes a digit text. `tfidf` takes no notice of them.

With several processes, or gradient accumulation, only the cross-entropy and `gce` equal those of one large batch. Each
share takes its own mean, and counts by its part of the labels. `ntil` and `emd` rescale by their share's
cross-entropy, and `tfidf` keeps the first process's rows in its buffer.
"""

from numvalue.losses import digit_entropy, dist2, gaussian, ntil, ntl, smmd, tfidf  # noqa: F401 (they register)
from numvalue.losses.base import Term, register
from numvalue.losses.batch import Batch, Digits
from numvalue.losses.decoding import ExpectedValueProcessor
from numvalue.losses.modules import combine, create
from numvalue.losses.trainer import compute_loss_func

__all__ = ["Batch", "Digits", "ExpectedValueProcessor", "Term", "combine", "compute_loss_func", "create", "register"]
