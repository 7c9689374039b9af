import pytest
import torch
from torch.nn import functional as F

import numvalue

TEXT = "The bridge was built in 1932 and is 503 metres long. It carries 8 lanes, and cost 6.25 million pounds."


@pytest.mark.parametrize("encoder", ["mlp", "gru"])
def test_a_gentle_start_gives_near_but_different_vectors(make_model, encoder):
    numbers = ["1", "2", "12", "21", "-12", "1.2", "1000000"]
    gentle, rough = (make_model(encoder=encoder, gentle_start=each).embed_numbers(numbers) for each in (True, None))

    gentle, rough = (F.pdist(F.normalize(each)) for each in (gentle, rough))

    assert gentle.min() > 0.02 and gentle.max() < 0.6 < rough.max()


@pytest.mark.hub
def test_a_pretrained_model_starts_gently_and_is_less_disturbed():
    def loss(**options):
        torch.manual_seed(0)
        model, tokenizer = numvalue.attach("distilbert/distilgpt2", **options)
        ids = tokenizer(TEXT, return_tensors="pt")["input_ids"]
        return model(ids, labels=ids).loss

    assert loss() == loss(gentle_start=True) < loss(gentle_start=False)
