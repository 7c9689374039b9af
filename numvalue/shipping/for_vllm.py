"""The folder that vLLM serves: the bare backbone, and beside it what turns a prompt into embeddings.

vLLM embeds by itself each token that the model writes. So an emitted `<num>` must be an ordinary row of the embedding
table, and nothing else of ours may follow the prompt.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from numvalue.baselines.table import refuse_rival
from numvalue.calculator.configuration import CalculatorConfig
from numvalue.errors import NumValueError
from numvalue.inference.complete import chat_end_tokens
from numvalue.modeling.configuration import NumValueConfig
from numvalue.pretrained import EXPORT_KEY

FORMAT_VERSION = 1
PARTS_FOLDER, PARTS_FILE = "numvalue", "prompt.safetensors"  # in a subfolder, or vLLM would read it as weights
# These three are read from the source of vLLM 0.32.
_ALWAYS_TIED = ("gemma2", "gemma3n", "cohere", "lfm2", "zamba2")  # families whose output layer it does not read
_PER_LAYER = ("hidden_size_per_layer_input", "ple_layer_ids")  # options for further embeddings, looked up by token id
_UNSCALED = ("hrm_text",)  # families whose embeddings it scales only if it has looked them up itself
_ROUNDING = 0.02  # of a vector's length, with room for bfloat16


def check(config: PreTrainedConfig) -> None:
    refuse_rival(config, "run in vLLM")
    if isinstance(config, CalculatorConfig):
        raise NumValueError("vLLM cannot run a calculator head, which acts while the model writes. Use numvalue serve.")
    if not isinstance(config, NumValueConfig):
        return
    backbone = config.get_text_config()
    kind = backbone.model_type
    if option := next((name for name in _PER_LAYER if getattr(backbone, name, None)), None):
        raise NumValueError(
            f"This {kind} has per-layer embeddings ({option}), which vLLM cannot look up for a prompt that comes as "
            "embeddings. Use numvalue serve."
        )
    if kind.startswith(_UNSCALED):
        raise NumValueError(f"vLLM does not scale the prompt embeddings of a {kind}, as it must. Use numvalue serve.")
    if not config.num_token:
        return
    needs = {"projection=True": config.projection, "emitted_places": config.emitted_places}
    needs["place_attention"] = config.place_attention
    if used := [name for name, value in needs.items() if value]:
        raise NumValueError(
            f"vLLM cannot run a model with {' and '.join(used)}: that acts while the model writes, and vLLM takes our "
            "vectors only in the prompt. Use numvalue serve, or train with projection=False and neither "
            "emitted_places nor place_attention."
        )
    if kind.startswith(_ALWAYS_TIED):
        raise NumValueError(
            f"vLLM ties the output layer of a {kind} to its embeddings, but <num> needs another row in each. "
            "Use numvalue serve."
        )


@torch.no_grad()
def save(model: Any, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """It changes `model`. A plain one is saved as it is."""
    model.generation_config.eos_token_id = chat_end_tokens(model, tokenizer) or None
    if not isinstance(config := model.config, NumValueConfig):
        model.save_pretrained(folder)
        return
    embedding = model.get_input_embeddings()
    table = embedding(torch.arange(len(embedding.weight), device=embedding.weight.device))  # with any scaling
    tensors = {f"num_encoder.{name}": each for name, each in model.num_encoder.state_dict().items()}
    tensors |= {"spellings": model.spellings, "embeddings": table}
    if config.num_token:
        tensors["emitted"] = model.num_projection(torch.zeros(1, config.state_size)).vectors
    (parts := folder / PARTS_FOLDER).mkdir()
    config.to_json_file(parts / "config.json")
    save_file({name: each.contiguous() for name, each in tensors.items()}, parts / PARTS_FILE)

    backbone = model.backbone
    if config.num_token:
        _untie(backbone)
        scale = table.float().norm() / embedding.weight.float().norm()
        embedding.weight[config.num_token_id] = tensors["emitted"][0] / scale
        looked_up = embedding(torch.tensor([config.num_token_id], device=table.device)).float()
        if (looked_up - tensors["emitted"]).norm() > _ROUNDING * tensors["emitted"].norm():
            raise NumValueError(
                f"A {backbone.config.model_type} changes each embedding that it looks up, so no row of its table "
                "gives the vector of <num>, as vLLM needs. Use numvalue serve."
            )
    backbone.generation_config = model.generation_config
    setattr(backbone.config, EXPORT_KEY, {"format_version": FORMAT_VERSION, "for": "vllm"})
    backbone.save_pretrained(folder)


def _untie(backbone: PreTrainedModel) -> None:
    head = backbone.get_output_embeddings()
    if head.weight is backbone.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.clone())
        backbone.config.tie_word_embeddings = backbone.config.get_text_config().tie_word_embeddings = False
