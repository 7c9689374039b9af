"""One prompt with its completion."""

from dataclasses import dataclass, field

from numvalue.errors import NumValueError


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and the text that should follow it.

    Attributes:
        task: groups the scores. An official NUPA name also selects NUPA's way of scoring.
        length: groups the scores. For NUPA, the item's length.
        origin: where the example comes from, for messages.
    """

    prompt: str
    completion: str
    task: str | None = field(default=None, kw_only=True)
    length: int | None = field(default=None, kw_only=True)
    origin: str | None = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.prompt, str) and isinstance(self.completion, str)):
            name = "completion" if isinstance(self.prompt, str) else "prompt"
            raise NumValueError(
                f"A {name} must be a string, not of type {type(getattr(self, name)).__name__}. "
                "Write a number as text, such as '1.50', which keeps its spelling."
            )
