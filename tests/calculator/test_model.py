import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TextIteratorStreamer, Trainer, TrainingArguments, pipeline

import numvalue
from numvalue import NumValueError
from numvalue.calculator.reader import Reader

families = runpy.run_path(str(Path(__file__).parents[1] / "modeling/test_backbones.py"))
TEXTS = [
    "so 48213 * 77 = 3712401. And 3 - 8.5 = -5.5, it is 3 and 4",
    "1,200 / 7 = 171.4286 or $5 + $2.5 = $7.50",
    "no 12",
]
CLOSE = {"atol": 2e-3, "rtol": 1e-3}


@pytest.fixture
def batch(base_tokenizer):
    return lambda texts=TEXTS, side="right": base_tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")


def test_an_untrained_head_changes_no_logit(make_backbone, base_tokenizer, batch):
    backbone = make_backbone()
    before = backbone(**batch()).logits

    model, tokenizer = numvalue.attach_calculator(backbone, base_tokenizer)

    assert_close(model(**batch()).logits, before)
    assert tokenizer is base_tokenizer and not any(weight.requires_grad for weight in backbone.parameters())


def test_the_mixture_moves_probability_only_once_a_number_can_follow_one(calculator, batch):
    inputs = batch(TEXTS[:1])

    mixed, own = calculator(**inputs).logits[0], calculator.backbone(**inputs).logits[0]

    assert_close(mixed.logsumexp(1), own.logsumexp(1))
    assert_close(mixed[:7], own[:7])
    assert not torch.allclose(mixed, own, atol=1)


@pytest.mark.parametrize("text", [*TEXTS[:2], "1 and 10.0.0.1, 2e-3 + 1,234,5 = -$4"])
def test_no_logit_depends_on_a_later_token(calculator, batch, text):
    ids = batch([text])["input_ids"]
    whole = calculator(ids).logits

    for end in range(1, ids.shape[1]):
        assert_close(calculator(ids[:, :end]).logits, whole[:, :end], **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_equals_its_rows(calculator, batch, side):
    inputs = batch(side=side)
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)

    logits = calculator(**inputs, position_ids=positions).logits

    for row, real, text in zip(logits, inputs["attention_mask"].bool(), TEXTS, strict=True):
        assert_close(row[real], calculator(**batch([text])).logits[0], **CLOSE)


def test_packed_documents_equal_their_rows(calculator, batch):
    first, second = (batch([text])["input_ids"] for text in TEXTS[:2])
    positions = torch.cat([torch.arange(each.shape[1]) for each in (first, second)])[None]

    packed = calculator(torch.cat([first, second], 1), position_ids=positions, use_cache=False).logits

    assert_close(packed[:, first.shape[1] :], calculator(second).logits, **CLOSE)


@pytest.mark.parametrize("step", [1, 5])
def test_a_cache_or_fewer_logits_change_none(calculator, batch, step):
    ids, cache = batch(TEXTS[:1])["input_ids"], None
    whole = calculator(ids).logits

    for start in range(0, ids.shape[1], step):
        output = calculator(ids[:, start : start + step], cache=cache, logits_to_keep=1)
        cache, end = output.get("cache") or output["past_key_values"], min(start + step, ids.shape[1])
        assert_close(output.logits, whole[:, end - 1 : end], **CLOSE)
        assert_close(calculator(ids[:, :end], logits_to_keep=1).logits, output.logits, **CLOSE)
    cache.crop(-1)
    with pytest.raises(NumValueError, match="cropped"):
        calculator(ids[:, -1:], cache=cache)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"num_beams": 3},
        {"do_sample": True},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_generate_writes_the_exact_result_and_ends_it(calculator, write, options):
    torch.manual_seed(0)

    written = write(calculator, "48,213.75 * (9,000 + 177) =", 15, **options)

    assert written.startswith("442,457,583.75") and not written[14:15].isdigit()


def test_a_negative_result_is_written_whole_after_a_lone_space(calculator, write):
    assert write(calculator, "337 - 59600 =", 6) == "-59263"


def test_an_x_between_digits_parts_two_operands():
    reader = Reader(99)

    *_, start = (reader.read(token, at) for at, token in enumerate([b"12", b"x", b"4", b"5", b"?"]))

    assert [each.text for each in start.operands] == ["45", "12"]


def test_beams_with_a_cache_equal_those_without(calculator, batch):
    inputs, options = batch(["3 * 4 = ", "7 or 12.5 or "], "left"), {"num_beams": 3, "max_new_tokens": 12}

    assert torch.equal(*(calculator.generate(**inputs, **options, use_cache=each) for each in (True, False)))


@pytest.mark.parametrize(
    "prompt",
    [
        "7 / 0 =",
        "9" * 31 + " + 1 =",
        "9" * 20 + " * " + "9" * 20 + " =",
        "+".join("1" * 1000) + " =",
        "(" * 99 + "1+1" + ")" * 99 + " =",
    ],
    ids=["zero", "long operand", "long result", "a thousand numbers", "deep brackets"],
)
def test_past_a_limit_the_backbone_writes(make_calculator, make_backbone, batch, prompt):
    model, inputs = make_calculator(make_backbone(max_position_embeddings=4096), max_digits=30), batch([prompt])

    assert_close(model(**inputs, logits_to_keep=1).logits, model.backbone(**inputs, logits_to_keep=1).logits)


def test_it_learns_from_plain_labels_with_the_stock_trainer_and_resumes(make_backbone, base_tokenizer, write, tmp_path):
    make_backbone().save_pretrained(tmp_path / "base")
    rows = [base_tokenizer.encode(f"{a} * {a + 13} = {a * (a + 13)} so") for a in range(101, 165)]

    def train(checkpoint=None):
        torch.manual_seed(0)
        model = numvalue.attach_calculator(tmp_path / "base", base_tokenizer, width=16)[0]
        settings = {"max_steps": 30, "learning_rate": 0.03, "save_steps": 20, "use_cpu": True, "disable_tqdm": True}
        dataset = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(model, TrainingArguments(tmp_path, **settings), train_dataset=dataset).train(checkpoint)
        return model.eval()

    model = train()

    assert write(model, "123456789 * 987654321 =").startswith("121932631112635269")
    assert_close(train(str(tmp_path / "checkpoint-20")).state_dict(), model.state_dict())


def test_the_training_loss_is_the_cross_entropy_of_the_logits_where_the_head_is_sure(calculator, base_tokenizer):
    """One token for each character, so that the choice among tokens, which training leaves out, is none."""
    ids = torch.tensor([base_tokenizer.convert_tokens_to_ids(list("(12+7)*3=57)"))])
    labels = ids.where(torch.arange(12) >= 9, -100)

    output = calculator.eval()(ids, labels=labels)
    trained = calculator.train()(ids, labels=labels, loss_only=True)

    assert_close(output.loss, F.cross_entropy(output.logits[0, :-1], labels[0, 1:]))
    assert_close(trained.loss, output.loss, atol=1e-3, rtol=0)
    assert trained.logits is None and trained.loss < calculator.backbone(ids, labels=labels).loss - 1


def test_a_batch_without_numbers_gives_each_weight_a_gradient(calculator, batch):
    ids = batch(["it is so"])["input_ids"]

    calculator.train()(ids, labels=ids).loss.backward()

    assert all(weight.grad is not None for weight in calculator.calculator_head.parameters())


def test_scores_streams_pipelines_and_explanations_are_the_mixtures(calculator, base_tokenizer):
    opener = base_tokenizer.convert_tokens_to_ids("Ġ1")
    calculator.get_output_embeddings().register_forward_hook(
        lambda *call: call[2] + 9 * (torch.arange(call[2].shape[-1]) == opener)
    )
    streamer, prompt = TextIteratorStreamer(base_tokenizer, skip_prompt=True), "2 / 3 ="
    calculator.generate(**base_tokenizer(prompt, return_tensors="pt"), max_new_tokens=10, streamer=streamer)
    piped = pipeline("text-generation", calculator, tokenizer=base_tokenizer)(
        prompt, max_new_tokens=10, do_sample=False
    )

    right, wrong = numvalue.score(calculator, base_tokenizer, [prompt] * 2, [" 0.666667", " 0.666666"])
    ((text, (calculation,)),) = numvalue.explain(calculator, base_tokenizer, [prompt], max_new_tokens=10)
    (found,) = numvalue.predict_numbers(calculator, base_tokenizer, ["12 * 12 ="], samples=8, max_new_tokens=5)

    assert "".join(streamer) == text == piped[0]["generated_text"].removeprefix(prompt) and text.startswith(" 0.666667")
    assert str(calculation) == "2 ÷ 3 = 0.666667  (probability 0.99, rounded)" and calculation.operands == ("2", "3")
    assert numvalue.explain(calculator, base_tokenizer, [prompt], max_new_tokens=4)[0].calculations == [calculation]
    assert right > -2 > -8 > wrong and found.median == 144


def test_the_harness_and_perplexity_see_the_head(calculator, base_tokenizer):
    harness = pytest.importorskip("numvalue.integrations.lm_eval").NumValueLM(calculator, base_tokenizer, batch_size=2)
    asked = [SimpleNamespace(args=("481 * 77 =", each)) for each in (" 37037", " 37073")]
    writing = SimpleNamespace(args=("481 * 77 = ", {"until": ["@"], "max_gen_toks": 6}))

    scores = numvalue.score(calculator, base_tokenizer, *zip(*(each.args for each in asked), strict=True))

    assert [total for total, _ in harness.loglikelihood(asked)] == pytest.approx(scores, abs=1e-3)
    assert scores[0] > scores[1] + 5 and harness.generate_until([writing])[0].startswith("37037")
    own = numvalue.perplexity(calculator, base_tokenizer, "481*77=37037")["log_likelihood"]
    assert own > numvalue.perplexity(calculator.backbone, base_tokenizer, "481*77=37037")["log_likelihood"]


def test_a_checkpoint_names_its_backbone_until_that_changes(
    make_calculator, make_backbone, base_tokenizer, batch, tmp_path
):
    make_backbone().save_pretrained(tmp_path / "base")
    base_tokenizer.save_pretrained(tmp_path / "base")
    model = make_calculator(tmp_path / "base")

    model.save_pretrained(tmp_path / "small")
    logits = model(**batch()).logits
    model.backbone.model.layers[1].mlp.up_proj.weight.data[3:9] += 1
    model.save_pretrained(tmp_path / "whole")

    assert b"backbone." not in (tmp_path / "small/model.safetensors").read_bytes()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "small")(**batch()).logits, logits)
    with pytest.raises(NumValueError, match="Did you mean 'threshold'"):
        numvalue.load(tmp_path / "small", treshold=1)
    control = numvalue.load(tmp_path / "small", calculator=False)[0](**batch()).logits
    assert_close(numvalue.load(tmp_path / "small", threshold=1)[0](**batch()).logits, control)
    make_backbone(initializer_range=0.1).save_pretrained(tmp_path / "base")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "whole")(**batch()).logits, model(**batch()).logits)
    with pytest.raises(NumValueError, match="trained on other weights"):
        numvalue.load(tmp_path / "small")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, ids: model.generate(ids, prompt_lookup_num_tokens=2), "cannot use assisted"),
        (lambda model, ids: model.generate(ids, guidance_scale=3), "guidance_scale can cut"),
        (lambda model, ids: model(inputs_embeds=torch.zeros(1, 2, 32)), "not inputs_embeds"),
        (lambda model, ids: model(ids, num_items_in_batch=3), "label_smoothing_factor"),
        (lambda model, ids: numvalue.lora_config(model), "takes no adapter around it"),
        (lambda model, ids: numvalue.attach(model, object()), "attached already"),
        (lambda model, ids: numvalue.attach_calculator(model.backbone, threshold=0.2), "threshold is 0.2"),
        (lambda model, ids: numvalue.explain(model.backbone, None, ["1"]), "Only a model with a calculator"),
    ],
)
def test_what_cannot_work_is_refused_by_name(calculator, batch, mistake, message):
    with pytest.raises(NumValueError, match=message):
        mistake(calculator, batch(TEXTS[:1])["input_ids"])


@pytest.mark.parametrize("family", " ".join(families[kind] for kind in ("ATTENTION", "EXPERTS", "RECURRENT")).split())
def test_a_family_attaches_generates_and_reloads(family, make_calculator, base_tokenizer, write, tmp_path, monkeypatch):
    monkeypatch.setattr("numvalue.calculator.mixture._LEAST_OPENING", -1e9)  # a random backbone may rule out a number
    backbone = families["tiny"](family, len(base_tokenizer))
    if family == "gemma3n_text":
        with pytest.raises(NumValueError, match="does not give one hidden state"):
            make_calculator(backbone)
        return

    make_calculator(copy.deepcopy(backbone)).save_pretrained(tmp_path)

    assert write(AutoModelForCausalLM.from_pretrained(tmp_path), "19 * 37 =", 3) == "703"
