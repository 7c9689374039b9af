"""The model `numvalue` for lm-evaluation-harness. Running this module starts the harness's own command line."""

import logging
import math
import os
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from numvalue import processes
from numvalue.data.commas import warn_of_series
from numvalue.errors import NumValueError, needs_extra, shorten
from numvalue.inference.rows import Row, check_tokenizer
from numvalue.inference.scoring import Likelihood, inside_numbers, likelihoods, windows
from numvalue.inference.spelling import spelled_tokens
from numvalue.integrations.steering import Steering
from numvalue.loading import load

with needs_extra("numvalue.integrations.lm_eval", "lm-eval"):
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM

__all__ = ["NumValueLM"]

logger = logging.getLogger(__name__)

_COPIES = ("num_beams", "num_return_sequences")  # of each context, in a batch that is being written
_LOAD_OPTIONS = ("device_map", "dtype", "overflow", "revision", "subfolder", "token", "trust_remote_code")
_HARNESS_OPTIONS = (
    "add_bos_token",
    "batch_size",
    "chat_template_args",
    "enable_thinking",
    "max_batch_size",
    "max_length",
    "mixed_precision_dtype",
    "prefix_token_id",
    "think_end_token",
)


@register_model("numvalue")
class NumValueLM(HFLM):
    """The harness's `hf` model, with the context's numbers given and the continuation's emitted.

    `pretrained` is what `numvalue.load` takes, or a model that comes with its `tokenizer`. It may be a plain one.
    """

    def __init__(self, pretrained: Any, tokenizer: Any = None, *, device: str | None = None, **options: Any) -> None:
        by_name = isinstance(pretrained, str | os.PathLike)
        loading = {name: options.pop(name) for name in _LOAD_OPTIONS if by_name and name in options}
        if unknown := sorted(set(options) - set(_HARNESS_OPTIONS)):
            raise NumValueError(
                f"NumValueLM has no option {', '.join(unknown)}. It takes {', '.join(_HARNESS_OPTIONS)}, and for a "
                f"model given by name {', '.join(_LOAD_OPTIONS)}. Name an adapter as pretrained."
            )
        if by_name:
            pretrained, own = load(pretrained, **loading)
            tokenizer = own if tokenizer is None else tokenizer
            # The harness's command line asks for CUDA even where there is none.
            if device is None or (device.startswith("cuda") and not torch.cuda.is_available()):
                device = str(processes.accelerator() or "cpu")
        elif tokenizer is None:
            raise NumValueError("NumValueLM needs the model's tokenizer: NumValueLM(model, tokenizer).")
        if device is not None and "device_map" not in loading:
            pretrained.to(device)
        pretrained.tie_weights = lambda: None  # the harness ties again, which fails on an adapter's output row
        try:
            super().__init__(pretrained, backend="causal", tokenizer=tokenizer, **options)
        finally:
            del pretrained.tie_weights
        check_tokenizer(self.tokenizer, self.model.config)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> Any:
        _warn_of_commas(requests)
        return super().generate_until(requests, disable_tqdm)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = False) -> Any:
        _warn_of_commas(requests)
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        _warn_of_commas(requests)
        texts = [request.args[0] for request in requests]
        ids = ([self.prefix_token_id, *self.tok_encode(text, add_special_tokens=False)] for text in texts)
        split = [list(windows(self.model, each, self.max_length, 1)) for each in ids]
        results = iter(self._likelihoods([row for rows in split for row in rows], given=False))
        return [math.fsum(each.total for each in islice(results, len(rows))) for rows in split]

    @cached_property
    def spelled(self) -> list[bytes]:
        """What each token adds to a text."""
        return spelled_tokens(self.tokenizer)

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        """For the contexts that `tok_batch_encode` has just been given."""
        copies = max(options.get(name) or getattr(self.model.generation_config, name) or 1 for name in _COPIES)
        spaces = [count for count in self._spaces for _ in range(copies)]
        processors = [Steering(self, context.shape[1], spaces, stop), *options.pop("logits_processor", ())]
        end = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        marks = [end, *(each for each in stop if each in self.tokenizer.added_tokens_encoder)]
        written = super()._model_generate(context, max_length, marks, logits_processor=processors, **options)
        return Steering(self, context.shape[1], self._spaces, stop).without_spaces(written)

    def tok_batch_encode(
        self, strings: list[str], padding_side: str = "left", left_truncate_len: int | None = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        self._spaces = [len(text) - len(text.rstrip(" ")) for text in strings]
        rows = [self.tok_encode(text.rstrip(" ")) or [self.prefix_token_id] for text in strings]
        if left_truncate_len:
            rows = self._fit(rows, [left_truncate_len] * len(rows))
        padded = self.tokenizer.pad({"input_ids": rows}, padding_side=padding_side, return_tensors="pt")
        return padded["input_ids"], padded["attention_mask"]

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness splits the whole text's tokens. That fails where the two parts merge, as in `-` and `5`."""
        first, second = super()._encode_pair(context, continuation)
        if first + second != self.tok_encode(context + continuation):
            second = self.tok_encode(context[len(context.rstrip()) :] + continuation, add_special_tokens=False)
        return first or [self.prefix_token_id], second

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        for texts, _context, continuation in requests:
            if len(continuation) >= self.max_length:
                raise NumValueError(
                    f"The continuation {shorten(texts[1])} has {len(continuation)} tokens, but max_length is "
                    f"{self.max_length}. Raise that, or score the text with a loglikelihood_rolling task."
                )
        contexts = self._fit([each[1] for each in requests], [self.max_length - len(each[2]) for each in requests])
        rows = [Row(context, each[2]) for context, each in zip(contexts, requests, strict=True)]
        return [(each.total, each.greedy) for each in self._likelihoods(rows, given=True)]

    def _fit(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        """Drop the start of a long context, as the harness does, but leave no tail of a number."""
        fitted = []
        for ids, room in zip(contexts, rooms, strict=True):
            cut = max(len(ids) - room, 0)
            if cut and (number := inside_numbers(self.model, ids).get(cut)):
                cut = number.stop
            fitted.append(ids[cut:] or [self.prefix_token_id])
        if count := sum(len(ids) > room for ids, room in zip(contexts, rooms, strict=True)):
            logger.warning("%d context(s) do not fit max_length (%d), and lose their start.", count, self.max_length)
        return fitted

    def _likelihoods(self, rows: list[Row], *, given: bool) -> list[Likelihood]:
        if (size := self.batch_size) == "auto":
            longest = max(rows, key=lambda row: len(row.prompt) + len(row.completion), default=Row([0], [0]))
            size = self._detect_batch_size([(None, longest.prompt, longest.completion)])
        dtype = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype=dtype, enabled=dtype is not None):
            return likelihoods(self.model, rows, size, given=given)


def _warn_of_commas(requests: Sequence[Any]) -> None:
    warn_of_series(("A request", text) for each in requests for text in each.args if isinstance(text, str))


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
