"""`attach_calculator`: a causal LM with an untrained calculator head."""

import os
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.attach import opened
from numvalue.calculator.configuration import CalculatorConfig, check_options
from numvalue.calculator.model import CalculatorForCausalLM
from numvalue.calculator.tokens import Tokens, stored_tokens
from numvalue.errors import NumValueError
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, probing, run_backbone
from numvalue.modeling.prepare_backbone import measure
from numvalue.pretrained import hub_options
from numvalue.tokenization.copies import refuse
from numvalue.tokenization.spelling import token_bytes

_LAYERS = 5
_PROBE = "So -1,234.5 * 67890 = 12 or (3)"


def attach_calculator(
    backbone: PreTrainedModel | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    threshold: float = 0.6,
    max_digits: int = 1024,
    width: int = 128,
    **load_options: Any,
) -> tuple[CalculatorForCausalLM, PreTrainedTokenizerBase]:
    """Give a causal LM a head that writes exact results. It learns from `labels`, and until then changes no reply.

    `backbone` is a model, or a folder or hub id that is loaded with `load_options`. It is frozen, and not copied.

        model, tokenizer = attach_calculator("distilbert/distilgpt2")
        batch = tokenizer("48213 * 77 = 3712401", return_tensors="pt")
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
    """
    options: dict[str, Any] = {"threshold": threshold, "max_digits": max_digits, "width": width}
    check_options(options)
    by_name = isinstance(backbone, str | os.PathLike)
    backbone, tokenizer = opened("attach_calculator", backbone, tokenizer, load_options)
    texts = _token_texts(tokenizer, backbone)
    layers, size = _layers(backbone)
    options |= {"layers": layers, "read_size": size, "token_bytes": len(texts)}
    model = CalculatorForCausalLM(CalculatorConfig(text_config=backbone.config, **options), backbone)
    model.token_texts.copy_(texts)
    model.generation_config = backbone.generation_config
    if by_name and load_options.keys() <= {"dtype", "attn_implementation", *hub_options(load_options)}:
        model.name_backbone()  # a model that is handed in, or loaded with other settings, may differ from its files
    return model.train(backbone.training), tokenizer


def _token_texts(tokenizer: PreTrainedTokenizerBase, backbone: PreTrainedModel) -> torch.Tensor:
    if not hasattr(tokenizer, "backend_tokenizer"):
        refuse(tokenizer, "it is not a fast tokenizer", "Load one that has a tokenizer.json.")
    spelled, rows = token_bytes(tokenizer.backend_tokenizer), len(backbone.get_input_embeddings().weight)
    if max(spelled) >= rows:
        raise NumValueError(f"The tokenizer has more tokens than the backbone's {rows}. Pass the backbone's own.")
    tokens = Tokens(texts := stored_tokens(spelled, rows))
    read = b"".join(map(tokens.text, tokenizer.encode(_PROBE, add_special_tokens=False)))
    if read.strip() != _PROBE.encode() or not all(tokens.beginning(bytes([each])) for each in b"0123456789.,-"):
        refuse(tokenizer, f"its tokens spell {_PROBE!r} as {read!r}", "Use one that keeps all digits and spaces.")
    return texts


@torch.no_grad()
def _layers(backbone: PreTrainedModel) -> tuple[list[int], int]:
    """Evenly spaced hidden states up to the last, and the sum of their widths."""
    ids = torch.arange(2, 6, device=backbone.get_input_embeddings().weight.device)[None]
    with probing(backbone):
        measure(backbone, len(backbone.get_input_embeddings().weight))  # refuses one that sees later tokens
        request = Request(BackboneInputs(ids), arguments={"use_cache": False, "output_hidden_states": True})
        states = run_backbone(backbone, request).output.get("hidden_states") or ()
    if len(states) < 2 or any(each.shape[:-1] != ids.shape for each in states):
        raise NumValueError(
            f"{type(backbone).__name__} does not give one hidden state for each token and layer, which the "
            "calculator reads. Use another backbone."
        )
    layers = sorted({max(round((len(states) - 1) * step / _LAYERS), 1) for step in range(1, _LAYERS + 1)})
    return layers, sum(states[layer].shape[-1] for layer in layers)
