import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TOKENS = ["<pad>", *"61ab502-.87943", "12", "007", "250", "5%", *(f"Ġ{digit}" for digit in "3074125869"), "Ġ12"]


@pytest.fixture(scope="session")
def word_tokenizer():
    def make(tokens=TOKENS):
        backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, tokens[0]))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return PreTrainedTokenizerFast(tokenizer_object=backend)

    return make


@pytest.fixture(scope="session")
def words(word_tokenizer):
    """Digits out of order, with and without a marker, and some longer tokens."""
    return word_tokenizer()


@pytest.fixture(scope="session")
def scored():
    """`scored("a 1 2", "_ 3 b")`: random logits, wider than the tokenizer, and labels. `_` is ignored."""

    def make(*rows, dtype=torch.float64, seed=0):
        labels = torch.tensor([[-100 if each == "_" else TOKENS.index(each) for each in row.split()] for row in rows])
        logits = 2 * torch.randn(*labels.shape, len(TOKENS) + 3, generator=torch.Generator().manual_seed(seed))
        return logits.to(dtype).requires_grad_(), labels

    return make
