"""A conversation as token ids, with the assistant's turns found under any chat template."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from numvalue.data.example import ASSISTANT, Example, Turn
from numvalue.errors import NumValueError
from numvalue.numerals import NUM_TOKEN
from numvalue.tokenization.tokenizer import has_number_rule

_STAND_IN = "\ufdd2"  # a noncharacter, which no turn begins or ends with


class Chat:
    """Finds a turn by rendering the conversation again with other text in it, so `{% generation %}` is not needed."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise NumValueError(
                "A conversation needs a chat template, and this tokenizer has none. Use a chat model's tokenizer "
                "(backbone.tokenizer in a recipe), set tokenizer.chat_template, or give plain prompts and completions."
            )
        self.tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special} - {NUM_TOKEN}
        self._closing = re.compile(rf"\s*(?:{'|'.join(map(re.escape, special)) or '(?!)'})")
        if has_number_rule(tokenizer):
            self._warn_of_lost_numbers()

    def encode(self, example: Example, *, end: bool) -> tuple[list[int], list[int], tuple[int, ...]]:
        """The prompt as generation meets it, the last turn, and the places of the assistant's tokens in the prompt.

        A turn includes the special token that closes it. The last one does so only with `end`.
        """
        turns = example.turns
        asked = self._render(turns, ask=True)
        prompt = asked.rstrip(" ")
        earlier = [self._span(turns, at, asked, ask=True) for at, turn in enumerate(turns) if turn.role == ASSISTANT]
        earlier = [(start, self._closed(asked, stop)) for start, stop in earlier]
        encoded = self.tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=bool(earlier), verbose=False)
        ids = encoded["input_ids"]
        spoken = tuple(
            at
            for at, (left, right) in enumerate(encoded.get("offset_mapping", ()))
            if at and any(left < stop and max(right, left + 1) > start for start, stop in earlier)
        )

        whole = (*turns, Turn(ASSISTANT, example.completion))
        text = self._render(whole, ask=False)
        start, stop = self._span(whole, len(turns), text, ask=False)
        closed = self._closed(text, stop) if end else stop
        answer = text[len(prompt) if text.startswith(prompt) else start : closed]
        if end and closed == stop:
            answer += self.tokenizer.eos_token or ""
        joint = self._ids(prompt + answer)  # alone, a SentencePiece text would gain a space
        return ids, joint[len(ids) :] if joint[: len(ids)] == ids else self._ids(answer), spoken

    def _warn_of_lost_numbers(self) -> None:
        def count(content: str) -> int:
            text = self._render([Turn("user", content), Turn(ASSISTANT, content)], ask=False)
            return int(self.tokenizer.tokenize(text).count(NUM_TOKEN))

        with suppress(NumValueError):  # a template that refuses these turns is judged by the real ones
            if count("1") < count(", 1"):
                warnings.warn(
                    "This chat template puts a letter or a bracket right before a turn, so a number at the turn's "
                    f"start reads as the tail of a name and gets no {NUM_TOKEN}. Add a space there in the template.",
                    stacklevel=1,
                )

    def _span(self, turns: Sequence[Turn], at: int, text: str, *, ask: bool) -> tuple[int, int]:
        """Where turn `at` stands in `text`, with the spaces before it, since `<num>` precedes a number's space."""
        other = self._render([*turns[:at], Turn(ASSISTANT, _STAND_IN), *turns[at + 1 :]], ask=ask)
        if _STAND_IN not in other:
            raise NumValueError("the chat template leaves out a turn of the assistant. Use another template.")
        start = _shared(text, other)
        return len(text[:start].rstrip(" ")), len(text) - _shared(text[start:][::-1], other[::-1])

    def _closed(self, text: str, stop: int) -> int:
        match = self._closing.match(text, stop)
        return match.end() if match else stop

    def _render(self, turns: Sequence[Turn], *, ask: bool) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask))
        except TemplateError as error:
            raise NumValueError(f"the chat template refuses it ({error}). Change the turns to suit it.") from None

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _shared(first: str, second: str) -> int:
    """The length of what both begin with."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
