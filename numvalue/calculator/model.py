"""`CalculatorForCausalLM`: a frozen backbone, and a head that writes exact results."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from numvalue.calculator.configuration import CalculatorConfig
from numvalue.calculator.head import Head
from numvalue.calculator.loss import Lesson, training_loss
from numvalue.calculator.mixture import Calculation, mix
from numvalue.calculator.scan import Scan, State, select_rows
from numvalue.calculator.storage import StorageMixin
from numvalue.calculator.tokens import Tokens
from numvalue.devices import upload
from numvalue.errors import NumValueError
from numvalue.losses.targets import Targets
from numvalue.modeling import guards
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, Select, keeping, run_backbone
from numvalue.modeling.generation import EXACT_MODES
from numvalue.modeling.workarounds import CACHE, around_backbone, eager
from numvalue.modeling.wrapper import Wrapper

_OWN_LOSS = (
    "The calculator learns only from its own loss: its logits carry no gradient. Pass unshifted labels= and use the "
    "returned loss, as the stock Trainer does without a compute_loss_func or a label_smoothing_factor."
)
_IDS_ONLY = "A calculator reads its numbers from token ids. Pass input_ids, not inputs_embeds."
_CANNOT = "A calculator follows each row token by token, and cannot use {}. Use greedy search, sampling or beams."


@dataclass
class CalculatorOutput(CausalLMOutputWithPast):
    """`loss_terms` add up to a training loss. `calculations` has, for each row, the numbers that the head wrote."""

    loss_terms: dict[str, Tensor] | None = None
    calculations: list[list[Calculation]] | None = None


class CalculatorForCausalLM(StorageMixin, Wrapper, GenerationMixin):
    """Make one with `attach_calculator`, `load` or `from_pretrained`."""

    config: CalculatorConfig
    config_class = CalculatorConfig
    accepts_loss_kwargs = guards.TrainerCheck(_OWN_LOSS)
    _no_split_modules = ("Head",)
    _keep_in_fp32_modules_strict = ("calculator_head",)
    token_texts: Tensor

    def __init__(self, config: CalculatorConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        device = self.get_output_embeddings().weight.device
        self.calculator_head = Head(config).to(device, torch.float32)
        self.register_buffer("token_texts", torch.zeros(config.token_bytes, dtype=torch.uint8, device=device))
        self.backbone.requires_grad_(False)
        self.post_init()

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self.token_texts)

    @around_backbone
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        loss_only: bool = False,
        output_calculations: bool = False,
        output_hidden_states: bool | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        real: Tensor | None = None,
        select: Select | None = None,
        lesson: Lesson | None = None,
        **kwargs: Any,
    ) -> Any:
        """The logits of head and backbone together, and with `labels` the loss.

        Args:
            labels: (B, T), unshifted. In training mode the loss is that of `loss.py`, and in eval mode the
                cross-entropy of the returned logits.
            loss_only: return no logits, and compute none at a position that predicts no label.
            output_calculations: also return the numbers of the text that are the head's own.
            real, select, lesson: for numvalue's own use. The mask (B, T) where `generate()` has made another of it; a
                function that picks the positions that get logits; and how a recipe trains on this batch.
        """
        cache = past_key_values if cache is None else cache
        use_cache = False if use_cache is None and cache is None and labels is not None else use_cache
        real = attention_mask if real is None else real
        _check(input_ids, real, labels, kwargs, num_items_in_batch is not None or loss_only)
        assert input_ids is not None
        targets = None if labels is None else Targets(labels, shift=True, total=num_items_in_batch)
        trains = self.training and targets is not None
        select = targets.select if targets is not None and loss_only else select or keeping(logits_to_keep)
        state, scan, wanted, needed = self._plan(input_ids, real, position_ids, cache, use_cache, select, targets)

        arguments = {**kwargs, CACHE: cache, "use_cache": use_cache, "output_hidden_states": True}
        inputs = BackboneInputs(input_ids, attention_mask, position_ids)
        at_needed = upload(needed, input_ids.device)
        request = Request(inputs, lambda states: states.flatten(0, 1)[at_needed.to(states.device)][None], arguments)
        done = run_backbone(self.backbone, request).output
        logits, reads = done["logits"][0], self.calculator_head.read(done["hidden_states"])
        state.reads = reads if state.reads is None else torch.cat([state.reads, reads], 1)

        def picked(positions: Tensor) -> Tensor:
            if positions.numel() == len(needed) and torch.equal(positions.flatten().to(at_needed), at_needed):
                return logits.view(*positions.shape, -1)
            return logits[torch.searchsorted(at_needed, positions.to(at_needed)).to(logits.device)]

        output = {CACHE: done.get(CACHE), "attentions": done.get("attentions")}
        output["hidden_states"] = done["hidden_states"] if output_hidden_states else None
        parts = self.calculator_head, self.tokens
        labelled = None if targets is None else targets.rows * input_ids.shape[1] + targets.columns
        if trains and targets is not None and labelled is not None:
            limit, lesson = self.config.max_digits, lesson or Lesson()
            terms = training_loss(picked(labelled), targets, scan, state.reads, *parts, limit, lesson)
            output |= {"loss": terms["backbone"] + terms["head"], "loss_terms": terms}
        if not (trains and loss_only):
            logits = logits.detach().to(torch.float32, copy=logits.requires_grad)
            calculations = eager(mix)(logits, needed, scan, state, *parts, self.config)
            output |= {"logits": None if loss_only else picked(wanted)}
            output |= {"calculations": calculations if output_calculations else None}
        if not trains and targets is not None and labelled is not None:
            total = F.cross_entropy(picked(labelled), targets.ids.to(logits.device), reduction="sum")
            output |= {"loss": targets.share(total)}
        state.leave_on(done.get(CACHE, cache))
        result = CalculatorOutput(**output)
        return result.to_tuple() if return_dict is False else result

    @eager
    def _plan(
        self, ids: Tensor, mask: Any, positions: Any, cache: Any, caches: Any, select: Select, targets: Any
    ) -> Any:
        """Read the text, and find the positions that are `wanted`, and those that are `needed` to mix them."""
        state = State.of(cache, len(ids), self.config.max_digits)
        if targets is not None and state.reads is not None:
            raise NumValueError("labels need the whole text. Leave out the cache.")
        scan = Scan(state, self.tokens, ids, mask, positions)
        wanted = select(torch.arange(ids.numel()).view(*ids.shape, 1))[..., 0]
        marked = [*wanted.flatten().tolist(), *([] if targets is None else targets.counted.ravel().nonzero()[0])]
        return state, scan, wanted, scan.needed(marked, last=caches is not False or cache is not None)

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The stock `generate()`."""
        kwargs |= {} if self._takes_cache else {"use_cache": False}
        config, _ = self._prepare_generation_config(generation_config, **kwargs)
        mode = config.get_generation_mode(kwargs.get("assistant_model")).value
        if mode not in EXACT_MODES or config.cache_implementation == "paged":
            raise NumValueError(_CANNOT.format("continuous batching" if mode in EXACT_MODES else mode))
        if config.guidance_scale not in (None, 1):
            raise NumValueError("guidance_scale can cut a calculator's result short. Leave it out.")
        return super().generate(inputs, generation_config, *args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> None:
        raise NumValueError(_CANNOT.format("continuous batching"))

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        if kwargs.get("inputs_embeds") is not None:
            raise NumValueError(_IDS_ONLY)
        inputs = self.backbone.prepare_inputs_for_generation(input_ids, **kwargs)
        mask = kwargs.get("attention_mask")
        return {**inputs, "real": torch.ones_like(input_ids) if mask is None else mask}

    def _reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        return select_rows(cache, beam_idx)


@eager
def _check(ids: Tensor | None, mask: Any, labels: Tensor | None, others: dict[str, Any], for_loss: bool) -> None:
    if ids is None or others.get("inputs_embeds") is not None:
        raise NumValueError(_IDS_ONLY)
    if ids.ndim != 2 or (mask is not None and getattr(mask, "ndim", None) != 2):
        raise NumValueError("input_ids and attention_mask must both have two dimensions: batch and tokens.")
    guards.check_shape("labels", labels, ids)
    if (labels is None and for_loss) or others.get("shift_labels") is not None or others.get("skip_logits"):
        raise NumValueError(_OWN_LOSS)
