"""One cross-entropy and any added terms, weighed and summed, each kept by name."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from numvalue.errors import NumValueError
from numvalue.losses.base import TERMS, Term, build, term_class
from numvalue.losses.batch import Batch
from numvalue.losses.coverage import probe, warn_of_large_values, warn_of_missed_digits
from numvalue.losses.targets import Targets
from numvalue.losses.vocabulary import Choice, Vocabulary

Losses = Mapping[str, float | Mapping[str, Any]]
CrossEntropy = str | Mapping[str, Mapping[str, Any]]


class TermSet(nn.Module):
    """Terms that read the same logits. They need a vocabulary, which may come later than they do."""

    vocabulary: Vocabulary | None = None
    _warned = False

    def __init__(self, terms: Mapping[str, Term]) -> None:
        super().__init__()
        self.terms: Any = nn.ModuleDict(terms)

    @property
    def choices(self) -> list[Choice]:
        return list(dict.fromkeys(term.choice for term in self.terms.values() if term.choice))

    def allocate(self, vocabulary_size: int) -> None:
        for term in self.terms.values():
            term.allocate(vocabulary_size)

    def bind(self, vocabulary: Vocabulary) -> None:
        for term in self.terms.values():
            if term.choice:
                term.check(vocabulary.numbers(term.choice, torch.device("cpu")).values)
        warn_of_large_values(vocabulary, self.choices)
        self.vocabulary = vocabulary

    def use(self, tokenizer: Any) -> None:
        """Allocate and bind for `tokenizer`, and warn if it hides digits from a term."""
        vocabulary = Vocabulary.of(tokenizer)
        self.allocate(len(vocabulary))
        self.bind(vocabulary)
        probe(tokenizer, vocabulary, self.choices)

    def share_buffers(self) -> None:
        """Give each process the first one's, which are those that a checkpoint keeps."""
        for buffer in self.buffers() if torch.distributed.is_initialized() else ():
            torch.distributed.broadcast(buffer, 0)

    def read(self, logits: Tensor, targets: Targets, *, cross_entropy: bool, selected: bool = False) -> Batch:
        assert self.vocabulary is not None
        batch = Batch(logits, targets, self.vocabulary, selected=selected)
        mass = any(term.needs_mass for term in self.terms.values())
        batch.prefetch(self.choices, cross_entropy=cross_entropy, mass=mass)
        if self.choices and not self._warned:
            where = "this batch's labels"
            self._warned = warn_of_missed_digits(targets.host_ids, self.vocabulary, self.choices, where)
        return batch


class Composite(TermSet):
    """Every value that it returns is this micro-batch's part of the optimizer step's mean."""

    def __init__(self, losses: Losses | None, cross_entropy: CrossEntropy | None, *, stored: bool = False) -> None:
        """With `stored`, a loss that is not registered fails only when it is used: its checkpoint can generate."""
        added, replacing = by_name(losses), _replacing(cross_entropy)
        if "gce" in replacing and "ntl_cdf" in added:  # both then aim at one smoothed target
            added["ntl_cdf"] = {"sigma": 1.0, **replacing["gce"], **added["ntl_cdf"]}
        weights = {name: options.pop("weight", None) for name, options in added.items()}
        terms: dict[str, Term] = {}
        for name, options in [*replacing.items(), *added.items()]:
            if stored and name not in TERMS:
                terms[name] = _Unregistered(name)
                continue
            if name in added and term_class(name).replaces_cross_entropy:
                raise NumValueError(f"{name} replaces the cross-entropy. Give it as cross_entropy={name!r}.")
            if name in replacing and not (name in TERMS and TERMS[name].replaces_cross_entropy):
                valid = ", ".join(sorted(each for each, cls in TERMS.items() if cls.replaces_cross_entropy))
                hint = f" Add {name} with losses={{{name!r}: WEIGHT}}." if name in TERMS else ""
                raise NumValueError(f"cross_entropy is {name!r}. Choose from: {valid}.{hint}")
            if options.get("reduction", "mean") != "mean":
                raise NumValueError(f"Beside the cross-entropy, {name} is a mean. Remove its reduction.")
            terms[name] = build(name, options)
        super().__init__(terms)
        self.replacement = next(iter(replacing), None)
        self.weights = {name: checked_weight(name, each, terms[name].default_weight) for name, each in weights.items()}

    def cross_entropy(self, batch: Batch) -> Tensor:
        """Plain in eval mode, so that it is a log-perplexity there."""
        if self.replacement is None or not self.training:
            return batch.targets.share(batch.cross_entropy.sum())
        return self._share(self.replacement, batch)

    def added(self, batch: Batch) -> dict[str, Tensor]:
        """The added terms, before their weights."""
        return {name: self._share(name, batch) for name in self.weights}

    def weigh(self, terms: Mapping[str, Tensor], cross_entropy: Tensor, targets: Targets) -> Tensor:
        """The weighted sum of the added ones among `terms`."""
        total = cross_entropy.new_zeros(())
        for name, weight in self.weights.items():
            term = terms[name]
            if self.terms[name].rescaled:
                floor = targets.share(term.new_tensor(1e-10 * max(len(targets), 1)))
                term = (cross_entropy / (term + floor)).detach() * term
            total = total + weight * term
        return total

    def _share(self, name: str, batch: Batch) -> Tensor:
        with torch.autocast(batch.device.type, enabled=False):
            mean = self.terms[name](batch)
        if not isinstance(mean, Tensor) or mean.ndim:
            raise NumValueError(f"The loss {name} must return one number, as a tensor: its mean over the batch.")
        return batch.targets.share(mean * len(batch.targets))


class _Unregistered(Term):
    choice = None

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, batch: Batch) -> Tensor:
        raise NumValueError(
            f"This model was saved with the loss {self.name!r}, which was not registered when it loaded. Import its "
            "module first (--plugin MODULE on the command line), or load with other losses and cross_entropy."
        )


def by_name(losses: Losses | None) -> dict[str, dict[str, Any]]:
    """Each entry's options, with its `weight`. They are in the order of their names, which a saved config keeps."""
    if not isinstance(losses, Mapping | None):
        raise NumValueError(
            f"losses is {losses!r}. Give each name a weight, as in {{'ntl_was': 0.3}}, "
            "or options, as in {'ntl_was': {'weight': 0.3, 'reweigh': True}}."
        )
    entries = sorted((losses or {}).items(), key=lambda entry: str(entry[0]))
    return {name: dict(given) if isinstance(given, Mapping) else {"weight": given} for name, given in entries}


def _replacing(cross_entropy: CrossEntropy | None) -> dict[str, dict[str, Any]]:
    if cross_entropy is None or cross_entropy == {}:
        return {}
    if isinstance(cross_entropy, str):
        return {cross_entropy: {}}
    if isinstance(cross_entropy, Mapping) and len(cross_entropy) == 1:
        ((name, options),) = cross_entropy.items()
        if isinstance(options, Mapping | None):
            return {name: dict(options or {})}
    raise NumValueError(
        f"cross_entropy is {cross_entropy!r}. Give one name, such as 'gce' or 'tfidf', "
        "or one name with its options, as in {'gce': {'sigma': 0.5}}."
    )


def checked_weight(name: str, weight: Any, default: float) -> float:
    if weight is None:
        return default
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise NumValueError(f"The weight of {name} is {weight!r}. Give a finite number, 0 or more.")
    return weight
