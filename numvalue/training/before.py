"""Whether tuning helped: the untouched pretrained model's score on the same test, and what the tuned one forgot."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from numvalue import processes
from numvalue.baselines.model import RivalForCausalLM
from numvalue.errors import NumValueError
from numvalue.eval.report import without_predictions
from numvalue.inference.documents import start_token
from numvalue.inference.rows import context_length, evaluating
from numvalue.modeling.configuration import NumValueConfig
from numvalue.pretrained import load_model, load_tokenizer
from numvalue.training.models import model_options
from numvalue.training.run_trainer import Job

logger = logging.getLogger(__name__)

_ORDINARY = Path(__file__).with_name("ordinary.txt")  # a language model wrote it for this purpose


def compare(job: Job, model: Any, tokenizer: Any, batch_size: int, *, tested: bool) -> dict[str, Any]:
    """The results' fields `forgetting` and, if the run is `tested`, `before`. Every process makes this call."""
    settings, device, found = job.recipe.backbone, model.device, dict[str, Any]()
    paragraphs = _ORDINARY.read_text(encoding="utf-8").splitlines()
    if job.recipe.method.rival:  # it would have to rewrite their numbers
        paragraphs = [each for each in paragraphs if not any(map(str.isdigit, each))]
    after = _bits_per_byte(model.backbone if isinstance(model, RivalForCausalLM) else model, tokenizer, paragraphs)
    logger.info("Scoring the untouched %s.", settings.name)
    model.cpu()  # to make room on the device
    try:
        with processes.together():
            name, hub = str(settings.name), dict[str, Any](revision=settings.revision)
            untouched = load_model(name, **hub, **model_options(settings)).to(device)
            own = load_tokenizer(settings.tokenizer) if settings.tokenizer else load_tokenizer(name, **hub)
        own.chat_template = own.chat_template or tokenizer.chat_template
        before = _bits_per_byte(untouched, own, paragraphs)
        found["forgetting"] = {"bits_per_byte_before": before, "bits_per_byte_after": after}
        if tested:
            found["before"] = without_predictions(job.measure(untouched, own, batch_size))
    except NumValueError as error:  # such as a row that fits only the context that the recipe set
        logger.warning("The untouched model cannot be scored. %s", error)
    finally:
        untouched = None
        model.to(device)
    return found


@torch.no_grad()
def _bits_per_byte(model: Any, tokenizer: Any, paragraphs: list[str]) -> float:
    nats, size = 0.0, context_length(model.config) or 1024
    with evaluating(model):
        for text in paragraphs:
            ids = torch.tensor([start_token(tokenizer), *tokenizer.encode(text, add_special_tokens=False)])
            for start in range(0, len(ids) - 1, size - 1):
                piece = ids[start : start + size].to(model.device)
                own = {"given_mask": torch.zeros_like(piece[None])} if isinstance(model.config, NumValueConfig) else {}
                logits = model(input_ids=piece[None], use_cache=False, **own).logits[0, :-1]
                nats += float(F.cross_entropy(logits.float(), piece[1:], reduction="sum"))
    return nats / len("".join(paragraphs).encode()) / math.log(2)
