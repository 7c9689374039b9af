"""`RivalForCausalLM`: a backbone and a rival's own weights."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, PreTrainedModel

from numvalue.baselines.base import Text
from numvalue.baselines.one_token import CODE_TOKENS
from numvalue.baselines.table import rival_of
from numvalue.errors import NumValueError
from numvalue.losses.targets import IGNORE, Targets
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, inject, router_loss, run_backbone
from numvalue.modeling.wrapper import Wrapper, WrapperConfig

_ONLY_REWRITTEN = "A rival's model reads rewritten text. Call it through numvalue.complete or numvalue.evaluate."


class RivalConfig(WrapperConfig):
    """`num_token_id` is that of `[NUM]`, which the code tokens follow."""

    model_type = "numvalue_rival"
    __init__ = WrapperConfig.__init__  # transformers would else write one that takes none of its arguments


class RivalForCausalLM(Wrapper, GenerationMixin):
    config: RivalConfig
    config_class = RivalConfig

    def __init__(self, config: RivalConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        rival, like = rival_of(config), self.get_input_embeddings().weight
        if rival is None or rival.part is None:
            raise NumValueError("This config names no rival method with weights of its own. Restore its config.json.")
        self.part = rival.part(rival, config).to(like.device, like.dtype)
        self.post_init()

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None, num_items_in_batch: Any = None
    ) -> dict[str, Any]:
        """`loss` and `loss_terms` for rows that are padded on the right: a mean over tokens, and one over numbers."""
        if labels is None:
            raise NumValueError(_ONLY_REWRITTEN)
        columns, real, codes = self._fold(input_ids, attention_mask, left=False)
        ids, kept = input_ids.gather(1, columns), labels.gather(1, columns).where(real, IGNORE)
        vectors = self.part(Text(ids, real & (kept == IGNORE), codes), self.get_input_embeddings())
        targets = Targets(kept, shift=True)
        inputs = BackboneInputs(ids, real.long(), None, vectors, self.config.num_token_id)
        done = run_backbone(self.backbone, Request(inputs, targets.select))
        losses = F.cross_entropy(done.output["logits"][0].float(), targets.ids, reduction="sum")
        terms = {"cross_entropy": targets.share(losses)}
        if self.part.code_width:
            number = targets.ids == self.config.num_token_id
            rows, before = targets.rows[number], targets.columns[number]
            missed = self.part.loss(done.states[rows, before], codes[rows, before + 1])
            terms["number"] = missed.sum() / (len(rows) or 1)
        if self.training and (router := router_loss(self.backbone, done.output, targets)) is not None:
            terms["router"] = router
        unfolded = Targets(labels, shift=True, total=num_items_in_batch)
        terms = {name: unfolded.share(term * len(unfolded)) for name, term in terms.items()}
        return {"loss": sum(terms.values()), "loss_terms": terms}

    @torch.no_grad()
    def generate(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Tensor:
        """The backbone's own `generate()`, with one sequence for each prompt. Each new `[NUM]` comes with its code."""
        settings = self._prepare_generation_config(None, **options)[0]
        if max(settings.num_beams or 1, settings.num_return_sequences or 1) > 1 or settings.return_dict_in_generate:
            raise NumValueError("A rival's model writes one sequence for each prompt. Use greedy search or sampling.")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        columns, real, codes = self._fold(input_ids, mask, left=True)
        ids = input_ids.gather(1, columns)
        decoding = _Decoding(self, Text(ids, real, codes))
        with ExitStack() as hooks:
            hooks.enter_context(self.get_input_embeddings().register_forward_hook(decoding.embed))
            hooks.enter_context(self.get_output_embeddings().register_forward_pre_hook(decoding.predict))
            if self.part.code_width:
                options["suppress_tokens"] = list(self._code_ids())
            new = self.backbone.generate(input_ids=ids, attention_mask=real.long(), **options)[:, ids.shape[1] :]
        if self.part.code_width:
            written = torch.stack(decoding.codes[: new.shape[1]], 1) + self._code_ids().start
            written = torch.cat([new[..., None], written], 2)
            shown = (new == self.config.num_token_id)[..., None] | (torch.arange(written.shape[2]) == 0).to(new.device)
            rows = [row[use] for row, use in zip(written, shown, strict=True)]
            new = pad_sequence(rows, batch_first=True, padding_value=settings.pad_token_id or 0)
        return torch.cat([input_ids, new], 1)

    def _code_ids(self) -> range:
        first = self.config.num_token_id + 1
        return range(first, first + len(CODE_TOKENS)) if self.part.code_width else range(0)

    def _fold(self, ids: Tensor, mask: Tensor, *, left: bool) -> tuple[Tensor, Tensor, Tensor]:
        """For rows without their code tokens: their `columns` in `ids` (B, T), which are `real`, and the codes."""
        code_ids, width = self._code_ids(), self.part.code_width
        kept = (mask != 0) & ((ids < code_ids.start) | (ids >= code_ids.stop))
        size = int(kept.sum(1).max())
        columns = kept.int().argsort(dim=1, descending=not left, stable=True)
        columns = columns[:, -size:] if left else columns[:, :size]
        after = columns[..., None] + torch.arange(1, width + 1, device=ids.device)
        codes = F.pad(ids, (0, width), value=-1).gather(1, after.flatten(1)).view_as(after) - code_ids.start
        if (codes[ids.gather(1, columns) == self.config.num_token_id] // len(CODE_TOKENS)).any():
            raise NumValueError(_ONLY_REWRITTEN)
        return columns, kept.gather(1, columns), codes


class _Decoding:
    """Follows the backbone's `generate()` by hooks: each pass brings one new token, and predicts one code."""

    def __init__(self, model: RivalForCausalLM, prompt: Text) -> None:
        self.model, self.text = model, prompt
        self.codes: list[Tensor] = []
        self._embedded = False

    def embed(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if self._embedded:  # as by the part itself, or for token types
            return None
        self._embedded = True
        if self.codes:
            token = args[0][:, -1:]
            step = Text(token, torch.zeros_like(token, dtype=torch.bool), self.codes[-1][:, None])
            self.text = Text(*(torch.cat(pair, 1) for pair in zip(self.text, step, strict=True)))
        vectors = self.model.part(self.text, module)[:, -output.shape[1] :]
        return inject(output, args[0], self.model.config.num_token_id, vectors)

    def predict(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        part, states = self.model.part, args[0][:, -1]
        self.codes.append(part.predict(states) if part.code_width else self.text.codes[:, 0])
        self._embedded = False
