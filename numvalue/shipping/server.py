"""`numvalue serve`: transformers' own server, with our way of loading. It runs the model in a process of its own."""

import ipaddress
import logging
import socket
from collections.abc import Callable
from functools import cache
from typing import Any

from tokenizers import decoders

from numvalue import processes
from numvalue.baselines.table import refuse_rival
from numvalue.errors import NumValueError, explaining, needs_extra
from numvalue.inference.complete import chat_end_tokens
from numvalue.inference.rows import context_length
from numvalue.loading import load
from numvalue.numerals import NUM_TOKEN

with needs_extra("numvalue serve", "serve"):
    import fastapi  # noqa: F401 (without these three, transformers' own message would name another extra)
    import openai  # noqa: F401
    import uvicorn  # noqa: F401
    from transformers.cli.serve import Serve
    from transformers.cli.serving.model_manager import ModelLoader

logger = logging.getLogger(__name__)


def serve(source: str, host: str, port: int, prepare: Callable[[], None]) -> None:
    """Until it is stopped. `prepare` runs in the model's process before it loads, and must be picklable."""
    with explaining(f"Cannot listen on {host}:{port}:", "Choose another --host or --port.", OSError):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address[:2], family=family).close()
    if not ipaddress.ip_address(address[0]).is_loopback:
        logger.warning("The server asks for no key: whoever reaches %s can use the model.", host)
    _description(source)  # a mistake shows here as one message, and not in the other process

    class Server(Serve):
        def run(self, *args: Any, **kwargs: Any) -> None:
            self.loader = _Loader(source, prepare)
            super().run(*args, **kwargs)

    logger.info("Loading %r. It answers at http://%s:%d/v1 once the log says 'Uvicorn running'.", source, host, port)
    Server(source, host=host, port=port)


@cache
def _description(source: str) -> tuple[Any, Any, Any]:
    """The backbone's config, the generation config and the tokenizer, which is all that the HTTP side needs."""
    model, tokenizer = load(source)
    refuse_rival(model.config, "be served")
    model.generation_config.eos_token_id = chat_end_tokens(model, tokenizer) or None
    if tokenizer.is_fast and (decoder := tokenizer.backend_tokenizer.decoder) is not None:
        # The parser of tool calls and reasoning decodes special tokens too.
        tokenizer.backend_tokenizer.decoder = decoders.Sequence([decoders.Replace(NUM_TOKEN, ""), decoder])
    return model.config.get_text_config(), model.generation_config, tokenizer


class _Loader(ModelLoader):
    def __init__(self, source: str, prepare: Callable[[], None]) -> None:
        super().__init__()
        self._source, self._prepare = source, prepare

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        return _description(self._source)[:2]

    def load_processor(self, model_id: str) -> Any:
        return _description(self._source)[2]

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        self._prepare()
        model, tokenizer = load(self._source)
        return WithinContext(model.to(processes.accelerator() or "cpu")), tokenizer


class WithinContext:
    """Ends an answer with the context. Past it a table of positions has no row, which on a GPU ends the process."""

    def __init__(self, model: Any) -> None:
        self._model, self.config, self.device = model, model.config, model.device

    def generate(self, *, input_ids: Any, max_new_tokens: int, **options: Any) -> Any:
        if not input_ids.numel():
            raise NumValueError("The prompt is empty. Give the model some text to continue.")
        if (context := context_length(self.config)) is not None:
            max_new_tokens = min(max_new_tokens, context - input_ids.shape[1])
        return self._model.generate(input_ids=input_ids, max_new_tokens=max_new_tokens, **options)
