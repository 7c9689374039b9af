"""Training one model on a table's rows, until its error on held-out rows stops falling."""

import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor
from transformers import TrainerCallback, set_seed

from numvalue.errors import NumValueError
from numvalue.inference.rows import Row, padding_id
from numvalue.losses.targets import IGNORE
from numvalue.tabular.vocabulary import Hiding
from numvalue.training.arguments import build_arguments
from numvalue.training.batch_loss import build_batch_loss
from numvalue.training.data import Collator
from numvalue.training.recipe import Recipe
from numvalue.training.recipe_files import load_recipe
from numvalue.training.trainer import RecipeTrainer, Task

_CHECKS, _PATIENCE = 12, 6  # of the held-out error: in a whole run, and in a row without a new best
_BATCH = 64  # rows, for a new model
_POOL = 32  # batches that are sorted by length together
_STEP_OVERHEAD, _SHORT_STEP = 8, 33  # in tokens of a row: the fixed cost of a step, and the most that costs no steps
_TURN = Lock()
_METHOD = {
    "encoder": "quantile",
    "given_digits": False,
    "projection": False,
    "heads": {"mixture": 1},
    "proj_weight": 0,  # no token is ever written
    "overflow": "fallback",
}
_TRAINING = {"warmup_steps": 0.05, "save_strategy": "no", "logging_strategy": "no", "eval_steps": 1 / _CHECKS}
_NEW = {
    "backbone": {
        "model_type": "gpt2",  # its learned positions tell the columns apart
        "config": {
            "num_hidden_layers": 3,
            "hidden_size": 64,
            "n_inner": 128,
            "num_attention_heads": 4,
            "activation_function": "gelu",
            "initializer_range": 0.1,
            **dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.0),
        },
    },
    "method": {**_METHOD, "encoder_options": {"resolution": 32}, "value_dropout": 0.03},
    "training": {
        **_TRAINING,
        "per_device_train_batch_size": _BATCH,
        "muon": {"learning_rate": 0.01, "weight_decay": 0.1},
        "learning_rate": 0.003,
    },
}
_PRETRAINED = {
    "method": _METHOD,
    "lora": {"r": 8},
    "training": {**_TRAINING, "per_device_train_batch_size": 16, "learning_rate": 0.001},
}


def default_steps(rows: int, tokens: float = 0, *, pretrained: bool) -> int:
    """A small table gets many epochs, and a large one about six, or three with a pretrained backbone.

    Where a new model's rows have many `tokens`, it gets fewer steps, which take about as long as those of short rows.
    """
    if pretrained:
        return min(rows // 2, 100 + rows // 6)
    return min(rows, round((600 + rows // 12) * min(1, _SHORT_STEP / (tokens + _STEP_OVERHEAD))))


def padded_tokens(rows: Sequence[Row]) -> float:
    """The mean width of a batch, which its longest row sets."""
    batches = _order(rows, 4 * _POOL, _BATCH, np.random.default_rng(0)).reshape(-1, _BATCH)
    return float(np.array([row.prompt_size for row in rows])[batches].max(1).mean())


def table_recipe(backbone: str | None, steps: int, seed: int, overrides: Mapping[str, Any]) -> Recipe:
    own = {"training.max_steps": steps, "training.seed": seed, **({"backbone.name": backbone} if backbone else {})}
    for key in (key for key in overrides if key in own or key.split(".")[0] in ("data", "eval")):
        raise NumValueError(f"A table's recipe cannot take {key}. The rows, steps, seed and backbone have own options.")
    recipe = load_recipe(_PRETRAINED if backbone else _NEW, {**own, **overrides})
    if recipe.method.name != "numvalue" or "mixture" not in (recipe.method.heads or ()):
        raise NumValueError("A table's predictions come from the mixture head. Leave method.name and that head be.")
    return recipe


def clear_positions(model: Any, start: int) -> None:
    """In free text a token's position means little, and a random vector for each would be noise to learn by heart."""
    if model.backbone.config.model_type == "gpt2":
        model.backbone.transformer.wpe.weight.data[start:] = 0


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """`Trainer` seeds the global generators, and resets accelerate's state. An estimator must leave both as they were.

    So threads take turns.
    """
    with _TURN, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        for state in (AcceleratorState, GradientState, PartialState):
            stack.enter_context(patch.dict(state._shared_state, clear=True))
        set_seed(seed)
        yield


def train_model(
    recipe: Recipe,
    model: Any,
    tokenizer: Any,
    rows: Sequence[Row],
    hiding: Hiding | None,
    error: Callable[[], float],
    advance: Callable[[], None],
) -> int:
    """Train in place, leave the model with the weights of the least `error`, and return the steps taken."""
    with TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No number of this batch is given")  # a table of text has none
        arguments = build_arguments(recipe, Path(folder), evaluates=True)
        arguments.per_device_train_batch_size = size = min(arguments.train_batch_size, len(rows))
        count = arguments.max_steps * arguments.gradient_accumulation_steps
        ordered = [rows[at] for at in _order(rows, count, size, np.random.default_rng(arguments.seed))]
        collate = partial(_collate, Collator(padding_id(tokenizer)), hiding)
        task = Task(ordered, collate, build_batch_loss(tokenizer, recipe.method, 0), lambda _: {"error": error()})
        trainer, stopper = RecipeTrainer(model, tokenizer, arguments, recipe, task), _Stopper(model, advance)
        trainer.add_callback(stopper)
        trainer.fit()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval().zero_grad()
    with torch.no_grad():
        for weight, best in stopper.best.items():
            weight.copy_(best)
        if hiding is not None:  # a category or a word that only held-out rows have
            embeddings = model.get_input_embeddings().weight
            embeddings[(hiding.chances == 1).nonzero()[:, 0]] = embeddings[hiding.unknown].clone()
    return int(trainer.state.global_step)


class _Stopper(TrainerCallback):
    def __init__(self, model: Any, advance: Callable[[], None]) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._advance, self._least, self._since = advance, math.inf, 0
        self.best: dict[Tensor, Tensor] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._advance()
        control.should_evaluate |= state.global_step == state.max_steps

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        self._since += 1
        if (error := metrics["eval_error"]) < self._least:
            self._least, self._since = error, 0
            self.best = {weight: weight.detach().clone() for weight in self._weights}
        control.should_training_stop |= self._since >= _PATIENCE


def _collate(collator: Collator, hiding: Hiding | None, rows: Sequence[Row]) -> dict[str, Tensor]:
    """Only the target's `<num>` is labelled. The head learns from its value, and its digits are never run."""
    batch = collator(rows)
    ids, labels = batch["input_ids"], batch["labels"]
    labels.masked_fill_((labels != IGNORE).cumsum(1) > 1, IGNORE)
    if hiding is not None:
        ids.masked_fill_(torch.rand(ids.shape) < hiding.chances[ids], hiding.unknown)
    return batch


def _order(rows: Sequence[Row], count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Indices for `count` batches, epoch after epoch. A batch has rows of like length, which need less padding."""
    epochs = math.ceil(count * size / len(rows))
    drawn = np.concatenate([rng.permutation(len(rows)) for _ in range(epochs)])[: count * size]
    lengths = np.array([row.prompt_size for row in rows])
    pools = np.split(drawn, range(_POOL * size, len(drawn), _POOL * size))
    ordered = (pool[np.argsort(lengths[pool], kind="stable")].reshape(-1, size) for pool in pools)
    return np.concatenate([rng.permutation(batches) for batches in ordered]).flatten()
