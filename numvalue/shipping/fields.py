"""The fields of OpenAI's requests for completions and chat. Each is honoured, or refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from numvalue.errors import NumValueError, suggest

MOST_CHOICES = 1024  #: of one request: its prompts times `n`
_USUAL_BUDGET = 1024  # tokens
_NO_TOOLS = "this server calls no tools"
_NO_CACHE = "this server keeps no prompts"
_ONLY_TEXT = "this server reads and writes only text"


class Refused(NumValueError):
    """A request that gets no answer, because of the field `param`."""

    def __init__(self, param: str | None, reason: str, status: int = 400) -> None:
        super().__init__(f"{param}: {reason}" if param else reason)
        self.param, self.reason, self.status = param, reason, status


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    #: Fields that are not honoured: why not, and then the values that ask for nothing, which are taken.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, given: Any) -> Any:
        """A null is as good as no field."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        for name in [name for name in given if name not in cls.model_fields]:
            if name not in cls.unsupported:
                known = [*cls.model_fields, *cls.unsupported]
                raise Refused(name[:64], f"there is no such field. {suggest(name[:64], known) or 'Leave it out.'}")
            reason, *neutral = cls.unsupported[name]
            if given.pop(name) not in neutral:
                raise Refused(name, f"{reason}. Leave it out.")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors(include_input=False)[0]
        place, cause = [str(part)[:64] for part in error["loc"]], error.get("ctx", {}).get("error")
        reason = f"{error['msg']}."
        if isinstance(cause, Refused):
            place, reason = [*place, *filter(None, [cause.param])], cause.reason
        if not place:
            raise Refused(None, f"The request's body must be a JSON object of known fields. {reason}")
        raise Refused(place[0], f"at {'.'.join(place[1:])}: {reason}" if place[1:] else reason)


class StreamOptions(Fields):
    unsupported = {"include_obfuscation": ("this server pads no chunks", False)}

    include_usage: bool = False


class Request(Fields):
    """What completions and chat have in common."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    n: int = Field(1, ge=1, le=128)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _streams(self) -> Self:
        if self.stream_options and not self.stream:
            raise Refused("stream_options", "they are for a stream. Set stream to true, or leave them out.")
        return self

    @property
    def budget(self) -> int:
        return _USUAL_BUDGET if self.max_tokens is None else self.max_tokens

    @property
    def heat(self) -> float:
        """The temperature. Without one it is greedy, unless the request asks for what only sampling gives."""
        samples = self.n > 1 or self.top_p < 1 or self.seed is not None
        return float(samples) if self.temperature is None else self.temperature

    @property
    def prompts(self) -> tuple[str, list[Any]]:
        """The field that holds them, and the prompts."""
        raise NotImplementedError

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens to list at each place, or None for no log-probabilities."""
        raise NotImplementedError

    @property
    def users(self) -> list[str]:
        return [self.user] if self.user else []


class CompletionRequest(Request):
    unsupported = {"suffix": ("this server only continues a text, and fills no gaps", "")}

    prompt: list[Any]  #: of texts, or of lists of token ids
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, prompt: Any) -> list[Any]:
        def is_ids(each: Any) -> bool:
            return isinstance(each, list) and all(type(token) is int for token in each)

        prompts = [prompt] if isinstance(prompt, str) or is_ids(prompt) else prompt
        if not (isinstance(prompts, list) and all(isinstance(each, str) or is_ids(each) for each in prompts)):
            raise Refused(None, "it must be a text, a list of token ids, or a list of several such prompts.")
        return prompts

    @model_validator(mode="after")
    def _counts(self) -> Self:
        if self.best_of not in (None, self.n):
            raise Refused("best_of", "this server returns all that it writes. Ask for n choices with logprobs instead.")
        if (count := len(self.prompt) * self.n) > MOST_CHOICES:
            raise Refused("prompt", f"{count} choices are asked for, and the limit is {MOST_CHOICES}. Send fewer.")
        return self

    @property
    def prompts(self) -> tuple[str, list[Any]]:
        return "prompt", self.prompt

    @property
    def top(self) -> int | None:
        return self.logprobs


class TextPart(Fields):
    unsupported = {
        **dict.fromkeys(("image_url", "input_audio", "file", "refusal"), (_ONLY_TEXT,)),
        "prompt_cache_breakpoint": (_NO_CACHE,),
    }

    type: Literal["text"]
    text: str


class Message(Fields):
    unsupported = {
        **dict.fromkeys(("tool_calls", "tool_call_id", "function_call"), (_NO_TOOLS, [])),
        **dict.fromkeys(("name", "refusal", "annotations"), ("the chat template gets only a role and a content", [])),
        "audio": (_ONLY_TEXT,),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def turn(self) -> dict[str, str]:
        return {"role": self.role, "content": "".join(part.text for part in self.content)}


class ChatRequest(Request):
    unsupported = {
        **dict.fromkeys(("tools", "functions"), (_NO_TOOLS, [])),
        **dict.fromkeys(("tool_choice", "function_call"), (_NO_TOOLS, "none", "auto")),
        **dict.fromkeys(("parallel_tool_calls", "web_search_options"), (_NO_TOOLS,)),
        **dict.fromkeys(("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), (_NO_CACHE,)),
        "audio": (_ONLY_TEXT,),
        "modalities": (_ONLY_TEXT, ["text"]),
        "moderation": ("this server has no moderation",),
        "prediction": ("this server takes no draft of the answer",),
        "reasoning_effort": ("this server cannot set how long a model reasons",),
        "response_format": ("this server cannot hold an answer to a format", {"type": "text"}),
        "service_tier": ("this server has one tier", "auto", "default"),
        "store": ("this server stores nothing", False),
        "verbosity": ("this server can only cut an answer, by max_completion_tokens", "medium"),
    }

    messages: list[Message] = Field(min_length=1, max_length=1024)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    metadata: dict[str, str] | None = Field(None, max_length=16)
    safety_identifier: str | None = None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.messages[-1].role == "assistant":
            raise Refused("messages", "the last one is the assistant's own. End with one that it can answer.")
        if self.top_logprobs and not self.logprobs:
            raise Refused("top_logprobs", "it needs logprobs. Set that to true.")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise Refused("max_tokens", "it differs from max_completion_tokens. Give only one of them.")
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def prompts(self) -> tuple[str, list[Any]]:
        return "messages", [[message.turn for message in self.messages]]

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def users(self) -> list[str]:
        return [each for each in (self.user, self.safety_identifier) if each]
