import json
import pickle
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

import numvalue
from numvalue import NumValueConfig, NumValueError, build_tokenizer, find_numbers
from numvalue.modeling.numbers.digits import spelling_table
from numvalue.modeling.numbers.layout import Layout
from numvalue.numerals import parse_numeral
from numvalue.tokenization.rule import without_rule
from numvalue.tokenization.spelling import reader_spellings
from numvalue.tokenization.tokenizer import add_number_rule

CORPUS = ["It is 12.50, or -345 and 1,000e5 (=-5) 20 − 13... -.5 2e-3\n\n12 -$5 (−€4)"] * 5
PIECES = [*"0123456789", *" .,-−+eE", "123", ",000", " ", *"a_)]%}$(\n²é共€£", "-$", " −€", "-\U0001ecb0."]
#: As the last release with grammar version 1 saved it.
OLD_RULE = Tokenizer.from_file(str(Path(__file__).parents[1] / "release/version-2e/run/tokenizer.json")).normalizer
TEXTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


def learned(splitter, alphabet):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def byte_level(cls=GPT2Tokenizer, **options):
    """Its merges join digits with signs, dots and each other."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return cls(**learned(splitter, pre_tokenizers.ByteLevel.alphabet()), **options)


def sentence_piece(**options):
    parts = learned(pre_tokenizers.Metaspace(), list("abcdefghijklmnopqrstuvwxyz"))
    for token in ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]:
        parts["vocab"][token] = len(parts["vocab"])
    return LlamaTokenizer(**parts, **options)


def changed(base, **parts):
    backend = Tokenizer.from_str(base.backend_tokenizer.to_str())
    for name, part in parts.items():
        setattr(backend, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


BASES = {
    "gpt2": byte_level,
    "qwen2": lambda: byte_level(Qwen2Tokenizer),
    "llama": sentence_piece,
    "digits": lambda: build_tokenizer(CORPUS * 4),
}


@pytest.fixture(scope="module", params=[*BASES, pytest.param("distilbert/distilgpt2", marks=pytest.mark.hub)])
def family(request):
    base = BASES[request.param]() if request.param in BASES else AutoTokenizer.from_pretrained(request.param)
    tokenizer, spellings = add_number_rule(base)
    return base, tokenizer, spelling_table(spellings)


def read(family, text):
    _, tokenizer, table = family
    ids = torch.tensor([tokenizer.encode(text)], dtype=torch.long)
    config = NumValueConfig(num_token_id=tokenizer.convert_tokens_to_ids("<num>"))
    return Layout.read(SimpleNamespace(config=config, spellings=table), ids).values


@pytest.fixture(scope="module", params=[1, 2])
def versioned(request, family):
    if request.param == 2:
        return 2, family
    base, tokenizer = family[0], deepcopy(family[1])
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([*OLD_RULE, *without_rule(backend.normalizer)])
    return 1, (base, tokenizer, spelling_table(reader_spellings(backend, 1)))


@given(text=TEXTS)
@example(text="a -$35.10, $5-$9 (−€.4 -\U0001ecb0.5")
def test_finder_rule_and_reader_agree(versioned, text):
    version, family = versioned
    base, tokenizer, _ = family
    numbers = find_numbers(text, grammar_version=version)
    marked = text
    for number in reversed(numbers):
        cut = number.start - text.endswith(" ", 0, number.start)
        marked = f"{marked[:cut]}<num>{marked[cut:]}"

    assert tokenizer.backend_tokenizer.normalizer.normalize_str(text) == marked
    assert read(family, text) == [parse_numeral(number.text) for number in numbers]
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == base.decode(
        base.encode(text), skip_special_tokens=True
    )
    assert tokenizer.encode(marked).count(len(tokenizer) - 1) == len(numbers)  # no second <num>


def test_a_new_model_gets_the_new_rule_and_refuses_the_old(make_backbone):
    old = numvalue.load(Path(__file__).parents[1] / "release/version-2e/run")[1]

    model, new = numvalue.attach(make_backbone(vocab_size=len(old)), old)

    assert [each.decode(each.encode("is -$5")) for each in (old, new)] == ["is -$<num>5", "is<num> -$5"]
    assert len(new.backend_tokenizer.normalizer) == len(OLD_RULE) and model.config.grammar_version == 2
    with pytest.raises(NumValueError, match="other versions of the grammar"):
        numvalue.complete(model, old, ["is -$5"])


@pytest.mark.parametrize("options", [{"place_attention": True}, {"place_values": True, "emitted_places": True}])
def test_an_amounts_digits_have_the_places_of_the_bare_number(make_model, tokenizer, options):
    model, seen = make_model(**options), []
    model.backbone.model.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))

    for text in ("is -35.10", "is -€35.10"):
        model(torch.tensor([tokenizer.encode(text)]))

    torch.testing.assert_close(seen[0][-5:], seen[2][-5:])  # the digits in each call's first pass
    torch.testing.assert_close(seen[0][:3], seen[2][:3])  # up to f(x)


@pytest.mark.reference
def test_finder_rule_and_reader_agree_on_gsm8k(family, reference_data):
    for line in (reference_data / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()[:150]:
        text = "\n".join(json.loads(line).values())

        assert read(family, text) == [parse_numeral(number.text) for number in find_numbers(text)]
        assert family[1].decode(family[1].encode(text), skip_special_tokens=True) == text


def test_a_minus_sign_split_over_byte_tokens_is_read(family):
    assert [str(value) for value in read(family, "is −7 or 1e−5, <num> no")] == ["-7", "1e-5", "None"]


def test_the_rule_survives_saving_and_pickling(family, tmp_path):
    base, tokenizer, _ = family
    tokenizer.save_pretrained(tmp_path)
    expected = tokenizer.encode("is -12 or 3")

    for copy in (AutoTokenizer.from_pretrained(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        assert copy.encode("is -12 or 3") == expected
        assert copy.decode(expected, skip_special_tokens=True) == "is -12 or 3"
        assert copy.eos_token == base.eos_token
    assert expected.count(tokenizer.convert_tokens_to_ids("<num>")) == 2


def test_the_callers_tokenizer_and_text_without_numbers_are_unchanged(family):
    base, tokenizer, _ = family

    assert "<num>" not in base.get_vocab()
    assert len(tokenizer) == len(base) + 1
    assert tokenizer("It is mp3, v1.2") == base("It is mp3, v1.2")


@pytest.mark.parametrize("filler", ["a1 ", " ", "-", "word ", ".", "1.2.3 "])
def test_a_megabyte_without_numbers_does_not_exhaust_the_regex_engine(tokenizer, filler):
    text = filler * (1_000_000 // len(filler))

    marked = tokenizer.backend_tokenizer.normalizer.normalize_str(f"5 {text} 7 {text}")

    assert marked == f"<num>5 {text}<num> 7 {text}"


def test_settings_carry_over_and_an_answers_num_is_in_the_assistant_mask():
    base = byte_level(model_max_length=77, padding_side="left", extra_special_tokens=["<|turn|>"])
    base.chat_template = (
        "{% for m in messages %}<|turn|>says:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    tokenizer, _ = add_number_rule(base)
    chat = [{"role": "user", "content": "1 + 1"}, {"role": "assistant", "content": "2."}]

    encoded = tokenizer.apply_chat_template(chat, return_dict=True, return_assistant_tokens_mask=True)

    marked = [token for token, mark in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if mark]
    assert tokenizer.convert_ids_to_tokens(marked) == ["<num>", "2", "."]
    assert (tokenizer.model_max_length, tokenizer.padding_side) == (77, "left")
    assert "<|turn|>" in tokenizer.all_special_tokens


def with_own_num_token():
    base = byte_level()
    base.add_special_tokens({"extra_special_tokens": ["<num>"]})
    return base


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (ByT5Tokenizer, "not a fast tokenizer"),
        (lambda: byte_level(split_special_tokens=True), "split_special_tokens=False"),
        (lambda: byte_level(add_prefix_space=True), "add_prefix_space=False"),
        (lambda: sentence_piece(legacy=True), "legacy=False"),
        (lambda: changed(byte_level(), normalizer=normalizers.NFKC()), r"would be read as \[102"),
        (with_own_num_token, "has a <num> token already"),
        (
            lambda: changed(
                sentence_piece(),
                normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
                pre_tokenizer=None,
                decoder=decoders.Metaspace(),
            ),
            "legacy=False",
        ),
    ],
)
def test_a_tokenizer_that_would_be_wrong_is_refused_with_the_reason(make, reason):
    with pytest.raises(NumValueError, match=reason):
        add_number_rule(make())


def test_a_token_with_a_number_that_is_added_later_keeps_its_text(make_model, tokenizer, tmp_path):
    make_model().save_pretrained(tmp_path)
    tokenizer.add_tokens(["<3>"])
    tokenizer.backend_tokenizer.add_tokens(["<4>"])  # as in a tokenizer that AutoTokenizer has loaded
    assert tokenizer.decode(tokenizer.encode("<3>"), skip_special_tokens=True) == "<3>"
    tokenizer.save_pretrained(tmp_path)
    loaded = numvalue.split_digits(numvalue.load(tmp_path)[1])
    loaded.add_tokens(["<5>"])

    assert loaded.batch_decode([[each] for each in loaded.encode("<3><4><5>")]) == ["<3>", "<4>", "<5>"]


def test_a_response_template_is_kept(make_backbone, base_tokenizer):
    base = deepcopy(base_tokenizer)
    base.response_template = {"fields": {"content": {"close": "<eos>"}}}

    assert numvalue.attach(make_backbone(), base)[1].response_template == base.response_template
