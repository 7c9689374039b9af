"""One prompt with its completion."""

from dataclasses import dataclass, field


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
