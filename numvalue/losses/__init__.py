"""Number-aware losses, for models with or without `<num>`. `docs/losses.md` has the formulas and the options."""

from numvalue.losses import digit_entropy, dist2, gaussian, ntil, ntl, smmd, tfidf  # noqa: F401 (they register)
from numvalue.losses.base import Term, register
from numvalue.losses.batch import Batch, Digits
from numvalue.losses.decoding import ExpectedValueProcessor
from numvalue.losses.modules import combine, create
from numvalue.losses.trainer import compute_loss_func

__all__ = ["Batch", "Digits", "ExpectedValueProcessor", "Term", "combine", "compute_loss_func", "create", "register"]
