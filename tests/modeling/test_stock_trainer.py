import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

from numvalue import NumValueError

pytestmark = pytest.mark.filterwarnings("ignore:No number of this batch is given")
TEXTS = ["12 + 7 = 19", "1.5 + 100000 = 100001.5", "no numbers", "3 + 4 = 7 and 8"]


@pytest.fixture
def make_trainer(tokenizer, tmp_path):
    def make(model, compute_loss_func=None, **arguments):
        arguments = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.1, **arguments}
        rows = [tokenizer(text) for text in TEXTS]
        return Trainer(
            model,
            TrainingArguments(tmp_path, optim="sgd", save_strategy="no", disable_tqdm=True, use_cpu=True, **arguments),
            data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=rows,
            eval_dataset=rows,
            compute_loss_func=compute_loss_func,
        )

    return make


def test_the_stock_trainer_trains_our_parts_and_evaluates_honestly(model, make_trainer):
    before = copy.deepcopy(model.state_dict())
    trainer = make_trainer(model)

    trainer.train()
    metrics, predicted = trainer.evaluate(), trainer.predict(trainer.eval_dataset)

    names = ["num_encoder.network.output.weight", "num_projection.linear.weight"]
    for name in names if model.config.projection else ["num_projection.vector", "num_attention.tables"]:
        assert not torch.allclose(model.state_dict()[name], before[name])
    out = model(**trainer.data_collator(trainer.eval_dataset))
    assert metrics["eval_loss"] == pytest.approx(out.loss_terms["proj"].item(), rel=1e-5)
    assert_close(torch.from_numpy(predicted.predictions), out.logits)


def test_gradient_accumulation_reaches_the_same_weights(model, make_trainer):
    other = copy.deepcopy(model)

    make_trainer(model).train()
    make_trainer(other, per_device_train_batch_size=1, gradient_accumulation_steps=4).train()

    assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("route", [{"label_smoothing_factor": 0.1}, {"compute_loss_func": lambda *_, **__: 0}])
@pytest.mark.parametrize("action", ["train", "evaluate"])
def test_a_trainer_that_withholds_the_labels_is_refused(make_model, make_trainer, route, action):
    with pytest.raises(NumValueError, match="compute_loss_func or a label_smoothing_factor"):
        getattr(make_trainer(make_model(), **route), action)()
