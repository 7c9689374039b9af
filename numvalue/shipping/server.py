"""`numvalue serve`: OpenAI's completions and chat over HTTP.

A request is checked by `fields.py`, tokenized by `prompts.py`, answered by `batcher.py` and worded by `replies.py`.
"""

import asyncio
import copy
import ipaddress
import json
import logging
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing, contextmanager, suppress
from functools import partial
from typing import Any

from numvalue.baselines.table import refuse_rival
from numvalue.errors import explaining, needs_extra, shorten
from numvalue.inference.rows import padding_id
from numvalue.shipping import fields
from numvalue.shipping.batcher import Batcher, Piece
from numvalue.shipping.fields import Refused
from numvalue.shipping.prompts import Reader
from numvalue.shipping.replies import Reply, error_body

with needs_extra("numvalue serve", "serve"):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response, StreamingResponse
    from starlette.routing import Route

logger = logging.getLogger(__name__)

MOST_BYTES = 4 << 20  #: of a request's body
_HUNG_UP = 499  # a status that nobody reads


def check_address(host: str, port: int) -> None:
    with explaining(f"Cannot listen on {host}:{port}:", "Choose another --host or --port.", OSError):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address[:2], family=family).close()
    if not ipaddress.ip_address(address[0]).is_loopback:
        logger.warning("The server asks for no key: whoever reaches %s can use the model.", host)


def serve(model: Any, tokenizer: Any, name: str, host: str, port: int) -> None:
    """Until it is stopped."""
    logs = copy.deepcopy(uvicorn.config.LOGGING_CONFIG)
    logs["handlers"]["access"]["stream"] = "ext://sys.stderr"
    with application(model, tokenizer, name) as app:
        uvicorn.run(app, host=host, port=port, log_config=logs, lifespan="off")


@contextmanager
def application(model: Any, tokenizer: Any, name: str) -> Iterator[Starlette]:
    """An ASGI application that serves `model` as `name`."""
    refuse_rival(model.config, "be served")
    reader = Reader(model, tokenizer)
    with closing(Batcher(model, reader.spelled, padding_id(tokenizer))) as batcher, ThreadPoolExecutor(1) as reading:
        endpoint = _Endpoint(name, reader, reading, batcher)
        routes = [
            Route("/v1/completions", partial(endpoint.answer, fields.CompletionRequest), methods=["POST"]),
            Route("/v1/chat/completions", partial(endpoint.answer, fields.ChatRequest), methods=["POST"]),
            Route("/v1/models", endpoint.models),
            Route("/v1/models/{model:path}", endpoint.models),
            Route("/health", lambda _: JSONResponse({"status": "ok"})),
        ]
        yield Starlette(routes=routes, exception_handlers=dict.fromkeys((Refused, HTTPException), _refusal))


class _Endpoint:
    def __init__(self, name: str, reader: Reader, reading: ThreadPoolExecutor, batcher: Batcher) -> None:
        self._name, self._reader, self._reading, self._batcher = name, reader, reading, batcher
        self._started = int(time.time())

    async def models(self, http: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "numvalue"}
        self._check_name(http.path_params.get("model"), 404)
        return JSONResponse(model if http.path_params else {"object": "list", "data": [model]})

    async def answer(self, kind: type[fields.Request], http: Request) -> Response:
        try:
            reply = await asyncio.wrap_future(self._reading.submit(self._read, kind, await _body(http)))
            if reply.request.stream:
                return StreamingResponse(self.events_of(reply, http), media_type="text/event-stream")
            async for _ in self.pieces_of(reply, http):
                pass
        except ClientDisconnect:
            return Response(status_code=_HUNG_UP)
        return JSONResponse(reply.whole())

    def _check_name(self, asked: str | None, status: int) -> None:
        if asked not in (None, self._name):
            raise Refused("model", f"this server has no {shorten(str(asked))}. Ask for {self._name!r}.", status)

    def _read(self, kind: type[fields.Request], body: bytes) -> Reply:
        request = kind.parse(body)
        self._check_name(request.model, 400)
        reply = Reply(request, self._reader.choices(request), self._name, self._reader)
        if request.users:
            logger.info("%s is for %s", reply.id, " and ".join(shorten(each, 128) for each in request.users))
        return reply

    async def events_of(self, reply: Reply, http: Request) -> AsyncIterator[str]:
        try:
            async with aclosing(self.pieces_of(reply, http)) as pieces:
                async for piece in pieces:
                    yield _event(reply.chunk(piece))
            yield "".join(map(_event, reply.last_chunks())) + "data: [DONE]\n\n"
        except Refused as error:
            yield _event(error_body(str(error), error.status))
        except ClientDisconnect:
            return

    async def pieces_of(self, reply: Reply, http: Request) -> AsyncGenerator[Piece, None]:
        """However this ends, the model then works no more for the request."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Piece | None]()

        def send(piece: Piece) -> None:
            with suppress(RuntimeError):  # the server has been stopped
                loop.call_soon_threadsafe(queue.put_nowait, piece)

        async def watch() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            queue.put_nowait(None)

        watching, unfinished = asyncio.create_task(watch()), len(reply.choices)
        try:
            self._batcher.submit(reply.choices, reply.request.stream, send)
            while unfinished:
                if (piece := await queue.get()) is None:
                    raise ClientDisconnect
                if piece.last and (problem := piece.choice.answer.error):
                    raise Refused(None, problem, 500)
                unfinished -= piece.last
                yield piece
        finally:
            watching.cancel()
            for choice in reply.choices:
                choice.answer.abandoned = True


async def _body(http: Request) -> bytes:
    # A web page may send other types to any address, without asking the server first.
    if "json" not in http.headers.get("content-type", "").partition(";")[0].lower():
        raise Refused(None, "The request's body must be JSON. Send the header Content-Type: application/json.", 415)
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise Refused(None, f"A request may have up to {MOST_BYTES >> 20} MiB. Send less at once.", 413)
    return bytes(body)


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _refusal(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        offered = "This server has POST /v1/completions, POST /v1/chat/completions and GET /v1/models."
        error = Refused(None, f"{error.detail}: {http.method} {shorten(http.url.path)}. {offered}", error.status_code)
    assert isinstance(error, Refused)
    return JSONResponse(error_body(str(error), error.status, error.param), error.status)
