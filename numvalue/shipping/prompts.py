"""From a request to the choices that it asks for. Whatever the model would refuse is refused here, before it runs."""

import re
from dataclasses import dataclass, field
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from numvalue.data.commas import warn_of_examples
from numvalue.data.example import Example, context_of, paired
from numvalue.errors import NumValueError, shorten
from numvalue.inference.answers import Answer, Question, Sampling, Text
from numvalue.inference.complete import end_tokens
from numvalue.inference.rows import Row, check_limits, context_length, encode
from numvalue.inference.spelling import spelled_tokens
from numvalue.modeling.configuration import drops_digits, has_num_token
from numvalue.modeling.numbers.layout import Layout
from numvalue.numerals import DIGITS, NUM_TOKEN, NUMBER, OPENING_MARKS
from numvalue.shipping.fields import CompletionRequest, Refused, Request


class Echo(NamedTuple):
    """A prompt as it goes before the answer. Without `echo` it is empty."""

    text: str = ""
    ids: tuple[int, ...] = ()
    pieces: tuple[str, ...] = ()  #: each token's part of the text


class Scored(NamedTuple):
    token: int
    piece: str
    logprob: float | None  #: None for a text's first token
    likeliest: dict[int, float]


@dataclass
class Choice:
    index: int
    answer: Answer
    echo: Echo
    top: int | None  #: as `Request.top`
    scored: list[Scored] = field(default_factory=list)  #: with `top`, once the answer is finished


class Reader:
    """A tokenizer is not safe to share among threads, so neither is `choices`."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model, self._tokenizer, self._config = model, tokenizer, model.config
        self._context = context_length(model.config)
        self._size = model.config.get_text_config().vocab_size
        self.spelled = spelled_tokens(tokenizer, self._size)
        self._longest = max(map(len, self.spelled))
        added = tokenizer.added_tokens_decoder.items()
        #: The special tokens, by id, less the one that never shows.
        self.special = {at: each.content for at, each in added if each.special and each.content != NUM_TOKEN}

    def choices(self, request: Request) -> list[Choice]:
        """`n` for each prompt, in order."""
        bias = {self._biased(key): value for key, value in request.logit_bias.items()}
        sampling = Sampling(request.heat, request.top_p, request.frequency_penalty, request.presence_penalty, bias)
        stopping = {token for token, text in self.special.items() if text in request.stop}  # they spell no text
        param, prompts = request.prompts
        choices: list[Choice] = []
        for at, prompt in enumerate(prompts):
            try:
                row, spaces, budget, echo = self._read(request, prompt, f"{param}[{at}]" if len(prompts) > 1 else param)
            except NumValueError as error:
                raise Refused(param, str(error).removeprefix(f"{param}: ")) from None
            ends = frozenset({*end_tokens(self._model, self._tokenizer, [row] * (param == "messages")), *stopping})
            question = Question(row.prompt, row.prompt_size, budget, ends, request.stop, sampling, spaces)
            for copy in range(request.n):
                seed = None if request.seed is None else Random(f"{request.seed} {copy}").getrandbits(63)
                answer = Answer(question, seed, self.spelled, self._config)
                choices.append(Choice(len(choices), answer, echo, request.top))
        return choices

    def _read(self, request: Request, prompt: Any, place: str) -> tuple[Row, int, int, Echo]:
        """The prompt's row, the spaces that its answer owes, that answer's budget, and the echo."""
        is_text = isinstance(prompt, str) or not isinstance(request, CompletionRequest)
        row, spaces = (self._of_text(prompt, place), 0) if is_text else self._of_ids(prompt, place)
        echoes = isinstance(request, CompletionRequest) and request.echo
        echo = self._echo(prompt, row, answered=request.budget > 0) if echoes else Echo()
        if self._context is None:
            return row, spaces, request.budget, echo
        room = self._context - row.prompt_size  # past it a table of positions has no row, which on a GPU is fatal
        if (request.budget and room < 1) or (request.top is not None and len(echo.ids) > self._context):
            raise self._too_long(place)
        return row, spaces, min(request.budget, room), echo

    def _biased(self, key: str) -> int:
        if not (re.fullmatch("[0-9]{1,9}", key) and int(key) < self._size):
            raise Refused("logit_bias", f"{shorten(key)} is no token id. This model's run from 0 to {self._size - 1}.")
        return int(key)

    def _of_text(self, prompt: Any, place: str) -> Row:
        """As `complete` reads a text or a conversation."""
        example = paired(prompt, "", origin=place)
        self._refuse_long("\n".join(context_of(example)), place)
        (row,) = encode([example], self._tokenizer, self._config, end=bool(example.turns))  # shows what closes a turn
        self._check_numbers(example)
        return row

    def _of_ids(self, ids: list[int], place: str) -> tuple[Row, int]:
        """Also the count of spaces at their end. Those are cut, since `<num>` and most words begin before a space."""
        if (wrong := next((token for token in ids if not 0 <= token < self._size), None)) is not None:
            raise NumValueError(f"{place}: {wrong} is no token id. This model's run from 0 to {self._size - 1}.")
        if not ids:
            raise NumValueError(f"{place}: the prompt is empty. Give the model some text to continue.")
        if self._context is not None and self._row(ids).prompt_size > self._context:
            raise self._too_long(place)
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        whole = text.lstrip(f"{DIGITS}.,{OPENING_MARKS}")  # a harness may have cut the start, within a number
        if has_num_token(self._config) and (num := self._config.num_token_id) not in ids and num in self._ids(whole):
            raise NumValueError(
                f"{place}: these ids are not from this model's tokenizer, so their numbers would have no values. "
                "Use the tokenizer in the model's folder, or send text."
            )
        self._check_numbers(Example(text, "", origin=place))
        if (kept := text.rstrip(" ")) and kept != text:
            return self._row(self._ids(kept)), len(text) - len(kept)
        return self._row(ids), 0

    def _ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _row(self, ids: list[int]) -> Row:
        if not drops_digits(self._config):
            return Row(ids, [])
        tokens = torch.tensor([ids])
        return Row(ids, [], dropped=int(Layout.read(self._model, tokens, given_mask=tokens >= 0).given_digits.sum()))

    def _check_numbers(self, example: Example) -> None:
        check_limits([example], self._config, completions=False)
        warn_of_examples([example])

    def _refuse_long(self, text: str, place: str) -> None:
        """By its start, since a megabyte takes seconds to tokenize. A cut word may take a token for each byte."""
        size = 8 * (self._context or len(text))
        while self._context and size < len(text):
            start = re.sub(NUMBER, "", text[:size]) if drops_digits(self._config) else text[:size]
            if len(self._ids(start)) > self._context + self._longest:
                raise self._too_long(place)
            size *= 2

    def _too_long(self, place: str) -> NumValueError:
        return NumValueError(
            f"{place}: the model's context holds {self._context} tokens, too few for this and an answer. Shorten it."
        )

    def _echo(self, prompt: str | list[int], row: Row, *, answered: bool) -> Echo:
        """The spaces at a text's end are left to its answer, if it gets one."""
        if isinstance(prompt, list):
            ids, text = prompt, None
        else:
            ids, text = (row.prompt, prompt.rstrip(" ")) if answered else (row.prompt + row.completion, prompt)
            text = text.replace(NUM_TOKEN, "")
        spelled = Text()
        for token in ids:
            shown = self.special.get(token, "")
            piece = shown.encode() if shown and (text is None or shown in text) else self.spelled[token]
            if text is not None and not spelled.text and not text.startswith(" "):  # SentencePiece adds a space
                piece = piece.removeprefix(b" ")
            spelled.add(piece)
        spelled.close()
        return Echo(spelled.text if text is None else text, tuple(ids), tuple(spelled.pieces()))
