"""`Trainer`, with each loss term in the logs, evaluation by generating, and Muon."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import Trainer

from numvalue.data import Example
from numvalue.errors import NumValueError
from numvalue.eval.report import METRICS
from numvalue.eval.runner import evaluate
from numvalue.training.optimizer import MuonAdamW, split_parameters
from numvalue.training.recipe import Muon


class RecipeTrainer(Trainer):
    optimizer: torch.optim.Optimizer | None

    def __init__(self, *, periodic: Sequence[Example], muon: Muon | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._periodic, self._muon = periodic, muon
        self._terms: dict[str, Any] = defaultdict(float)  # sums since the last log, kept on the device
        self._steps: set[int] = set()
        self._fallback_count: Any = 0

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self._muon is not None and self.optimizer is None:
            muon, settings, parts = self._muon, self.args, split_parameters(self.model)
            groups: list[dict[str, Any]] = [  # Trainer logs the first one's rate
                {"params": [weight for weight in parts["rest"] if weight.ndim < 2], "weight_decay": 0.0},
                {"params": [weight for weight in parts["rest"] if weight.ndim >= 2]},
                {"params": parts["embeddings"], "lr": muon.embedding_learning_rate or settings.learning_rate},
                {
                    "params": parts["matrices"],
                    "lr": muon.learning_rate,
                    "weight_decay": muon.weight_decay,
                    "muon_momentum": muon.momentum,
                },
            ]
            self.optimizer = MuonAdamW(
                groups,
                lr=settings.learning_rate,
                betas=(settings.adam_beta1, settings.adam_beta2),
                eps=settings.adam_epsilon,
                weight_decay=settings.weight_decay,
                foreach=True,
            )
        return super().create_optimizer(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        if model.training:
            self._steps.add(self.state.global_step)
            for name, term in outputs.get("loss_terms", {}).items():
                self._terms[f"loss_{name}"] += term.detach().sum()
            if "fallback_count" in outputs:
                self._fallback_count += outputs["fallback_count"].sum()
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update({name: float(total) / len(self._steps) for name, total in self._terms.items()})
            if broken := [name for name, value in logs.items() if name.startswith("loss") and not math.isfinite(value)]:
                raise NumValueError(
                    f"Training diverged by step {self.state.global_step}: not finite are {', '.join(broken)}. "
                    "Start again with a lower learning rate."
                )
            if self._fallback_count:
                logs["fallback_count"] = int(self._fallback_count)
            self._terms.clear()
            self._steps.clear()
            self._fallback_count = 0
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        batch_size = self.args.per_device_eval_batch_size
        results = evaluate(self.model, self.processing_class, self._periodic, batch_size=batch_size, progress=False)
        output.metrics.update({f"eval_{name}": results[name] for name in METRICS})
        return output
