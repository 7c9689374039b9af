"""What `attach` does to a backbone, and where our new weights start."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from numvalue.errors import NumValueError
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, probing, run_backbone
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.numbers.digits import NumberDigits
from numvalue.modeling.parts.embedding import ValueEmbedding
from numvalue.numerals import parse_numeral

_RMS_SAMPLE = 4096  # tokens whose embeddings are measured
_NUMBERS = ("0", "7", "42", "-3.5", "190", "0.25")
_OWN_SHARE = 0.3  # of a gentle start: the size of what depends on the value, against what does not


@torch.no_grad()
def add_num_token(backbone: Any, token_id: int, openers: list[int]) -> dict[str, Any]:
    """Add `<num>` to a backbone, and return the sizes that our parts must fit. One that cannot work stays as it was.

    Without `openers` nothing is added, and `token_id` is the count of tokens.
    """
    rows, device = len(backbone.get_input_embeddings().weight), backbone.get_input_embeddings().weight.device
    try:
        with probing(backbone):
            sizes = measure(backbone, token_id)
            if openers:
                _add_row(backbone, token_id, openers)
                _states(backbone, torch.full((1, 2), token_id, device=device), None)
    except (IndexError, RuntimeError) as error:  # such as a second table of tokens, which does not grow
        if len(backbone.get_input_embeddings().weight) != rows:
            backbone.resize_token_embeddings(rows)
        raise NumValueError(
            f"{type(backbone).__name__} cannot run with a new token and our vectors. Use another backbone. "
            f"torch says: {error}"
        ) from error
    return sizes


def measure(backbone: Any, tokens: int) -> dict[str, Any]:
    """From what the backbone computes: some scale their embeddings."""
    embedding = backbone.get_input_embeddings()
    ids = torch.arange(0, tokens, max(1, tokens // _RMS_SAMPLE), device=embedding.weight.device)[None]
    vectors = embedding(ids)
    states = _probe(backbone, ids[:, -4:], vectors[:, -4:])
    return {
        "embedding_size": vectors.shape[-1],
        "embedding_rms": vectors.float().square().mean(-1).sqrt().mean().item(),
        "state_size": states.shape[-1],
    }


def _states(backbone: Any, ids: Tensor, vectors: Tensor | None) -> Tensor:
    return run_backbone(backbone, Request(BackboneInputs(ids, torch.ones_like(ids), vectors=vectors))).states


def _probe(backbone: Any, ids: Tensor, like: Tensor) -> Tensor:
    """The states for `ids`. A backbone is refused if a change to the last token's vector reaches an earlier one."""
    run, nudge = partial(_states, backbone, ids), torch.zeros_like(like)
    states = run(nudge)
    nudge[:, -1] = torch.linspace(-1, 1, like.shape[-1])
    if not torch.equal(run(nudge)[:, :-1], states[:, :-1]):
        with torch.enable_grad():  # experts may merely round otherwise; a gradient is exactly zero or not
            (gradient,) = torch.autograd.grad(run(nudge.requires_grad_())[:, :-1, 0].sum(), nudge)
        if (gradient[:, -1].abs() > 0).any():
            raise NumValueError(
                f"{type(backbone).__name__} lets a token see later ones, which would show it the answer's value. "
                "Use a causal LM: some encoders become one with is_decoder=True."
            )
    return states


def _add_row(backbone: Any, token_id: int, openers: list[int]) -> None:
    """Give `<num>` the mean row of `openers`, the tokens that begin numbers, since it is due where they are.

    Its logit is then the mean of theirs: near enough to be learned quickly, and never the greatest.
    """
    if token_id >= len(backbone.get_input_embeddings().weight):
        backbone.resize_token_embeddings(token_id + 1, mean_resizing=False)
        # That resized in place, and a graph from before, if one is still alive, would hold the old shape.
        modules = (backbone.get_input_embeddings(), backbone.get_output_embeddings())
        own = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
        fresh = {weight: torch.nn.Parameter(weight.data, weight.requires_grad) for _, _, weight in own}
        for module, name, weight in own:
            setattr(module, name, fresh[weight])
    head = backbone.get_output_embeddings()
    for rows in (backbone.get_input_embeddings().weight, head.weight, getattr(head, "bias", None)):
        if rows is not None:
            rows[token_id] = rows[openers].mean(0)


@torch.no_grad()
def start_gently(model: NumValueForCausalLM, word: int) -> None:
    """Start f(x) and proj(h) near the embedding of the token `word`, which the backbone knows before numbers."""
    encoder, embedding = model.num_encoder, model.get_input_embeddings()
    if encoder.places is not None:
        encoder.places.weight.mul_(_OWN_SHARE / 3)  # these are added to tokens that the backbone knows
    if not isinstance(encoder, ValueEmbedding):
        return
    known = embedding(torch.tensor([[word]], device=embedding.weight.device))[0, 0].float()
    known = known / _rms(known) / _OWN_SHARE
    size = _rms(encoder.network(NumberDigits.of([parse_numeral(text) for text in _NUMBERS], encoder.fallback.device)))
    encoder.anchor.copy_(known * size)
    encoder.fallback.mul_(size)
    if (linear := model.num_projection.linear) is None:
        assert model.num_projection.vector is not None
        model.num_projection.vector.add_(known)
    else:
        linear.bias.copy_(known * _rms(linear.weight) * linear.in_features**0.5)
    if model.config.place_attention:
        for weight in model.num_attention.parameters():
            weight.mul_(_OWN_SHARE / 3)


def _rms(tensor: Tensor) -> float:
    return tensor.float().square().mean().sqrt().item() or 1.0
