import math

import pytest
import torch

import numvalue
from numvalue import NumValueError
from numvalue.inference.scoring import windows

PAIRS = [("12 + 7 =", " 19"), ("it is 3.25 and 4000 and 5, so", " -7 and 12.5"), ("it", " is"), ("9 =", " 9")]
TEXT = "it is 12345 and 3.25, so 1,000,000 + 7 = -98765 and 4 5 6 é " * 3


def one_by_one(model, tokenizer, prompt, completion):
    """From the model's own loss, which finds the given numbers by the labels."""
    first, second = tokenizer.encode(prompt), tokenizer.encode(completion)
    labels = torch.tensor([[-100] * len(first) + second])
    return -model(input_ids=torch.tensor([first + second]), labels=labels).loss.item() * len(second)


def test_batched_scores_equal_the_loss_of_single_rows(model, tokenizer):
    expected = [one_by_one(model, tokenizer, *pair) for pair in PAIRS]

    scores = numvalue.score(model.train(), tokenizer, *zip(*PAIRS, strict=True), batch_size=3)

    assert scores == pytest.approx(expected, abs=1e-4)
    assert model.training


@pytest.mark.parametrize("kind", ["plain", "peft", "smoothed"])
def test_other_kinds_of_model_are_scored_by_plain_likelihood(
    kind, make_backbone, make_model, base_tokenizer, tokenizer
):
    model = reference = make_model()
    if kind == "plain":
        model = reference = make_backbone()
        tokenizer = base_tokenizer
    elif kind == "peft":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")).eval()
    else:
        model = make_model(cross_entropy="gce")

    scores = numvalue.score(model, tokenizer, *zip(*PAIRS, strict=True))

    assert scores == pytest.approx([one_by_one(reference, tokenizer, *pair) for pair in PAIRS], abs=1e-4)


@pytest.mark.parametrize(("prompt", "stem"), [("12 + 7 =", " 1"), ("it is 12", "e1")])
def test_a_completions_value_never_leaks(model, tokenizer, prompt, stem):
    """Were it seen, the next digit's probabilities would come from ten different distributions."""
    whole, *longer = numvalue.score(model, tokenizer, [prompt] * 11, [stem, *(f"{stem}{digit}" for digit in range(10))])

    ids = torch.tensor([tokenizer.encode(prompt) + tokenizer.encode(stem)])
    given = (torch.arange(ids.shape[1]) < len(tokenizer.encode(prompt)))[None] & stem.startswith(" ")
    following = model(ids, given_mask=given).logits[0, -1].log_softmax(0)
    expected = following[tokenizer.convert_tokens_to_ids(list("0123456789"))].tolist()
    assert [each - whole for each in longer] == pytest.approx(expected, abs=1e-4)


def test_a_space_at_the_prompts_end_is_the_completions(make_model, tokenizer):
    moved, plain, empty = numvalue.score(make_model(), tokenizer, ["1 + 2 = ", "1 + 2 =", "1"], ["3", " 3", ""])

    assert moved == pytest.approx(plain)
    assert plain < empty == 0


def test_logits_are_built_for_the_completion_alone(make_model, tokenizer):
    model, widths = make_model(), []
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))

    numvalue.score(model, tokenizer, [TEXT.strip()], [" 19"])

    assert sum(widths) == len(tokenizer.encode(" 19"))


@pytest.mark.parametrize(
    ("prompts", "completions", "message"),
    [
        ("1 =", " 1", "into a list"),
        (["1 ="], [" 1", " 2"], "1 prompts and 2 completions"),
        (["1 =", "1 " * 200], [" 1", " 2"], r"prompts\[1\]: the row has \d+ tokens"),
        (["1 =", "1" * 40], [" 1", " 2"], r"prompts\[1\].*40 integer digits"),
        ([""], [" 1"], "prompt is empty"),
        (["1 ="], [1], "must be a string"),
    ],
)
def test_bad_rows_are_refused(make_model, tokenizer, prompts, completions, message):
    with pytest.raises(NumValueError, match=message):
        numvalue.score(make_model(encoder="mlp"), tokenizer, prompts, completions)


def test_the_backbones_tokenizer_is_refused(make_model, base_tokenizer):
    with pytest.raises(NumValueError, match="does not write <num>"):
        numvalue.score(make_model(), base_tokenizer, ["1 ="], [" 1"])


def test_perplexity_in_one_window_is_that_of_the_eval_loss(model, tokenizer):
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(TEXT)]])
    loss = model(ids, labels=ids).loss.item()

    result = numvalue.perplexity(model, tokenizer, TEXT)

    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert result["bytes"] == len(TEXT) + 3
    assert result["bits_per_byte"] == pytest.approx(loss * (ids.shape[1] - 1) / result["bytes"] / math.log(2), rel=1e-4)


@pytest.mark.parametrize(("size", "overlap"), [(14, 1), (14, 13), (17, 8), (40, 20)])
def test_windows_score_each_token_once_and_keep_numbers_whole(make_model, tokenizer, size, overlap):
    model, ids = make_model(), [1, *tokenizer.encode(TEXT)]

    rows = list(windows(model, ids, size, overlap))

    assert [token for row in rows for token in row.completion] == ids[1:]
    numbers, expected = {number.text for number in numvalue.find_numbers(TEXT)}, 0.0
    for row in rows:
        window = torch.tensor([row.prompt + row.completion])
        assert window.shape[1] <= size
        assert {each.text for each in numvalue.find_numbers(tokenizer.decode(window[0]))} <= numbers
        following = model(window).logits[0, len(row.prompt) - 1 : -1].log_softmax(1)
        expected += following[range(len(following)), row.completion].sum().item()
    result = numvalue.perplexity(model, tokenizer, TEXT, window=size, overlap=overlap, batch_size=4)
    assert result["log_likelihood"] == pytest.approx(expected, rel=1e-5)


def test_a_number_longer_than_the_window_and_the_encoder_is_still_scored(make_model, tokenizer):
    model, text = make_model(encoder="mlp"), f"it is {'31415' * 30} and 4"
    ids = [1, *tokenizer.encode(text)]

    assert [token for row in windows(model, ids, 50, 10) for token in row.completion] == ids[1:]
    assert 0 < numvalue.perplexity(model, tokenizer, text, window=50)["bits_per_byte"] < math.inf


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [("", {}, "not empty"), ("a", {"window": 257}, "context"), ("a", {"window": 8, "overlap": 8}, "overlap is 8")],
)
def test_bad_windows_are_refused(make_model, tokenizer, text, options, message):
    with pytest.raises(NumValueError, match=message):
        numvalue.perplexity(make_model(), tokenizer, text, **options)


@pytest.mark.parametrize("plain", [False, True])
def test_unequal_prompts_get_no_more_logits_or_padding_than_they_need(
    make_model, make_backbone, base_tokenizer, tokenizer, plain
):
    model, tokenizer = (make_backbone(), base_tokenizer) if plain else (make_model(), tokenizer)
    logits, tokens = [], []
    model.get_output_embeddings().register_forward_hook(lambda _, args, out: logits.append(out.shape[:2].numel()))
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: tokens.append(out.shape[:2].numel()))

    numvalue.score(model, tokenizer, ["x" * size for size in (240, 235, 230, 20, 10)], ["yz"] * 5)

    assert (sum(logits), sum(tokens)) == (5 * 2, 3 * 242 + 2 * 22)


@pytest.mark.parametrize(
    "stored",
    [
        {"no_repeat_ngram_size": 1},
        {"return_dict_in_generate": True, "output_scores": True},
        {"do_sample": True, "num_return_sequences": 2, "min_new_tokens": 9},
        {"suppress_tokens": list(range(2, 250)), "stop_strings": ["a"]},
        {"forced_eos_token_id": 7, "max_time": 1e-9, "prompt_lookup_num_tokens": 2},
    ],
)
def test_a_checkpoints_generation_settings_do_not_change_greedy_answers(make_model, tokenizer, stored):
    model = make_model()
    expected = numvalue.complete(model, tokenizer, ["12 + 7 =", "it"], max_new_tokens=24)
    model.generation_config.update(**stored)

    assert numvalue.complete(model, tokenizer, ["12 + 7 =", "it"], max_new_tokens=24) == expected
    assert stored.items() <= vars(model.generation_config).items()
