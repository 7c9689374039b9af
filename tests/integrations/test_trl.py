import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

import numvalue
from numvalue import NumValueError

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")

from datasets import Dataset  # noqa: E402

from numvalue.integrations.trl import NumValueSFTTrainer  # noqa: E402

PAIRS = [("12 + 7 = ", "19"), ("1.5 + 100 =", " 101.5"), ("it", " is"), ("3 + 4 =", " 7 and 8")]
SUMS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TALK = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(["1+2?", "3", "+4?", "7"])]
COMMON = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "use_cpu": True, "bf16": False, "save_strategy": "no"}


@pytest.fixture
def make_trainer(tokenizer, tmp_path):
    tokenizer.chat_template = TEMPLATE

    def make(model, rows=SUMS, peft_config=None, kind=NumValueSFTTrainer, **arguments):
        data = Dataset.from_list(rows) if isinstance(rows, list) else rows
        arguments = trl.SFTConfig(str(tmp_path), **{**COMMON, "disable_tqdm": True, **arguments})
        return kind(model, arguments, None, data, data, tokenizer, peft_config=peft_config)

    return make


def test_training_equals_the_stock_trainers_on_the_same_labels(make_model, make_trainer, tokenizer, tmp_path):
    model = make_model(rec_weight=0.3)
    other, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    rows = []
    for prompt, completion in [("12 + 7 =", " 19"), *PAIRS[1:]]:
        first, second = tokenizer.encode(prompt), [*tokenizer.encode(completion), tokenizer.eos_token_id]
        rows.append({"input_ids": first + second, "labels": [-100] * len(first) + second})
    collator = DataCollatorForSeq2Seq(tokenizer)
    trainer = make_trainer(model, per_device_train_batch_size=2, gradient_accumulation_steps=2, logging_steps=1)

    trainer.train()
    Trainer(other, TrainingArguments(tmp_path, **COMMON), collator, rows).train()

    assert_close(model.state_dict(), other.state_dict())
    for name in ("num_encoder.network.output.weight", "num_projection.linear.weight"):
        assert not torch.allclose(model.state_dict()[name], before[name])
    log = trainer.state.log_history[0]
    terms = log["loss_emb"] + log["loss_proj"] + 0.3 * log["loss_rec"]
    assert log["loss"] == pytest.approx(terms, rel=1e-3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model.eval()(**collator(rows)).loss.item(), rel=1e-4)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"messages": TALK}, {}, "<num>3$<num>7$"),
        ({"messages": TALK}, {"assistant_only_loss": True}, "<num>3$<num>7$"),
        ({"conversations": [{"from": each["role"], "value": each["content"]} for each in TALK]}, {}, "<num>3$<num>7$"),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, {}, "<num>7$"),
        (SUMS[0], {}, "<num> 19$"),
        (SUMS[0], {"completion_only_loss": False}, "<num>12 +<num> 7 =<num> 19$"),
        ({"text": "it is 3"}, {}, "it is<num> 3$"),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_what_is_labelled(make_model, make_trainer, tokenizer, row, options, expected, streamed):
    data = Dataset.from_list([row])
    trainer = make_trainer(make_model(), data.to_iterable_dataset() if streamed else data, **options)

    labels = next(iter(trainer.get_train_dataloader()))["labels"]

    assert tokenizer.decode(labels[labels != -100]) == expected.replace("$", tokenizer.eos_token)


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_adapter_trains_with_our_parts(make_model, make_trainer, wrapped):
    model = make_model()
    config = numvalue.lora_config(model)
    model, config = (peft.get_peft_model(model, config), None) if wrapped else (model, config)
    trainer = make_trainer(model, [{"messages": TALK}], config)
    before = copy.deepcopy(trainer.model.state_dict())

    trainer.train()

    moved = " ".join(name for name, each in trainer.model.state_dict().items() if not torch.equal(each, before[name]))
    assert all(part in moved for part in ("num_encoder.modules_to_save", "num_projection.modules_to_save", "lora_B")), (
        moved
    )
    assert "base_layer" not in moved


def test_a_checkpoint_is_trained_by_name(make_model, tokenizer, tmp_path):
    make_model().save_pretrained(tmp_path / "a")
    tokenizer.save_pretrained(tmp_path / "a")
    arguments = trl.SFTConfig(str(tmp_path / "b"), **{**COMMON, "save_strategy": "steps"})
    trainer = NumValueSFTTrainer(str(tmp_path / "a"), arguments, train_dataset=Dataset.from_list(SUMS))

    trainer.train()

    assert_close(numvalue.load(tmp_path / "b/checkpoint-2")[0].state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"packing": True, "packing_strategy": "wrapped"}, "also inside a number"),
        ({"packing": True, "max_length": 16}, "but max_length is 16"),
        ({"loss_type": "dft"}, "Leave out loss_type"),
        ({"chat_template_path": "./a/folder"}, "only a file works"),
        ({"use_liger_kernel": True}, "fused loss"),
        ({"max_length": 16}, r"Row 1 of the train dataset has \d+ tokens, but max_length is 16"),
        ({"peft_config": peft.LoraConfig(target_modules=["q_proj"])}, "lora_config"),
        ({"rows": [{"prompt": "1"}]}, "Row 0 of the train dataset needs a prompt and a completion"),
        ({"kind": trl.SFTTrainer}, "Use numvalue.integrations.trl.NumValueSFTTrainer"),
        ({"kind": trl.SFTTrainer, "peft_config": peft.LoraConfig(target_modules=["q_proj"])}, "NumValueSFTTrainer"),
    ],
)
def test_routes_that_would_go_wrong_are_refused(make_model, make_trainer, options, message):
    with pytest.raises(NumValueError, match=message):
        make_trainer(make_model(), **options)


@pytest.mark.parametrize("name", ["DPO", "GRPO", "KTO", "RLOO"])
@pytest.mark.parametrize("adapter", [False, True])
def test_trls_other_trainers_are_refused(make_model, tokenizer, tmp_path, name, adapter):
    model = make_model()
    answers = {"KTO": {"completion": " 2", "label": True}, "DPO": {"chosen": " 2", "rejected": " 3"}}
    options = {} if name in answers else {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}

    with pytest.raises(NumValueError, match=f"{name}Trainer cannot train a numvalue model"):
        getattr(trl, f"{name}Trainer")(
            model=model,
            args=getattr(trl, f"{name}Config")(str(tmp_path), **COMMON),
            train_dataset=Dataset.from_list([{"prompt": "1 + 1 =", **answers.get(name, {})}] * 8),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(target_modules=["q_proj"]) if adapter else None,
            **options,
        )
    assert "forward" not in vars(model)


@pytest.mark.parametrize("options", [{"packing": True, "max_length": 48}, {"padding_free": True, "max_length": None}])
def test_packed_training_equals_padded_training(make_model, make_trainer, options):
    packed, padded = make_model(place_attention=True), make_model(place_attention=True)
    trainer = make_trainer(packed, **options)

    trainer.train()
    make_trainer(padded).train()

    assert len(next(iter(trainer.get_train_dataloader()))["input_ids"]) < len(SUMS)
    assert_close(packed.state_dict(), padded.state_dict(), atol=1e-4, rtol=1e-4)
    with pytest.raises(NumValueError, match="for this model: given_digits=False"):
        make_trainer(make_model(given_digits=False), **options)


def test_fused_heads_are_refused_by_the_model(make_model, tokenizer):
    ids = torch.tensor([tokenizer.encode("1 + 1 = 2")])

    with pytest.raises(NumValueError, match="fused loss"):
        make_model()(ids, labels=ids, skip_logits=True)


def test_a_mixture_of_experts_keeps_its_balance_loss(make_model, make_backbone, make_trainer):
    trainer = make_trainer(
        make_model(make_backbone("mixtral", num_local_experts=2, router_aux_loss_coef=0.5)), logging_steps=1
    )

    trainer.train()

    log = trainer.state.log_history[0]
    assert log["loss_router"] > 0.4
    assert log["loss"] == pytest.approx(sum(log[f"loss_{each}"] for each in ("emb", "proj", "rec", "router")), rel=1e-3)


def test_a_model_given_by_name_is_loaded_in_float32_as_in_trl(make_model, make_trainer, tokenizer, tmp_path):
    make_model().bfloat16().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")

    assert make_trainer(tmp_path / "model").model.dtype == torch.float32


def test_dropped_digits_do_not_count_against_the_limits(make_model, make_backbone, make_trainer, tokenizer, caplog):
    model = make_model(make_backbone(max_position_embeddings=16), given_digits=False)
    prompt = f"{'1' * 20} [640,128] ="

    trainer = make_trainer(model, [{"prompt": prompt, "completion": " 2"}], max_length=16)

    ids = next(iter(trainer.get_train_dataloader()))["input_ids"][0]
    assert tokenizer.decode(ids, skip_special_tokens=True) == f"{prompt} 2" and "640128" in caplog.text
    with pytest.raises(NumValueError, match="but max_length is 16"):
        make_trainer(model, [{"text": prompt}], max_length=16)  # whose digits are labelled, and so stay
