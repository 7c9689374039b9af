"""Answers that share one call of `generate()`, each with its own sampling, stop strings and budget."""

import codecs
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from numvalue.inference.complete import greedy_settings
from numvalue.inference.rows import NOT_FINITE
from numvalue.inference.spelling import spacing_tokens


class Sampling(NamedTuple):
    """As OpenAI defines each. A temperature of 0 is greedy."""

    temperature: float
    top_p: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]


class Question(NamedTuple):
    ids: list[int]
    size: int  #: what it takes of the model's context
    budget: int  #: the most tokens to write
    ends: frozenset[int]  #: the tokens that end an answer
    stops: Sequence[str]  #: the strings that do
    sampling: Sampling
    spaces: int = 0  #: cut from the prompt's end. The model must write them first, and they are no part of its answer


class Text:
    """A text that grows by the bytes of tokens. A character that is split among several belongs to the last."""

    def __init__(self) -> None:
        self.text = ""
        self.starts: list[int] = []  #: where each token's piece begins
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, spelled: bytes) -> None:
        self.starts.append(len(self.text))
        self.text += self._decoder.decode(spelled)

    def close(self) -> None:
        self.text += self._decoder.decode(b"", final=True)

    def cut(self, length: int) -> None:
        self.text, self.starts = self.text[:length], [start for start in self.starts if start < length]

    def pieces(self) -> list[str]:
        return [self.text[start:end] for start, end in zip(self.starts, [*self.starts[1:], None], strict=False)]


class Answer:
    """What a model writes for one question. With a `seed`, its draws do not depend on the rest of the batch."""

    def __init__(self, question: Question, seed: int | None, spelled: Sequence[bytes], config: Any) -> None:
        self.question, self._spelled, self._config = question, spelled, config
        self.ids: list[int] = []  #: all that were written, with those that ended it
        self.written = Text()  #: without those
        self.settled = 0  #: the characters that no stop string can take back
        self.finish: Literal["stop", "length"] | None = None if question.budget else "length"
        self.error: str | None = None
        self.abandoned = False  #: any thread may set it
        self._owed, self._generator = question.spaces, torch.Generator()
        self._generator.seed() if seed is None else self._generator.manual_seed(seed)

    @property
    def goes_on(self) -> bool:
        return not (self.finish or self.error or self.abandoned)

    def choose(self, scores: Tensor, likeliest: int) -> int:
        """The next token, from its logits (V,)."""
        temperature, top_p, frequency, presence, bias = self.question.sampling
        if not (temperature or frequency or presence or bias or self._owed):
            return likeliest
        scores = scores.cpu().double()
        scores[list(bias)] += scores.new_tensor(list(bias.values()))
        if frequency or presence:  # <num> is no part of the text, and a number needs it
            counts = Counter(token for token in self.ids if self._spelled[token])
            scores[list(counts)] -= frequency * scores.new_tensor(list(counts.values())) + presence
        if self._owed:
            allowed = torch.tensor(spacing_tokens(self._spelled[: len(scores)], self._owed, self.ids, self._config))
            scores = torch.full_like(scores, -math.inf).index_put((allowed,), scores[allowed].nan_to_num())
        if not temperature:
            return int(scores.argmax())
        scores = (scores - scores.max()) / temperature
        if top_p < 1:
            scores = TopPLogitsWarper(top_p)(None, scores[None])[0]
        return int(torch.multinomial(scores.softmax(0), 1, generator=self._generator))

    def add(self, token: int) -> None:
        question, written, spelled = self.question, self.written, self._spelled[token]
        self.ids.append(token)
        if token in question.ends:
            self.finish = "stop"
        else:
            written.add(spelled[self._owed :])
            self._owed = max(self._owed - len(spelled), 0)
            self.finish = "length" if len(self.ids) == question.budget else None
        if self.finish:
            written.close()
        if found := [at for stop in question.stops if (at := written.text.find(stop, self.settled)) >= 0]:
            written.cut(min(found))
            self.finish = "stop"
        while self.settled < len(written.text) and (self.finish or not self._may_stop()):
            self.settled += 1

    def _may_stop(self) -> bool:
        rest = self.written.text[self.settled :]
        return any(stop.startswith(rest) for stop in self.question.stops)


def write_together(model: Any, answers: Sequence[Answer], pad: int, after_step: Callable[[], None]) -> None:
    """Until none goes on. The longest prompt and the longest budget must together fit the model's context."""

    def step(ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor that leaves each row only the token that it has chosen."""
        tokens = []
        for answer, own, most, likeliest in zip(
            answers, scores, *(part.tolist() for part in scores.max(1)), strict=True
        ):
            if answer.goes_on and not math.isfinite(most):
                answer.error = NOT_FINITE
            tokens.append(pad)
            if answer.goes_on:
                tokens[-1] = answer.choose(own, likeliest)
                answer.add(tokens[-1])
        after_step()
        return torch.full_like(scores, -math.inf).scatter_(1, ids.new_tensor(tokens)[:, None], 0.0)

    def done(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return ids.new_tensor([not answer.goes_on for answer in answers], dtype=torch.bool)

    prompts = [answer.question.ids for answer in answers]
    width = max(map(len, prompts))
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    settings = greedy_settings(model.generation_config) | {"pad_token_id": pad, "eos_token_id": None}
    settings["max_new_tokens"] = max(answer.question.budget for answer in answers)
    model.generate(input_ids=ids, attention_mask=mask, logits_processor=[step], stopping_criteria=[done], **settings)
