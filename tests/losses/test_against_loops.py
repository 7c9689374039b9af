"""Each loss against its formula, written as a loop: values and gradients."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from numvalue import losses

COST = [[(3 * a + b * b) % 7 * (a != b) for b in range(10)] for a in range(10)]
CASES = [
    ("ntl_was", {}),
    ("ntl_was", {"reweigh": True, "modulus": 7}),
    ("ntl_was", {"cost": COST, "reweigh": True}),
    ("ntl_was", {"squash_factor": 1}),
    ("ntl_was", {"squash_factor": 3, "digit_level": False, "max_value": 99}),
    ("ntl_dot", {"penalty": "huber", "reweigh": True, "digit_level": False}),
    ("ntl_cdf", {"digit_level": False}),
    ("ntl_cdf", {"sigma": 1.5, "reweigh": True}),
    ("ntl_number", {"reweigh": True}),
    ("ntl_number", {"float_level": True}),
    ("ntil", {"noise_scale": 0, "tau": 0.7}),
    ("emd", {"digit_exp": 1.3}),
    ("del", {}),
    ("dist2", {"tau": 2.0}),
    ("dist2", {"softmax": "full", "place_weights": False, "cost": COST}),
    ("smmd", {}),
    ("smmd", {"digit_level": False, "sigma": 1.0}),
    ("gce", {"sigma": 0.8}),
    ("tfidf", {}),
    ("tfidf", {"tf": "log"}),
    ("tfidf", {"tf": "one"}),
]


class Loops:
    def __init__(self, tokens, logits, labels, weights, digit_level=True, max_value=math.inf):
        self.tokens, self.logits, self.weights = tokens, logits, weights
        self.texts = {(b, t): tokens[i] for b, row in enumerate(labels) for t, i in enumerate(row) if i >= 0}
        spelled = {token: token.removeprefix("Ġ") for token in tokens}
        self.worth = {
            token: int(text)
            for token, text in spelled.items()
            if text.isdigit() and int(text) <= max_value and (len(text) == 1 or not digit_level)
        }
        self.values = sorted(set(self.worth.values()))
        self.v = torch.tensor(self.values).double()
        self.numbers = [at for at, text in self.texts.items() if text in self.worth]
        self.kept = [at for at in self.numbers if weights[at]]

    def y(self, at):
        return self.worth[self.texts[at]]

    def z(self, at):
        groups = [[self.tokens.index(token) for token, v in self.worth.items() if v == value] for value in self.values]
        return torch.stack([self.logits[at][ids].logsumexp(0) for ids in groups])

    def p(self, at):
        return self.z(at).softmax(0)

    def runs(self, members):
        found = []
        for b, t in sorted(members):
            if found and found[-1][-1] == (b, t - 1) and not self.texts[b, t].startswith("Ġ"):
                found[-1].append((b, t))
            else:
                found.append([(b, t)])
        return found

    def mean(self, each, greatest=0, reweigh=False):
        total = 0
        for at, loss in each.items():
            mass = (self.z(at).logsumexp(0) - self.logits[at].logsumexp(0)).exp() if reweigh else 1
            total = total + self.weights[at] * (mass * loss + 1.01 * greatest * (1 - mass))
        return total / (sum(self.weights[at] for at in each) or 1)

    def table(self, cost=None, modulus=None, squash_factor=None):
        rows = cost or [[abs(a - b) for b in self.values] for a in self.values]
        if modulus:
            rows = [[min(d % modulus, modulus - d % modulus) for d in row] for row in rows]
        if squash_factor:
            low, high = min(d for row in rows for d in row if d), max(map(max, rows))
            rows = [[d and 1 + (squash_factor - 1) * (d - low) / (high - low) for d in row] for row in rows]
        return torch.tensor(rows, dtype=torch.float64)

    def ntl_was(self, reweigh=False, **options):
        table = self.table(**options)
        return self.mean(
            {at: self.p(at) @ table[self.values.index(self.y(at))] for at in self.numbers}, table.max(), reweigh
        )

    def ntl_dot(self, penalty, reweigh):
        errors = {at: abs(self.p(at) @ self.v - self.y(at)) for at in self.numbers}
        return self.mean({at: e * e / 2 if e <= 1 else e - 0.5 for at, e in errors.items()}, self.v[-1] - 0.5, reweigh)

    def ntl_cdf(self, sigma=0, reweigh=False):
        def area(at):
            q = (
                (-((self.v - self.y(at)) ** 2) / (2 * sigma**2)).softmax(0)
                if sigma
                else (self.v == self.y(at)).double()
            )
            return sum(abs((self.p(at) - q)[: i + 1].sum()) * (b - a) for i, (a, b) in enumerate(pairwise(self.values)))

        return self.mean({at: area(at) for at in self.numbers}, self.v[-1], reweigh)

    def ntl_number(self, float_level=False, reweigh=False):
        dots = [(b, t) for (b, t), text in self.texts.items() if text == "." and (b, t - 1) in self.numbers]
        each = {}
        for run in self.runs(self.numbers + dots * float_level):
            digits = [at for at in run if at in self.numbers]
            x = sum(self.p(at) @ self.v * 10.0**k for k, at in enumerate(reversed(digits)))
            y = sum(self.y(at) * 10.0**k for k, at in enumerate(reversed(digits)))
            each[digits[0]] = abs(x - y) / (x + y + 2**-23)
        return self.mean(each, 1, reweigh)

    def ntil(self, noise_scale=0, tau=0.1, digit_exp=1.2, alpha=0.2):
        total = 0
        for row in range(len(self.logits)):
            runs = self.runs(at for at in self.kept if at[0] == row)
            for run in runs:
                x, y = 0, 0
                for k, at in enumerate(reversed(run)):
                    distance = digit_exp**k * self.p(at) @ abs(self.v - self.y(at))
                    total = total + self.weights[at] * distance / sum(map(len, runs))
                    soft = (self.z(at) / tau).softmax(0) @ self.v
                    x, y = x + (soft - soft.detach() + self.z(at).argmax()) * 10.0**k, y + self.y(at) * 10.0**k
                if x != y:
                    errors = abs(x - y) / (max(x, y) + 1) + torch.log((max(x, y) + 1) / (min(x, y) + 1))
                    total = total + self.weights[run[0]] * alpha * errors / len(runs)
        return total / len(self.logits)

    def emd(self, digit_exp):
        return self.ntil(digit_exp=digit_exp, alpha=0)

    def del_(self):
        total = 0
        for run in self.runs(self.kept + [at for at, text in self.texts.items() if text == "."]):
            while run and self.texts[run[0]] == ".":
                run.pop(0)
            point = [*(self.texts[at] for at in run), "."].index(".")
            for index, at in enumerate(run):
                if at in self.kept:
                    place = 2 * (point - index) if index < point else 1.02 ** -(index - point + 1)
                    target = (self.v == self.y(at)).double()
                    binary = F.binary_cross_entropy_with_logits(self.z(at), target, reduction="none")
                    total = total + self.weights[at] * place * self.p(at) @ binary
        return total / (10 * len(self.kept) or 1)

    def dist2(self, tau=1, softmax="digits", place_weights=True, cost=None):
        total = 0
        for run in self.runs(self.kept):
            for k, at in enumerate(reversed(run)):
                q = (-(self.table(cost) if cost else self.table() ** 2)[self.y(at)] / tau).softmax(0)
                logs = self.z(at) - (self.logits[at] if softmax == "full" else self.z(at)).logsumexp(0)
                total = total + self.weights[at] * (k * place_weights + 1) * q @ (q.log() - logs)
        return total / (len(self.kept) or 1)

    def smmd(self, sigma=2):
        kernel = torch.exp(-(self.table(squash_factor=9) ** 2) / (2 * sigma**2))
        each = {}
        for at in self.numbers:
            r = self.p(at) - (self.v == self.y(at)).double()
            roughness = (kernel * (r[:, None] - r) ** 2).sum() / 2
            each[at] = r @ kernel @ r + roughness / (2 * kernel.sum(1).mean())
        return self.mean(each)

    def cross_entropy(self, at, token):
        return -self.logits[at].log_softmax(0)[self.tokens.index(token)]

    def gce(self, sigma):
        total = 0
        for at, text in self.texts.items():
            share = min(self.weights[at], 1) if at in self.numbers else 0
            total = total + (1 - share) * self.cross_entropy(at, text)
            if share:
                q = (-((self.v - self.y(at)) ** 2) / (2 * sigma**2)).softmax(0)
                total = total + share * sum(q[j] * self.cross_entropy(at, f"{text[:-1]}{j}") for j in range(10))
        return total / (len(self.texts) or 1)

    def tfidf(self, tf="count"):
        rows = {b: [text for at, text in self.texts.items() if at[0] == b] for b, _ in self.texts}
        weights = {}
        for at, text in self.texts.items():
            count, df = rows[at[0]].count(text), sum(text in row for row in rows.values())
            frequency = {"count": count, "log": 1 + math.log(count), "one": 1}[tf]
            weights[at] = frequency * (math.log((1 + len(rows)) / (1 + df)) + 1)
        return sum(w * self.cross_entropy(at, self.texts[at]) for at, w in weights.items()) / (
            sum(weights.values()) or 1
        )


WORDS = st.sampled_from([*"0123456789..._a-", "Ġ0", "Ġ7", "12", "Ġ12", "007", "250", "5%"])


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
@settings(max_examples=20)
@given(rows=st.lists(st.lists(WORDS, min_size=9, max_size=9), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_a_loss_equals_its_loop(words, scored, name, options, rows, seed):
    logits, labels = scored(*map(" ".join, rows), seed=seed)
    draws = torch.randint(6, labels.shape, generator=torch.Generator().manual_seed(seed))
    weights = torch.tensor([0, 0.5, 1, 1, 1, 2]).double()[draws]
    choice = {key: value for key, value in options.items() if key in ("digit_level", "max_value")}
    loops = Loops(words.convert_ids_to_tokens(range(len(words))), logits, labels.tolist(), weights, **choice)

    found = losses.create(name, words, shift=False, **options)(logits, labels, weights=weights)
    own = {key: value for key, value in options.items() if key not in choice}
    expected = getattr(loops, "del_" if name == "del" else name)(**own) + 0 * logits.sum()

    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, logits), torch.autograd.grad(expected, logits))
