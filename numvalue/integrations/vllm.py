"""Prompts as the embeddings that vLLM takes. This side needs no vLLM, and none of the backbone's layers."""

import base64
import io
import os
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from numvalue.data.commas import warn_of_examples
from numvalue.data.example import Messages, asked
from numvalue.errors import NumValueError, check_version, explaining
from numvalue.inference.complete import Questions
from numvalue.modeling.backbone.run import inject
from numvalue.modeling.build_inputs import build_inputs
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.parts.embedding import PlaceEmbedding, ValueEmbedding
from numvalue.modeling.parts.projection import Projected
from numvalue.pretrained import EXPORT_KEY, find_file, load_config, load_tokenizer
from numvalue.shipping.for_vllm import FORMAT_VERSION, PARTS_FILE, PARTS_FOLDER

__all__ = ["PromptEmbedder"]


class PromptEmbedder:
    """For the folder, or hub id, that `numvalue export --for vllm` wrote. It works on the CPU.

    A prompt is a text or a list of messages, and is read as by `numvalue.complete`.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not (mark := getattr(load_config(source), EXPORT_KEY, None)):
            raise NumValueError(
                f"{source} is no export for vLLM of a numvalue model. Make one with numvalue export RUN --for vllm "
                "--out DIR. A plain model needs no embeddings: send it text."
            )
        check_version(f"The format_version of {source}", mark.get("format_version"), FORMAT_VERSION)
        self._tokenizer = load_tokenizer(source)
        kinds = OSError, TypeError, ValueError, KeyError, RuntimeError, SafetensorError
        with explaining(f"The folder {PARTS_FOLDER} in {source} is missing or damaged:", "Export again.", *kinds):
            config, parts = (find_file(source, name, subfolder=PARTS_FOLDER) for name in ("config.json", PARTS_FILE))
            self.config, tensors = NumValueConfig.from_json_file(config), load_file(str(parts))
            self.spellings, self._table = tensors.pop("spellings"), tensors.pop("embeddings")
        self._encoder = (ValueEmbedding if self.config.num_token else PlaceEmbedding)(self.config).eval()
        self._emitted = tensors.pop("emitted", None)
        self._encoder.load_state_dict({name.removeprefix("num_encoder."): each for name, each in tensors.items()})

    def for_llm(self, prompts: Sequence[str | Messages]) -> list[dict[str, Tensor]]:
        """What `vllm.LLM.generate` takes: for each prompt, `{"prompt_embeds": (tokens, width)}`."""
        warn_of_examples(examples := asked(prompts, "PromptEmbedder"))
        rows = Questions.of(examples, self._tokenizer, self.config).rows
        return [{"prompt_embeds": self._embedded(torch.tensor([row.prompt]))} for row in rows]

    def for_server(self, prompts: Sequence[str | Messages]) -> dict[str, list[str]]:
        """The `extra_body` of a request to a vLLM server's `/v1/completions`, in the encoding that it asks for."""
        encoded = []
        for each in self.for_llm(prompts):
            torch.save(each["prompt_embeds"], buffer := io.BytesIO())
            encoded.append(base64.b64encode(buffer.getvalue()).decode())
        return {"prompt_embeds": encoded}

    @torch.no_grad()
    def _embedded(self, ids: Tensor) -> Tensor:
        layout = Layout.read(self, ids, given_mask=torch.ones_like(ids, dtype=torch.bool))
        stand_in = None if self._emitted is None else Projected(self._emitted)  # for a <num> that no number follows
        vectors = build_inputs(self, layout, self._encoder(layout.values), stand_in).vectors
        assert vectors is not None
        embedded = inject(self._table[ids], ids, self.config.num_token_id, vectors)[0]
        return embedded.clone() if self.config.given_digits else embedded[torch.from_numpy(~layout.given_digits[0])]
