"""Answers in the shapes of OpenAI's replies."""

import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from numvalue.shipping.batcher import Piece
from numvalue.shipping.fields import ChatRequest, Request
from numvalue.shipping.prompts import Choice, Reader, Scored

_LEAST = -9999.0  # stands for minus infinity, which JSON lacks


class Reply:
    """To one request: whole, or as the chunks of a stream."""

    def __init__(self, request: Request, choices: Sequence[Choice], model: str, reader: Reader) -> None:
        self.request, self.choices, self._reader = request, choices, reader
        self._chat, self._begun = isinstance(request, ChatRequest), set[int]()
        self.id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        kind = f"chat.completion{'.chunk' * request.stream}" if self._chat else "text_completion"
        self._head: dict[str, Any] = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        if isinstance(request, ChatRequest) and request.metadata is not None:
            self._head["metadata"] = request.metadata

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(Piece(choice, choice.answer.written.text, True)) for choice in self.choices]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def chunk(self, piece: Piece) -> dict[str, Any]:
        return {**self._head, "choices": [self._choice(piece)], **({"usage": None} if self._counts else {})}

    def last_chunks(self) -> list[dict[str, Any]]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._counts else []

    @property
    def _counts(self) -> bool:
        return bool(self.request.stream_options and self.request.stream_options.include_usage)

    def _usage(self) -> dict[str, int]:
        read = sum(len(each.echo.ids or each.answer.question.ids) for each in self.choices[:: self.request.n])
        written = sum(len(each.answer.ids) for each in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _choice(self, piece: Piece) -> dict[str, Any]:
        choice, text, last = piece
        first = choice.index not in self._begun
        self._begun.add(choice.index)
        shown = {"index": choice.index, "finish_reason": choice.answer.finish if last else None, "logprobs": None}
        if choice.top is not None:
            shown["logprobs"] = (self._chat_logprobs if self._chat else self._text_logprobs)(choice.scored)
        if not self._chat:
            return {**shown, "text": choice.echo.text * first + text}
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {**shown, "delta" if self.request.stream else "message": message}

    def _text_logprobs(self, scored: list[Scored]) -> Any:
        def by_name(each: Scored, logprob: float) -> dict[str, float]:
            """Of two tokens with one name, the likelier."""
            named: dict[str, float] = {}
            for token, value in {**each.likeliest, each.token: logprob}.items():
                named.setdefault(self._name(token), max(value, _LEAST))
            return named

        return {
            "tokens": [each.piece for each in scored],
            "text_offset": [0, *accumulate(len(each.piece) for each in scored)][:-1],
            "token_logprobs": [None if each.logprob is None else max(each.logprob, _LEAST) for each in scored],
            "top_logprobs": [None if each.logprob is None else by_name(each, each.logprob) for each in scored],
        }

    def _chat_logprobs(self, scored: list[Scored]) -> Any:
        def entry(token: int, text: str, logprob: Any) -> dict[str, Any]:
            return {"token": text, "bytes": list(self._reader.spelled[token]), "logprob": max(logprob, _LEAST)}

        content = [
            entry(each.token, each.piece, each.logprob)
            | {"top_logprobs": [entry(token, self._name(token), value) for token, value in each.likeliest.items()]}
            for each in scored
        ]
        return {"content": content, "refusal": None}

    def _name(self, token: int) -> str:
        """That of `<num>` is empty."""
        spelled = self._reader.spelled[token]
        try:
            return self._reader.special.get(token) or spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def error_body(message: str, status: int, param: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": None}}
