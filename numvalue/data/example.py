"""One prompt with its completion, as plain text or as a conversation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numvalue.errors import NumValueError, shorten, suggest
from numvalue.numerals import NO_NUM

Messages = Sequence[Mapping[str, Any]]
ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
# A template would write these into the text, or they say what to train on.
_UNREAD = ("tool_calls", "function_call", "reasoning_content", "thinking", "weight")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and the text that should follow it.

    Attributes:
        task: groups the scores. An official NUPA name also selects NUPA's way of scoring.
        length: groups the scores. For NUPA, the item's length.
        origin: where the example comes from, for messages.
        turns: in a conversation, all that comes before the completion. `prompt` is then the last one's text.
    """

    prompt: str
    completion: str
    task: str | None = field(default=None, kw_only=True)
    length: int | None = field(default=None, kw_only=True)
    origin: str | None = field(default=None, kw_only=True, compare=False)
    turns: tuple[Turn, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.prompt, str) and isinstance(self.completion, str)):
            name = "completion" if isinstance(self.prompt, str) else "prompt"
            raise NumValueError(
                f"A {name} must be a string, not of type {type(getattr(self, name)).__name__}. "
                "Write a number as text, such as '1.50', which keeps its spelling."
            )
        for text in (self.prompt, self.completion, self.task, *(turn.content for turn in self.turns)):
            if isinstance(text, str):
                check_characters(text, self.origin or "An example")

    @classmethod
    def from_messages(
        cls, messages: Messages, *, task: str | None = None, length: int | None = None, origin: str | None = None
    ) -> "Example":
        """A conversation of `{"role": ..., "content": ...}`. Its last turn, the assistant's, is the completion."""
        place = origin or "The conversation"
        if not isinstance(messages, list | tuple):
            raise NumValueError(f"{place}: the messages are {shorten(str(messages))}. Give a list of turns.")
        turns = [_turn(each, f"{place}, turn {number}") for number, each in enumerate(messages, 1)]
        if len(turns) < 2 or turns[-1].role != ASSISTANT or turns[-2].role == ASSISTANT:
            raise NumValueError(
                f"{place}: the roles are [{', '.join(turn.role for turn in turns)}]. "
                f"End with a question and one answer, whose role is {ASSISTANT!r}."
            )
        *before, last = turns
        return cls(before[-1].content, last.content, task=task, length=length, origin=origin, turns=tuple(before))


def check_characters(text: str, place: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise NumValueError(
            f"{place}: {half[0]!a} is half of a character, as a cut emoji leaves one. "
            "Remove it, or restore the other half."
        )


def paired(prompt: str | Messages, completion: str | Messages, **details: Any) -> Example:
    """The example for a prompt that is a text or a list of messages."""
    if isinstance(prompt, list | tuple):
        answer = completion if isinstance(completion, list | tuple) else [{"role": ASSISTANT, "content": completion}]
        return Example.from_messages([*prompt, *answer], **details)
    return Example(prompt, completion, **details)  # type: ignore[arg-type]  # it checks them


def asked(prompts: Iterable[str | Messages], caller: str) -> list[Example]:
    """Examples without completions, for the list of prompts that the function `caller` was given."""
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):  # it would yield its keys
        raise NumValueError(f"{caller} takes a list of prompts, not a table. Pass the column that holds them.")
    listed = list(prompts)
    if isinstance(prompts, str) or any(isinstance(prompt, Mapping) for prompt in listed):
        raise NumValueError(f"{caller} takes a list of prompts. Put the one prompt into a list.")
    return [paired(prompt, "", origin=f"prompts[{index}]") for index, prompt in enumerate(listed)]


def as_chat(example: Example) -> Example:
    """With a plain prompt as the user's turn. The template takes the place of the spaces between the two."""
    if example.turns:
        return example
    prompt = example.prompt.rstrip(" ")
    return replace(example, prompt=prompt, completion=example.completion.lstrip(" "), turns=(Turn("user", prompt),))


def unmarked(example: Example) -> Example:
    """As its text reads, without the marks of labels."""
    prompt, completion = (text.replace(NO_NUM, "") for text in (example.prompt, example.completion))
    turns = tuple(Turn(role, content.replace(NO_NUM, "")) for role, content in example.turns)
    return replace(example, prompt=prompt, completion=completion, turns=turns)


def is_marked(example: Example) -> bool:
    return NO_NUM in example.completion or any(NO_NUM in text for text in context_of(example))


def context_of(example: Example) -> list[str]:
    """The texts that stand before the completion."""
    return [turn.content for turn in example.turns] or [example.prompt]


def _turn(message: Any, place: str) -> Turn:
    fields = {str(key).strip().casefold(): value for key, value in message.items()} if hasattr(message, "items") else {}
    if unread := [key for key in _UNREAD if fields.get(key) not in (None, "", [])]:
        raise NumValueError(f"{place} has {unread[0]}, but numvalue reads only a role and a content. Remove it.")
    role, content = fields.get("role"), fields.get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise NumValueError(
            f"{place} is {shorten(str(message), 80)}. Give it a role and a content that is text, "
            "such as {'role': 'user', 'content': '1 + 1?'}."
        )
    if (role := role.strip().casefold()) not in _ROLES:  # an answer under another name would get no loss
        raise NumValueError(f"{place} has the unknown role {shorten(role)}. {suggest(role, _ROLES)}")
    return Turn(role, content)
