"""The stock Trainer on a plain model, `attach`, and a registered loss in each."""

import copy
import json

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import (
    DataCollatorForSeq2Seq,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)

import numvalue
from numvalue import NumValueError, losses

TEXTS = ["12 + 7 = 19", "1.5 + 100000 = 100001.5", "no numbers", "3 + 4 = 7 and 8"]
ROWS = [("12.5 + 7 =", " 19.5 or 3"), ("it is -3 =", " 7/13"), ("1 + 1 =", " no")]
MIX = {"losses": {"ntl_was": {"weight": 0.5, "cost": 1 - torch.eye(10)}, "del": 0.2}, "cross_entropy": "tfidf"}


@losses.register("parity")
class Parity(losses.Term):
    def __init__(self, *, scale=1.0):
        super().__init__()
        self.scale = scale

    def forward(self, batch):
        digits = batch.digits()
        return self.scale * digits.mean(digits.mass * (digits.probabilities * (digits.offsets % 2)).sum(1))


@pytest.fixture
def make_trainer(base_tokenizer, tmp_path):
    def make(model, loss=None, texts=TEXTS, tokenizer=base_tokenizer, folder="run", **arguments):
        arguments = {"max_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 0.1, **arguments}
        rows = [{"input_ids": tokenizer.encode(text), "labels": tokenizer.encode(text)} for text in texts]
        fixed = {"optim": "sgd", "max_grad_norm": 0, "disable_tqdm": True, "use_cpu": True, "logging_steps": 1}
        return Trainer(
            model,
            TrainingArguments(tmp_path / folder, **fixed, **arguments),
            data_collator=DataCollatorForSeq2Seq(tokenizer, model=model),
            train_dataset=rows,
            eval_dataset=rows,
            compute_loss_func=loss,
            callbacks=loss and [loss.callback],
        )

    return make


@pytest.fixture(params=["llama", "t5"])
def plain_model(request, make_backbone, base_tokenizer):
    if request.param == "llama":
        return make_backbone()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    return T5ForConditionalGeneration(T5Config(vocab_size=len(base_tokenizer) + 28, decoder_start_token_id=0, **sizes))


def test_the_trainer_takes_the_step_that_a_loop_by_hand_takes(plain_model, base_tokenizer, make_trainer):
    shift, by_hand = not plain_model.config.is_encoder_decoder, copy.deepcopy(plain_model)
    loss = losses.compute_loss_func(base_tokenizer, shift=shift, losses={"ntl_was": 0.3, "parity": {"scale": 2}})
    trainer = make_trainer(plain_model, loss)
    batch = trainer.data_collator(trainer.train_dataset)
    out = by_hand(**batch)
    ntl, parity = (
        losses.create(name, base_tokenizer, shift=shift)(out.logits, batch["labels"]) for name in ("ntl_was", "parity")
    )
    (out.loss + 0.3 * ntl + 2 * parity).backward()
    torch.optim.SGD(by_hand.parameters(), lr=0.1).step()

    trainer.train()

    assert_close(plain_model.state_dict(), by_hand.state_dict())
    assert trainer.state.log_history[0]["loss_ntl_was"] == pytest.approx(ntl.item(), rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(by_hand(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("attached", [False, True])
def test_a_mix_keeps_its_weights_under_accumulation(
    make_backbone, make_model, base_tokenizer, tokenizer, make_trainer, attached
):
    mix = {"losses": {"ntl_cdf": 0.3, "emd": 0.3, "del": 0.1, "parity": 1}, "cross_entropy": "gce"}

    def train(**arguments):
        model = make_model(**mix) if attached else make_backbone()
        loss = None if attached else losses.compute_loss_func(base_tokenizer, shift=True, **mix)
        make_trainer(model, loss, TEXTS[:1] * 4, tokenizer if attached else base_tokenizer, **arguments).train()
        return model.state_dict()

    assert_close(train(per_device_train_batch_size=1, gradient_accumulation_steps=4), train())


@pytest.mark.parametrize("way", ["plain", "plain, callbacks restored", "attached"])
def test_the_buffer_of_tfidf_resumes(make_backbone, make_model, base_tokenizer, tokenizer, make_trainer, tmp_path, way):
    def train(folder, checkpoint=None):
        model = make_model(**MIX) if way == "attached" else make_backbone()
        loss = None if way == "attached" else losses.compute_loss_func(base_tokenizer, shift=True, **MIX)
        arguments = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1}
        restore = {"restore_callback_states_from_checkpoint": "restored" in way}
        own = tokenizer if way == "attached" else base_tokenizer
        make_trainer(model, loss, TEXTS, own, folder, **arguments, **restore).train(checkpoint)
        return model.state_dict(), loss and loss.module.state_dict()

    assert_close(train("unbroken"), train("resumed", str(tmp_path / "unbroken/checkpoint-2")), atol=0, rtol=0)


def test_a_buffer_that_no_callback_saves_is_reported(base_tokenizer, caplog):
    loss = losses.compute_loss_func(base_tokenizer, shift=True, cross_entropy="tfidf")

    loss({"logits": torch.zeros(1, 2, len(base_tokenizer))}, torch.tensor([[3, 4]]))

    assert "callbacks=[loss.callback]" in caplog.text


def test_in_the_model_digit_terms_read_the_projected_pass(make_model, tokenizer, encode):
    names = {"ntl_was": 0.3, "del": 0.1, "ntl_number": 1, "parity": 2}
    model, batch = make_model(losses=names, rec_weight=0.5).train(), encode(*ROWS)
    weights = torch.arange(batch["labels"].numel()).view_as(batch["labels"]) % 3

    out = model(**batch, digit_weights=weights)

    alone = {
        name: losses.create(name, tokenizer, shift=True)(out.logits, batch["labels"], weights=weights) for name in names
    }
    assert_close({name: out.loss_terms[name] for name in names}, alone)
    paper = out.loss_terms["emb"] + out.loss_terms["proj"] + 0.5 * out.loss_terms["rec"]
    assert_close(out.loss, paper + sum(weight * alone[name] for name, weight in names.items()))


@pytest.mark.parametrize("name", ["gce", "tfidf"])
def test_a_replacement_trains_both_passes_and_eval_stays_a_perplexity(make_model, tokenizer, encode, name):
    model, batch, alone = make_model(cross_entropy=name), encode(*ROWS), losses.create(name, tokenizer, shift=True)

    evaluated = model.eval()(**batch)
    for rows in (ROWS[:1], ROWS):
        trained = model.train()(**encode(*rows))
        assert_close(trained.loss_terms["proj"], alone(trained.logits, encode(*rows)["labels"]))

    assert_close(evaluated.loss, F.cross_entropy(evaluated.logits[:, :-1].mT, batch["labels"][:, 1:]))
    assert not torch.isclose(trained.loss_terms["emb"], evaluated.loss_terms["emb"])


def test_the_losses_and_the_buffer_are_saved_with_the_model(make_model, tokenizer, encode, tmp_path):
    model, batch = make_model(**MIX).train(), encode(*ROWS)
    model(**encode(*ROWS[:2]))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    loaded = numvalue.load(tmp_path)[0].train()

    assert json.loads((tmp_path / "config.json").read_text())["losses"]["del"] == 0.2
    assert_close(loaded(**batch).loss_terms, model(**batch).loss_terms)
    assert set(numvalue.load(tmp_path, losses={"emd": 1})[0](**batch).loss_terms) == {"emb", "proj", "rec", "emd"}


def test_a_loss_added_at_loading_starts_with_an_empty_buffer(make_model, tokenizer, encode, tmp_path):
    make_model().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    loaded = numvalue.load(tmp_path, cross_entropy="tfidf")[0]

    assert_close(loaded.state_dict(), make_model(cross_entropy="tfidf").state_dict())


def test_without_its_plugin_a_checkpoint_generates_but_does_not_train(
    make_model, tokenizer, encode, tmp_path, monkeypatch
):
    make_model(losses={"parity": 1}).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.delitem(losses.base.TERMS, "parity")

    model, _ = numvalue.load(tmp_path)

    assert len(numvalue.complete(model, tokenizer, ["1 + 1 ="], max_new_tokens=2)) == 1
    with pytest.raises(NumValueError, match="--plugin"):
        model.train()(**encode(*ROWS))


def test_attach_refuses_a_bad_loss_before_it_changes_the_backbone(make_backbone, make_model, base_tokenizer):
    backbone = make_backbone()
    for mix in ({"nlt_was": 1}, {"ntl_was": {"cost": [[0]]}}):
        with pytest.raises(NumValueError, match=r"Did you mean|\(10, 10\)"):
            make_model(backbone, losses=mix)

    assert len(backbone.get_input_embeddings().weight) == len(base_tokenizer)


@pytest.mark.parametrize(("name", "cls"), [("ntl_was", Parity), ("proj", Parity), ("mine", torch.nn.ReLU)])
def test_a_bad_registration_is_refused(name, cls):
    with pytest.raises(NumValueError, match=r"is taken|cannot name|subclass"):
        losses.register(name)(cls)


def test_the_callback_notices_a_wrong_shift(plain_model, base_tokenizer, make_trainer, caplog):
    aligned = plain_model.config.is_encoder_decoder
    trainer = make_trainer(plain_model, losses.compute_loss_func(base_tokenizer, shift=aligned))

    if aligned:
        with pytest.raises(NumValueError, match="shift=False"):
            trainer.train()
    else:
        trainer.train()
        assert "copy its input" in caplog.text


@losses.register("tabled")
class Tabled(losses.Term):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(10.0)  # no buffer

    def forward(self, batch):
        digits = batch.digits()
        return digits.mean(digits.probabilities @ self.table)


def test_a_loss_keeps_its_own_tensors_through_loading_and_a_buffer_keeps_its_size(
    make_model, tokenizer, encode, tmp_path
):
    model = make_model(losses={"tabled": 1}, cross_entropy="tfidf")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    loaded = numvalue.load(tmp_path)[0]

    assert_close(loaded(**encode(*ROWS)).loss_terms, model(**encode(*ROWS)).loss_terms)
    assert numvalue.load(tmp_path, cross_entropy={})[0].objective.replacement is None
    with pytest.raises(NumValueError, match="buffer_size"):
        numvalue.load(tmp_path, cross_entropy={"tfidf": {"buffer_size": 4}})
